"""``spanmem demo`` runs a query and a shuffle that outgrow their budgets, and checks both."""

import tempfile
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from spanmem.cli import sql, tpch
from spanmem.cli.shuffle import shuffle_files
from spanmem.errors import SpanmemError

_KEY = "l_orderkey"
_LINEITEM_MIB = 1080  # in memory, at scale factor 1
_QUERY = (
    "select l_orderkey, count(*) as items, sum(l_extendedprice) as price from lineitem "
    "group by l_orderkey order by price desc, l_orderkey limit 5"
)


@click.command("demo")
@click.option(
    "--scale",
    type=click.FloatRange(0.05, 1000),
    default=0.5,
    show_default=True,
    help="TPC-H scale factor; 1 is six million rows.",
)
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), help="Default: auto.")
@click.option("--full", is_flag=True, help="Run the whole pipeline. Needs torch and PyG.")
@click.option("--size", help="With --full, the data's size in memory.  [default: 512MiB]")
@click.option("--workers", type=int, help="With --full. Default: one a GPU, and at least 2.")
def command(scale: float, device: str | None, full: bool, **pipeline_options: Any) -> None:
    """Query and shuffle TPC-H lineitem through budgets far too small for it, and check both.

    With --full, go from Parquet files to a trained graph model on Dask workers instead.
    """
    given = {name: value for name, value in pipeline_options.items() if value is not None}
    if full:
        if click.get_current_context().get_parameter_source("scale") is not ParameterSource.DEFAULT:
            raise click.UsageError("--scale is for TPC-H; with --full, give --size")
        from spanmem.cli.examples import pipeline

        click.echo(f"$ python {pipeline.__file__}")
        pipeline.main(device=device, **given)
    elif given:
        raise click.UsageError(f"--{min(given)} needs --full")
    else:
        _query_and_shuffle(scale, device)


def _query_and_shuffle(scale: float, device: str | None) -> None:
    budget = f"{max(int(scale * _LINEITEM_MIB / 8), 8)}MiB"
    with tempfile.TemporaryDirectory(prefix="spanmem-demo-") as scratch:
        click.echo(f"Making TPC-H lineitem at scale {scale:g}")
        source = tpch.make_lineitem(Path(scratch), scale)
        _answer_query(source, device, budget)
        target = Path(scratch, "out")
        click.echo(
            f"$ spanmem shuffle lineitem.parquet out --on {_KEY} --partitions 32 --ranks 2 "
            f"--device-memory {budget} --host-memory {budget}"
        )
        summary = shuffle_files(
            str(source),
            str(target),
            _KEY,
            partitions=32,
            ranks=2,
            device=device,
            device_memory=budget,
            host_memory=budget,
        )
        click.echo(summary)
        check(source, target)
    click.echo("Checked against pyarrow: the same rows in the same order, each key in one file.")


def _answer_query(source: Path, device: str | None, budget: str) -> None:
    import pyarrow.parquet as pq

    click.echo(
        f'$ spanmem sql "{_QUERY}" --table lineitem=lineitem.parquet '
        f"--device-memory {budget} --host-memory {budget}"
    )
    budgets: dict[str, Any] = {"device_memory": budget, "host_memory": budget}
    found = sql.answer(
        _QUERY, {"lineitem": str(source)}, no_fallback=True, device=device, **budgets
    )
    assert found is not None

    orders = pq.read_table(source, columns=[_KEY, "l_extendedprice"]).group_by(_KEY)
    totals = orders.aggregate([([], "count_all"), ("l_extendedprice", "sum")])
    largest = totals.sort_by([("l_extendedprice_sum", "descending"), (_KEY, "ascending")])[:5]
    if found.rows() != [tuple(row.values()) for row in largest.to_pylist()]:
        raise SpanmemError("the query gave the wrong rows; please report this")
    click.echo("Checked against pyarrow: the same five orders.")


def check(source: Path, target: Path) -> None:
    """Raise unless each output file equals the input, filtered to that file's keys."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from spanmem.io.listing.manifest import Manifest

    def load(path: Path) -> pa.Table:
        table = pq.read_table(path)  # some of Arrow's functions refuse string views
        types = [pa.large_string() if t == pa.string_view() else t for t in table.schema.types]
        return table.cast(pa.schema(zip(table.column_names, types, strict=True)))

    original = load(source).combine_chunks()
    keys = original[_KEY].to_numpy()
    file_of_key = np.full(keys.max() + 1, -1, np.int32)
    for number, file in enumerate(Manifest.read(target).files):
        written = load(target / file.name)
        written_keys = written[_KEY].to_numpy()
        shares_a_key = (file_of_key[written_keys] >= 0).any()
        file_of_key[written_keys] = number
        expected = original.take(np.flatnonzero(file_of_key[keys] == number))
        if shares_a_key or not written.equals(expected):
            raise SpanmemError(f"{file.name} has the wrong rows; please report this")
    if (file_of_key[keys] < 0).any():
        raise SpanmemError("some rows are missing from the output; please report this")
