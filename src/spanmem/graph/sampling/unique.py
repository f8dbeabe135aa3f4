"""Appends to some nodes those of others that are new."""

from typing import Any

import numpy as np

from spanmem.graph.sampling import launches
from spanmem.graph.sampling.launches import Launch, for_each
from spanmem.graph.sampling.outcome import words_like
from spanmem.graph.sampling.structs import (
    MOST_BLOCKS,
    Bed,
    Drawn,
    Fault,
    Nodes,
    Piece,
    Scratch,
    Seeds,
)
from spanmem.graph.sampling.workspace import readable
from spanmem.store.operands import Operand
from spanmem.store.step import Step
from spanmem.table.twins import fetch, upload

ANY_ID = (1 << 63) - 1


def appended(outer: Step, known: Operand, more: Operand, span: int = ANY_ID) -> tuple[Any, Any]:
    """All the nodes, and the place among them of each of ``more``. Ids are below ``span``."""
    launches.check_size(most := known.size + more.size)
    slots, keyed = launches.table_slots(most, span, False)
    with outer.inner() as step:
        cleared = 8 * (len(Fault) + 4) + 8 * slots * keyed + 4 * slots
        step.expect(cleared + 8 * most + 4 * more.size + 8 * MOST_BLOCKS + 1024)
        step.fill(faults := step.take(cleared), cleared, 0xFF)
        before, count, after, seed, keys = (faults + 8 * (len(Fault) + k) for k in range(5))
        nodes = Nodes(step.take(8 * most), 0, keys + 8 * slots * keyed, keys * keyed, slots, span)
        drawn = Drawn(count, more.size, step.take(4 * more.size), before=before, after=after)
        scratch = Scratch(faults, step.take(8 * MOST_BLOCKS))
        if known.size:
            given = Seeds(*readable(step, known))
            for_each("plant", known.size, given, nodes, Bed(faults, before, seed)).run(step)
        if more.size:
            for_each("enter", more.size, Seeds(*readable(step, more)), nodes, drawn, scratch).run(
                step
            )
            for launch in launches.numbering(step, nodes, drawn, scratch):
                launch.run(step)
        cells = fetch(step, faults, len(Fault) + 3)
        for fault, ids in (Fault.SEED, known), (Fault.NEIGHBOUR, more):
            if cells[fault] >= 0:
                found = ids.value[cells[fault]].item()
                raise IndexError(f"node ids must be from 0 to {span - 1:,}, not {found:,}")
        total = cells[-1] if more.size else known.size
        pieces = [Piece(after if more.size else before, nodes.ids, 8)]
        table = upload(step, [*pieces, Piece(count, drawn.slots, 4, nodes.marks)])

        def write(out: int) -> None:
            Launch("hand_over", launches.blocks_for(most), (2, table, out)).run(step)

        words = words_like(step, known, total + more.size, write)
    return words[:total], words[total:]


def operand(step: Step, values: Any) -> Operand:
    return Operand(values.astype(np.int64, copy=False), step.gpu, "ids")
