"""Runs cudf-polars' own 22 queries, in a process that has the Polars that it needs.

The argument is a job in JSON. Each query's time and rows go as a line to the file that it names.
"""

import json
import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import cudf_polars
import polars as pl
from cudf_polars.streaming.benchmarks.pdsh import PDSHQueries

from benchmarks.measure import seconds
from benchmarks.tpch22.workload import report


def _engine(executor: str) -> AbstractContextManager[Any]:
    if executor == "in-memory":
        return nullcontext(pl.GPUEngine(executor="in-memory", raise_on_fail=True))
    from cudf_polars.engine.spmd import SPMDEngine

    return SPMDEngine(engine_options={"raise_on_fail": True})


def main() -> None:
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    name = f"cudf-polars {cudf_polars.__version__}, {job.executor}"
    # The scale only sets Q11's fraction, which in our text of the query is that of scale 1.
    config = SimpleNamespace(dataset_path=job.folder, suffix=job.suffix, scale_factor=1)

    def answer(engine: Any, number: int) -> pl.DataFrame:
        return getattr(PDSHQueries, f"q{number}")(config).frame.collect(engine=engine)

    with _engine(job.executor) as engine, open(job.output, "w") as output:
        for number in job.numbers:
            run = partial(answer, engine, number)
            try:
                rows = len(run())
                taken = median(seconds(run) for _ in range(job.repeats))
            except Exception:
                report(f"{name} q{number} failed:\n{traceback.format_exc(limit=-3)}")
                continue
            report(f"{name} q{number}: {taken:.4f} s")
            line = {"name": name, "number": number, "seconds": taken, "rows": rows}
            print(json.dumps(line), file=output, flush=True)


if __name__ == "__main__":
    main()
