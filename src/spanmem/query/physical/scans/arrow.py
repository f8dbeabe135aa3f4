"""The scan of tables given to `from_arrow`, and the check that ranks gave shares and not copies.

Copies of one table would count once a rank. `from_arrow` is not collective, so the ranks compare
what they were given when an action runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.query.physical.batches import rows_in
from spanmem.query.physical.scans.memory import MemoryScan
from spanmem.query.physical.task_context import PartitionBatch
from spanmem.table.interop.pandas_index import PandasRangeIndex, is_default
from spanmem.table.ops.checksum import checksum
from spanmem.table.record_batch import RecordBatch

_SAMPLE_ROWS = 1 << 17
"""Shares whose first rows differ are not read any further."""


@dataclass(frozen=True)
class ArrowInputSummary:
    """What a rank tells the others about the table that it gave to `from_arrow`."""

    rows: int
    replicated: bool | None
    checksum: int | None = None
    """The checksum of the whole table, if it is replicated."""
    dropped_indexes: Sequence[PandasRangeIndex] = field(default=(), compare=False)
    """The pandas range indexes that were taken for parts of a default index."""


class ArrowScan(MemoryScan):
    """The rows given to `from_arrow`. Of a replicated table, each rank keeps an even share."""

    def __init__(
        self,
        ctx: Context,
        schema: pa.Schema,
        batches: list[RecordBatch],
        replicated: bool | None,
        dropped_indexes: Sequence[PandasRangeIndex],
    ) -> None:
        rows = sum(batch.rows for batch in batches)
        self.summary = ArrowInputSummary(rows, replicated, None, dropped_indexes)
        if replicated and ctx.size > 1:
            self.summary = replace(self.summary, checksum=checksum(batches))
            batches = list(rows_in(batches, even_share(rows, ctx.rank, ctx.size)))
        super().__init__(schema, [PartitionBatch(0, batch) for batch in batches], "from arrow")
        self._checksums: dict[int, int] = {}

    def signature(self) -> str:
        return "replicated rows" if self.summary.replicated else super().signature()

    def checksum_of_first(self, rows: int) -> int:
        """Compute, once, the checksum of this rank's first rows in any order."""
        if rows not in self._checksums:
            batches = [batch for _, batch in self.open_batches()]
            self._checksums[rows] = checksum(rows_in(batches, range(rows)), any_order=True)
        return self._checksums[rows]


def check_shares(
    ctx: Context, inputs: Sequence[tuple[ArrowScan, Sequence[ArrowInputSummary]]]
) -> None:
    """Refuse replicated tables that differ, and unmarked shares that do not.

    Each input comes with every rank's summary of it. All ranks call this, and if it refuses an
    input, all raise the same error.
    """
    suspects = []
    for node, summaries in inputs:
        first = summaries[0]
        differing = [rank for rank, summary in enumerate(summaries) if summary != first]
        if first.replicated and differing:
            raise ValueError(_copies_differ(node, summaries, differing[0]))
        if first.replicated is None and first.rows and not differing:
            suspects.append(node)
    suspects = _equal_on_all_ranks(ctx, suspects, _SAMPLE_ROWS)
    if suspects:
        suspects = _equal_on_all_ranks(ctx, suspects, max(s.summary.rows for s in suspects))
    if suspects:
        rows, columns = suspects[0].summary.rows, ", ".join(suspects[0].schema.names)
        raise ValueError(
            f"all {ctx.size} ranks gave from_arrow the same {rows:,} rows of {columns}. Pass "
            "replicated=True if each gave the whole table, so that it counts once, or "
            f"replicated=False if each gave its own share, so that there are {ctx.size * rows:,}"
        )
    for _, summaries in inputs:
        _check_dropped_indexes(summaries)


def _check_dropped_indexes(summaries: Sequence[ArrowInputSummary]) -> None:
    """Refuse shares whose unnamed range indexes are not, together, parts of a default index."""
    distinct = {index for each in summaries for index in each.dropped_indexes if index.labels}
    indexes = sorted(distinct, key=lambda index: (index.labels.start, index.labels.stop))
    if not is_default(indexes):
        raise ValueError(
            "the pandas frames that the ranks gave to from_arrow have an unnamed index that is not "
            "0, 1, 2 and so on; name it with rename_axis to keep it with its rows, or drop it with "
            "reset_index(drop=True)"
        )


def _equal_on_all_ranks(ctx: Context, nodes: list[ArrowScan], rows: int) -> list[ArrowScan]:
    """Keep the nodes whose first ``rows`` are the same everywhere."""
    if not nodes:
        return []
    own = [node.checksum_of_first(min(rows, node.summary.rows)) for node in nodes]
    by_step = zip(*all_gather(own, ctx), strict=True)
    return [node for node, sums in zip(nodes, by_step, strict=True) if len(set(sums)) == 1]


def _copies_differ(node: ArrowScan, summaries: Sequence[ArrowInputSummary], rank: int) -> str:
    first, other = summaries[0], summaries[rank]
    how = f"rank 0 has {first.rows:,} rows and rank {rank} has {other.rows:,}"
    if first.rows == other.rows:
        how = f"ranks 0 and {rank} have different values, or have them in a different order"
    return (
        f"from_arrow got replicated=True for {', '.join(node.schema.names)}, but {how}; give every "
        "rank the same table in the same order, or pass replicated=False if these are shares"
    )
