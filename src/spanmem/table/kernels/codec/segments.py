"""Cuts strips into spans, which are what a block or a thread of either twin works on."""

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
_THREADS = 256
_BLOCKS_TO_FILL_THE_BUS = 256
_PLAIN, _CODED, _COUNT, _WIDTH, _LENGTHS, _BITS, _BASE, _EXTRA = range(8)  # as in kernels.cu


class CodecSegments:
    """Those of the ``chosen`` strips of each piece, for one call. Arguments are by piece and strip.

    It takes its memory when it is made.
    """

    def __init__(self, work: Work, pieces: PackedPieces, chosen: Flags) -> None:
        self._work, self._pieces = work, pieces
        strips, rows = np.nonzero(chosen.T)
        values = pieces.values[rows, strips]
        counts = -(-values // SEGMENT_VALUES)
        self._at = rows.repeat(counts), strips.repeat(counts)
        size = len(self._at[0])
        self._number = np.arange(size) - (counts.cumsum() - counts).repeat(counts)
        words = work.host_array(8 * size, np.int64) if work.gpu else np.empty(8 * size, np.int64)
        self._table = table = words.reshape(size, 8)
        table[:, _COUNT] = np.minimum(
            values.repeat(counts) - SEGMENT_VALUES * self._number, SEGMENT_VALUES
        )
        table[:, _WIDTH] = pieces.physical_layout.widths[self._at[1]]
        table[:, _LENGTHS] = pieces.physical_layout.is_offsets[self._at[1]]

    def measure(
        self, plain: Ints, masks: Ints, most_values: int | None
    ) -> Iterator[tuple[int, int, int]]:
        """Each strip with its least and greatest value, among ``most_values`` of each span.

        They are the wrong way round if all are null, and span all of int64 if one lies outside.
        """
        table, masks = self._table, masks[self._at]
        if not len(table):
            return iter(())
        table[:, _EXTRA] = (masks + SEGMENT_VALUES * self._number) * (masks > 0)
        if most_values:
            np.minimum(table[:, _COUNT], most_values, out=table[:, _COUNT])
        self._run("measure", plain)
        if self._work.gpu:
            self._work.gpu.record(self._work.stream).synchronize()
        firsts = np.flatnonzero(np.diff(self._at[1], prepend=-1))
        least = np.minimum.reduceat(table[:, _BASE], firsts)
        greatest = np.maximum.reduceat(table[:, _BITS], firsts)
        return zip(self._at[1][firsts].tolist(), least.tolist(), greatest.tolist(), strict=True)

    def pack(self, plain: Ints, coded: Ints) -> None:
        self._frame(coded)
        self._run("pack", plain)

    def unpack(self, plain: Ints, coded: Ints, addends: Ints, across_bus: bool) -> None:
        self._frame(coded)
        self._table[:, _EXTRA] = addends[self._at]
        self._run("unpack", plain, _BLOCKS_TO_FILL_THE_BUS if across_bus else None)

    def _frame(self, coded: Ints) -> None:
        table, pieces = self._table, self._pieces
        assert pieces.bits is not None and pieces.bases is not None
        at = self._at if pieces.bits.ndim == 2 else self._at[1]
        table[:, _BITS], table[:, _BASE] = pieces.bits[at], pieces.bases[at]
        stride = SEGMENT_VALUES // 8 * table[:, _BITS] + SEGMENT_HEADER_BYTES * table[:, _LENGTHS]
        table[:, _CODED] = coded[self._at] + stride * self._number

    def _run(self, name: str, plain: Ints, most_blocks: int | None = None) -> None:
        table, work = self._table, self._work
        if not len(table):
            return
        table[:, _PLAIN] = plain[self._at] + SEGMENT_VALUES * self._number * table[:, _WIDTH]
        if work.gpu:
            grid = min(len(table), most_blocks or len(table)), 1
            arguments = arrays.address_of(table), len(table)
            _KERNELS.launch(work, name, *arguments, grid=grid, threads=_THREADS)
            return
        from spanmem.table.kernels.codec import cpu

        cores = work.runtime.cores
        shares = [partial(getattr(cpu, name), table, i, cores.count) for i in range(cores.count)]
        cores.run(shares, int(table[:, _COUNT] @ table[:, _WIDTH]))
