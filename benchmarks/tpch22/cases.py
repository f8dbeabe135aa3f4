"""The cases, each the sum over the queries.

``BENCHMARK_PEERS`` lists the peers that may run, by default "duckdb,cudf-polars". Without DuckDB,
answers are checked only if an earlier run left its answers beside the tables.
"""

import functools
import os
import subprocess
import sys
from functools import partial
from typing import Any

import pyarrow as pa

from benchmarks import inputs
from benchmarks.measure import Absent, Result, agree, installed
from benchmarks.tpch22 import cudf_polars_side, duckdb_side
from benchmarks.tpch22.workload import Times, Workload, chosen_queries, query_text, report

_LARGE_SCALE, _FILES_A_TABLE = 100, 32
_DEVICE_BUDGET = "8GiB"


def _may_run(peer: str) -> bool:
    return peer in os.environ.get("BENCHMARK_PEERS", "duckdb,cudf-polars").split(",")


def _workload(scale: float) -> Workload:
    if not installed("polars"):
        raise Absent("polars")
    chosen_queries()  # Without these, making the tables would be in vain.
    if scale >= _LARGE_SCALE:
        return Workload(inputs.tables_in_parts(scale, _FILES_A_TABLE), "", scale)
    return Workload(inputs.tables(scale), ".parquet", scale)


@functools.cache
def _ours(workload: Workload, **options: Any) -> tuple[Times, dict[int, pa.Table]]:
    from benchmarks.tpch22 import engine_side

    return engine_side.run_queries(workload, **options)


@functools.cache
def _duckdb(workload: Workload, *, is_loaded: bool) -> tuple[str, Times] | None:
    if not (_may_run("duckdb") and installed("duckdb")):
        return None
    repeats = 0 if workload.scale >= _LARGE_SCALE and not is_loaded else workload.repeats
    return duckdb_side.run_queries(workload, is_loaded=is_loaded, repeats=repeats)


def _check(workload: Workload, answers: dict[int, pa.Table]) -> None:
    faults = [f"q{number} failed" for number in chosen_queries() if number not in answers]
    if not duckdb_side.has_answers(workload):
        _duckdb(workload, is_loaded=False)
    if duckdb_side.has_answers(workload):
        for number, answer in answers.items():
            if difference := duckdb_side.difference(workload, number, answer):
                faults.append(f"q{number} is wrong: {difference}")
    else:
        report("the answers were not checked, for lack of DuckDB's")
    if faults:
        raise AssertionError("; ".join(faults))


def _result(ours: Times, peers: list[tuple[str, Times] | None]) -> Result:
    """Compare with the fastest peer that ran."""
    totals = [(sum(times.values()), name) for name, times in filter(None, peers)]
    baseline_s, baseline = min(totals, default=(None, "no peer ran"))
    return Result(sum(ours.values()), baseline, baseline_s)


def files_beside_cudf_polars(scale: float, executors: tuple[str, ...]) -> Result:
    workload = _workload(scale)
    times, answers = _ours(workload, device="cuda")
    _check(workload, answers)
    rows = {number: len(answer) for number, answer in answers.items()}
    allowed = executors if _may_run("cudf-polars") else ()
    return _result(times, [cudf_polars_side.run_queries(workload, one, rows) for one in allowed])


def beside_duckdb(scale: float, device: str, *, is_loaded: bool) -> Result:
    workload = _workload(scale)
    times, answers = _ours(workload, device=device, is_loaded=is_loaded)
    peer = _duckdb(workload, is_loaded=is_loaded)
    _check(workload, answers)
    return _result(times, [peer])


def through_a_budget(scale: float) -> Result:
    workload = _workload(scale)
    times, answers = _ours(workload, device="cuda", device_memory=_DEVICE_BUDGET)
    _check(workload, answers)
    unlimited_times, unlimited_answers = _ours(workload, device="cuda")
    _check(workload, unlimited_answers)
    return _result(times, [("spanmem with its default budget", unlimited_times)])


def first_query(scale: float, device: str) -> Result:
    if not installed("polars"):
        raise Absent("polars")
    import polars  # noqa: F401  Python compiles its modules now, if they were never imported.

    arguments = [device, str(inputs.lineitem(scale)), query_text(1)]
    command = [sys.executable, "-m", "benchmarks.tpch22.first_query", *arguments]
    caches = ("SPANMEM_CACHE_DIR", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH")
    with inputs.scratch_folder() as scratch:
        environment = os.environ | {name: str(scratch / name) for name in caches}
        run = partial(subprocess.check_output, command, env=environment, text=True)
        (empty_s, answer), (full_s, again) = (run().split("\n", 1) for _ in range(2))
    agree(answer, again)
    return Result(float(empty_s), "spanmem with a full kernel cache", float(full_s))


GPU_CASES = {
    "tpch-files-10": partial(files_beside_cudf_polars, 10, ("in-memory", "streaming")),
    "tpch-files-100": partial(files_beside_cudf_polars, _LARGE_SCALE, ("streaming",)),
    "tpch-budget": partial(through_a_budget, _LARGE_SCALE),
    "tpch-loaded-100": partial(beside_duckdb, _LARGE_SCALE, "cuda", is_loaded=True),
    "first-query": partial(first_query, 10, "cuda"),
}
CPU_CASES = {"cpu-tpch-22": partial(beside_duckdb, 1, "cpu", is_loaded=False)}
