"""Cuts a batch into runs of rows, at a cost in Python that does not grow with its columns."""

from collections.abc import Sequence

import numpy as np

from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.batch_data import BatchData
from spanmem.table.kernels.copies import copier
from spanmem.table.layout import Ints, PhysicalLayout


def split_batch(
    runtime: Runtime, form: PhysicalLayout, batch: BatchData, cuts: Sequence[int]
) -> list[BatchData]:
    """Copy the rows between each two neighbouring ``cuts`` into a buffer of their own.

    The parts can then spill and come back one at a time. On a GPU this waits for the offsets of
    lists and text to reach the host.
    """
    bounds = _level_bounds(runtime, form, batch, cuts)
    firsts, counts = bounds[:-1], np.diff(bounds, axis=0)
    sizes = form.sizes(counts, batch.widths)
    offsets, totals = form.pack(counts, batch.widths)

    def operation(work: Work) -> list[BatchData]:
        sources = batch.addresses(work)
        blocks = [work.allocate(nbytes) for nbytes in totals.tolist()]
        copy = copier(work, int(np.count_nonzero(sizes)), int(totals.sum()))
        copies = np.empty((*sizes.shape, 4), np.int64)
        copies[..., 0] = sources + firsts[:, form.levels] * batch.widths
        copies[..., 1] = np.array([block.address for block in blocks], np.int64)[:, None] + offsets
        copies[..., 2] = sizes
        copies[..., 3] = -firsts[:, form.child_levels] * form.is_offsets
        copy(copies[sizes > 0], False)
        homes = np.zeros_like(batch.buffer_indices)
        return [
            BatchData(
                own, batch.widths, (work.make_spillable(block),), homes, starts, batch.dictionaries
            )
            for own, block, starts in zip(counts, blocks, offsets, strict=True)
        ]

    return run_operator(runtime, operation)


def _level_bounds(
    runtime: Runtime, form: PhysicalLayout, batch: BatchData, cuts: Sequence[int]
) -> Ints:
    """Return, for each cut and each level, how many of the level's items come before the cut."""
    bounds = np.zeros((len(cuts), form.level_count), np.int64)
    bounds[:, 0] = cuts
    known = np.arange(form.level_count) == 0
    while not known.all():
        ready = np.flatnonzero(known[form.levels] & ~known[form.child_levels])
        for home in np.unique(batch.buffer_indices[ready]).tolist():
            strips = ready[batch.buffer_indices[ready] == home]
            data = buffer_access.borrow_host_view(runtime, batch.buffers[home])
            words = data[: len(data) // 8 * 8].view(np.int64)
            places = batch.byte_offsets[strips] // 8 + bounds[:, form.levels[strips]]
            bounds[:, form.child_levels[strips]] = words[places]
        known[form.child_levels[ready]] = True
    return bounds
