"""Runs the queries on spanmem. A time includes making the scans and the plan."""

import time
import traceback
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import polars as pl
import pyarrow as pa

import spanmem as sm
from benchmarks.measure import seconds
from benchmarks.tpch22.workload import TABLES, Times, Workload, chosen_queries, names_in, report


def answer(engine: Any, frame_of: Callable[[str], pl.LazyFrame], text: str) -> pl.DataFrame:
    frames = {table: frame_of(table) for table in names_in(text).intersection(TABLES)}
    return pl.SQLContext(frames).execute(text).collect(engine=engine)


def run_queries(
    workload: Workload, *, is_loaded: bool = False, **settings: Any
) -> tuple[Times, dict[int, pa.Table]]:
    """Return each query's time and answer. One that fails is reported, and is in neither."""
    times, answers = {}, {}

    def scan(table: str) -> pl.LazyFrame:
        return pl.scan_parquet(workload.path_of(table))

    with sm.polars.Engine(ranks=1, fallback=False, **settings) as engine:
        kept = {}
        if is_loaded:
            start = time.perf_counter()
            kept = {table: scan(table).execute(engine=engine) for table in TABLES}
            report(f"spanmem loaded the tables in {time.perf_counter() - start:.1f} s")
        frame_of = (lambda table: kept[table].lazy()) if is_loaded else scan
        for number, text in chosen_queries().items():
            run = partial(answer, engine, frame_of, text)
            try:
                start = time.perf_counter()
                first = run()
                first_s = time.perf_counter() - start
                times[number] = median(seconds(run) for _ in range(workload.repeats))
            except Exception:
                report(f"spanmem q{number} failed:\n{traceback.format_exc()}")
                continue
            answers[number] = first.to_arrow()
            report(f"spanmem q{number}: {times[number]:.4f} s (at first {first_s:.3f} s)")
    report(f"spanmem, {len(times)} queries: {sum(times.values()):.3f} s")
    return times, answers
