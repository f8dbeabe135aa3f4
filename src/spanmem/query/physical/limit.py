"""The operators of `Dataset.head`: a limit, and the top-k that goes below a sort."""

import math
from collections.abc import Sequence

from spanmem.context import Context
from spanmem.query.physical.batches import drain, rows_in
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.sort import OrderingNode
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    TaskContext,
    gather_from_ranks,
)
from spanmem.table.flat_column import INT32
from spanmem.table.functions import coded, ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOperand
from spanmem.table.record_batch import RecordBatch

_MIN_CANDIDATES = 1 << 14


class TopK(OrderingNode):
    """Keeps each rank's first rows in a sort order.

    Once it has enough, it drops worse ones unsorted.
    """

    is_local = True

    def __init__(
        self, source: PlanNode, by: Sequence[str], signs: Sequence[int], count: int
    ) -> None:
        super().__init__(source, by, signs)
        self._count = count

    def describe(self) -> str:
        return f"top {self._count:,} of each rank by {self._describe_keys()}"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        await streams[0].open()
        sink.send_metadata(None)
        runtime, enough = task.runtime, max(2 * self._count, _MIN_CANDIDATES)
        kept, bound, held = list[RecordBatch](), list[RecordBatch](), 0

        def unify() -> None:
            """The bound has the categories of all the rows that were dropped."""
            kept[:] = ordered.unified([*kept, *bound], self._keys)[: len(kept)]

        def prune() -> None:
            nonlocal held
            unify()
            kept[:] = list(rows_in(self._sorted(ctx, task, kept[:]), range(self._count)))
            held = sum(batch.rows for batch in kept)
            if held == self._count:
                bound[:] = [kept[-1].slice(kept[-1].rows - 1, 1)]

        def offer(batch: RecordBatch) -> None:
            nonlocal held
            if bound:
                batch, bound[0] = ordered.unified([batch, bound[0]], self._keys)
                limit = [ordered.sort_key(bound[0], key) for key in self._keys]
                indices = coded.locate_rows(batch, self._keys, limit, self.signs, ties=True)
                better = compute.compare(
                    runtime, CompareFlags.EQUAL, indices, ScalarOperand(INT32, 0)
                )
                assert better is not None
                batch = batch.filter(better)
            if batch.rows:
                kept.append(batch)
                held += batch.rows
                if held >= enough:
                    prune()

        async for _, batch in streams[0].receiver:
            first = enough if not bound and batch.rows > 2 * enough else batch.rows
            await task.compute(offer, batch.slice(0, first))
            if first < batch.rows:
                await task.compute(offer, batch.slice(first, batch.rows - first))
        await task.compute(prune if held > self._count else unify)
        await task.send(drain(kept), sink)


class Limit(PlanNode):
    """Keeps ``count`` rows of all ranks, or with None all, from ``offset`` on in rank order.

    A negative offset counts from the end.
    """

    def __init__(self, source: PlanNode, count: int | None, offset: int = 0) -> None:
        super().__init__(source.schema, source)
        self._count, self._offset = count, offset
        if count is not None:
            self.estimated_rows = min(self.estimated_rows, count)

    def describe(self) -> str:
        kept = "all rows" if self._count is None else f"head {self._count:,}"
        return f"{kept} from row {self._offset:,}" if self._offset else kept

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        stream = streams[0]
        await stream.open()
        length = math.inf if self._count is None else self._count
        enough = self._offset + length if self._offset >= 0 else math.inf
        while stream.rows < enough and await stream.read_ahead():
            pass
        stream.receiver.close()
        counts = await gather_from_ranks(ctx, stream.rows)
        start = self._offset if self._offset >= 0 else sum(counts) + self._offset
        start -= sum(counts[: ctx.rank])
        wanted = range(start, stream.rows if self._count is None else start + self._count)
        sink.send_metadata(None)
        await task.send(rows_in(drain(stream.take_buffered()), wanted), sink)
