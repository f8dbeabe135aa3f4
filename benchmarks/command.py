"""A shuffle from files to files.

The whole ``spanmem shuffle`` command runs beside DuckDB's partitioned COPY, a process each. The
same work in a warm process runs beside a plain write of as many bytes.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import spanmem as sm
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


def _seconds_to_write(write: Callable[[], object], target: Path) -> float:
    """Time a write from an empty folder and a disk with nothing left to write."""
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    return seconds(write)


def _timed(command: list[object], target: Path) -> float:
    words = [sys.executable, *map(str, command)]
    run = partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL)
    return _seconds_to_write(run, target)


def _write_plainly(contents: dict[str, bytes], target: Path) -> None:
    """Write and sync some files, on a thread for each core."""

    def write(name: str) -> None:
        with open(target / name, "wb") as file:
            file.write(contents[name])
            file.flush()
            os.fsync(file.fileno())

    target.mkdir()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(write, contents))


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

    source = inputs.lineitem(scale)
    with inputs.scratch_folder() as scratch:
        target = scratch / "out"
        options = ["--on", _KEY, "--partitions", _PARTITIONS, "--device", device]
        ours = ["-m", "spanmem", "shuffle", source, target, *options]
        ours_s = median_of(3, partial(_timed, ours, target))
        _check(source, target)
        peers = [["-c", _PEER, source, target, _KEY, _PARTITIONS, rows] for rows in _FLUSH_ROWS]
        best = min(peers, key=lambda peer: _timed(peer, target))
        theirs_s = sorted(_timed(best, target) for _ in range(3))[1]
    return Result(ours_s, f"DuckDB {duckdb.__version__}, partitioned COPY", theirs_s)


def in_warm_process(scale: float, device: str) -> Result:
    if not installed("duckdb"):
        raise Absent("duckdb")
    source = inputs.lineitem(scale)
    with inputs.scratch_folder() as scratch:
        target = scratch / "out"

        def shuffle() -> None:
            sm.read_parquet(source).shuffle(_KEY, _PARTITIONS).write_parquet(target)

        with sm.init(device=device):
            ours_s = median_of(3, partial(_seconds_to_write, shuffle, target))
        _check(source, target)
        contents = {path.name: path.read_bytes() for path in target.iterdir()}
        plain_write = partial(_write_plainly, contents, target)
        plain_s = median_of(3, partial(_seconds_to_write, plain_write, target))
    gigabytes = sum(map(len, contents.values())) / 1e9
    return Result(ours_s, f"a plain synced write of its {gigabytes:.2f} GB", plain_s)


GPU_CASES = {
    "shuffle-files": partial(in_warm_process, 10, "cuda"),
    "shuffle-command": partial(compare, 10, "cuda"),
}
CPU_CASES = {"cpu-shuffle-command": partial(compare, 1, "cpu")}
