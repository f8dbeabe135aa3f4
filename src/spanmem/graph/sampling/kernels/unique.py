"""Deduplicates nodes with the sampler's node table, outside a whole sampling program."""

from typing import Any

from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.launches import KERNELS, seed_array
from spanmem.graph.sampling.kernels.output import write_output
from spanmem.graph.sampling.kernels.structs import (
    MAX_BLOCKS,
    THREADS,
    DrawnEdges,
    HopScratch,
    NodeTable,
    OutputSegment,
    SampleFault,
    SeedOutputs,
)
from spanmem.runtime.scalars import read_words, upload_words
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.scratch import ScratchSpace

_NO_BOUND = (1 << 63) - 1

# The cells: a row of faults, and then these.
_NODES_BEFORE, _CANDIDATE_COUNT, _NODES_AFTER, _RNG_SEED, _CELL_COUNT = range(
    len(SampleFault), len(SampleFault) + 5
)


def append_new_nodes(
    outer: ScratchSpace, known: InputArray, candidates: InputArray, id_bound: int = _NO_BOUND
) -> tuple[Any, Any]:
    """Return ``known`` followed by each new candidate once, and each candidate's index in that.

    Both results are int64, of the library of ``known`` and on its device. An id that is not below
    ``id_bound`` raises `IndexError`. This waits for the GPU.
    """
    max_nodes = known.size + candidates.size
    launches.check_size(max_nodes)
    with outer.inner() as scratch:
        cells, nodes = _allocate_table(scratch, max_nodes, candidates.size, id_bound)
        drawn = DrawnEdges(
            size=cells + 8 * _CANDIDATE_COUNT,
            capacity=candidates.size,
            slots=scratch.take(4 * candidates.size),
            nodes_before=cells + 8 * _NODES_BEFORE,
            nodes_after=cells + 8 * _NODES_AFTER,
        )
        hop_scratch = HopScratch(faults=cells, block_sums=scratch.take(8 * MAX_BLOCKS))

        if known.size:
            outputs = SeedOutputs(
                faults=cells, size=drawn.nodes_before, rng_seed=cells + 8 * _RNG_SEED
            )
            seeds = seed_array(scratch, known)
            KERNELS.run(scratch, "load_seeds", known.size, seeds, nodes, outputs)
        if candidates.size:
            sources = seed_array(scratch, candidates)
            KERNELS.run(
                scratch, "insert_sources", candidates.size, sources, nodes, drawn, hop_scratch
            )
            for launch in launches.numbering_launches(scratch, nodes, drawn, hop_scratch):
                launch.run(scratch)

        values = read_words(scratch, cells, _NODES_AFTER + 1)
        for fault, ids in (SampleFault.SEED, known), (SampleFault.NEIGHBOUR, candidates):
            if values[fault] >= 0:
                bad_id = ids.value[values[fault]].item()
                raise IndexError(f"node ids must be from 0 to {id_bound - 1:,}, not {bad_id:,}")

        total = values[_NODES_AFTER] if candidates.size else known.size
        total_cell = drawn.nodes_after if candidates.size else drawn.nodes_before
        segments = [
            OutputSegment(size=total_cell, items=nodes.ids, width=8),
            OutputSegment(size=drawn.size, items=drawn.slots, width=4, marks=nodes.marks),
        ]
        table = upload_words(scratch, segments)

        def write(out: int) -> None:
            grid = launches.blocks_for(max_nodes), 1
            KERNELS.launch(
                scratch, "pack_output", len(segments), table, out, grid=grid, threads=THREADS
            )

        words = write_output(scratch, known, total + candidates.size, write)
    return words[:total], words[total:]


def _allocate_table(
    scratch: ScratchSpace, max_nodes: int, candidate_count: int, id_bound: int
) -> tuple[int, NodeTable]:
    """Return the address of the cells, and an empty table. One fill clears both."""
    num_slots, is_hashed = launches.node_table_size(max_nodes, id_bound, disjoint=False)
    key_bytes = 8 * num_slots if is_hashed else 0
    cleared_bytes = 8 * _CELL_COUNT + key_bytes + 4 * num_slots
    # One allocation serves the caller's arrays too, with some slack for their alignment.
    scratch.preallocate(cleared_bytes + 8 * max_nodes + 4 * candidate_count + 8 * MAX_BLOCKS + 1024)
    cells = scratch.take(cleared_bytes)
    scratch.fill(cells, cleared_bytes, 0xFF)
    keys = cells + 8 * _CELL_COUNT
    nodes = NodeTable(
        ids=scratch.take(8 * max_nodes),
        marks=keys + key_bytes,
        keys=keys if is_hashed else 0,
        num_slots=num_slots,
        id_bound=id_bound,
    )
    return cells, nodes
