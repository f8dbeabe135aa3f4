"""The queries of examples/tpch.py beside DuckDB. A time includes building the plan."""

import statistics
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa

import spanmem as sm
from benchmarks import inputs
from benchmarks.measure import Absent, Result, installed, median_of, seconds
from benchmarks.tpch_sql import SQL, check
from examples.tpch import QUERIES, TABLES, read


def _compare(folder: Path, device: str, in_memory: bool) -> Result:
    import duckdb

    peer, times = duckdb.connect(), []
    for name in TABLES:
        kind = "table" if in_memory else "view"
        peer.sql(f"create {kind} {name} as from '{folder}/{name}.parquet'")
    with sm.init(device=device):
        held = {name: ds.persist() for name, ds in read(folder).items()} if in_memory else None

        def ours(name: str) -> pa.Table:
            return QUERIES[name](held or read(folder)).collect()

        def theirs(name: str) -> pa.Table:
            return pa.table(peer.sql(SQL[name]))

        for name in QUERIES:
            check(ours(name), theirs(name))
            times.append([median_of(5, partial(seconds, partial(f, name))) for f in (ours, theirs)])
            print("{}: {:.4f} s, DuckDB {:.4f} s".format(name, *times[-1]), file=sys.stderr)
    ours_s, theirs_s = map(statistics.geometric_mean, zip(*times, strict=True))
    ((threads,),) = peer.sql("select current_setting('threads')").fetchall()
    return Result(ours_s, f"DuckDB {duckdb.__version__}, {threads} threads", theirs_s)


def queries(scale: float, device: str, in_memory: bool) -> Result:
    if not installed("duckdb"):
        raise Absent("duckdb")
    return _compare(inputs.tables(scale), device, in_memory)


GPU_CASES = {
    "tpch-gpu": partial(queries, 10, "cuda", in_memory=True),
    "tpch-gpu-files": partial(queries, 10, "cuda", in_memory=False),
}
CPU_CASES = {"cpu-tpch": partial(queries, 1, "cpu", in_memory=False)}
