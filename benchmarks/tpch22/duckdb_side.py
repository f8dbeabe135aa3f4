"""Runs the queries on DuckDB, whose answers are the reference.

They are kept beside the tables, so that later cases and runs on the same data need no second pass.
"""

import math
import time
from decimal import Decimal
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import seconds
from benchmarks.tpch22.workload import TABLES, Times, Workload, chosen_queries, names_in, report


def _answer_file(workload: Workload, number: int) -> Path:
    return workload.folder / "answers" / f"q{number}.parquet"


def has_answers(workload: Workload) -> bool:
    return all(_answer_file(workload, number).exists() for number in chosen_queries())


def _connect(workload: Workload, is_loaded: bool) -> Any:
    import duckdb

    connection = duckdb.connect()
    connection.sql("set parquet_metadata_cache = true")
    connection.sql("attach ':memory:' as tpch (compress); use tpch")
    used = names_in(" ".join(chosen_queries().values()))
    for table in used.intersection(TABLES):
        path = workload.path_of(table)
        files = connection.read_parquet(str(path / "*.parquet" if path.is_dir() else path))
        if is_loaded:
            # Columns that no query names would only take memory.
            files.select(*[name for name in files.columns if name in used]).create(table)
        else:
            files.create_view(table)
    connection.sql("checkpoint tpch")  # This compresses the tables, which makes queries faster.
    return connection


def run_queries(workload: Workload, *, is_loaded: bool, repeats: int) -> tuple[str, Times]:
    """Keep the answers, and return DuckDB's name and times. With no repeats, the first counts."""
    import duckdb

    times = {}
    _answer_file(workload, 1).parent.mkdir(exist_ok=True)
    with _connect(workload, is_loaded) as connection:

        def answer(text: str) -> pa.Table:
            return pa.table(connection.sql(text))

        for number, text in chosen_queries().items():
            start = time.perf_counter()
            first = answer(text)
            first_s = time.perf_counter() - start
            again = [seconds(partial(answer, text)) for _ in range(repeats)]
            times[number] = median(again or [first_s])
            pq.write_table(first, _answer_file(workload, number))
            report(f"DuckDB q{number}: {times[number]:.4f} s")
        ((threads,),) = connection.sql("select current_setting('threads')").fetchall()
    report(f"DuckDB, {len(times)} queries: {sum(times.values()):.3f} s")
    return f"DuckDB {duckdb.__version__}, {threads} threads", times


def difference(workload: Workload, number: int, ours: pa.Table) -> str | None:
    """Say how an answer differs from DuckDB's, if it does. The columns' names do not count."""
    theirs = pq.read_table(_answer_file(workload, number))
    if ours.shape != theirs.shape:
        return f"its shape is {ours.shape}, not {theirs.shape}"
    for name, our_column, their_column in zip(
        theirs.column_names, ours.columns, theirs.columns, strict=True
    ):
        for found, wanted in zip(our_column.to_pylist(), their_column.to_pylist(), strict=True):
            if not _is_same(found, wanted):
                return f"{name} has {found!r} for {wanted!r}"
    return None


def _is_same(found: Any, wanted: Any) -> bool:
    """Compare exactly, unless DuckDB gives a float. Polars may then round to a decimal."""
    if found is None or not isinstance(wanted, float):
        return found == wanted
    last_digit = 10.0 ** found.as_tuple().exponent if isinstance(found, Decimal) else 0
    return math.isclose(found, wanted, rel_tol=1e-9, abs_tol=last_digit)
