"""The options of a sample that decide which kernels run."""

import struct
from typing import NamedTuple

from spanmem.graph.sampling.kernels.structs import DrawRule
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.store.tensor import DistTensor

Stage = tuple[int, int]
"""One hop on one edge type, as the numbers of both."""


class SamplePlan(NamedTuple):
    """A call's checked options, without its seeds. Calls with equal plans share a workspace."""

    fanouts: tuple[tuple[int, ...], ...]
    """The fanouts by hop, and then by edge type."""
    blocks: bool
    """Whether each hop draws for all nodes so far, rather than for those that the last added."""
    weighted: bool
    replace: bool
    timed: bool
    """Whether the seeds have times."""
    float_seed_times: bool
    last: bool
    """Whether ``temporal_strategy`` is "last"."""
    disjoint: bool
    edge_ids: bool
    strict_time: bool
    time_window: int | float
    excluding: tuple[int, ...]
    """The numbers of the edge types for which links to exclude were given."""

    def weights_and_times(self, edges: Adjacency) -> tuple[DistTensor | None, DistTensor | None]:
        """Return the weights and the times to draw these edges by, each None if there are none."""
        return edges.weights if self.weighted else None, edges.times if self.timed else None

    def rule(self, stage: Stage, edges: Adjacency) -> DrawRule:
        """Return the kernels' rule for a stage, whose edge type has these ``edges``."""
        hop, edge_type = stage
        last = self.last and edges.times is not None
        int_window, float_window = _window_words(self.time_window)
        return DrawRule(
            fanout=self.fanouts[hop][edge_type],
            salt=hop << 32 | edge_type,
            replace=int(self.replace and not last),
            last=int(last),
            float_seed_times=int(self.float_seed_times),
            strict=int(self.strict_time),
            int_window=int_window,
            float_window=float_window,
        )

    def edge_groups(self, edge_type_count: int) -> list[list[Stage]]:
        """Return the stages of each ``edge_index`` of the result, in the order of the output."""
        hops = range(len(self.fanouts))
        edge_types = range(edge_type_count)
        if self.blocks:
            return [[(hop, edge_type)] for hop in hops for edge_type in edge_types]
        return [[(hop, edge_type) for hop in hops] for edge_type in edge_types]


def _window_words(window: int | float) -> tuple[int, int]:
    """Return the bits of a `DrawRule`'s two windows. Any two int64 times differ by a uint64."""
    whole = int(min(window, (1 << 64) - 1))
    return struct.unpack("qq", struct.pack("Qd", whole, window))
