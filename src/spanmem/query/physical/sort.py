"""Sort, as a range shuffle."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.batches import drain, positional_schema, size_of, table_of
from spanmem.query.physical.exchange import (
    FAN_OUT,
    Router,
    open_exchange,
    partitions_for,
    split_locally,
)
from spanmem.query.physical.plan import PlanNode, column_indices, in_schema_order
from spanmem.query.physical.task_context import (
    BatchStream,
    PartitionBatch,
    TaskContext,
    gather_from_ranks,
    global_sizes,
)
from spanmem.streaming import Sender
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import ordered
from spanmem.table.kernels.sort import locate, sort_order
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch

_SAMPLES_A_RANGE = 64


class OrderingNode(PlanNode):
    def __init__(self, source: PlanNode, by: Sequence[str], signs: Sequence[int]) -> None:
        super().__init__(source.schema, source)
        self.by, self.signs, self._keys = by, signs, column_indices(source.schema, by)

    def _ways(self) -> str:
        pairs = zip(self.by, self.signs, strict=True)
        return ", ".join(name + " descending" * (sign < 0) for name, sign in pairs)

    def required_columns(self, names: Sequence[str]) -> list[list[str]] | None:
        return [in_schema_order(self.schema, names, self.by)]

    def _sort_keys(self, frame: RecordBatch) -> list[FlatColumn]:
        """Give the vectors to sort by. Frames must have been `unified` for them to compare."""
        return [ordered.sort_key(frame, key) for key in self._keys]

    def _sample(self, frames: Sequence[RecordBatch], wanted: float, room: int) -> list[RecordBatch]:
        """The keys of about ``wanted`` rows, or of as many as fit half the room; one at least."""
        rng, rows = np.random.default_rng(0), np.array([frame.rows for frame in frames])
        key_bytes = sum(frame.select(self._keys).nbytes for frame in frames)
        count = max(round(min(wanted, rows.sum() * room / 2 / max(key_bytes, 1))), 1)
        samples = []
        for frame, own in zip(frames, rng.multinomial(count, rows / rows.sum()), strict=True):
            if own:
                picked = rng.integers(0, frame.rows, own, np.int32)
                keys = frame.select(self._keys).take(
                    FlatColumn.from_array(frame.runtime, picked, INT32)
                )
                vectors = [ordered.sort_key(keys, key) for key in range(len(self._keys))]
                samples.append(RecordBatch.from_columns(frame.runtime, own, vectors))
        return samples

    def _router(self, samples: list[RecordBatch], ranges: int, *, ties: bool) -> Router:
        sample, keys = concatenate(samples), range(len(self._keys))
        runtime = sample.runtime
        in_order = sample.take(sort_order(runtime, sample.columns(keys), self.signs))
        places = (np.arange(1, ranges) * sample.rows // ranges).astype(np.int32)
        bounds = in_order.take(FlatColumn.from_array(runtime, places, INT32)).columns(keys)
        return lambda frame: locate(runtime, self._sort_keys(frame), bounds, self.signs, ties=ties)

    def _sorted(
        self, ctx: Context, run: TaskContext, frames: list[RecordBatch]
    ) -> Iterator[RecordBatch]:
        """Takes the frames out of the list. Rows that equal a bound need no sorting, so each split
        makes headway however often a key repeats.
        """
        if not frames:
            return
        frames[:] = ordered.unified(frames, self._keys)
        if run.fits(*(size := size_of(frames))):
            whole = concatenate(list(drain(frames)))
            order = sort_order(run.runtime, self._sort_keys(whole), self.signs)
            yield from whole.take(order).slices()
            return
        ranges = min(partitions_for(run.budgets_filled(*size), run.operator_budget), FAN_OUT // 2)
        samples = self._sample(frames, ranges * _SAMPLES_A_RANGE, run.operator_budget)
        router = self._router(samples, ranges, ties=True)
        for place, part in enumerate(split_locally(ctx, run, frames, 2 * ranges - 1, router)):
            yield from drain(part) if place % 2 else self._sorted(ctx, run, part)


class RangeSort(OrderingNode):
    def describe(self) -> str:
        return f"sort by {self._ways()}, as a range shuffle"

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return RangeSort(inputs[0], self.by, self.signs)

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        await inlets[0].open()
        await inlets[0].read_all()
        frames, own = inlets[0].take_buffered(), inlets[0].rows
        (total,) = await global_sizes(ctx, run, [inlets[0].size])
        if ctx.size == 1 or not total.rows:
            sink.send_metadata(None)
            await run.send(self._sorted(ctx, run, frames), sink)
            return
        frames = await self._unified_across_ranks(ctx, run, frames)
        ranges = partitions_for(total.budgets_filled, total.operator_budget, ctx.size)
        share = own / total.rows
        wanted = share * max(ranges * _SAMPLES_A_RANGE, 1024)
        samples = frames and await run.compute(
            self._sample, frames, wanted, int(share * total.operator_budget)
        )
        schema = positional_schema(
            [ordered.sort_key_type(self.schema[key].type) for key in self._keys]
        )
        table = table_of(
            schema, [await run.compute(concatenate, samples)] if samples else [], run.runtime
        )
        samples = [
            frame
            for theirs in await gather_from_ranks(ctx, table)
            for frame in theirs.record_batches()
        ]
        router = await run.compute(lambda: self._router(samples, ranges, ties=False))
        async with open_exchange(ctx, run, ranges, self.schema, router) as mover:
            await mover.finish(frames)
            sink.send_metadata(None)
            for part in mover.shuffler.local_partitions:
                await run.send(self._sorted(ctx, run, await mover.take(part)), sink)

    async def _unified_across_ranks(
        self, ctx: Context, run: TaskContext, frames: list[RecordBatch]
    ) -> list[RecordBatch]:
        """Give each ordered dictionary the same categories, and so the same codes, on all ranks."""
        places = ordered.ordered_columns(physical_layout_of(self.schema.types))
        if not places:
            return frames

        def fetch() -> list[list[pa.Array]]:
            return [list(ordered.dictionaries_of(frames, place).values()) for place in places]

        by_column = zip(*await gather_from_ranks(ctx, await run.compute(fetch)), strict=True)
        everyones = {
            place: [dictionary for theirs in by_rank for dictionary in theirs]
            for place, by_rank in zip(places, by_column, strict=True)
        }
        return await run.compute(ordered.unified, frames, self._keys, everyones)
