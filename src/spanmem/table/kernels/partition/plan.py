"""What both twins of the partition share: where rows go, and how the result is laid out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spanmem.memory.block import ALIGNMENT
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout

MAX_SLOTS = 1024


@dataclass(frozen=True, eq=False)
class PartitionRoute:
    """Sends each of ``partitions`` hash partitions to one of ``slots`` outputs.

    Partition p goes to ``lookup[p]``, or with no lookup to ``(p - first) // step``. A ``seed``
    starts the hash, to cut up rows that share a partition. With 0 partitions nothing is hashed: the
    one key is an int32 that names the slot.
    """

    partitions: int
    slots: int
    first: int = 0
    step: int = 1
    lookup: NDArray[np.uint16] | None = None
    seed: int = 0


@dataclass(frozen=True)
class LevelPlan:
    """A level whose items are given slots, with its strips of values and of offsets.

    ``parent`` is the strip of offsets that opens it, or -1. A level with no offsets needs no slots:
    it is in ``leaves``, as the strips under a strip of offsets, and moves in runs.
    """

    number: int
    parent: int
    values: list[int]
    lists: list[int]
    leaves: dict[int, list[int]]


def levels_of(form: PhysicalLayout, widths: Ints) -> list[LevelPlan]:
    """Parents come before their children."""
    values: list[list[int]] = [[] for _ in range(form.level_count)]
    lists: list[list[int]] = [[] for _ in range(form.level_count)]
    parents, opens = {0: -1}, form.child_levels.tolist()
    for strip, (level, width) in enumerate(zip(form.levels.tolist(), widths.tolist(), strict=True)):
        if opens[strip]:
            lists[level].append(strip)
            parents[opens[strip]] = strip
        elif width:
            values[level].append(strip)
    return [
        LevelPlan(n, parents[n], values[n], lists[n], leaves)
        for n in range(form.level_count)
        if n == 0 or lists[n]
        for leaves in [{s: [] if lists[opens[s]] else values[opens[s]] for s in lists[n]}]
    ]


def piece_bounds(form: PhysicalLayout, counts: Ints, widths: Ints) -> Ints:
    """Where each slot's piece starts, and where the last ends. An empty piece takes no room."""
    sizes = np.maximum(form.pack(counts, widths)[1], 1) * (counts[:, 0] > 0)
    return np.concatenate(([0], ((sizes + (ALIGNMENT - 1)) & -ALIGNMENT).cumsum()))


def max_output_bytes(form: PhysicalLayout, counts: Ints, widths: Ints, slots: int) -> int:
    """A bound on the last of `piece_bounds`, from the totals alone."""
    padding = ALIGNMENT + (BUFFER_ALIGNMENT + 8) * int(np.count_nonzero(widths))
    return int(form.sizes(counts, widths).sum()) + min(slots, int(counts[0])) * padding
