"""Joins rows end to end into one packed batch, reading them from whichever tier they lie in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.batch import Batch
from spanmem.table.form import Form, Ints


@dataclass(frozen=True, eq=False)
class Pieces:
    """Packed pieces that share their dictionaries. Arrays have a row for each piece."""

    buffers: Sequence[Buffer]
    starts: Ints
    counts: Ints
    widths: Ints
    dictionaries: tuple[Batch, ...]


def concat_pieces(memory: Manager, form: Form, pieces: Pieces) -> Batch:
    """On a GPU this runs on the upward stream, beside the caller's kernels, and does not wait."""

    def operation(work: Work) -> Batch:
        target = _Target(work, form, pieces.counts, pieces.widths)
        offsets, sizes = form.pack(pieces.counts, pieces.widths)
        ranges = zip(pieces.buffers, pieces.starts.tolist(), sizes.tolist(), strict=True)
        bases, across_bus = work.read_in_place(list(ranges))
        return target.fill(np.array(bases)[:, None] + offsets, across_bus, pieces.dictionaries)

    return perform(memory, operation, memory.gpu and memory.gpu.up)


def concat_batches(memory: Manager, form: Form, batches: Sequence[Batch]) -> Batch:
    """One batch or more, which share their dictionaries."""

    def operation(work: Work) -> Batch:
        counts = np.stack([batch.counts for batch in batches])
        widths = np.stack([batch.widths for batch in batches])
        target = _Target(work, form, counts, widths)
        # Strip by strip, since a buffer may hold columns or rows that are not the batch's.
        sizes, ranges = form.sizes(counts, widths), []
        for batch, own in zip(batches, sizes.tolist(), strict=True):
            strips = zip(batch.homes.tolist(), batch.offsets.tolist(), own, strict=True)
            ranges += [(batch.buffers[home], start, size) for home, start, size in strips if size]
        sources = np.zeros_like(sizes)
        sources[sizes > 0], across_bus = work.read_in_place(ranges)
        return target.fill(sources, across_bus, batches[0].dictionaries)

    return perform(memory, operation)


class _Target:
    """Takes all its memory when it is made, because afterwards the sources may hold the rest.

    The twins get copies as rows of (source, target, bytes, addend). A source of 0 fills with ones,
    and the addend is added to each int64.
    """

    def __init__(self, work: Work, form: Form, counts: Ints, widths: Ints) -> None:
        if work.gpu:
            from spanmem.table.concat.cuda import prepare
        else:
            from spanmem.table.concat.cpu import prepare
        self._work, self._form, self._counts, self._widths = work, form, counts, widths
        self._total, self._widest = counts.sum(0), widths.max(0)
        self._offsets, nbytes = form.pack(self._total, self._widest)
        self._block = work.allocate(int(nbytes))
        self._copy = prepare(work, len(counts) * int(np.count_nonzero(self._widest)), int(nbytes))

    def fill(self, sources: Ints, across_bus: bool, dictionaries: tuple[Batch, ...]) -> Batch:
        form, counts = self._form, self._counts
        before = counts.cumsum(0) - counts
        copies = np.empty((*sources.shape, 4), np.int64)
        copies[..., 0] = sources * (self._widths > 0)
        copies[..., 1] = self._block.address + self._offsets + before[:, form.levels] * self._widest
        # Neighbours both write the offset between them, with the same value.
        copies[..., 2] = form.sizes(counts, self._widest)
        copies[..., 3] = before[:, form.opens] * form.is_offsets
        self._copy(copies[copies[..., 2] > 0], across_bus)
        buffer = self._work.publish(self._block)
        homes = np.zeros_like(self._offsets)
        return Batch(self._total, self._widest, (buffer,), homes, self._offsets, dictionaries)
