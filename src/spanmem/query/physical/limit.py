"""The first rows of a sort, as a top-k, and those of any other step."""

from collections.abc import Sequence

from spanmem.context import Context
from spanmem.query.physical.batches import drain, first_rows
from spanmem.query.physical.plan import PlanNode, in_schema_order
from spanmem.query.physical.sort import OrderingNode
from spanmem.query.physical.task_context import (
    BatchStream,
    PartitionBatch,
    TaskContext,
    gather_from_ranks,
)
from spanmem.streaming import Sender
from spanmem.table.flat_column import INT32
from spanmem.table.functions import ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOperand
from spanmem.table.kernels.sort import locate
from spanmem.table.record_batch import RecordBatch

_LEAST_CANDIDATES = 1 << 14


class TopK(OrderingNode):
    """Each rank's first rows in the order. Once it has enough, worse rows are dropped unsorted."""

    is_local = True

    def __init__(
        self, source: PlanNode, by: Sequence[str], signs: Sequence[int], count: int
    ) -> None:
        super().__init__(source, by, signs)
        self._count = count

    def describe(self) -> str:
        return f"top {self._count:,} of each rank by {self._ways()}"

    def required_columns(self, names: Sequence[str]) -> list[list[str]] | None:
        ties_matter = self.order_varies and not set(names) <= set(self.by)
        return None if ties_matter else super().required_columns(names)

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return TopK(inputs[0], self.by, self.signs, self._count)

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        await inlets[0].open()
        sink.send_metadata(None)
        runtime, enough = run.runtime, max(2 * self._count, _LEAST_CANDIDATES)
        kept, bound, held = list[RecordBatch](), list[RecordBatch](), 0

        def unify() -> None:
            """The bound has the categories of all the rows that were dropped."""
            kept[:] = ordered.unified([*kept, *bound], self._keys)[: len(kept)]

        def prune() -> None:
            nonlocal held
            unify()
            kept[:] = list(first_rows(self._sorted(ctx, run, kept[:]), self._count))
            held = sum(frame.rows for frame in kept)
            if held == self._count:
                bound[:] = [kept[-1].slice(kept[-1].rows - 1, 1)]

        def offer(frame: RecordBatch) -> None:
            nonlocal held
            if bound:
                frame, bound[0] = ordered.unified([frame, bound[0]], self._keys)
                keys, limit = self._sort_keys(frame), self._sort_keys(bound[0])
                places = locate(runtime, keys, limit, self.signs, ties=True)
                better = compute.compare(
                    runtime, CompareFlags.EQUAL, places, ScalarOperand(INT32, 0)
                )
                assert better is not None
                frame = frame.filter(better)
            if frame.rows:
                kept.append(frame)
                if (held := held + frame.rows) >= enough:
                    prune()

        async for _, frame in inlets[0].receiver:
            first = enough if not bound and frame.rows > 2 * enough else frame.rows
            await run.compute(offer, frame.slice(0, first))
            if first < frame.rows:
                await run.compute(offer, frame.slice(first, frame.rows - first))
        await run.compute(prune if held > self._count else unify)
        await run.send(drain(kept), sink)


class Limit(PlanNode):
    def __init__(self, source: PlanNode, count: int) -> None:
        super().__init__(source.schema, source)
        self._count = count

    def describe(self) -> str:
        return f"head {self._count:,}"

    def required_columns(self, names: Sequence[str]) -> list[list[str]] | None:
        return None if self.order_varies and names else [in_schema_order(self.schema, names)]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return Limit(inputs[0], self._count)

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        await (inlet := inlets[0]).open()
        while inlet.rows < self._count and await inlet.read_ahead():
            pass
        inlet.receiver.close()
        before = sum((await gather_from_ranks(ctx, inlet.rows))[: ctx.rank])
        sink.send_metadata(None)
        await run.send(first_rows(drain(inlet.take_buffered()), self._count - before), sink)
