"""Brings rows together: across the ranks, or within one when they are too many to work on."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.batches import positional_schema, split_among_ranks, table_of
from spanmem.query.physical.plan import PlanNode, column_indices, in_schema_order
from spanmem.query.physical.task_context import (
    BatchStream,
    HashPartitioning,
    PartitionBatch,
    TaskContext,
    gather_from_ranks,
)
from spanmem.shuffle.shuffler import Shuffler
from spanmem.streaming import Sender
from spanmem.table.flat_column import FlatColumn
from spanmem.table.ops.concat import BatchCoalescer, concatenate
from spanmem.table.record_batch import RecordBatch

FAN_OUT = 256
_LEAST_PIECE_BYTES = 32 << 10
Router = Callable[[RecordBatch], tuple[int, ...] | FlatColumn]
"""Gives a frame's key columns, or each row's partition."""


def by_keys(places: tuple[int, ...]) -> Router:
    return lambda frame: places


class BatchExchange:
    """A `Shuffler` of frames, whose ranks own runs of partitions. One thread inserts at a time."""

    def __init__(
        self, shuffler: Shuffler, run: TaskContext, schema: pa.Schema, router: Router, seed: int = 0
    ) -> None:
        shuffler.note_schema(schema)
        self.shuffler, self._run, self._router, self._seed = shuffler, run, router, seed
        self._most = min(run.runtime.batch_bytes, run.operator_budget)
        self._coalescer = BatchCoalescer(min(self._most, 256 << 20))

    def insert(self, frame: RecordBatch) -> None:
        for piece in frame.slices(most=self._most):
            self._send(self._coalescer.add(piece))

    def insert_all(self, frames: list[RecordBatch]) -> None:
        """Empties the list as it goes, so that the frames are freed."""
        frames.reverse()
        while frames:
            self.insert(frames.pop())
        self._send(self._coalescer.flush())

    def _send(self, runs: list[list[RecordBatch]]) -> None:
        for frame in map(concatenate, runs):
            self.shuffler.insert_routed(frame, self._router(frame), self._seed)

    async def finish(self, frames: list[RecordBatch] | None = None) -> None:
        await self._run.compute(self.insert_all, frames or [])
        if self.shuffler.ctx.size == 1:
            self.shuffler.finish()
        else:
            await self.shuffler.finish_async()

    def extract(self, partition: int) -> Iterator[RecordBatch]:
        for table in self.shuffler.extract(partition):
            for frame in table.record_batches():
                yield from frame.slices()

    async def take(self, partition: int) -> list[RecordBatch]:
        return await self._run.compute(list, self.extract(partition))


@contextlib.asynccontextmanager
async def open_exchange(
    ctx: Context, run: TaskContext, partitions: int, schema: pa.Schema, router: Router
) -> AsyncIterator[BatchExchange]:
    arguments = partitions, "contiguous", ctx
    shuffler = Shuffler(*arguments) if ctx.size == 1 else await Shuffler.open_async(*arguments)
    with shuffler:
        yield BatchExchange(shuffler, run, schema, router)


def partitions_for(parts: float, room: int, ranks: int = 1) -> int:
    """For data that fills the room ``parts`` times, so that each partition should fit in it.

    There are never so many that a batch's pieces cost more to keep track of than to copy, for the
    time would then grow with the square of the data. Partitions that are too large are split again.
    """
    most = min(max(room // _LEAST_PIECE_BYTES, 8), FAN_OUT)
    return ranks * max(min(math.ceil(2 * parts / ranks), most // ranks), 1)


def split_locally(
    ctx: Context,
    run: TaskContext,
    frames: list[RecordBatch],
    partitions: int,
    router: Router,
    seed: int = 0,
) -> Iterator[list[RecordBatch]]:
    """This rank's frames, which it takes out of the list, by partition."""
    if not frames:
        yield from ([] for _ in range(partitions))
        return
    with Shuffler(partitions, ctx=ctx.single_rank()) as shuffler:
        mover = BatchExchange(
            shuffler, run, positional_schema(frames[0].layout.types), router, seed
        )
        mover.insert_all(frames)
        shuffler.finish()
        for partition in range(partitions):
            yield list(mover.extract(partition))


