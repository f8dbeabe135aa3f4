"""The whole ``spanmem shuffle`` command beside DuckDB's partitioned COPY, a process each."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.measure import Absent, Result, agree, installed, median_of, seconds

_KEY, _PARTITIONS = "l_orderkey", 32
_PEER = """
import sys, duckdb
source, target, key, partitions, rows = sys.argv[1:]
duckdb.sql("set preserve_insertion_order = false")
duckdb.sql(f"set partitioned_write_flush_threshold = {rows}")
duckdb.sql(
    f"copy (select *, hash({key}) % {partitions} as part from '{source}') to '{target}' "
    "(format parquet, partition_by part)"
)
"""
_FLUSH_ROWS = (1 << 19, 1 << 22)  # its default, and fewer, larger flushes


def _timed(command: list[object], target: Path) -> float:
    """From an empty folder and a disk with nothing left to write."""
    shutil.rmtree(target, ignore_errors=True)
    subprocess.run(["sync"], check=True)
    words = [sys.executable, *map(str, command)]
    return seconds(partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL))


def _check(source: Path, target: Path) -> None:
    import duckdb

    files = f"read_parquet('{target}/*.parquet', filename = true)"
    rows = "select count(*), sum(hash(t)) from ({}) t"
    ours, theirs = f"select * exclude filename from {files}", f"from '{source}'"
    agree(*(duckdb.sql(rows.format(query)).fetchall() for query in (ours, theirs)))
    spread = f"select {_KEY} from {files} group by 1 having min(filename) != max(filename)"
    agree(duckdb.sql(spread).fetchall(), [])


def compare(scale: float, device: str) -> Result:
    if not installed("duckdb"):
        raise Absent("duckdb")
    import duckdb

    with inputs.lineitem(scale) as source:
        target = source.with_name("out")
        options = ["--on", _KEY, "--partitions", _PARTITIONS, "--device", device]
        ours = ["-m", "spanmem", "shuffle", source, target, *options]
        ours_s = median_of(3, partial(_timed, ours, target))
        _check(source, target)
        peers = [["-c", _PEER, source, target, _KEY, _PARTITIONS, rows] for rows in _FLUSH_ROWS]
        best = min(peers, key=lambda peer: _timed(peer, target))
        theirs_s = sorted(_timed(best, target) for _ in range(3))[1]
    return Result(ours_s, f"DuckDB {duckdb.__version__}, partitioned COPY", theirs_s)


GPU_CASES = {"shuffle-command": partial(compare, 10, "cuda")}
CPU_CASES = {"cpu-shuffle-command": partial(compare, 1, "cpu")}
