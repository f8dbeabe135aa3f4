"""Rows by their numbers, for every type."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from spanmem.memory.block import Block
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import DeviceScalars, allocate_filled, upload_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import ColumnDescriptor, FlatColumn
from spanmem.table.kernels.hash import ValueKind
from spanmem.table.kernels.partition.plan import LevelPlan, levels_of
from spanmem.table.kernels.take.lists import KERNELS, TILE, sum_lists
from spanmem.table.layout import BUFFER_ALIGNMENT, PhysicalLayout


class TakeTooLarge(Exception):
    """The rows that were asked for would take more bytes than were allowed."""


def take(
    runtime: Runtime,
    form: PhysicalLayout,
    batch: BatchData,
    index: FlatColumn | range,
    *,
    missing: int | None = None,
    most_bytes: int | None = None,
) -> BatchData:
    """The rows at ``index``, which are not checked. On a GPU this waits only for lists' sizes.

    Where the index is null or negative the row is ``missing``. -1 for that makes a null, of a type
    that a `FlatColumn` can have. Several rows may not take more than ``most_bytes``.
    """
    count = len(index) if isinstance(index, range) else index.rows
    if isinstance(index, range) and form.level_count == 1:
        offsets = batch.byte_offsets + index.start * batch.widths
        return replace(batch, counts=np.array([count]), byte_offsets=offsets, digest=b"")

    def operation(work: Work) -> BatchData:
        key = (0, 0, 0, 0, index.start) if isinstance(index, range) else index.descriptor(work)
        taking = _Take(work, form, batch, missing == -1, most_bytes if count > 1 else None)
        taking.level(0, count, key, -1 if missing is None else missing)
        return taking.result()

    return run_operator(runtime, operation)


@lru_cache(1024)
def _plan(
    form: PhysicalLayout, given: bytes, nullable: bool
) -> tuple[list[int], dict[int, LevelPlan]]:
    """The widths of the result, and its levels."""
    widths = np.frombuffer(given, np.int64).copy()
    for node in form.columns if nullable else ():
        if node.mask >= 0:
            widths[node.mask] = 1
    return widths.tolist(), {level.number: level for level in levels_of(form, widths)}


class _Take:
    """A level's strips share a block, and so do the elements of its lists that are flat."""

    def __init__(
        self,
        work: Work,
        form: PhysicalLayout,
        batch: BatchData,
        nullable: bool,
        most_bytes: int | None,
    ) -> None:
        self._work, self._batch, self._room = work, batch, most_bytes
        self._widths, self._levels = _plan(form, batch.widths.tobytes(), nullable)
        self._sources: list[int] = batch.addresses(work).tolist()
        self._opens: list[int] = form.child_levels.tolist()
        self._counts = [0] * form.level_count
        self._homes, self._offsets = [0] * len(self._widths), [0] * len(self._widths)
        self._blocks: list[Block] = []

    def level(self, number: int, count: int, index: ColumnDescriptor, otherwise: int) -> None:
        work, level, sources = self._work, self._levels[number], self._sources
        self._counts[number] = count
        sizes = dict.fromkeys(level.values, count) | dict.fromkeys(level.lists, count + 1)
        targets = self._allocate(sizes, zeroed=not count)
        if moves := [(sources[s], targets[s], self._widths[s]) for s in level.values]:
            table = upload_words(work, moves)
            KERNELS.run(work, "gather", count, index, otherwise, table, len(moves), tile=1024)
        if not level.lists:
            return
        answer = DeviceScalars(work, len(level.lists))
        for i, s in enumerate(level.lists if count else ()):
            sum_lists(work, count, index, otherwise, sources[s], targets[s], answer.address + 8 * i)
        totals = dict(zip(level.lists, answer.read(), strict=True))
        leaves = self._allocate({leaf: totals[s] for s in totals for leaf in level.leaves[s]})
        for strip, total in totals.items():
            inner, lists = self._opens[strip], (index, otherwise, sources[strip], targets[strip])
            self._counts[inner] = total
            bits = (total // max(4 * count, 1)).bit_length()
            for leaf in level.leaves[strip] if total else ():
                move = sources[leaf], leaves[leaf], self._widths[leaf]
                grid = -(-(count << bits) // 256), 1
                KERNELS.run(work, "copy_lists", count, *lists, move, bits, grid=grid)
            if inner in self._levels:
                self._spend(8 * total)
                places = work.allocate(8 * total).address
                KERNELS.run(work, "list_elements", total, 0, *lists, count, places, 0, tile=TILE)
                self.level(inner, total, (int(ValueKind.SIGNED), 8, places, 0, 0), -1)

    def _spend(self, nbytes: int) -> None:
        if self._room is not None:
            self._room -= nbytes
            if self._room < 0:
                raise TakeTooLarge

    def _allocate(self, counts: dict[int, int], zeroed: bool = False) -> dict[int, int]:
        """Gives each strip's address."""
        if not counts:
            return {}
        size = 0
        for strip, count in counts.items():
            self._homes[strip], self._offsets[strip] = len(self._blocks), size
            size += round_up(count * self._widths[strip], BUFFER_ALIGNMENT)
        self._spend(size)
        self._blocks.append(
            allocate_filled(self._work, size) if zeroed else self._work.allocate(size)
        )
        return {strip: self._blocks[-1].address + self._offsets[strip] for strip in counts}

    def result(self) -> BatchData:
        buffers = tuple(map(self._work.make_spillable, self._blocks))
        widths, homes, offsets = np.array([self._widths, self._homes, self._offsets], np.int64)
        counts = np.array(self._counts)
        return BatchData(counts, widths, buffers, homes, offsets, self._batch.dictionaries)
