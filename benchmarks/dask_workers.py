"""Dask workers beside dask-cuda. Each side runs in a process of its own, from `dask_side`."""

import importlib.metadata
import json
import statistics
import subprocess
import sys
from functools import partial

from benchmarks.measure import Result, agree


def _side(package: str, work: str) -> tuple[float, object]:
    command = [sys.executable, "-m", "benchmarks.dask_side", package, work]
    seconds, answer = json.loads(subprocess.check_output(command).splitlines()[-1])
    return seconds, answer


def _peer() -> str | None:
    """By its distribution, because spanmem-dropin has the same import name."""
    found = next(iter(importlib.metadata.distributions(name="dask-cuda")), None)
    return found and f"dask-cuda {found.version}"


def compare(work: str, processes: int = 1) -> Result:
    """Where the two are close, they take turns, because one process differs from the next."""
    packages = ["spanmem", "dask_cuda"] if _peer() else ["spanmem"]
    rounds = [[_side(package, work) for package in packages] for _ in range(processes)]
    ours, *theirs = (statistics.median(s for s, _ in side) for side in zip(*rounds, strict=True))
    if not theirs:
        return Result(ours, "dask-cuda is not installed", None)
    agree(*(answer for _, answer in rounds[0]))
    return Result(ours, str(_peer()), theirs[0])


CASES = {
    "dask-spill": partial(compare, "spill"),
    "dask-no-spill": partial(compare, "no_spill", 3),
    "dask-small-tasks": partial(compare, "small_tasks", 3),
    "dask-start": partial(compare, "start", 5),
    "spill-store": partial(compare, "store"),
}
