"""Decides which targets, and so which edges, each rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.store.kernels.dtypes import INT64, DType
from spanmem.store.tensor import DistTensor


class TargetRange(NamedTuple):
    """A target, whose edges are at the positions from ``start`` to ``stop``."""

    target: int
    start: int
    stop: int


def even_split_positions(num_edges: int, ranks: int) -> list[int]:
    """Return where the ranks after the first would begin, if a target's edges could be split."""
    return [num_edges * rank // ranks for rank in range(1, ranks)] if num_edges else []


@dataclass(frozen=True)
class EdgePartition:
    """The ranks' shares of a CSR graph: consecutive targets, each with all its edges."""

    offset_bounds: list[int]
    """Rank r has the offsets from ``offset_bounds[r]`` to ``offset_bounds[r + 1]``."""
    edge_bounds: list[int]
    """Rank r has the edges from position ``edge_bounds[r]`` to ``edge_bounds[r + 1]``."""

    @classmethod
    def balanced(
        cls, num_targets: int, num_edges: int, ranks: int, at_splits: Sequence[TargetRange]
    ) -> Self:
        """Give the ranks about as many edges each, or with no edges as many targets.

        ``at_splits`` has the target at each of the `even_split_positions`. Each split moves to the
        nearer end of that target's edges.
        """
        offset_bounds, edge_bounds = [0], [0]
        for position, split in zip(even_split_positions(num_edges, ranks), at_splits, strict=True):
            if position - split.start <= split.stop - position:
                offset_bounds.append(split.target)
                edge_bounds.append(split.start)
            else:
                offset_bounds.append(split.target + 1)
                edge_bounds.append(split.stop)
        if not num_edges:
            offset_bounds = [num_targets * rank // ranks for rank in range(ranks)]
            edge_bounds = [0] * ranks
        return cls([*offset_bounds, num_targets + 1], [*edge_bounds, num_edges])

    def new_offsets(self, options: GraphTensorOptions) -> DistTensor:
        """Make a tensor for the offsets. All ranks call this together."""
        return _new_tensor(self.offset_bounds, INT64, options)

    def new_edge_tensor(self, dtype: DType, options: GraphTensorOptions) -> DistTensor:
        """Make a tensor with an item for each edge. All ranks call this together."""
        return _new_tensor(self.edge_bounds, dtype, options)


def _new_tensor(bounds: list[int], dtype: DType, options: GraphTensorOptions) -> DistTensor:
    counts = [stop - start for start, stop in pairwise(bounds)]
    return options.new_tensor(bounds[-1], dtype, partition=counts)
