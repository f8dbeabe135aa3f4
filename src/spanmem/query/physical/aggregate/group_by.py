"""Group-by and distinct: each batch is reduced where it is, and only the results move."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.physical.aggregate.functions import AggregateSpec
from spanmem.query.physical.aggregate.reducers import Aggregator, Deduplicator, Reducer
from spanmem.query.physical.batches import drain, positional_schema, size_of, table_of
from spanmem.query.physical.exchange import by_keys, open_exchange, partitions_for, split_locally
from spanmem.query.physical.plan import PlanNode, column_indices, in_schema_order
from spanmem.query.physical.task_context import (
    BatchStream,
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

_MAX_SPLITS = 8
_MAX_WAITING = 64


class PartialAggregates:
    """Collects partial aggregates in order, and combines them early for as long as that pays."""

    def __init__(self, ctx: Context, task: TaskContext, reducer: Reducer, depth: int = 0) -> None:
        self._ctx, self._task, self._reducer, self._depth = ctx, task, reducer, depth
        self._settled, self._fresh = list[RecordBatch](), list[RecordBatch]()
        self._bytes = self._rows = 0
        self._pays = True
        self._max_waiting = _MAX_WAITING

    @property
    def is_empty(self) -> bool:
        return not (self._fresh or self._settled)

    def is_due(self, batch: RecordBatch) -> bool:
        """Say whether `settle` must be called before this batch is added."""
        crowded = len(self._fresh) >= self._max_waiting
        return crowded or not self._task.fits(self._bytes + batch.nbytes, self._rows + batch.rows)

    def add(self, batch: RecordBatch) -> None:
        self._fresh.append(batch)
        self._bytes, self._rows = self._bytes + batch.nbytes, self._rows + batch.rows

    def settle(self, next_batch: RecordBatch | None = None) -> None:
        """Combine the latest batches, and set them aside if they still fill much of the budget."""
        if len(self._fresh) > 1 and self._pays:
            rows = self._rows
            self._fresh = [self._reducer.combine(concatenate_ordered(self._fresh))]
            self._bytes, self._rows = size_of(self._fresh)
            if 4 * self._rows > 3 * rows:
                self._pays = self._task.budgets_filled(self._bytes, self._rows) < 0.25
                self._max_waiting *= 4
        if self._task.budgets_filled(self._bytes, self._rows) > 0.5 or (
            next_batch and self.is_due(next_batch)
        ):
            self._settled += self._fresh
            self._fresh, self._bytes, self._rows = [], 0, 0

    def take(self) -> list[RecordBatch]:
        batches, self._settled, self._fresh = self._settled + self._fresh, [], []
        self._bytes = self._rows = 0
        return batches

    def combined(self, unsettled: Iterable[RecordBatch] = ()) -> Iterator[RecordBatch]:
        """Yield all rows in batches that share no key, splitting what does not fit the budget.

        ``unsettled`` are further partial aggregates, in which keys may repeat.
        """
        reducer, task, distinct = self._reducer, self._task, True
        for batch in unsettled:
            if self.is_due(batch):
                self.settle(batch)
            self.add(batch)
            distinct = False
        batches = self.take()
        size = size_of(batches)
        if not batches or (len(batches) == 1 and distinct):
            yield from batches
        elif task.fits(*size) or self._depth == _MAX_SPLITS or not reducer.keys:
            whole = reducer.combine(concatenate_ordered(batches))
            del batches
            yield whole
        else:
            count = partitions_for(task.budgets_filled(*size), task.operator_budget)
            depth = self._depth + 1
            for part in split_locally(
                self._ctx, task, batches, count, by_keys(reducer.keys), depth
            ):
                yield from PartialAggregates(self._ctx, task, reducer, depth).combined(drain(part))


class HashReduce(PlanNode):
    """Reduces the rows of each key to one: first locally, and then after a shuffle if needed."""

    reorders_freely = True

    def __init__(
        self, schema: pa.Schema, source: PlanNode, keys: Sequence[str], by: Reducer
    ) -> None:
        super().__init__(schema, source)
        self._keys, self._reducer, self._split_and_retry = tuple(keys), by, SplitAndRetry()
        self.partitioning = self._usable(source.partitioning)

    def _usable(self, partitioning: Partitioning | None) -> Partitioning | None:
        return partitioning if partitioning and set(partitioning.keys) <= set(self._keys) else None

    def _described(self, what: str) -> str:
        return what + (", with no shuffle: already partitioned" if self.partitioning else "")

    def _start(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        for piece in batch.slices(self._reducer.added_row_bytes):
            yield from self._split_and_retry(lambda rows: map(self._reducer.start, [rows]), piece)

    def _finished(self, partials: Iterator[RecordBatch]) -> Iterator[RecordBatch]:
        for partial in partials:
            yield from self._reducer.finish(partial).slices()

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        partitioning, reducer = self._usable(await streams[0].open()), self._reducer
        partials, current = PartialAggregates(ctx, task, reducer), 0
        stays = bool(partitioning) or ctx.size == 1
        if stays:
            sink.send_metadata(partitioning)

        async def add(item: PartitionBatch) -> None:
            nonlocal current
            if partitioning and item.part != current:
                await task.send(self._finished(partials.combined()), sink, current)
                current = item.part
            if partials.is_due(item.batch):
                await task.compute(partials.settle, item.batch)
            partials.add(item.batch)

        await task.map_in_order(streams[0].receiver, self._start, add)
        if not stays:
            await task.compute(partials.settle)
        if stays and (self._keys or not partials.is_empty):
            await task.send(self._finished(partials.combined()), sink, current)
            return
        nothing = await task.compute(
            reducer.start, RecordBatch.empty(task.runtime, self.inputs[0].schema.types)
        )
        schema, batches = positional_schema(nothing.layout.types), partials.take()
        if not self._keys:
            tables = await gather_from_ranks(ctx, table_of(schema, batches, task.runtime))
            if not stays:
                sink.send_metadata(None)
            if ctx.rank == 0:
                batches = [
                    nothing,
                    *(batch for table in tables for batch in table.record_batches()),
                ]
                await task.send(self._finished(partials.combined(batches)), sink)
            return
        (total,) = await global_sizes(ctx, task, [InputSize(*size_of(batches), is_complete=True)])
        partitioning = Partitioning(
            self._keys, partitions_for(total.budgets_filled, total.operator_budget, ctx.size)
        )
        self.notes[:] = [f"combined locally, then shuffled into {partitioning.partitions}"]
        opening = open_exchange(ctx, task, partitioning.partitions, schema, by_keys(reducer.keys))
        async with opening as exchange:
            await exchange.finish(batches)
            sink.send_metadata(partitioning)
            for part in exchange.shuffler.local_partitions:
                combined = PartialAggregates(ctx, task, reducer).combined(exchange.extract(part))
                await task.send(self._finished(combined), sink, part)


class GroupBy(HashReduce):
    """Computes aggregates for each value of the keys."""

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
    """Keeps one row for each value of the keys: the ``first``, or otherwise any."""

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
