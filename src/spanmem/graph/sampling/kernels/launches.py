"""Chooses the kernels of a hop, and the sizes of their grids and tables."""

from typing import Any, NamedTuple

from spanmem.device.kernels.module import KernelModule
from spanmem.graph.sampling.kernels.structs import (
    MAX_BLOCKS,
    MAX_ITEMS,
    THREADS,
    DrawnEdges,
    Hop,
    HopScratch,
    NodeTable,
    SeedArray,
)
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.scratch import ScratchSpace

KERNELS = KernelModule(__file__)

_MAX_DENSE_SLOTS_PER_NODE = 8
_MAX_TOP_K_FANOUT = 32  # top_k.cuh keeps one edge in each lane of a warp
_TARGETS_PER_BLOCK = 8


class SamplerLaunch(NamedTuple):
    """A kernel call that is kept, to be run later or recorded in a CUDA graph."""

    name: str
    blocks: int
    arguments: tuple[Any, ...]

    def run(self, scratch: ScratchSpace) -> None:
        KERNELS.launch(scratch, self.name, *self.arguments, grid=(self.blocks, 1), threads=THREADS)


def blocks_for(items: int, items_per_block: int = THREADS) -> int:
    """Return the grid size for a kernel whose blocks share out any number of items."""
    return max(min(-(-items // items_per_block), MAX_BLOCKS), 1)


def count_launch(hop: Hop, max_targets: int) -> SamplerLaunch:
    """Return the launch that counts how many edges each target gets."""
    name = f"count_{_full_scan_variant(hop)}" if hop.needs_full_scan else "count_uniform"
    return SamplerLaunch(name, blocks_for(max_targets, _TARGETS_PER_BLOCK), (hop,))


def draw_launch(hop: Hop, max_targets: int) -> SamplerLaunch:
    """Return the launch that draws the edges. It follows `count_launch`, with the same grid."""
    if not hop.needs_full_scan:
        name = "draw_uniform"
    elif 0 < hop.rule.fanout <= _MAX_TOP_K_FANOUT and not hop.rule.replace:
        name = f"draw_few_{_full_scan_variant(hop)}"
    else:
        name = "draw_full_scan"
    return SamplerLaunch(name, blocks_for(max_targets, _TARGETS_PER_BLOCK), (hop,))


def _full_scan_variant(hop: Hop) -> str:
    """Name the cheapest compilation of the full-scan kernels that has this hop's filters."""
    if hop.excluded:
        return "excluding"
    return "timed" if hop.edges.times.rows.stride else "weighted"


def numbering_launches(
    scratch: ScratchSpace, nodes: NodeTable, drawn: DrawnEdges, hop_scratch: HopScratch
) -> list[SamplerLaunch]:
    """Return the launches that append a hop's new sources to ``nodes``.

    A CPU needs none, since its kernels number each node when they meet it.
    """
    if not scratch.gpu:
        return []
    blocks = blocks_for(drawn.capacity, 4 * THREADS)
    arguments = nodes, drawn, hop_scratch
    return [
        SamplerLaunch("count_new_nodes", blocks, arguments),
        SamplerLaunch("number_new_nodes", blocks, arguments),
    ]


def node_table_size(max_nodes: int, id_bound: int, disjoint: bool) -> tuple[int, bool]:
    """Return the number of slots of a `NodeTable`, and whether it is a hash table.

    A dense table is used only if it is small beside the sample, since every call clears it.
    """
    if not disjoint and id_bound <= min(_MAX_DENSE_SLOTS_PER_NODE * max_nodes, MAX_ITEMS):
        return max(id_bound, 1), False
    return 2 * max_nodes + 1, True


def seed_array(
    scratch: ScratchSpace, ids: InputArray, times: int = 0, first: int = 0, rng_seed: int = 0
) -> SeedArray:
    """Describe a caller's ids to the kernels, which read int32 and int64 where they lie.

    Ids of other types, or on the host, are copied to memory that lasts as long as ``scratch``.
    """
    count = ids.shape[0]
    width = ids.dtype.itemsize
    if ids.dtype.kind != "i" or width < 4:
        address = ids.ids(scratch, 0, count)
        width = 8
    elif ids.on_device:
        address = ids.address
    else:
        address = ids.part(scratch, 0, count, width).origin
    return SeedArray(ids=address, width=width, times=times, first=first, rng_seed=rng_seed)


def check_size(count: int) -> None:
    """Raise if kernels cannot number so many edges or nodes."""
    if count > MAX_ITEMS:
        raise ValueError(
            f"this sample would have {count:,} edges or nodes, and may have {MAX_ITEMS:,}; use "
            "fewer seeds or smaller fanouts"
        )
