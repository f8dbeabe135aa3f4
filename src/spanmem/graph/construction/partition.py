"""Which targets, and so which edges, each rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from spanmem.store.kernels.dtypes import INT64, DType
from spanmem.store.tensor import DistTensor


class TargetRange(NamedTuple):
    """A target's edges are at the places from ``start`` to ``stop``."""

    target: int
    start: int
    stop: int


def even_places(edges: int, ranks: int) -> list[int]:
    """Where the ranks after the first would begin if a target's edges could be parted."""
    return [edges * rank // ranks for rank in range(1, ranks)] if edges else []


@dataclass(frozen=True)
class EdgePartition:
    """Rank r has the offsets from ``nodes[r]`` and the edges from ``places[r]``, up to the next."""

    nodes: list[int]
    places: list[int]

    @classmethod
    def around(
        cls, targets: int, edges: int, ranks: int, runs: Sequence[TargetRange]
    ) -> "EdgePartition":
        """``runs`` has the one at each of the `even_places`."""
        inner = [
            (target, start) if place - start <= stop - place else (target + 1, stop)
            for place, (target, start, stop) in zip(even_places(edges, ranks), runs, strict=True)
        ] or [(targets * rank // ranks, 0) for rank in range(1, ranks)]
        nodes, places = zip((0, 0), *inner, (targets + 1, edges), strict=True)
        return cls(list(nodes), list(places))

    def for_offsets(self, options: dict[str, Any]) -> DistTensor:
        return _cut_at(self.nodes, INT64, options)

    def for_edges(self, dtype: DType, options: dict[str, Any]) -> DistTensor:
        return _cut_at(self.places, dtype, options)


def _cut_at(bounds: list[int], dtype: DType, options: dict[str, Any]) -> DistTensor:
    counts = [stop - start for start, stop in pairwise(bounds)]
    return DistTensor(bounds[-1], dtype, partition=counts, **options)
