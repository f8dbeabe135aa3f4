"""Appends to some nodes those of others that are new."""

from typing import Any

import numpy as np

from spanmem.graph.sampling.direct.workspace import readable
from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.launches import SamplerLaunch, for_each
from spanmem.graph.sampling.kernels.output import words_like
from spanmem.graph.sampling.kernels.structs import (
    MOST_BLOCKS,
    DrawnEdges,
    HopScratch,
    NodeTable,
    OutputSegment,
    SampleFault,
    SeedArray,
    SeedOutputs,
)
from spanmem.runtime.scalars import read_words, upload_words
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.scratch import ScratchSpace

ANY_ID = (1 << 63) - 1


def appended(
    outer: ScratchSpace, known: InputArray, more: InputArray, span: int = ANY_ID
) -> tuple[Any, Any]:
    """All the nodes, and the place among them of each of ``more``. Ids are below ``span``."""
    launches.check_size(most := known.size + more.size)
    slots, keyed = launches.table_slots(most, span, False)
    with outer.inner() as step:
        cleared = 8 * (len(SampleFault) + 4) + 8 * slots * keyed + 4 * slots
        step.expect(cleared + 8 * most + 4 * more.size + 8 * MOST_BLOCKS + 1024)
        step.fill(faults := step.take(cleared), cleared, 0xFF)
        before, count, after, seed, keys = (faults + 8 * (len(SampleFault) + k) for k in range(5))
        nodes = NodeTable(
            step.take(8 * most), 0, keys + 8 * slots * keyed, keys * keyed, slots, span
        )
        drawn = DrawnEdges(count, more.size, step.take(4 * more.size), before=before, after=after)
        scratch = HopScratch(faults, step.take(8 * MOST_BLOCKS))
        if known.size:
            given = SeedArray(*readable(step, known))
            for_each("plant", known.size, given, nodes, SeedOutputs(faults, before, seed)).run(step)
        if more.size:
            for_each(
                "enter", more.size, SeedArray(*readable(step, more)), nodes, drawn, scratch
            ).run(step)
            for launch in launches.numbering(step, nodes, drawn, scratch):
                launch.run(step)
        cells = read_words(step, faults, len(SampleFault) + 3)
        for fault, ids in (SampleFault.SEED, known), (SampleFault.NEIGHBOUR, more):
            if cells[fault] >= 0:
                found = ids.value[cells[fault]].item()
                raise IndexError(f"node ids must be from 0 to {span - 1:,}, not {found:,}")
        total = cells[-1] if more.size else known.size
        pieces = [OutputSegment(after if more.size else before, nodes.ids, 8)]
        table = upload_words(step, [*pieces, OutputSegment(count, drawn.slots, 4, nodes.marks)])

        def write(out: int) -> None:
            SamplerLaunch("hand_over", launches.blocks_for(most), (2, table, out)).run(step)

        words = words_like(step, known, total + more.size, write)
    return words[:total], words[total:]


def operand(step: ScratchSpace, values: Any) -> InputArray:
    return InputArray(values.astype(np.int64, copy=False), step.gpu, "ids")
