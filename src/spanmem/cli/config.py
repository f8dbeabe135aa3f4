"""``spanmem config``"""

import json
from collections.abc import Iterator
from typing import Any

import click

from spanmem.cli import dask_connection
from spanmem.config import format_size

_SIZES = ("memory", "limit", "size", "threshold")


@click.command("config")
@dask_connection.scheduler_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
def command(as_json: bool, **connection: Any) -> None:
    """Print the settings of the running Dask cluster at the address SCHEDULER."""
    from spanmem.cluster.inspection import get_cluster_configuration

    with dask_connection.errors_in_short(), dask_connection.connect(**connection) as client:
        found = get_cluster_configuration(client)
    click.echo(json.dumps(found, default=str) if as_json else as_text(found))


def as_text(found: dict[str, Any]) -> str:
    """What all workers agree on comes once, and the rest under each worker's name."""
    workers = {name: dict(_rows(settings)) for name, settings in found["workers"].items()}
    cluster = dict(_rows({name: value for name, value in found.items() if name != "workers"}))
    apart = {n for rows in workers.values() for n in rows if rows[n] != cluster.get(n)}
    apart -= {"nthreads"}
    lines = ["Dask cluster configuration", *_lines(cluster, cluster.keys() - apart)]
    for name, rows in workers.items():
        lines += [f"Worker {name}", *_lines(rows, apart | {"nthreads"})]
    return "\n".join(lines)


def _lines(rows: dict[str, str], names: set[str]) -> list[str]:
    return [f"  {name:36}{value}" for name, value in rows.items() if name in names - {"name"}]


def _rows(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            yield prefix + name, ", ".join(value) or "none"
        elif type(value) is int and name.endswith(_SIZES):
            yield prefix + name, format_size(value)
        else:
            yield prefix + name, "none" if value is None else str(value)
