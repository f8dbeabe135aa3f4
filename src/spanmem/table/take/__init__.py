"""Rows by their numbers, for every type."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from spanmem.memory.block import Block
from spanmem.memory.manager import Manager
from spanmem.memory.ranges import round_up
from spanmem.memory.work import Work, perform
from spanmem.table.batch import Batch
from spanmem.table.form import STRIP_ALIGNMENT, Form
from spanmem.table.hash import Kind
from spanmem.table.partition.plan import Level, levels_of
from spanmem.table.take.lists import TILE, TWINS, sum_lists
from spanmem.table.twins import Answer, filled, upload
from spanmem.table.vector import Key, Vector


class TooLarge(Exception):
    """The rows that were asked for would take more bytes than were allowed."""


def take(
    memory: Manager,
    form: Form,
    batch: Batch,
    index: Vector | range,
    *,
    missing: int | None = None,
    most_bytes: int | None = None,
) -> Batch:
    """The rows at ``index``, which are not checked. On a GPU this waits only for lists' sizes.

    Where the index is null or negative the row is ``missing``. -1 for that makes a null, of a type
    that a `Vector` can have. Several rows may not take more than ``most_bytes``.
    """
    count = len(index) if isinstance(index, range) else index.rows
    if isinstance(index, range) and form.level_count == 1:
        offsets = batch.offsets + index.start * batch.widths
        return replace(batch, counts=np.array([count]), offsets=offsets, digest=b"")

    def operation(work: Work) -> Batch:
        key = (0, 0, 0, 0, index.start) if isinstance(index, range) else index.key(work)
        taking = _Take(work, form, batch, missing == -1, most_bytes if count > 1 else None)
        taking.level(0, count, key, -1 if missing is None else missing)
        return taking.result()

    return perform(memory, operation)


@lru_cache(1024)
def _plan(form: Form, given: bytes, nullable: bool) -> tuple[list[int], dict[int, Level]]:
    """The widths of the result, and its levels."""
    widths = np.frombuffer(given, np.int64).copy()
    for node in form.columns if nullable else ():
        if node.mask >= 0:
            widths[node.mask] = 1
    return widths.tolist(), {level.number: level for level in levels_of(form, widths)}


class _Take:
    """A level's strips share a block, and so do the elements of its lists that are flat."""

    def __init__(
        self, work: Work, form: Form, batch: Batch, nullable: bool, most_bytes: int | None
    ) -> None:
        self._work, self._batch, self._room = work, batch, most_bytes
        self._widths, self._levels = _plan(form, batch.widths.tobytes(), nullable)
        self._sources: list[int] = batch.addresses(work).tolist()
        self._opens: list[int] = form.opens.tolist()
        self._counts = [0] * form.level_count
        self._homes, self._offsets = [0] * len(self._widths), [0] * len(self._widths)
        self._blocks: list[Block] = []

    def level(self, number: int, count: int, index: Key, otherwise: int) -> None:
        work, level, sources = self._work, self._levels[number], self._sources
        self._counts[number] = count
        sizes = dict.fromkeys(level.values, count) | dict.fromkeys(level.lists, count + 1)
        targets = self._allocate(sizes, zeroed=not count)
        if moves := [(sources[s], targets[s], self._widths[s]) for s in level.values]:
            table = upload(work, moves)
            TWINS.run(work, "gather", count, index, otherwise, table, len(moves), tile=1024)
        if not level.lists:
            return
        answer = Answer(work, len(level.lists))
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
                TWINS.run(work, "copy_lists", count, *lists, move, bits, grid=grid)
            if inner in self._levels:
                self._spend(8 * total)
                places = work.allocate(8 * total).address
                TWINS.run(work, "list_elements", total, 0, *lists, count, places, 0, tile=TILE)
                self.level(inner, total, (int(Kind.SIGNED), 8, places, 0, 0), -1)

    def _spend(self, nbytes: int) -> None:
        if self._room is not None:
            self._room -= nbytes
            if self._room < 0:
                raise TooLarge

    def _allocate(self, counts: dict[int, int], zeroed: bool = False) -> dict[int, int]:
        """Gives each strip's address."""
        if not counts:
            return {}
        size = 0
        for strip, count in counts.items():
            self._homes[strip], self._offsets[strip] = len(self._blocks), size
            size += round_up(count * self._widths[strip], STRIP_ALIGNMENT)
        self._spend(size)
        self._blocks.append(filled(self._work, size) if zeroed else self._work.allocate(size))
        return {strip: self._blocks[-1].address + self._offsets[strip] for strip in counts}

    def result(self) -> Batch:
        buffers = tuple(map(self._work.publish, self._blocks))
        widths, homes, offsets = np.array([self._widths, self._homes, self._offsets], np.int64)
        counts = np.array(self._counts)
        return Batch(counts, widths, buffers, homes, offsets, self._batch.dictionaries)
