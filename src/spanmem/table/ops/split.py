"""Cuts a batch into runs of rows, at a cost in Python that does not grow with its columns."""

from collections.abc import Sequence

import numpy as np

from spanmem.runtime import buffer_access
from spanmem.runtime.work import Work, run_operator
from spanmem.table.kernels.copies import copier, copy_table
from spanmem.table.layout import Ints
from spanmem.table.record_batch import RecordBatch


def split_rows(batch: RecordBatch, cuts: Sequence[int]) -> list[RecordBatch]:
    """Copy the rows between each two neighbouring ``cuts`` into a buffer of their own.

    The parts can then spill and come back one at a time. On a GPU this waits for the offsets of
    lists and text to reach the host.
    """
    layout, widths = batch.layout, batch.widths
    bounds = _level_bounds(batch, cuts)
    firsts = bounds[:-1]
    counts = np.diff(bounds, axis=0)
    sizes = layout.sizes(counts, widths)
    offsets, part_sizes = layout.pack(counts, widths)

    def operation(work: Work) -> list[RecordBatch]:
        addresses = batch.addresses(work)
        blocks = [work.allocate(nbytes) for nbytes in part_sizes.tolist()]
        copy = copier(work, int(np.count_nonzero(sizes)), int(part_sizes.sum()))
        copies = copy_table(
            sources=addresses + firsts[:, layout.levels] * widths,
            targets=np.array([block.address for block in blocks], np.int64)[:, None] + offsets,
            sizes=sizes,
            addends=-firsts[:, layout.child_levels] * layout.is_offsets,
            widths=widths,
        )
        copy(copies, False)
        buffer_indices = np.zeros_like(batch.buffer_indices)
        return [
            RecordBatch(
                runtime=batch.runtime,
                layout=layout,
                counts=part_counts,
                widths=widths,
                buffers=(work.make_spillable(block),),
                buffer_indices=buffer_indices,
                byte_offsets=part_offsets,
                dictionaries=batch.dictionaries,
            )
            for part_counts, block, part_offsets in zip(counts, blocks, offsets, strict=True)
        ]

    return run_operator(batch.runtime, operation)


def _level_bounds(batch: RecordBatch, cuts: Sequence[int]) -> Ints:
    """Return, for each cut and each level, how many of the level's items come before the cut."""
    layout = batch.layout
    bounds = np.zeros((len(cuts), layout.level_count), np.int64)
    bounds[:, 0] = cuts
    is_known = np.arange(layout.level_count) == 0
    while not is_known.all():
        # These offsets lie on a known level, and point into one that is not known yet.
        ready = np.flatnonzero(is_known[layout.levels] & ~is_known[layout.child_levels])
        for buffer_index in np.unique(batch.buffer_indices[ready]).tolist():
            offsets = ready[batch.buffer_indices[ready] == buffer_index]
            data = buffer_access.borrow_host_view(batch.runtime, batch.buffers[buffer_index])
            for width in np.unique(batch.widths[offsets]).tolist():
                alike = offsets[batch.widths[offsets] == width]
                words = data[: len(data) // width * width].view(f"i{width}")
                positions = batch.byte_offsets[alike] // width + bounds[:, layout.levels[alike]]
                bounds[:, layout.child_levels[alike]] = words[positions]
        is_known[layout.child_levels[ready]] = True
    return bounds
