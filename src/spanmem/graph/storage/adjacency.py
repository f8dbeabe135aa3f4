"""The in-edges of one edge type, in compressed sparse row (CSR) form."""

from dataclasses import dataclass

from spanmem.store.tensor import DistTensor

EdgeType = tuple[str, str, str]
"""The sources' type, the relation's name and the targets' type."""

TENSOR_ROLES = "offsets", "neighbours", "edge_ids", "weights", "times"
"""The names of an `Adjacency`'s tensors, which checkpoints use too."""


@dataclass(frozen=True, eq=False)
class Adjacency:
    """The tensors of one edge type. All have one dimension, and all but ``offsets`` are by edge.

    An edge's index in those tensors is its *position*, which is not the same as its id.
    """

    offsets: DistTensor
    """int64. Target v's edges are at the positions from ``offsets[v]`` to ``offsets[v + 1]``."""
    neighbours: DistTensor
    """int32 or int64. Each edge's source."""
    num_sources: int
    edge_ids: DistTensor | None = None
    """int32 or int64. Without this, an edge's id is its position."""
    weights: DistTensor | None = None
    """float32 or float64."""
    times: DistTensor | None = None
    """int64 or float64."""
    aligned: bool = True
    """Whether the rank that holds ``offsets[v]`` holds all of v's edges in every tensor."""
    time_unit: str | None = None
    """What ``times`` count, by NumPy's name, if they were given as dates or timestamps."""

    @property
    def num_targets(self) -> int:
        return len(self.offsets) - 1

    @property
    def tensors_by_role(self) -> dict[str, DistTensor]:
        """The tensors that it has, by their names in `TENSOR_ROLES`."""
        tensors = {role: getattr(self, role) for role in TENSOR_ROLES}
        return {role: tensor for role, tensor in tensors.items() if tensor is not None}

    @property
    def tensors(self) -> list[DistTensor]:
        return list(self.tensors_by_role.values())
