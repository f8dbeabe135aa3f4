"""The in-edges of one type, as the sampler reads them."""

from dataclasses import dataclass

from spanmem.store.tensor import DistTensor

EdgeType = tuple[str, str, str]
"""The sources' type, the relation's name and the targets' type."""


@dataclass(frozen=True, eq=False)
class Adjacency:
    """Target v's edges are at the places from ``offsets[v]`` to ``offsets[v + 1]``.

    All tensors have one dimension. ``offsets`` is int64, and the others have an item for each
    place: ``neighbours`` its source, one of ``sources``, and ``edge_ids`` its edge's id (by default
    the place), both int32 or int64; ``weights`` float32 or float64; ``times`` int64 or float64.

    If ``aligned``, the rank that holds ``offsets[v]`` holds all of v's places in every tensor.
    """

    offsets: DistTensor
    neighbours: DistTensor
    sources: int
    edge_ids: DistTensor | None = None
    weights: DistTensor | None = None
    times: DistTensor | None = None
    aligned: bool = True
    time_unit: str | None = None
    """What ``times`` count, by NumPy's name, if they were given as dates or timestamps."""

    @property
    def targets(self) -> int:
        return len(self.offsets) - 1

    @property
    def tensors(self) -> list[DistTensor]:
        every = self.offsets, self.neighbours, self.edge_ids, self.weights, self.times
        return [tensor for tensor in every if tensor is not None]
