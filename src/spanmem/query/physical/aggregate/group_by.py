"""Group-by and distinct: each frame is reduced where it is, and only the results move."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.aggregate.functions import AggregateSpec
from spanmem.query.physical.aggregate.reducers import Aggregator, Deduplicator, Reducer
from spanmem.query.physical.batches import drain as drain
from spanmem.query.physical.batches import positional_schema, size_of, table_of
from spanmem.query.physical.exchange import by_keys, open_exchange, partitions_for, split_locally
from spanmem.query.physical.plan import PlanNode, column_indices, in_schema_order
from spanmem.query.physical.task_context import (
    BatchStream,
    HashPartitioning,
    InputSize,
    PartitionBatch,
    SplitAndRetry,
    TaskContext,
    gather_from_ranks,
    global_sizes,
)
from spanmem.streaming import Sender
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.record_batch import RecordBatch

_MOST_SPLITS = 8
_MOST_WAITING = 64


class PartialAggregates:
    """Partial frames, in order. They are combined as they come, for as long as that pays."""

    def __init__(self, ctx: Context, run: TaskContext, reducer: Reducer, depth: int = 0) -> None:
        self._ctx, self._run, self._reducer, self._depth = ctx, run, reducer, depth
        self._settled, self._fresh = list[RecordBatch](), list[RecordBatch]()
        self._bytes = self._rows = 0
        self._pays = True
        self._most_waiting = _MOST_WAITING

    def is_due(self, frame: RecordBatch) -> bool:
        """Whether to `settle` before this is added."""
        crowded = len(self._fresh) >= self._most_waiting
        return crowded or not self._run.fits(self._bytes + frame.nbytes, self._rows + frame.rows)

    def add(self, frame: RecordBatch) -> None:
        self._fresh.append(frame)
        self._bytes, self._rows = self._bytes + frame.nbytes, self._rows + frame.rows

    def settle(self, room_for: RecordBatch | None = None) -> None:
        if len(self._fresh) > 1 and self._pays:
            rows = self._rows
            self._fresh = [self._reducer.combine(concatenate_ordered(self._fresh))]
            self._bytes, self._rows = size_of(self._fresh)
            if 4 * self._rows > 3 * rows:
                self._pays = self._run.budgets_filled(self._bytes, self._rows) < 0.25
                self._most_waiting *= 4
        if self._run.budgets_filled(self._bytes, self._rows) > 0.5 or (
            room_for and self.is_due(room_for)
        ):
            self._settled += self._fresh
            self._fresh, self._bytes, self._rows = [], 0, 0

    def take(self) -> list[RecordBatch]:
        frames, self._settled, self._fresh = self._settled + self._fresh, [], []
        self._bytes = self._rows = 0
        return frames

    def combined(self, unsettled: Iterable[RecordBatch] = ()) -> Iterator[RecordBatch]:
        """All as partials that share no key. ``unsettled`` are more, whose keys may repeat."""
        reducer, run, distinct = self._reducer, self._run, True
        for frame in unsettled:
            if self.is_due(frame):
                self.settle(frame)
            self.add(frame)
            distinct = False
        size = size_of(frames := self.take())
        if not frames or (len(frames) == 1 and distinct):
            yield from frames
        elif run.fits(*size) or self._depth == _MOST_SPLITS or not reducer.keys:
            whole = reducer.combine(concatenate_ordered(frames))
            del frames
            yield whole
        else:
            count, depth = (
                partitions_for(run.budgets_filled(*size), run.operator_budget),
                self._depth + 1,
            )
            for part in split_locally(self._ctx, run, frames, count, by_keys(reducer.keys), depth):
                yield from PartialAggregates(self._ctx, run, reducer, depth).combined(drain(part))


class HashReduce(PlanNode):
    reorders_freely = True

    def __init__(
        self, schema: pa.Schema, source: PlanNode, keys: Sequence[str], by: Reducer
    ) -> None:
        super().__init__(schema, source)
        self._keys, self._reducer, self._halving = tuple(keys), by, SplitAndRetry()
        self.partitioning = self._usable(source.partitioning)

    def _usable(self, placement: HashPartitioning | None) -> HashPartitioning | None:
        return placement if placement and set(placement.keys) <= set(self._keys) else None

    def _described(self, what: str) -> str:
        return what + (", with no shuffle: already partitioned" if self.partitioning else "")

    def _start(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        for piece in frame.slices(self._reducer.added_row_bytes):
            yield from self._halving(lambda rows: map(self._reducer.start, [rows]), piece)

    def _finished(self, partials: Iterator[RecordBatch]) -> Iterator[RecordBatch]:
        for partial in partials:
            yield from self._reducer.finish(partial).slices()

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        placement, reducer = self._usable(await inlets[0].open()), self._reducer
        partials, current = PartialAggregates(ctx, run, reducer), 0
        if stays := bool(placement or ctx.size == 1):
            sink.send_metadata(placement)

        async def add(chunk: PartitionBatch) -> None:
            nonlocal current
            if placement and chunk.part != current:
                await run.send(self._finished(partials.combined()), sink, current)
                current = chunk.part
            if partials.is_due(chunk.frame):
                await run.compute(partials.settle, chunk.frame)
            partials.add(chunk.frame)

        await run.map_in_order(inlets[0].receiver, self._start, add)
        if not stays:
            await run.compute(partials.settle)
        if stays and (self._keys or partials._fresh or partials._settled):
            await run.send(self._finished(partials.combined()), sink, current)
            return
        nothing = await run.compute(
            reducer.start, RecordBatch.empty(run.runtime, self.inputs[0].schema.types)
        )
        schema, frames = positional_schema(nothing.layout.types), partials.take()
        if not self._keys:
            tables = await gather_from_ranks(ctx, table_of(schema, frames, run.runtime))
            if not stays:
                sink.send_metadata(None)
            if ctx.rank == 0:
                frames = [nothing, *(frame for table in tables for frame in table.record_batches())]
                await run.send(self._finished(partials.combined(frames)), sink)
            return
        (total,) = await global_sizes(ctx, run, [InputSize(*size_of(frames), is_complete=True)])
        placement = HashPartitioning(
            self._keys, partitions_for(total.budgets_filled, total.operator_budget, ctx.size)
        )
        self.notes[:] = [f"combined locally, then shuffled into {placement.partitions}"]
        moving = open_exchange(ctx, run, placement.partitions, schema, by_keys(reducer.keys))
        async with moving as mover:
            await mover.finish(frames)
            sink.send_metadata(placement)
            for part in mover.shuffler.local_partitions:
                combined = PartialAggregates(ctx, run, reducer).combined(mover.extract(part))
                await run.send(self._finished(combined), sink, part)


class GroupBy(HashReduce):
    def __init__(
        self, source: PlanNode, keys: Sequence[str], wanted: Sequence[AggregateSpec]
    ) -> None:
        schema = pa.schema([*map(source.schema.field, keys), *(each.field for each in wanted)])
        super().__init__(schema, source, keys, Aggregator(source.schema, keys, wanted))
        self._wanted = wanted

    def describe(self) -> str:
        by = f"group by {', '.join(self._keys)}" if self._keys else "aggregate"
        return self._described(f"{by}: {', '.join(map(str, self._wanted))}")


class Distinct(HashReduce):
    def __init__(self, source: PlanNode, on: Sequence[str], first: bool = False) -> None:
        super().__init__(
            source.schema, source, on, Deduplicator(column_indices(source.schema, on), first)
        )
        self._first = first

    def describe(self) -> str:
        keeping = ", keeping the first" if self._first else ""
        return self._described(f"distinct on {', '.join(self._keys)}{keeping}")

    def required_columns(self, names: Sequence[str]) -> list[list[str]] | None:
        keeps_the_same_rows = self._first and not self.inputs[0].order_varies
        if keeps_the_same_rows or set(names) <= set(self._keys):
            return [in_schema_order(self.schema, names, self._keys)]
        return None

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return Distinct(inputs[0], self._keys, self._first)
