"""Runs of rows whose strips lie one after another, plain or compressed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spanmem.device.forks import cached_property
from spanmem.memory.buffer import Buffer
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout

PLAIN = 64
"""In place of the bits of a strip that is stored as it is."""
SEGMENT_VALUES = 16384
SEGMENT_HEADER_BYTES = 16
_SLACK_BYTES = 8  # so that a whole word can be read at the last value


@dataclass(frozen=True, eq=False)
class PackedPieces:
    """Arrays have an entry for each level or strip, in a row for each piece or in one for all.

    With no ``bits`` they are packed as `PhysicalLayout.pack` says. Otherwise a strip that is not `PLAIN`
    stores each value less its ``bases``, in that many bits, lowest first. Offsets are stored as the
    lengths between them, and each `SEGMENT_VALUES` of those follows a header with its first offset.
    """

    physical_layout: PhysicalLayout
    buffers: Sequence[Buffer]
    starts: Ints
    counts: Ints
    widths: Ints
    bits: Ints | None = None
    bases: Ints | None = None

    @cached_property
    def values(self) -> Ints:
        """How many each strip holds."""
        found: Ints = (
            self.counts[:, self.physical_layout.levels] + self.physical_layout.is_offsets
        ) * (self.widths > 0)
        return found

    @cached_property
    def offsets_and_sizes(self) -> tuple[Ints, Ints]:
        """Where each strip starts in its piece, and the bytes of each piece."""
        if self.bits is None:
            return self.physical_layout.pack(self.counts, self.widths)
        values = self.values
        headers = -(-values // SEGMENT_VALUES) * (
            SEGMENT_HEADER_BYTES * self.physical_layout.is_offsets
        )
        coded = (values * self.bits + 7) // 8 + headers + _SLACK_BYTES * (values > 0)
        sizes = np.where(self.bits == PLAIN, values * self.widths, coded)
        sizes = (sizes + (BUFFER_ALIGNMENT - 1)) & -BUFFER_ALIGNMENT
        return sizes.cumsum(-1) - sizes, sizes.sum(-1)
