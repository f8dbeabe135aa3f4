"""Joins rows end to end into one packed batch, reading them from whichever tier they lie in."""

from collections.abc import Sequence

import numpy as np

from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.batch_data import BatchData
from spanmem.table.kernels.codec.segments import CodecSegments
from spanmem.table.kernels.copies import copier
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout
from spanmem.table.pieces import PLAIN, PackedPieces


def concat_pieces(
    runtime: Runtime, pieces: PackedPieces, dictionaries: tuple[BatchData, ...]
) -> BatchData:
    """On a GPU this runs on the upward stream, beside the caller's kernels, and does not wait."""

    def operation(work: Work) -> BatchData:
        target = _PackedOutput(work, pieces.physical_layout, pieces.counts, pieces.widths)
        coded = None if pieces.bits is None else (pieces.bits != PLAIN) & (pieces.values > 0)
        spans = None if coded is None else CodecSegments(work, pieces, coded)
        offsets, sizes = pieces.offsets_and_sizes
        ranges = zip(pieces.buffers, pieces.starts.tolist(), sizes.tolist(), strict=True)
        bases, across_bus = work.read_in_place(list(ranges))
        sources = np.array(bases)[:, None] + offsets
        if spans:
            spans.unpack(target.places, sources, target.addends, across_bus)
        return target.fill(sources, across_bus, dictionaries, coded)

    return run_operator(runtime, operation, runtime.gpu and runtime.gpu.h2d_stream)


def concat_batches(
    runtime: Runtime, form: PhysicalLayout, batches: Sequence[BatchData]
) -> BatchData:
    """One batch or more, which share their dictionaries."""

    def operation(work: Work) -> BatchData:
        counts = np.stack([batch.counts for batch in batches])
        widths = np.stack([batch.widths for batch in batches])
        target = _PackedOutput(work, form, counts, widths)
        sources, across_bus = _read_strips(work, batches, form.sizes(counts, widths))
        return target.fill(sources, across_bus, batches[0].dictionaries)

    return run_operator(runtime, operation)


def concat_columns(
    runtime: Runtime, form: PhysicalLayout, batch: BatchData, columns: Sequence[int]
) -> BatchData:
    """Put columns of one fixed-width type end to end, as the one column of a new batch."""
    strips = np.array([(form.columns[place].mask, form.columns[place].data) for place in columns])
    sizes = np.zeros_like(batch.widths)
    sizes[strips] = form.sizes(batch.counts, batch.widths)[strips]

    def operation(work: Work) -> BatchData:
        counts = np.full((len(columns), 1), batch.rows)
        target = _PackedOutput(work, form.of_column(columns[0]), counts, batch.widths[strips])
        sources, across_bus = _read_strips(work, [batch], sizes[None])
        return target.fill(sources[0][strips], across_bus, ())

    return run_operator(runtime, operation)


def _read_strips(work: Work, batches: Sequence[BatchData], sizes: Ints) -> tuple[Ints, bool]:
    """Return the address of each strip of each batch, and whether any is across the bus.

    Strips that lie close together in a buffer are read as one range. A buffer that holds much
    else, such as other rows, is read strip by strip, so that the rest can stay on the disk.
    """
    buffers = [buffer for batch in batches for buffer in batch.buffers]
    before = np.cumsum([0] + [len(batch.buffers) for batch in batches[:-1]])
    used = sizes > 0
    homes = (np.stack([batch.buffer_indices for batch in batches]) + before[:, None])[used]
    starts = np.stack([batch.byte_offsets for batch in batches])[used]
    ends = starts + sizes[used]
    if not len(homes):
        return np.zeros_like(sizes), False

    order = np.lexsort((starts, homes))
    homes, starts, ends = homes[order], starts[order], ends[order]
    gaps = starts[1:] - ends[:-1]
    follows = (homes[1:] == homes[:-1]) & (gaps >= 0) & (gaps < BUFFER_ALIGNMENT)
    begins_range = np.append(True, ~follows)
    firsts = np.flatnonzero(begins_range)
    range_starts = starts[firsts] & -16  # so that a copy from the disk keeps the strips' alignment
    range_sizes = np.maximum.reduceat(ends, firsts) - range_starts
    owners = [buffers[home] for home in homes[firsts].tolist()]
    ranges = zip(owners, range_starts.tolist(), range_sizes.tolist(), strict=True)
    addresses, across_bus = work.read_in_place(list(ranges))

    found = np.empty_like(starts)
    found[order] = (np.array(addresses) - range_starts)[begins_range.cumsum() - 1] + starts
    sources = np.zeros_like(sizes)
    sources[used] = found
    return sources, across_bus


class _PackedOutput:
    """Takes all its memory when it is made, because afterwards the sources may hold the rest.

    Each source's strips go to ``places``, and ``addends`` are added to its offsets.
    """

    def __init__(self, work: Work, form: PhysicalLayout, counts: Ints, widths: Ints) -> None:
        self._work, self._form, self._counts, self._widths = work, form, counts, widths
        self._total, self._widest = counts.sum(0), widths.max(0)
        self._offsets, nbytes = form.pack(self._total, self._widest)
        self._block = work.allocate(int(nbytes))
        self._copy = copier(work, len(counts) * int(np.count_nonzero(self._widest)), int(nbytes))
        before = counts.cumsum(0) - counts
        self.places = self._block.address + self._offsets + before[:, form.levels] * self._widest
        self.addends = before[:, form.child_levels] * form.is_offsets

    def fill(
        self,
        sources: Ints,
        across_bus: bool,
        dictionaries: tuple[BatchData, ...],
        done: Ints | None = None,
    ) -> BatchData:
        """Copy the strips that are not ``done``."""
        copies = np.empty((*sources.shape, 4), np.int64)
        copies[..., 0] = sources * (self._widths > 0)
        copies[..., 1] = self.places
        # Neighbours both write the offset between them, with the same value.
        copies[..., 2] = self._form.sizes(self._counts, self._widest)
        copies[..., 3] = self.addends
        if done is not None:
            copies[done, 2] = 0
        self._copy(copies[copies[..., 2] > 0], across_bus)
        buffer = self._work.make_spillable(self._block)
        homes = np.zeros_like(self._offsets)
        return BatchData(self._total, self._widest, (buffer,), homes, self._offsets, dictionaries)