class HashShuffle(PlanNode):
    """With no number of partitions, any on the same keys will do, and else there are 32 or more."""

    def __init__(
        self, source: PlanNode, on: Sequence[str], partitions: int | None, ranks: int
    ) -> None:
        super().__init__(source.schema, source)
        self._keys, self._asked, self._ranks = tuple(on), partitions, ranks
        self.wanted = HashPartitioning(self._keys, partitions or -(-32 // ranks) * ranks)
        self.is_needless = self._will_do(source.partitioning)
        self.partitioning = (
            source.partitioning if self.is_needless else self.wanted if partitions else None
        )

    def _will_do(self, found: HashPartitioning | None) -> bool:
        return bool(found and found.keys == self._keys and self._asked in (None, found.partitions))

    def describe(self) -> str:
        into = f" into {self._asked:,}" if self._asked else ""
        skipped = ", skipped: already so partitioned" if self.is_needless else ""
        return f"shuffle on {', '.join(self._keys)}{into}{skipped}"

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return [in_schema_order(self.schema, names, self._keys)]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return HashShuffle(inputs[0], self._keys, self._asked, self._ranks)

    def router(self) -> Router:
        return by_keys(column_indices(self.schema, self._keys))

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        if self._will_do(found := await inlets[0].open()):
            sink.send_metadata(found)
            async for chunk in inlets[0].receiver:
                await sink.send(chunk)
            return
        partitions = self.wanted.partitions
        async with open_exchange(ctx, run, partitions, self.schema, self.router()) as mover:
            async for _, frame in inlets[0].receiver:
                await run.compute(mover.insert, frame)
            await mover.finish()
            sink.send_metadata(self.wanted)
            for partition in mover.shuffler.local_partitions:
                await run.send(mover.extract(partition), sink, partition)


class Rebalance(PlanNode):
    """Gives the ranks even shares of the rows, so that rank order is row order."""

    def __init__(self, source: PlanNode) -> None:
        super().__init__(source.schema, source)

    def describe(self) -> str:
        return "balance the ranks' rows"

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return [in_schema_order(self.schema, names) or self.schema.names[:1]]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return Rebalance(inputs[0])

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        inlet, runs = inlets[0], self.inputs[0].inputs_in_order
        await inlet.open()
        await inlet.read_all()
        counts = [0] * runs
        for part, frame in inlet.buffered:
            counts[part * (runs > 1)] += frame.rows
        everyone = await gather_from_ranks(ctx, counts)
        totals = [sum(column) for column in zip(*everyone, strict=True)]
        starts = [
            sum(totals[:i]) + sum(theirs[i] for theirs in everyone[: ctx.rank]) for i in range(runs)
        ]
        bounds = [-(-sum(totals) * rank // ctx.size) for rank in range(ctx.size + 1)]

        def deal(shuffler: Shuffler) -> None:
            while inlet.buffered:
                part, frame = inlet.buffered.popleft()
                part *= runs > 1
                for rank, piece in split_among_ranks(frame, starts[part], bounds):
                    table = table_of(self.schema, [piece], run.runtime)
                    shuffler.insert_parts({rank * runs + part: table})
                starts[part] += frame.rows

        async with open_exchange(ctx, run, ctx.size * runs, self.schema, by_keys(())) as mover:
            await run.compute(deal, mover.shuffler)
            await mover.finish()
            sink.send_metadata(None)
            for partition in mover.shuffler.local_partitions:
                await run.send(mover.extract(partition), sink)


def in_rank_order(step: PlanNode, ranks: int) -> PlanNode:
    """A concat leaves each rank its share of every input."""
    return Rebalance(step) if ranks > 1 and step.inputs_in_order > 1 else step
