"""Neighbour sampling and an epoch of GraphSAGE, beside WholeGraph in the faster of its layouts."""

import functools
import math
import sys
from functools import partial
from typing import Any

from benchmarks.measure import Absent, Result, installed
from benchmarks.wholegraph_child import theirs

# The parts of an answer, and by what share the two sides may differ in each.
_SAMPLE = {"first-hop edges": 0, "nodes": 0.02, "edges": 0.02}
_EPOCH = {"nodes": 0.02, "edges": 0.02, "first loss": 0.1, "last loss": 0.1}
# PyG's convention draws a node's neighbours once, and the peer's again at every hop.
_LOADERS_EPOCH = {"nodes": 0.25, "edges": 0.25, "first loss": 0.25, "last loss": 0.25}


@functools.cache
def _ours(job: str, needs: str) -> dict[Any, tuple[float, list[float]]]:
    if not installed(needs):
        raise Absent(needs)
    from benchmarks import graph_side, store_side

    return store_side.alone(getattr(graph_side, job))


def _beside(
    ours: tuple[float, list[float]], parts: dict[str, float], job: str, **options: Any
) -> Result:
    if not installed("pylibwholegraph"):
        return Result(ours[0], "WholeGraph is not installed", None)
    layouts = "continuous", "chunked"
    found = [each for name in layouts for each in theirs(name, job, layout=name, **options)]
    if not found:
        return Result(ours[0], "WholeGraph failed", None)
    seconds, setting, answer = min(found)
    for (part, share), mine, other in zip(parts.items(), ours[1], answer, strict=True):
        line = f"{job}, mean {part}: {mine:.6g}, and WholeGraph's {other:.6g}"
        if not math.isclose(mine, other, rel_tol=share):
            raise AssertionError(f"the answers differ in {line}")
        print(line, file=sys.stderr)
    return Result(ours[0], f"WholeGraph {setting}", seconds)


def sample(batch: int, option: str = "") -> Result:
    """The peer's multilayer sampler gives no edge ids."""
    ours = _ours("sample", "torch")[batch, option]
    return _beside(ours, _SAMPLE, "sample", batch=batch, weighted=option == "weighted")


def train(feed: str, parts: dict[str, float]) -> Result:
    return _beside(_ours("train", "torch_geometric")[feed], parts, "train")


CASES = {
    "sample-1024": partial(sample, 1024),
    "sample-8192": partial(sample, 8192),
    "sample-1024-edge-ids": partial(sample, 1024, "edge_ids"),
    "sample-8192-edge-ids": partial(sample, 8192, "edge_ids"),
    "sample-1024-weighted": partial(sample, 1024, "weighted"),
    "sample-8192-weighted": partial(sample, 8192, "weighted"),
    "train-epoch": partial(train, "loader", _LOADERS_EPOCH),
    "train-epoch-blocks": partial(train, "blocks", _EPOCH),
}
