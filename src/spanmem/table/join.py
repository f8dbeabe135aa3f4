"""The hash join of frames: one is indexed, and others are matched against it."""

from collections.abc import Iterator, Sequence

from spanmem.memory.manager import Manager
from spanmem.table import hashtable
from spanmem.table.aggregate import Reduction, reduce
from spanmem.table.frame import take_vector
from spanmem.table.take.lists import elements_of, found_pairs, offsets_of
from spanmem.table.vector import Vector

Pairs = tuple[Vector | None, Vector]
"""Rows of the probe, or None for each in its turn, and the indexed rows that they match."""


class Index:
    """The keys of one side. It can spill, and threads may search it at once.

    Unless ``for_pairs``, it can only say which rows have a match.
    """

    def __init__(
        self, memory: Manager, keys: Sequence[Vector], nulls_equal: bool, *, for_pairs: bool = True
    ) -> None:
        self._memory, self._nulls_equal = memory, nulls_equal
        self._table = table = hashtable.build(memory, keys)
        self._lists: tuple[Vector, Vector] | None = None
        if for_pairs and not table.unique:
            rows = table.leaders.rows
            sizes = reduce(memory, rows, table.leaders, rows, Reduction.COUNT)
            offsets, _ = offsets_of(memory, sizes, None)
            self._lists = offsets, hashtable.members(memory, table, offsets)

    def find(self, keys: Sequence[Vector]) -> Vector:
        """For each row -1, or one indexed row that it matches."""
        return hashtable.find(self._memory, self._table, keys, self._nulls_equal)

    def pairs(self, found: Vector, most: int) -> Iterator[Pairs]:
        """In the probe's order. Where keys repeat, there are at most ``most`` at a time."""
        memory = self._memory
        if self._lists is None:
            yield found_pairs(memory, found)
            return
        offsets, members = self._lists
        taken, total = offsets_of(memory, found, offsets)
        for first in range(0, total, most):
            count = min(most, total - first)
            rows, places = elements_of(memory, found, offsets, taken, first, count)
            yield rows, take_vector(memory, members, places)

    def marks(self, found: Vector) -> Vector:
        """Which indexed rows are among those found. Several can be ORed, for `marked_rows`."""
        return hashtable.marked(self._memory, found, self._table.leaders.rows)

    def marked_rows(self, marks: Vector) -> Vector:
        """Which indexed rows have a key that was found."""
        return take_vector(self._memory, marks, None if self._table.unique else self._table.leaders)
