"""One rank's read of a Parquet scan, less the row groups that its filters rule out."""

from collections.abc import Generator, Sequence

from spanmem.io.parquet.reader.planning import RowGroup
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.query.expr.nodes import Expr
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.query.physical.scans.pruning.sifting import sift
from spanmem.query.physical.scans.pruning.statistics import (
    groups_that_may_join,
    groups_that_may_pass,
)
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.table import Table


class PrunedRead:
    """Reads this rank's share once. Another thread may append to ``key_filters`` meanwhile.

    The shares are those of the whole scan, since each rank may have filters of its own.
    """

    def __init__(
        self,
        task: TaskContext,
        source: ParquetSource,
        predicate: Expr | None,
        key_filters: Sequence[KeyFilter],
        by_partition: bool,
    ) -> None:
        self._task, self._source = task, source
        self._predicate, self._key_filters = predicate, key_filters
        self._by_partition = by_partition
        self._share = source.share_of_rank(task.ranks, source.plan.row_groups, by_partition)
        self._skipped = {"by statistics": 0, "by runtime filters": 0, "with no passing row": 0}
        self._first_key_filters = 0
        """How many of the key filters were applied before the read began."""

    def tables(self) -> Generator[tuple[int, Table], None, None]:
        """Yield the rows as `FileSource.read` does."""
        task, source, groups = self._task, self._source, self._share
        if self._predicate:
            groups = groups_that_may_pass(source, groups, self._predicate)
            self._skipped["by statistics"] = len(self._share) - len(groups)
        key_filters = list(self._key_filters)
        groups = self._joinable(groups, key_filters)
        self._first_key_filters = len(key_filters)

        kept_count = 0
        for kept in sift(task, source, groups, self._predicate, key_filters):
            kept_count += len(kept)
            yield from source.read_groups(
                task.ranks, kept, task.read_allowance, self._by_partition, self._still_joinable
            )
        self._skipped["with no passing row"] = len(groups) - kept_count

    def notes(self) -> list[str]:
        """Say how many row groups were skipped, and why."""
        return [
            f"skipped {count:,} of {len(self._share):,} row groups {reason}"
            for reason, count in self._skipped.items()
            if count
        ]

    def _still_joinable(self, groups: list[RowGroup]) -> list[RowGroup]:
        return self._joinable(groups, self._key_filters[self._first_key_filters :])

    def _joinable(self, groups: list[RowGroup], key_filters: Sequence[KeyFilter]) -> list[RowGroup]:
        kept = groups
        for keys in key_filters:
            kept = groups_that_may_join(self._source, kept, keys)
        self._skipped["by runtime filters"] += len(groups) - len(kept)
        return kept
