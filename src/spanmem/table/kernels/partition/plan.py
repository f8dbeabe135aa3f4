"""What the partition shares between the devices: where rows go, and how the output is arranged."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spanmem.memory.block import ALIGNMENT
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout

MAX_SLOTS = 1024  # as in tile.cuh


@dataclass(frozen=True, eq=False)
class PartitionRoute:
    """A PartitionRoute sends each of ``partitions`` hash partitions to one of ``slots`` outputs.

    Partition p goes to slot ``lookup[p]``, or with no lookup to slot ``(p - first) // step``.
    A ``seed`` starts the hash, to cut up rows that share a partition. With 0 partitions nothing is
    hashed: the one key is an int32 that names the slot.
    """

    partitions: int
    slots: int
    first: int = 0
    step: int = 1
    lookup: NDArray[np.uint16] | None = None
    seed: int = 0


def piece_bounds(layout: PhysicalLayout, counts: Ints, widths: Ints) -> Ints:
    """Return where each slot's piece starts, and where the last ends. Empty ones take no room."""
    _, sizes = layout.pack(counts, widths)
    has_rows = counts[:, 0] > 0
    sizes = np.maximum(sizes, 1) * has_rows
    aligned = (sizes + (ALIGNMENT - 1)) & -ALIGNMENT
    return np.concatenate(([0], aligned.cumsum()))


def max_output_bytes(layout: PhysicalLayout, counts: Ints, widths: Ints, slots: int) -> int:
    """Return an upper bound on the last of `piece_bounds`, from the input's level counts alone."""
    piece_padding = ALIGNMENT + (BUFFER_ALIGNMENT + 8) * int(np.count_nonzero(widths))
    max_pieces = min(slots, int(counts[0]))
    return int(layout.sizes(counts, widths).sum()) + max_pieces * piece_padding
