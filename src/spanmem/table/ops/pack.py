"""Copies rows end to end into one packed batch, reading them from whichever tier they lie in."""

from collections.abc import Sequence

import numpy as np

from spanmem.memory.block import ALIGNMENT
from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT64
from spanmem.table.kernels import compute
from spanmem.table.kernels.codec.segments import CodecSegments, Flags
from spanmem.table.kernels.copies import copier, copy_table
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints, PhysicalLayout
from spanmem.table.pieces import PLAIN, PackedPieces
from spanmem.table.record_batch import RecordBatch


def concat_pieces(
    runtime: Runtime, pieces: PackedPieces, dictionaries: tuple[RecordBatch, ...]
) -> RecordBatch:
    """Join pieces that share ``dictionaries`` into one batch, decompressing them on the way.

    On a GPU this runs on the host-to-device stream, beside the caller's kernels, and does not wait.
    """
    count = len(pieces.buffers)
    if count > 1 and _too_narrow(pieces.physical_layout, pieces.counts, pieces.widths).any():
        singles = [concat_pieces(runtime, pieces.one(i), dictionaries) for i in range(count)]
        return pack_batches(singles)

    def operation(work: Work) -> RecordBatch:
        output = _PackedOutput(work, pieces.physical_layout, pieces.counts, pieces.widths)
        compressed = segments = None
        if pieces.bits is not None:
            compressed = (pieces.bits != PLAIN) & (pieces.values > 0)
            segments = CodecSegments(work, pieces, compressed)
        offsets, sizes = pieces.offsets_and_sizes
        ranges = zip(pieces.buffers, pieces.starts.tolist(), sizes.tolist(), strict=True)
        piece_addresses, across_bus = work.read_in_place(list(ranges))
        sources = np.array(piece_addresses)[:, None] + offsets
        if segments:
            segments.unpack(output.targets, sources, output.addends, across_bus)
        return output.fill(sources, across_bus, dictionaries, skipped=compressed)

    return run_operator(runtime, operation, runtime.gpu and runtime.gpu.h2d_stream)


def pack_batches(batches: Sequence[RecordBatch], *, by_column: bool = False) -> RecordBatch:
    """Copy one batch or more into a single buffer, or ``by_column`` into one for each column.

    They must share codes and dictionaries.
    """
    first = batches[0]
    counts = np.stack([batch.counts for batch in batches])
    widths = np.stack([batch.widths for batch in batches])
    too_narrow = _too_narrow(first.layout, counts, widths)
    if too_narrow.any():
        return pack_batches(list(map(_with_wide_offsets, batches, too_narrow)), by_column=by_column)

    def operation(work: Work) -> RecordBatch:
        output = _PackedOutput(work, first.layout, counts, widths, by_column=by_column)
        sources, across_bus = _read_in_place(work, batches, first.layout.sizes(counts, widths))
        return output.fill(sources, across_bus, first.dictionaries)

    return run_operator(first.runtime, operation)


def compact(batch: RecordBatch) -> RecordBatch:
    """Copy a batch if its buffers hold much else, as a slice's do, to let the rest go."""
    held_bytes = sum(buffer.nbytes for buffer in batch.buffers)
    if held_bytes < 1.5 * batch.stored_bytes + 4096:
        return batch
    return pack_batches([batch])


def concat_columns(batch: RecordBatch, columns: Sequence[int]) -> RecordBatch:
    """Put columns of one fixed-width type end to end, as the one column of a new batch."""
    layout = batch.layout
    nodes = [layout.columns[column] for column in columns]
    column_buffers = np.array([(node.mask, node.data) for node in nodes])
    sizes = np.zeros_like(batch.widths)
    sizes[column_buffers] = layout.sizes(batch.counts, batch.widths)[column_buffers]

    def operation(work: Work) -> RecordBatch:
        counts = np.full((len(columns), 1), batch.rows)
        widths = batch.widths[column_buffers]
        output = _PackedOutput(work, layout.of_column(columns[0]), counts, widths)
        sources, across_bus = _read_in_place(work, [batch], sizes[None])
        return output.fill(sources[0][column_buffers], across_bus, ())

    return run_operator(batch.runtime, operation)


def _too_narrow(layout: PhysicalLayout, counts: Ints, widths: Ints) -> Flags:
    """Flag each input's offsets that must be widened before the inputs are put end to end."""
    flags: Flags = (widths < layout.concat_widths(counts, widths)) & (layout.is_offsets > 0)
    return flags


def _with_wide_offsets(batch: RecordBatch, flags: Flags) -> RecordBatch:
    for index in np.flatnonzero(flags).tolist():
        wide = compute.cast(batch.runtime, batch.offsets_column(index), INT64)
        assert wide is not None
        batch = batch.with_column_buffer(index, wide)
    return batch


