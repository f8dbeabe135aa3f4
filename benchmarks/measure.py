"""How cases are timed, and what they give."""

import importlib.util
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


class Absent(Exception):
    """Something that a case needs is not on this machine."""


@dataclass(frozen=True)
class Result:
    """``baseline_s`` is None if the peer is absent, and ``baseline`` then says so."""

    ours_s: float
    baseline: str
    baseline_s: float | None


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_of(repeats: int, measure: Callable[[], float]) -> float:
    """After one run to warm up."""
    return statistics.median([measure() for _ in range(repeats + 1)][1:])


def agree(ours: object, theirs: object) -> None:
    if ours != theirs:
        raise AssertionError(f"the answers differ: {ours} against {theirs}")


def device_seconds(action: Callable[[], object]) -> float:
    """Wall time from an idle GPU to an idle GPU."""
    import cupy

    cupy.cuda.runtime.deviceSynchronize()
    results = []  # kept until the clock has stopped
    return seconds(lambda: (results.append(action()), cupy.cuda.runtime.deviceSynchronize()))


def device_copy_seconds(nbytes: int) -> float:
    import cupy

    source = cupy.random.default_rng(0).random(nbytes // 8)
    target = cupy.empty_like(source)
    copy = target.data.copy_from_device_async
    taken = median_of(11, lambda: device_seconds(lambda: copy(source.data, source.nbytes)))
    source = target = copy = None
    cupy.get_default_memory_pool().free_all_blocks()
    return taken
