"""``spanmem config`` prints the settings of a running Dask cluster."""

import json
from collections.abc import Iterator
from typing import Any

import click

from spanmem.cli import dask_connection
from spanmem.config import format_size

_SIZE_SUFFIXES = ("memory", "limit", "size", "threshold")


@click.command("config")
@dask_connection.scheduler_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
def command(as_json: bool, **connection: Any) -> None:
    """Print the settings of the running Dask cluster at the address SCHEDULER."""
    from spanmem.cluster.inspection import get_cluster_configuration

    with dask_connection.errors_in_short(), dask_connection.connect(**connection) as client:
        configuration = get_cluster_configuration(client)
    click.echo(json.dumps(configuration, default=str) if as_json else as_text(configuration))


def as_text(configuration: dict[str, Any]) -> str:
    """Format what all workers agree on once, and the rest under each worker's name."""
    cluster_settings = dict(configuration)
    worker_settings = cluster_settings.pop("workers")
    cluster = dict(_flatten(cluster_settings))
    workers = {name: dict(_flatten(settings)) for name, settings in worker_settings.items()}

    differing = set()
    for rows in workers.values():
        differing |= {name for name, value in rows.items() if value != cluster.get(name)}
    differing.discard("nthreads")  # shown in both places, since the cluster's is the total

    lines = ["Dask cluster configuration", *_format_rows(cluster, cluster.keys() - differing)]
    for name, rows in workers.items():
        lines += [f"Worker {name}", *_format_rows(rows, differing | {"nthreads"})]
    return "\n".join(lines)


def _format_rows(rows: dict[str, str], names: set[str]) -> list[str]:
    shown = names - {"name"}
    return [f"  {name:36}{value}" for name, value in rows.items() if name in shown]


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the text of each setting in nested dictionaries."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            yield prefix + name, ", ".join(value) or "none"
        elif type(value) is int and name.endswith(_SIZE_SUFFIXES):
            yield prefix + name, format_size(value)
        else:
            yield prefix + name, "none" if value is None else str(value)
