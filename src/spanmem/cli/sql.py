"""``spanmem sql`` answers a query over files, and prints the result or writes it to a file."""

import os
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

import click

from spanmem.cli import dask_connection
from spanmem.config import Settings
from spanmem.errors import Unsupported

if TYPE_CHECKING:
    import polars as pl

    from spanmem.polars import Engine
    from spanmem.polars._execution.progress import ScanProgress

_SINKS = {
    ".csv": "sink_csv",
    ".json": "sink_ndjson",
    ".jsonl": "sink_ndjson",
    ".ndjson": "sink_ndjson",
    ".arrow": "sink_ipc",
    ".feather": "sink_ipc",
    ".ipc": "sink_ipc",
    ".parquet": "sink_parquet",
    ".pq": "sink_parquet",
    "": "sink_parquet",
}
_MAX_SHOWN_CHARACTERS = 200
_FIRST_WORD = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_CHANGING_STATEMENTS = (
    "alter",
    "create",
    "delete",
    "drop",
    "insert",
    "merge",
    "truncate",
    "update",
)
"""Polars accepts some of these, but changes only its own view of a table, and never the files."""


@click.command("sql")
@click.argument("query", required=False)
@click.option("-f", "--file", type=click.File(encoding="utf-8-sig"), help="Read the query here.")
@click.option("--table", "tables", multiple=True, metavar="NAME=PATH", help="A table of the query.")
@click.option("--csv", multiple=True, metavar="NAME=VALUE", help="An option of read_csv.")
@click.option("-o", "--output", metavar="OUT", help="Write all rows to this file.")
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is whole.")
@click.option("--rows", type=click.IntRange(0), default=100, help="Rows to print. Default: 100.")
@click.option("--explain", is_flag=True, help="Also print each operator's rows and time.")
@click.option("--no-fallback", is_flag=True, help="Fail on a query that only Polars could run.")
@click.option("--ranks", type=int, help="Default: one a GPU, one on a CPU, or one a worker.")
@click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), help="Default: auto.")
@click.option("--device-memory", metavar="SIZE", help="A rank's GPU budget: 8GiB, or a share, 0.8.")
@click.option("--host-memory", metavar="SIZE", help="A rank's host budget.")
@click.option("--spill-dir", metavar="FOLDER", help="Default: the temporary folder.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster's workers.")
@dask_connection.connection_options
@click.option("--profile", metavar="FILE", help="Write a trace of all ranks, for `spanmem report`.")
def command(query: str | None, file: TextIO | None, tables: Sequence[str], **options: Any) -> None:
    """Answer a QUERY in Polars' dialect of SQL. This needs the extra `polars`.

    Each PATH is a file, a folder (Hive partitions too), a quoted glob or a URI, of Parquet, Arrow
    IPC, JSON Lines or CSV. OUT is one file, which appears whole or not at all. It is Parquet,
    unless its name ends in .csv, .jsonl or .arrow.
    """
    if (query is None) == (file is None):
        raise click.UsageError("give a QUERY, or a file that has one with -f, but not both")
    text = file.read() if file else str(query)
    _check_statement(text)
    paths = _paths_by_name(tables)
    cluster = {name: options.pop(name) for name in ("scheduler", "scheduler_file")}
    with ExitStack() as stack:
        if any(cluster.values()):
            tls = {name: options.pop(name) for name in ("tls_ca_file", "tls_cert", "tls_key")}
            options["client"] = stack.enter_context(dask_connection.connect(**cluster, **tls))
        answer(text, paths, **options)


def _check_statement(text: str) -> None:
    """Refuse a statement that would seem to work, but would not do what it says."""
    found = _FIRST_WORD.match(text)
    word = found[1].lower() if found else ""
    if word in _CHANGING_STATEMENTS:
        raise click.UsageError(
            f"{word.upper()} would change no file; select the rows to keep, and write them with -o"
        )
    if word == "explain":
        raise click.UsageError("leave out EXPLAIN, and give --explain to see the operators")


