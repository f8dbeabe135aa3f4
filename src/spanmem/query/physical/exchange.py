"""Repartitions rows: across the ranks, or within one when they are too many to work on at once."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.physical.batches import positional_schema, split_among_ranks, table_of
from spanmem.query.physical.plan import PlanNode, column_indices
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    TaskContext,
    gather_from_ranks,
)
from spanmem.shuffle.shuffler import Shuffler
from spanmem.table.flat_column import FlatColumn
from spanmem.table.ops.concat import BatchCoalescer, concatenate
from spanmem.table.record_batch import RecordBatch

FAN_OUT = 256
_MIN_PIECE_BYTES = 32 << 10
Router = Callable[[RecordBatch], tuple[int, ...] | FlatColumn]
"""A function that gives the indices of a batch's key columns, or each row's partition."""


def by_keys(indices: tuple[int, ...]) -> Router:
    """Return the router that hashes the columns at these indices."""
    return lambda batch: indices


class BatchExchange:
    """Feeds record batches through a `Shuffler`, joining small ones first.

    Each rank owns consecutive partitions. One thread inserts at a time.
    """

    def __init__(
        self,
        shuffler: Shuffler,
        task: TaskContext,
        schema: pa.Schema,
        router: Router,
        seed: int = 0,
    ) -> None:
        shuffler.note_schema(schema)
        self.shuffler = shuffler
        self._task = task
        self._router = router
        self._seed = seed
        self._max_bytes = min(task.runtime.batch_bytes, task.operator_budget)
        self._coalescer = BatchCoalescer(min(self._max_bytes, 256 << 20))

    def insert(self, batch: RecordBatch) -> None:
        for piece in batch.slices(max_bytes=self._max_bytes):
            self._send(self._coalescer.add(piece))

    def insert_all(self, batches: list[RecordBatch]) -> None:
        """Insert batches and flush. The list is emptied as this goes, so that they are freed."""
        batches.reverse()
        while batches:
            self.insert(batches.pop())
        self._send(self._coalescer.flush())

    def _send(self, runs: list[list[RecordBatch]]) -> None:
        for batch in map(concatenate, runs):
            self.shuffler.insert_routed(batch, self._router(batch), self._seed)

    async def finish(self, batches: list[RecordBatch] | None = None) -> None:
        """Insert the last batches, and end the input. All ranks call this."""
        await self._task.compute(self.insert_all, batches or [])
        if self.shuffler.ctx.size == 1:
            self.shuffler.finish()
        else:
            await self.shuffler.finish_async()

    def extract(self, partition: int) -> Iterator[RecordBatch]:
        for table in self.shuffler.extract(partition):
            for batch in table.record_batches():
                yield from batch.slices()

    async def take(self, partition: int) -> list[RecordBatch]:
        return await self._task.compute(list, self.extract(partition))


@contextlib.asynccontextmanager
async def open_exchange(
    ctx: Context, task: TaskContext, partitions: int, schema: pa.Schema, router: Router
) -> AsyncIterator[BatchExchange]:
    """Open an exchange across the ranks, and close it on leaving. All ranks call this."""
    arguments = partitions, "contiguous", ctx
    shuffler = Shuffler(*arguments) if ctx.size == 1 else await Shuffler.open_async(*arguments)
    with shuffler:
        yield BatchExchange(shuffler, task, schema, router)


def partitions_for(parts: float, budget: int, ranks: int = 1) -> int:
    """Choose how many partitions make each fit, for data of ``parts`` times the budget.

    There are never so many that a batch's pieces cost more to keep track of than to copy, for the
    time would then grow with the square of the data. Partitions that are too large are split again.
    """
    max_partitions = min(max(budget // _MIN_PIECE_BYTES, 8), FAN_OUT)
    return ranks * max(min(math.ceil(2 * parts / ranks), max_partitions // ranks), 1)


def split_locally(
    ctx: Context,
    task: TaskContext,
    batches: list[RecordBatch],
    partitions: int,
    router: Router,
    seed: int = 0,
) -> Iterator[list[RecordBatch]]:
    """Take this rank's batches out of the list, and yield their rows partition by partition."""
    if not batches:
        yield from ([] for _ in range(partitions))
        return
    with Shuffler(partitions, ctx=ctx.single_rank()) as shuffler:
        exchange = BatchExchange(
            shuffler, task, positional_schema(batches[0].layout.types), router, seed
        )
        exchange.insert_all(batches)
        shuffler.finish()
        for partition in range(partitions):
            yield list(exchange.extract(partition))


