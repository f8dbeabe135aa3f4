"""Group-by and distinct: each batch is reduced where it is, and only the results move."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.errors import OutOfMemory
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.codegen.aggregate_rows import TooManyGroups, aggregate_rows, can_aggregate
from spanmem.query.codegen.pipeline import NeedsInterpreting
from spanmem.query.physical.aggregate.reducers import Aggregator, Deduplicator, Reducer
from spanmem.query.physical.aggregate.spec import AggregateSpec
from spanmem.query.physical.batches import drain, positional_schema, size_of, table_of
from spanmem.query.physical.exchange import by_keys, open_exchange, partitions_for, split_locally
from spanmem.query.physical.pending import AnyBatch, PendingBatch, SplitAndRetry, materialize
from spanmem.query.physical.plan import PlanNode, column_indices
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    InputSize,
    TaskContext,
    gather_from_ranks,
    global_sizes,
)
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.record_batch import RecordBatch

_MAX_SPLITS = 8
_MAX_WAITING = 64
_ESTIMATED_GROUP_ROWS = 4


class PartialAggregates:
    """Collects partial aggregates in order, and combines them early for as long as that pays."""

    def __init__(self, ctx: Context, task: TaskContext, reducer: Reducer, depth: int = 0) -> None:
        self._ctx, self._task, self._reducer, self._depth = ctx, task, reducer, depth
        self._settled, self._fresh = list[RecordBatch](), list[RecordBatch]()
        self._bytes = self._rows = 0
        self._pays = True
        self.keys_may_repeat = False
        """Whether even one batch may have a key more than once."""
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
        if len(self._fresh) > (0 if self.keys_may_repeat else 1) and self._pays:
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
        reducer, task, distinct = self._reducer, self._task, not self.keys_may_repeat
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

    def __init__(
        self, schema: pa.Schema, source: PlanNode, keys: Sequence[str], by: Reducer
    ) -> None:
        super().__init__(schema, source)
        self._keys, self._reducer, self._split_and_retry = tuple(keys), by, SplitAndRetry()
        self.partitioning = self._usable(source.partitioning)
        self.estimated_rows = source.estimated_rows // _ESTIMATED_GROUP_ROWS if keys else 1

    def _usable(self, partitioning: Partitioning | None) -> Partitioning | None:
        return partitioning if partitioning and set(partitioning.keys) <= set(self._keys) else None

    def _described(self, what: str) -> str:
        return what + (", with no shuffle: already partitioned" if self.partitioning else "")

    def _starter(
        self, task: TaskContext, partials: PartialAggregates
    ) -> Callable[[AnyBatch], Iterator[RecordBatch]]:
        """Return the function that reduces each batch of a run."""
        return self._start

    def _start(self, batch: AnyBatch) -> Iterator[RecordBatch]:
        def start(rows: RecordBatch) -> Iterator[RecordBatch]:
            yield self._reducer.start(rows)

        for rows in materialize(batch):
            for piece in rows.slices(self._reducer.added_row_bytes):
                yield from self._split_and_retry(start, piece)

    def _finished(self, partials: Iterator[RecordBatch]) -> Iterator[RecordBatch]:
        for partial in partials:
            yield from self._reducer.finish(partial).slices()

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        partitioning, reducer = self._usable(await streams[0].open()), self._reducer
        partials, current = PartialAggregates(ctx, task, reducer), 0
        stays = bool(partitioning) or ctx.size == 1
        if stays:
            sink.send_metadata(partitioning)

        async def add(part: int, batch: RecordBatch) -> None:
            nonlocal current
            if partitioning and part != current:
                await task.send(self._finished(partials.combined()), sink, current)
                current = part
            if partials.is_due(batch):
                await task.compute(partials.settle, batch)
            partials.add(batch)

        await task.map_in_order(streams[0].receiver, self._starter(task, partials), add)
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

    takes_pending = True

    def __init__(
        self, source: PlanNode, keys: Sequence[str], wanted: Sequence[AggregateSpec]
    ) -> None:
        schema = pa.schema([*map(source.schema.field, keys), *(each.field for each in wanted)])
        self._aggregator = Aggregator(source.schema, keys, wanted)
        super().__init__(schema, source, keys, self._aggregator)
        self._wanted = wanted

    def _starter(
        self, task: TaskContext, partials: PartialAggregates
    ) -> Callable[[AnyBatch], Iterator[RecordBatch]]:
        """Aggregate within each batch's own kernel, until a batch has too many groups for that."""
        schema = self.inputs[0].schema
        keys, states = column_indices(schema, self._keys), self._aggregator.states()
        is_fused = task.generates_code and can_aggregate(schema, keys, states)

        def start(batch: AnyBatch) -> Iterator[RecordBatch]:
            nonlocal is_fused
            if not is_fused:
                return self._start(batch)
            pending = batch if isinstance(batch, PendingBatch) else PendingBatch(batch, ())
            try:
                partial = aggregate_rows(pending.source, pending.steps, keys, states)
            except (TooManyGroups, NeedsInterpreting, OutOfMemory, TakeTooLarge):
                is_fused = False
                return self._start(batch)
            if pending.producer:
                pending.producer.is_fused = True
            partials.keys_may_repeat = True
            return iter([partial] if partial else [])

        return start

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
