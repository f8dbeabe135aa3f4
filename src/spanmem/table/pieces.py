"""Pieces: runs of rows whose column buffers lie one after another, plain or compressed.

The partition writes pieces, a shuffle sends and spills them, and `concat_pieces` reads them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spanmem.device.forks import cached_property
from spanmem.memory.buffer import Buffer
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout

PLAIN = 64
"""Stands in `PackedPieces.bits` for a column buffer that is not compressed."""
SEGMENT_VALUES = 16384
"""The number of values that are compressed as a unit, by one CUDA block or one thread."""
SEGMENT_HEADER_BYTES = 16
_SLACK_BYTES = 8  # so that a whole word can be read at the last value


@dataclass(frozen=True, eq=False)
class PackedPieces:
    """PackedPieces describes many pieces of one layout at once.

    Piece i lies in ``buffers[i]`` from byte ``starts[i]`` on. ``counts`` has a row of level counts
    for each piece. ``widths``, ``bits`` and ``bases`` have an entry for each column buffer, in a
    row for each piece or in one row for all.

    With no ``bits``, each piece is arranged as `PhysicalLayout.pack` says. Otherwise a column
    buffer that is not `PLAIN` stores each value less its base, in that many bits, lowest first.
    Offsets are stored as the lengths between them, and each segment of those follows a header with
    its first offset.
    """

    physical_layout: PhysicalLayout
    buffers: Sequence[Buffer]
    starts: Ints
    counts: Ints
    widths: Ints
    bits: Ints | None = None
    bases: Ints | None = None

    def one(self, piece: int) -> "PackedPieces":
        """Describe one piece by itself. Every array must have a row for each piece."""
        own = slice(piece, piece + 1)
        return replace(
            self,
            buffers=self.buffers[own],
            starts=self.starts[own],
            counts=self.counts[own],
            widths=self.widths[own],
            bits=None if self.bits is None else self.bits[own],
            bases=None if self.bases is None else self.bases[own],
        )

    @cached_property
    def values(self) -> Ints:
        """The number of values in each column buffer of each piece."""
        layout = self.physical_layout
        values: Ints = (self.counts[:, layout.levels] + layout.is_offsets) * (self.widths > 0)
        return values

    @cached_property
    def offsets_and_sizes(self) -> tuple[Ints, Ints]:
        """Where each column buffer starts in its piece, and the bytes of each piece."""
        layout = self.physical_layout
        if self.bits is None:
            return layout.pack(self.counts, self.widths)
        values = self.values
        segments = -(-values // SEGMENT_VALUES)
        headers = segments * (SEGMENT_HEADER_BYTES * layout.is_offsets)
        compressed = (values * self.bits + 7) // 8 + headers + _SLACK_BYTES * (values > 0)
        sizes = np.where(self.bits == PLAIN, values * self.widths, compressed)
        sizes = (sizes + (BUFFER_ALIGNMENT - 1)) & -BUFFER_ALIGNMENT
        return sizes.cumsum(-1) - sizes, sizes.sum(-1)