class HashShuffle(PlanNode):
    """Hash-partitions rows on some keys, unless they are so partitioned already.

    If no number of partitions is asked for, any partitioning on the same keys will do, and a new
    one has 32 partitions or more.
    """

    def __init__(
        self, source: PlanNode, on: Sequence[str], partitions: int | None, ranks: int
    ) -> None:
        super().__init__(source.schema, source)
        self._keys, self._asked, self._ranks = tuple(on), partitions, ranks
        self.target_partitioning = Partitioning(self._keys, partitions or -(-32 // ranks) * ranks)
        """The partitioning that this node makes, if it has to shuffle."""
        self.is_skipped = self._is_satisfied_by(source.partitioning)
        """Whether the input is known, before running, to need no shuffle."""
        if self.is_skipped:
            self.partitioning = source.partitioning
        elif partitions:
            self.partitioning = self.target_partitioning

    def _is_satisfied_by(self, found: Partitioning | None) -> bool:
        if not found:
            return False
        return found.keys == self._keys and self._asked in (None, found.partitions)

    def describe(self) -> str:
        into = f" into {self._asked:,}" if self._asked else ""
        skipped = ", skipped: already so partitioned" if self.is_skipped else ""
        return f"shuffle on {', '.join(self._keys)}{into}{skipped}"

    def router(self) -> Router:
        return by_keys(column_indices(self.schema, self._keys))

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        found = await streams[0].open()
        if self._is_satisfied_by(found):
            sink.send_metadata(found)
            async for item in streams[0].receiver:
                await sink.send(item)
            return
        partitions = self.target_partitioning.partitions
        async with open_exchange(ctx, task, partitions, self.schema, self.router()) as exchange:
            async for _, batch in streams[0].receiver:
                await task.compute(exchange.insert, batch)
            await exchange.finish()
            sink.send_metadata(self.target_partitioning)
            for partition in exchange.shuffler.local_partitions:
                await task.send(exchange.extract(partition), sink, partition)


class Rebalance(PlanNode):
    """Gives the ranks even shares of the rows, so that rank order is row order."""

    def __init__(self, source: PlanNode) -> None:
        super().__init__(source.schema, source)

    def describe(self) -> str:
        return "balance the ranks' rows"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        source, stream = self.inputs[0], streams[0]
        input_count = source.concat_input_count
        await stream.open()
        await stream.read_all()
        counts = [0] * input_count
        for part, batch in stream.buffered:
            counts[source.concat_input_of(part)] += batch.rows
        everyone = await gather_from_ranks(ctx, counts)
        totals = [sum(column) for column in zip(*everyone, strict=True)]
        starts = [
            sum(totals[:i]) + sum(theirs[i] for theirs in everyone[: ctx.rank])
            for i in range(input_count)
        ]
        bounds = [-(-sum(totals) * rank // ctx.size) for rank in range(ctx.size + 1)]

        def distribute(shuffler: Shuffler) -> None:
            while stream.buffered:
                part, batch = stream.buffered.popleft()
                input_index = source.concat_input_of(part)
                for rank, piece in split_among_ranks(batch, starts[input_index], bounds):
                    table = table_of(self.schema, [piece], task.runtime)
                    shuffler.insert_parts({rank * input_count + input_index: table})
                starts[input_index] += batch.rows

        partitions = ctx.size * input_count
        async with open_exchange(ctx, task, partitions, self.schema, by_keys(())) as exchange:
            await task.compute(distribute, exchange.shuffler)
            await exchange.finish()
            sink.send_metadata(None)
            for partition in exchange.shuffler.local_partitions:
                await task.send(exchange.extract(partition), sink)


def in_rank_order(node: PlanNode, ranks: int) -> PlanNode:
    """Return a plan whose row order is rank order.

    A concat breaks that, because it leaves each rank its share of every input.
    """
    return Rebalance(node) if ranks > 1 and node.concat_input_count > 1 else node
