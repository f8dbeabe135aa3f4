"""The hash join of frames: one is indexed, and others are matched against it."""

from collections.abc import Iterator, Sequence

from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.take.lists import elements_of, found_pairs, offsets_of
from spanmem.table.record_batch import take_column

Pairs = tuple[FlatColumn | None, FlatColumn]
"""Rows of the probe, or None for each in its turn, and the indexed rows that they match."""


class JoinHashTable:
    """The keys of one side. It can spill, and threads may search it at once.

    Unless ``for_pairs``, it can only say which rows have a match.
    """

    def __init__(
        self,
        runtime: Runtime,
        keys: Sequence[FlatColumn],
        nulls_equal: bool,
        *,
        for_pairs: bool = True,
    ) -> None:
        self._runtime, self._nulls_equal = runtime, nulls_equal
        self._table = table = hashtable.build(runtime, keys)
        self._lists: tuple[FlatColumn, FlatColumn] | None = None
        if for_pairs and not table.unique:
            rows = table.representatives.rows
            sizes = reduce(runtime, rows, table.representatives, rows, ReductionKind.COUNT)
            offsets, _ = offsets_of(runtime, sizes, None)
            self._lists = offsets, hashtable.members(runtime, table, offsets)

    def find(self, keys: Sequence[FlatColumn]) -> FlatColumn:
        """For each row -1, or one indexed row that it matches."""
        return hashtable.find(self._runtime, self._table, keys, self._nulls_equal)

    def pairs(self, found: FlatColumn, most: int) -> Iterator[Pairs]:
        """In the probe's order. Where keys repeat, there are at most ``most`` at a time."""
        runtime = self._runtime
        if self._lists is None:
            yield found_pairs(runtime, found)
            return
        offsets, members = self._lists
        taken, total = offsets_of(runtime, found, offsets)
        for first in range(0, total, most):
            count = min(most, total - first)
            rows, places = elements_of(runtime, found, offsets, taken, first, count)
            yield rows, take_column(runtime, members, places)

    def marks(self, found: FlatColumn) -> FlatColumn:
        """Which indexed rows are among those found. Several can be ORed, for `marked_rows`."""
        return hashtable.marked(self._runtime, found, self._table.representatives.rows)

    def marked_rows(self, marks: FlatColumn) -> FlatColumn:
        """Which indexed rows have a key that was found."""
        return take_column(
            self._runtime, marks, None if self._table.unique else self._table.representatives
        )
