"""Gathers, key lookups and Adam on the stores, beside WholeGraph at the best of its settings."""

import functools
import sys
from functools import partial
from typing import Any

import numpy as np

import spanmem as sm
from benchmarks.measure import Absent, Result, installed
from benchmarks.wholegraph_child import theirs

_ADAM_TOLERANCE = 1e-4  # a hundredth of one step
# Its gather runs 1,568 blocks by default. Tried too: as many as an H100 holds at once, and for
# host memory, where the bus is the limit, far fewer.
_GATHER_SMS = {"cuda": 264, "cpu": 32}


def _side() -> Any:
    if not installed("torch"):
        raise Absent("torch")
    from benchmarks import store_side

    return store_side


@functools.cache
def _ours(job: str, **options: Any) -> tuple[float, list[Any]]:
    return _side().alone(getattr(_side(), job), **options)


def _beside(ours: tuple[float, list[Any]], variants: list[Any], tolerance: float = 0) -> Result:
    """Against the fastest variant that gives our answer."""
    if not installed("pylibwholegraph"):
        return Result(ours[0], "WholeGraph is not installed", None)
    found = [measurement for variant in variants for measurement in variant()]
    if not found:
        return Result(ours[0], "WholeGraph failed", None)
    for seconds, setting, answer in sorted(found):
        gap = np.abs(np.subtract(answer, ours[1], dtype=float if tolerance else object)).max()
        if gap <= tolerance:
            return Result(ours[0], f"WholeGraph {setting}", seconds)
        print(f"WholeGraph {setting}: the answers differ by {gap}", file=sys.stderr)
    raise AssertionError("the answers differ from WholeGraph's at each of its settings")


def _our_gather(
    width: int = 128, layout: str = "continuous", location: str = "cuda", check: bool = False
) -> tuple[float, list[Any]]:
    return _ours("gather", width=width, layout=layout, location=location, check=check)


def gather(
    width: int = 128, layout: str = "continuous", location: str = "cuda", check: bool = False
) -> Result:
    table, sms = {"width": width, "location": location}, _GATHER_SMS[location]
    # In host memory, its chunked layout is its continuous one.
    layouts = [layout, "chunked"] if (layout, location) == ("continuous", "cuda") else [layout]
    variants = [partial(theirs, each, "tensor", layout=each, **table) for each in layouts]
    name = f"{layout}, gather_sms={sms}"
    variants.append(partial(theirs, name, "embedding", layout=layout, sms=sms, **table))
    return _beside(_our_gather(width, layout, location, check), variants)


def cached() -> Result:
    caches = {"all_devices cache": False, "local_device cache": True}
    variants = [partial(theirs, name, "cached", local=local) for name, local in caches.items()]
    return _beside(_ours("cached"), variants)


def adam(zipf: bool) -> Result:
    layouts = "continuous", "chunked"
    variants = [partial(theirs, each, "adam", layout=each, zipf=zipf) for each in layouts]
    return _beside(_ours("adam", zipf=zipf), variants, _ADAM_TOLERANCE)


def two_ranks() -> Result:
    seconds, _ = sm.run(_side().shared_gather, ranks=2, device="cuda")[0]
    return Result(seconds, "our gather-distributed", _our_gather(layout="distributed")[0])


CASES = {
    "gather-32": partial(gather, 32),
    "gather-128": gather,
    "gather-32-checked": partial(gather, 32, check=True),
    "gather-128-checked": partial(gather, check=True),
    "gather-distributed": partial(gather, layout="distributed"),
    "gather-distributed-2": two_ranks,
    "gather-host": partial(gather, location="cpu"),
    "gather-cached": cached,
    "adam-step": partial(adam, zipf=False),
    "adam-step-zipf": partial(adam, zipf=True),
    "kv-get": lambda: Result(_ours("kv_get")[0], "our gather-128", _our_gather()[0]),
}
