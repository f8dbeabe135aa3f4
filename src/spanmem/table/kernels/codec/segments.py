"""Cuts column buffers into segments, each of which one CUDA block or one thread works on."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints
from spanmem.table.pieces import SEGMENT_HEADER_BYTES, SEGMENT_VALUES, PackedPieces

Flags = NDArray[np.bool_]

_KERNELS = KernelModule(__file__)
_BLOCKS_TO_FILL_THE_BUS = 256
# The words of a Segment in kernels.cu.
PLAIN, CODED, COUNT, WIDTH, IS_OFFSETS, BITS, BASE, EXTRA = range(8)
# `measure` has no frame yet, and returns its results in the frame's two words.
GREATEST_WORD, LEAST_WORD = BITS, BASE


class CodecSegments:
    """CodecSegments is the table of segments for one call of `measure`, `pack` or `unpack`.

    It takes its memory when it is made. ``selected`` and the methods' arrays have a row for each
    piece, and in it an entry for each column buffer. ``plain`` and ``coded`` are the addresses of
    the values before and after compression.
    """

    def __init__(self, work: Work, pieces: PackedPieces, selected: Flags) -> None:
        self._work = work
        self._pieces = pieces
        # Transposed, so that the segments of one column buffer are neighbours.
        column_buffers, piece_numbers = np.nonzero(selected.T)
        values = pieces.values[piece_numbers, column_buffers]
        counts = -(-values // SEGMENT_VALUES)
        total = int(counts.sum())

        # For each segment: its column buffer, that with its piece, and its number within those.
        self._column_buffer = column_buffers.repeat(counts)
        self._owner = piece_numbers.repeat(counts), self._column_buffer
        self._number = np.arange(total) - (counts.cumsum() - counts).repeat(counts)

        words = work.host_array(8 * total, np.int64) if work.gpu else np.empty(8 * total, np.int64)
        self._table = table = words.reshape(total, 8)
        values_left = values.repeat(counts) - SEGMENT_VALUES * self._number
        table[:, COUNT] = np.minimum(values_left, SEGMENT_VALUES)
        table[:, WIDTH] = np.broadcast_to(pieces.widths, pieces.values.shape)[self._owner]
        table[:, IS_OFFSETS] = pieces.physical_layout.is_offsets[self._column_buffer]

    def measure(
        self, plain: Ints, masks: Ints, max_values: int | None
    ) -> Iterator[tuple[int, int, int]]:
        """Yield each column buffer with its least and greatest value. This waits for the GPU.

        Only the first ``max_values`` of each segment are looked at. The two are the wrong way round
        if all values are null, and span all of int64 if one lies outside it.
        """
        table = self._table
        if not len(table):
            return iter(())
        masks = masks[self._owner]
        table[:, EXTRA] = (masks + SEGMENT_VALUES * self._number) * (masks > 0)
        if max_values:
            np.minimum(table[:, COUNT], max_values, out=table[:, COUNT])
        self._run("measure", plain)
        if self._work.gpu:
            self._work.gpu.record(self._work.stream).synchronize()
        firsts = np.flatnonzero(np.diff(self._column_buffer, prepend=-1))
        least = np.minimum.reduceat(table[:, LEAST_WORD], firsts).tolist()
        greatest = np.maximum.reduceat(table[:, GREATEST_WORD], firsts).tolist()
        return zip(self._column_buffer[firsts].tolist(), least, greatest, strict=True)

    def pack(self, plain: Ints, coded: Ints) -> None:
        """Compress the segments. On a GPU this only queues the kernel."""
        self._set_frames(coded)
        self._run("pack", plain)

    def unpack(self, plain: Ints, coded: Ints, addends: Ints, across_bus: bool) -> None:
        """Decompress the segments, adding ``addends`` to offsets. On a GPU this does not wait."""
        self._set_frames(coded)
        self._table[:, EXTRA] = addends[self._owner]
        self._run("unpack", plain, _BLOCKS_TO_FILL_THE_BUS if across_bus else None)

    def _set_frames(self, coded: Ints) -> None:
        """Fill in each segment's bits and base, and the address that follows from them."""
        table, pieces = self._table, self._pieces
        assert pieces.bits is not None and pieces.bases is not None
        index = self._owner if pieces.bits.ndim == 2 else self._column_buffer
        table[:, BITS] = pieces.bits[index]
        table[:, BASE] = pieces.bases[index]
        stride = SEGMENT_VALUES // 8 * table[:, BITS] + SEGMENT_HEADER_BYTES * table[:, IS_OFFSETS]
        table[:, CODED] = coded[self._owner] + stride * self._number

    def _run(self, name: str, plain: Ints, max_blocks: int | None = None) -> None:
        table, work = self._table, self._work
        if not len(table):
            return
        table[:, PLAIN] = plain[self._owner] + SEGMENT_VALUES * self._number * table[:, WIDTH]
        if work.gpu:
            grid = min(len(table), max_blocks or len(table)), 1
            _KERNELS.launch(work, name, arrays.address_of(table), len(table), grid=grid)
            return
        cores, kernel = work.runtime.cores, getattr(_KERNELS.cpu, name)
        shares = [partial(kernel, table, first, cores.count) for first in range(cores.count)]
        cores.run(shares, int(table[:, COUNT] @ table[:, WIDTH]))
