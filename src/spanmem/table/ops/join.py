"""The hash join of one rank: a table of the build side's keys, which the other side probes."""

from collections.abc import Iterator, Sequence

from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.take.lists import found_pairs, taken_elements, taken_offsets
from spanmem.table.record_batch import take_column

RowPairs = tuple[FlatColumn | None, FlatColumn]
"""Rows of the probe side, or None for each in its turn, and the build rows that they match."""


class JoinHashTable:
    """A JoinHashTable maps keys to the rows of a join's build side.

    It can spill, and threads may probe it at once. Unless it is made ``for_pairs``, it can only say
    which rows have a match.
    """

    def __init__(
        self,
        runtime: Runtime,
        keys: Sequence[FlatColumn],
        nulls_equal: bool,
        *,
        for_pairs: bool = True,
    ) -> None:
        self._runtime = runtime
        self._nulls_equal = nulls_equal
        self._table = table = hashtable.build(runtime, keys)
        # Where keys repeat, each representative row has a list of its key's rows.
        self._rows_by_key: tuple[FlatColumn, FlatColumn] | None = None
        if for_pairs and not table.unique:
            rows = table.representatives.rows
            lengths = reduce(runtime, rows, table.representatives, rows, ReductionKind.COUNT)
            offsets, _ = taken_offsets(runtime, lengths, None)
            self._rows_by_key = offsets, hashtable.members(runtime, table, offsets)

    def find(self, keys: Sequence[FlatColumn]) -> FlatColumn:
        """Return for each probe row one build row that it matches, or -1."""
        return hashtable.find(self._runtime, self._table, keys, self._nulls_equal)

    def pairs(self, found: FlatColumn, max_pairs: int) -> Iterator[RowPairs]:
        """Yield all matching pairs for what `find` gave, in the probe side's order.

        Where build keys repeat, at most ``max_pairs`` come at a time.
        """
        runtime = self._runtime
        if self._rows_by_key is None:
            yield found_pairs(runtime, found)
            return
        offsets, members = self._rows_by_key
        taken, total = taken_offsets(runtime, found, offsets)
        for first in range(0, total, max_pairs):
            count = min(max_pairs, total - first)
            probe_rows, positions = taken_elements(runtime, found, offsets, taken, first, count)
            yield probe_rows, take_column(runtime, members, positions)

    def marked_rows(self, marks: FlatColumn) -> FlatColumn:
        """Given flags for the rows that `find` gave, flag every build row with their keys."""
        if self._table.unique:
            return marks
        return take_column(self._runtime, marks, self._table.representatives)