def _paths_by_name(tables: Sequence[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for table in tables:
        name, _, path = table.partition("=")
        if not (name and path) or "/" in name:
            raise click.UsageError(f"--table takes NAME=PATH, not {table!r}")
        if name in paths:
            raise click.UsageError(f"the table {name!r} is given twice")
        paths[name] = path
    return paths


def answer(
    query: str,
    paths: dict[str, str],
    *,
    csv: Sequence[str] = (),
    output: str | None = None,
    overwrite: bool = False,
    rows: int = 100,
    explain: bool = False,
    no_fallback: bool = False,
    client: Any = None,
    **settings: Any,
) -> "pl.DataFrame | None":
    """Run a query. Without an ``output``, print its first ``rows``, and return those."""
    start = time.perf_counter()
    Settings.resolve(**settings)
    sink = _sink_for(output, overwrite) if output is not None else None

    from spanmem.io.opening import open_any
    from spanmem.io.text.source import TextSource
    from spanmem.polars import Engine

    first_rows, plan = None, None
    with _messages_in_short():
        sources = {name: open_any(path, csv, ignores_unused=True) for name, path in paths.items()}
        text_formats = {each.kind for each in sources.values() if isinstance(each, TextSource)}
        if csv and "CSV" not in text_formats:
            raise click.UsageError("--csv is for a --table of CSV files, and there is none")
        with Engine(fallback=not no_fallback, client=client, **settings) as engine:
            lf = _as_lazy_frame(query, {name: engine.scan(each) for name, each in sources.items()})
            with _progress_bar(engine):
                if sink:
                    getattr(lf, sink)(output, engine=engine)
                else:
                    first_rows, count = _first_rows(lf, engine, rows)
            with suppress(Unsupported):  # A warning has said that Polars ran it.
                plan = engine.explain(lf) if explain else None
    seconds = time.perf_counter() - start
    if first_rows is None:
        click.echo(f"Wrote {_label(str(output))} in {seconds:.1f} s")
    else:
        click.echo(_as_table(first_rows))
        shown = f", of which {rows:,} are shown; -o writes all" if count > rows else ""
        click.echo(f"{count:,} row{'' if count == 1 else 's'} in {seconds:.1f} s{shown}")
    if plan:
        click.echo(plan)
    return first_rows


def _as_lazy_frame(query: str, tables: "dict[str, pl.LazyFrame]") -> "pl.LazyFrame":
    import polars as pl

    return pl.SQLContext(tables, eager=False).execute(query)


def _label(output: str) -> str:
    from spanmem.io.filesystems.paths import locate

    return locate(output).label


def _sink_for(output: str, overwrite: bool) -> str:
    """Name the method that writes a file of this name, or raise if it may not be written."""
    from spanmem.io.filesystems.paths import locate

    if output in ("", "-"):
        raise click.UsageError("-o takes the name of a file; without it, the rows are printed")
    suffix = os.path.splitext(output)[1].lower()
    if suffix not in _SINKS:
        raise click.UsageError(
            f"cannot write a {suffix} file; try .parquet, .csv, .jsonl or .arrow"
        )
    if not overwrite and locate(output).exists():
        raise FileExistsError(f"{_label(output)} exists; give --overwrite to replace it")
    return _SINKS[suffix]


def _first_rows(lf: "pl.LazyFrame", engine: "Engine", rows: int) -> "tuple[pl.DataFrame, int]":
    """Run a query, and return its first rows and the number of all."""
    import polars as pl

    kept, count = [pl.DataFrame(schema=lf.collect_schema())], 0
    for frame in lf.collect_batches(engine=engine):
        if count < rows:
            kept.append(frame.head(rows - count))
        count += frame.height
    return pl.concat(kept), count


def _as_table(frame: "pl.DataFrame") -> str:
    import polars as pl

    with pl.Config(
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=-1,
        tbl_hide_dataframe_shape=True,
        tbl_cell_numeric_alignment="RIGHT",
        fmt_str_lengths=_MAX_SHOWN_CHARACTERS,
        fmt_float="full",
    ):
        return str(frame)


@contextmanager
def _messages_in_short() -> Iterator[None]:
    """Show warnings and Polars' errors as lines of text, with no traceback."""
    import polars as pl

    def show(message: object, *unused: object, **also_unused: object) -> None:
        click.echo(f"spanmem: warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except Unsupported as error:
            raise Unsupported(
                str(error).replace("with fallback=True", "without --no-fallback")
            ) from None
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n\nResolved plan until failure")[0]
            raise ValueError(cause.strip()) from error


@contextmanager
def _progress_bar(engine: "Engine") -> Iterator[None]:
    """On a terminal, show how many of their rows the ranks' scans have read."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task("reading", total=None)
        latest: dict[int, ScanProgress] = {}

        def advance(progress: "ScanProgress") -> None:
            latest[progress.rank] = progress
            done = sum(each.rows for each in latest.values())
            expected = sum(each.expected_rows for each in latest.values())
            bars.update(bar, completed=done, total=max(expected, done))

        if console.is_terminal:
            engine.watch_progress(advance)
        yield