def _read_in_place(work: Work, batches: Sequence[RecordBatch], sizes: Ints) -> tuple[Ints, bool]:
    """Return the address of each batch's column buffers, and whether any is across the bus.

    Column buffers that lie close together are read as one range. A `Buffer` that holds much else,
    such as other rows, is read in several ranges, so that the rest can stay on the disk.
    """
    buffers = [buffer for batch in batches for buffer in batch.buffers]
    buffers_before = np.cumsum([0] + [len(batch.buffers) for batch in batches[:-1]])
    used = sizes > 0
    indices = np.stack([batch.buffer_indices for batch in batches]) + buffers_before[:, None]
    indices = indices[used]
    starts = np.stack([batch.byte_offsets for batch in batches])[used]
    ends = starts + sizes[used]
    if not len(indices):
        return np.zeros_like(sizes), False

    order = np.lexsort((starts, indices))
    indices, starts, ends = indices[order], starts[order], ends[order]
    gaps = starts[1:] - ends[:-1]
    follows = (indices[1:] == indices[:-1]) & (gaps >= 0) & (gaps < BUFFER_ALIGNMENT)
    begins_range = np.append(True, ~follows)
    firsts = np.flatnonzero(begins_range)
    range_starts = starts[firsts] & -16  # so that a copy from the disk keeps the alignment
    range_sizes = np.maximum.reduceat(ends, firsts) - range_starts
    range_buffers = [buffers[index] for index in indices[firsts].tolist()]
    ranges = zip(range_buffers, range_starts.tolist(), range_sizes.tolist(), strict=True)
    range_addresses, across_bus = work.read_in_place(list(ranges))

    range_of = begins_range.cumsum() - 1
    addresses = np.empty_like(starts)
    addresses[order] = (np.array(range_addresses) - range_starts)[range_of] + starts
    sources = np.zeros_like(sizes)
    sources[used] = addresses
    return sources, across_bus


class _PackedOutput:
    """A _PackedOutput is the batch into which several inputs are copied.

    ``counts`` and ``widths`` have a row for each input, and no offsets may be `_too_narrow`. It
    takes all its memory when it is made, because the inputs, once they are pinned, may hold the
    rest of the budget.
    """

    def __init__(
        self,
        work: Work,
        layout: PhysicalLayout,
        counts: Ints,
        widths: Ints,
        by_column: bool = False,
    ) -> None:
        self._work = work
        self._layout = layout
        self._input_counts = counts
        self._input_widths = widths
        self._counts = counts.sum(0)
        self._widths = widths.max(0)  # with a mask wherever any input has one
        self._offsets, nbytes = layout.pack(self._counts, self._widths)
        self._cuts: Ints | None = None
        """Where each column begins and the last ends, if each is to have a buffer of its own."""
        if by_column:
            self._offsets, self._cuts = _with_columns_apart(layout, self._offsets, int(nbytes))
            nbytes = self._cuts[-1]
        self._block = work.allocate(int(nbytes))
        max_copies = len(counts) * int(np.count_nonzero(self._widths))
        self._copy = copier(work, max_copies, int(nbytes))

        items_before = counts.cumsum(0) - counts
        bytes_before = items_before[:, layout.levels] * self._widths
        self.targets = self._block.address + self._offsets + bytes_before
        """The address where each input's column buffers go."""
        self.addends = items_before[:, layout.child_levels] * layout.is_offsets
        """What is added to each input's offsets."""

    def fill(
        self,
        sources: Ints,
        across_bus: bool,
        dictionaries: tuple[RecordBatch, ...],
        skipped: Flags | None = None,
    ) -> RecordBatch:
        """Copy the inputs' column buffers, except the ``skipped``, and return the batch."""
        # Neighbours both write the offset between them, with the same value.
        sizes = self._layout.sizes(self._input_counts, self._widths)
        if skipped is not None:
            sizes[skipped] = 0
        sources = sources * (self._input_widths > 0)  # so that an absent mask is filled with ones
        copies = copy_table(sources, self.targets, sizes, self.addends, self._widths)
        self._copy(copies, across_bus)
        buffer_indices, byte_offsets = np.zeros_like(self._offsets), self._offsets
        if self._cuts is None:
            buffers: tuple[Buffer, ...] = (self._work.make_spillable(self._block),)
        else:
            parts = self._work.make_parts_spillable(self._block, self._cuts.tolist())
            buffers = tuple(filter(None, parts))
            buffer_indices = self._cuts.searchsorted(self._offsets, "right") - 1
            byte_offsets = self._offsets - self._cuts[buffer_indices]
        return RecordBatch(
            runtime=self._work.runtime,
            layout=self._layout,
            counts=self._counts,
            widths=self._widths,
            buffers=buffers,
            buffer_indices=buffer_indices,
            byte_offsets=byte_offsets,
            dictionaries=dictionaries,
        )


def _with_columns_apart(layout: PhysicalLayout, offsets: Ints, nbytes: int) -> tuple[Ints, Ints]:
    """Move packed column buffers so that a pool can split their block between the columns.

    Return their new offsets, and the cuts. Each column ends in padding, so even a column buffer
    of no bytes begins within its own column.
    """
    extents = (layout.extent_of(range(column, column + 1)) for column in range(len(layout.types)))
    firsts = np.unique([buffers.start for buffers, _, _ in extents if buffers.stop > buffers.start])
    starts = offsets[firsts]
    sizes = np.diff(starts, append=nbytes) // ALIGNMENT * ALIGNMENT + ALIGNMENT
    cuts = np.append(0, sizes.cumsum())
    shifts = (cuts[:-1] - starts).repeat(np.diff(firsts, append=len(offsets)))
    return offsets + shifts, cuts
