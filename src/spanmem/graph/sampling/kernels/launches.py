"""Runs the kernels, or their twins."""

from typing import Any, NamedTuple

from spanmem.device.kernels.module import KernelModule
from spanmem.graph.sampling.kernels.structs import (
    MOST_BLOCKS,
    MOST_ITEMS,
    THREADS,
    DrawnEdges,
    Hop,
    HopScratch,
    NodeTable,
)
from spanmem.store.kernels.scratch import ScratchSpace

KERNELS = KernelModule(__file__)
_DENSE_WASTE, _MOST_LEADERS = 8, 32


class SamplerLaunch(NamedTuple):
    name: str
    blocks: int
    arguments: tuple[Any, ...]

    def run(self, step: ScratchSpace) -> None:
        KERNELS.launch(step, self.name, *self.arguments, grid=(self.blocks, 1), threads=THREADS)


def blocks_for(items: int, each: int = THREADS) -> int:
    return max(min(-(-items // each), MOST_BLOCKS), 1)


def for_each(name: str, count: int, *arguments: Any) -> SamplerLaunch:
    """A thread an item."""
    return SamplerLaunch(name, -(-count // THREADS), (count, *arguments))


def drawing(hop: Hop, targets: int) -> list[SamplerLaunch]:
    """Measure, then draw, for at most so many targets."""
    names = "measure", "draw"
    if hop.scans:
        few = 0 < hop.rule.fanout <= _MOST_LEADERS and not hop.rule.replace
        variant = "timed" if hop.edges.times.rows.stride else "weighted"
        if hop.excluded:
            variant = "excluding"
        names = f"measure_{variant}", f"draw_few_{variant}" if few else "draw_scanned"
    return [SamplerLaunch(name, blocks_for(targets, 8), (hop,)) for name in names]


def numbering(
    step: ScratchSpace, nodes: NodeTable, drawn: DrawnEdges, scratch: HopScratch
) -> list[SamplerLaunch]:
    """A CPU has done this along the way."""
    names, blocks = ("tally", "number") if step.gpu else (), blocks_for(drawn.capacity, 4 * THREADS)
    return [SamplerLaunch(name, blocks, (nodes, drawn, scratch)) for name in names]


def table_slots(most: int, span: int, disjoint: bool) -> tuple[int, bool]:
    """For a table of up to ``most`` nodes, and whether it needs keys. Either way it is cleared in
    a time that follows the sample's size.
    """
    if not disjoint and span <= min(_DENSE_WASTE * most, MOST_ITEMS):
        return max(span, 1), False
    return 2 * most + 1, True


def check_size(count: int) -> None:
    if count > MOST_ITEMS:
        raise ValueError(
            f"this sample would have {count:,} edges or nodes, and may have {MOST_ITEMS:,}; use "
            "fewer seeds or smaller fanouts"
        )
