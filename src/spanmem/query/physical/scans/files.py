"""The scan of files."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.ipc.reader import IpcSource
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.scan.source import FileSource
from spanmem.io.text.source import TextSource
from spanmem.query.expr.nodes import Expr
from spanmem.query.physical.metrics import running_operator
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.scans.pruning.pruned_read import PrunedRead
from spanmem.query.physical.scans.pruning.statistics import (
    files_that_cannot_pass,
    groups_that_may_pass,
)
from spanmem.query.physical.task_context import BatchSink, BatchStream, PartitionBatch, TaskContext
from spanmem.streaming import compute
from spanmem.table.ops.concat import BatchCoalescer, concatenate
from spanmem.table.record_batch import RecordBatch, max_batch_rows
from spanmem.table.table import Table

_GUESSED_VALUE_BYTES = 8


def coalesce_batches(items: Iterable[PartitionBatch], max_bytes: int) -> Iterator[PartitionBatch]:
    """Join each part's small batches up to ``max_bytes``, and slice those that are too large."""
    for part, own in groupby(items, lambda item: item.part):
        coalescer = BatchCoalescer(max_bytes)
        for _, batch in own:
            for piece in batch.slices():
                yield from (
                    PartitionBatch(part, concatenate(group)) for group in coalescer.add(piece)
                )
        yield from (PartitionBatch(part, concatenate(group)) for group in coalescer.flush())


def target_batch_bytes(task: TaskContext) -> int:
    """Return the size of a batch whose kernels outweigh the Python around them."""
    return min(task.runtime.batch_bytes // 2, 128 << 20 if task.runtime.gpu else 4 << 20)


class FileScan(PlanNode):
    """Reads this rank's share of a `FileSource`.

    It may leave out rows that fail ``predicate``, which a filter above it tests again, and rows
    that fail one of its `TaskContext.key_filters`.
    """

    is_local = True

    def __init__(self, source: FileSource, ranks: int, predicate: Expr | None = None) -> None:
        super().__init__(source.schema)
        self.source = source
        self.predicate = predicate
        self.open_scans = 1
        stored = source.partitioning
        if stored and stored.partitions >= ranks:
            self.partitioning = stored
        self.estimated_rows = _estimated_rows(source, predicate) // ranks

    def describe(self) -> str:
        placed = f", {self.partitioning}" if self.partitioning else ""
        return f"read {self.source.description}: {', '.join(self.schema.names)}{placed}"

    def signature(self) -> str:
        return self.source.fingerprint

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        sink.send_metadata(self.partitioning)
        by_partition = bool(self.partitioning)
        if not isinstance(self.source, ParquetSource):
            tables = self._without_folders().read(task.ranks, task.read_allowance, by_partition)
            await _send_tables(task, tables, sink)
            return
        read = PrunedRead(task, self.source, self.predicate, task.key_filters[self], by_partition)
        try:
            await _send_tables(task, read.tables(), sink)
        finally:
            self.notes[:] = read.notes()

    def _without_folders(self) -> FileSource:
        """Return the source, less the files whose Hive folders the predicate rules out."""
        source = self.source
        if not (self.predicate and isinstance(source, IpcSource | TextSource)):
            return source
        files = len(source.listing.files)
        skipped = files_that_cannot_pass(source.folder_columns, files, self.predicate)
        if skipped:
            self.notes[:] = [f"skipped {len(skipped):,} of {files:,} files by their folders"]
        return replace(source, skipped_files=skipped)


class FooterCount(FileScan):
    """Gives as many rows of no columns as the footers of a `ParquetSource` state."""

    def __init__(self, source: ParquetSource, ranks: int) -> None:
        super().__init__(source, ranks)
        self.schema, self.partitioning, self.open_scans = pa.schema([]), None, 0
        self._parquet = source

    def describe(self) -> str:
        return f"count the rows in the footers of {self.source.description}"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        sink.send_metadata(None)
        source = self._parquet
        share = source.share_of_rank(task.ranks, source.plan.row_groups, by_partition=False)
        rows, step = sum(group.rows for group in share), max(max_batch_rows(task.runtime), 1)
        for start in range(0, rows, step):
            batch = RecordBatch.from_columns(task.runtime, min(step, rows - start), [])
            await sink.send(PartitionBatch(0, batch))


def without_columns(node: PlanNode, ranks: int) -> PlanNode:
    """Return a node that reads no data in place of a scan, if its footers tell its rows."""
    if isinstance(node, FileScan) and isinstance(node.source, ParquetSource):
        return node if node.source.plan.predicate else FooterCount(node.source, ranks)
    return node


def _estimated_rows(source: FileSource, predicate: Expr | None) -> int:
    """Guess the rows that all ranks will read."""
    if isinstance(source, ParquetSource):
        groups = source.plan.row_groups
        groups = groups_that_may_pass(source, groups, predicate) if predicate else groups
        return sum(group.rows for group in groups)
    rows = source.rows
    return source.nbytes // (_GUESSED_VALUE_BYTES * len(source.schema)) if rows is None else rows


async def _send_tables(
    task: TaskContext, tables: Generator[tuple[int, Table], None, None], sink: BatchSink
) -> None:
    with closing(tables):
        batches = (
            PartitionBatch(max(part, 0), batch)
            for part, table in tables
            for batch in table.record_batches()
        )
        items = coalesce_batches(batches, target_batch_bytes(task))
        while True:
            with running_operator.get().timing():
                item = await compute(next, items, None)
            if item is None:
                return
            await sink.send(item)


def scans_of(plan: PlanNode) -> list[FileScan]:
    """List the nodes of a plan that read files. A persisted dataset reads none."""
    return [node for node in plan.walk() if isinstance(node, FileScan)]
