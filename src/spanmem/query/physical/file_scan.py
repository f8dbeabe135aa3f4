"""The scan of files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby

from spanmem.context import Context
from spanmem.io.scan.source import FileSource
from spanmem.query.expr.nodes import Expr
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.task_context import BatchStream, PartitionBatch, TaskContext
from spanmem.streaming import Sender, compute
from spanmem.table.ops.concat import BatchCoalescer, concatenate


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
        self._ranks = ranks
        self.open_scans = 1
        stored = source.partitioning
        if stored and stored.partitions >= ranks:
            self.partitioning = stored

    def describe(self) -> str:
        placed = f", {self.partitioning}" if self.partitioning else ""
        return f"read {self.source.description}: {', '.join(self.schema.names)}{placed}"

    def signature(self) -> str:
        return self.source.fingerprint

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return []

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return FileScan(self.source.select(names or self.schema.names[:1]), self._ranks)

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        sink.send_metadata(self.partitioning)
        tables = self.source.read(task.ranks, task.read_allowance, bool(self.partitioning))
        with closing(tables):
            batches = (
                PartitionBatch(max(part, 0), batch)
                for part, table in tables
                for batch in table.record_batches()
            )
            items = coalesce_batches(batches, target_batch_bytes(task))
            while item := await compute(next, items, None):
                await sink.send(item)


def scans_of(plan: PlanNode) -> list[FileScan]:
    """List the nodes of a plan that read files. A persisted dataset reads none."""
    return [node for node in plan.walk() if isinstance(node, FileScan)]
