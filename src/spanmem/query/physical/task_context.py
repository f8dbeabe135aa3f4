"""What passes between the steps of a running plan, and how their work is run."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from spanmem.collectives.values import all_gather_async
from spanmem.context import Context
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.streaming import Receiver, Sender, compute
from spanmem.streaming._actors import process_in_order
from spanmem.streaming._scheduler import compute_span
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.record_batch import RecordBatch

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class HashPartitioning:
    """Each row is in the hash partition of its ``keys``. Ranks own runs of those, in turn."""

    keys: tuple[str, ...]
    partitions: int

    def __str__(self) -> str:
        return f"partitioned on {', '.join(self.keys)} into {self.partitions:,}"


def rename_partitioning(
    placement: HashPartitioning | None, names: Mapping[str, str]
) -> HashPartitioning | None:
    """None unless every key has a new name."""
    if placement is None or not all(key in names for key in placement.keys):
        return None
    return HashPartitioning(tuple(names[key] for key in placement.keys), placement.partitions)


class PartitionBatch(NamedTuple):
    """``part`` never falls. It is the partition where there is a `HashPartitioning`, and else the input
    of a concat that the rows came from.
    """

    part: int
    frame: RecordBatch


class InputSize(NamedTuple):
    """Of what a rank has of something. If ``whole``, that is all there will be."""

    nbytes: int
    rows: int
    is_complete: bool


class BatchStream:
    """A step's input. Await `open` first, which starts the step that fills it."""

    def __init__(self, receiver: Receiver[PartitionBatch], starter: Sender[None]) -> None:
        self.receiver, self._starter, self.ended = receiver, starter, False
        self.partitioning: HashPartitioning | None = None
        self.buffered = deque[PartitionBatch]()
        """Read ahead, and not yet taken."""
        self.rows = self.nbytes = 0
        """Of all that has been read ahead."""

    async def open(self) -> HashPartitioning | None:
        self._starter.send_metadata("start")
        found: HashPartitioning | None = await self.receiver.receive_metadata()
        self.partitioning = found
        return found

    @property
    def size(self) -> InputSize:
        return InputSize(self.nbytes, self.rows, self.ended)

    async def read_ahead(self) -> bool:
        """False at the end."""
        if chunk := await anext(self.receiver, None):
            self.buffered.append(chunk)
            self.rows, self.nbytes = self.rows + chunk.frame.rows, self.nbytes + chunk.frame.nbytes
        self.ended = chunk is None
        return not self.ended

    async def read_all(self) -> None:
        while await self.read_ahead():
            pass

    def take_buffered(self) -> list[RecordBatch]:
        return [self.buffered.popleft().frame for _ in range(len(self.buffered))]

    async def take(self, part: int) -> list[RecordBatch]:
        frames = []
        while (self.buffered or await self.read_ahead()) and self.buffered[0].part <= part:
            frames.append(self.buffered.popleft().frame)
        return frames

    def put_back(self) -> Receiver[PartitionBatch]:
        """The receiver, with what was read ahead before the rest."""
        while self.buffered:
            self.receiver._queue.messages.appendleft(self.buffered.pop())
        return self.receiver


class TaskContext:
    """What the steps of one action share on a rank.

    ``room`` is the most bytes that a step works on as one frame. On a GPU the work is queued from
    the loop's own thread, since waking another would take longer than most kernels.
    """

    def __init__(self, ctx: Context, scans: int) -> None:
        self.ranks = ctx
        """Those that share the files out, even where the steps run in a context of one rank."""
        self.runtime = runtime = ctx.runtime
        self.operator_budget = runtime.operator_budget
        self.read_allowance = runtime.working_bytes(Tier.HOST) // 4 // max(scans, 1)
        fitting = max(2 * self.operator_budget // runtime.batch_bytes, 1)
        self.threads = 1 if runtime.gpu else min(runtime.cores.count, fitting)
        self._thread_slots = asyncio.Semaphore(self.threads)

    def fits(self, nbytes: float, rows: float) -> bool:
        return self.budgets_filled(nbytes, rows) <= 1 or rows <= 1

    def budgets_filled(self, nbytes: float, rows: float) -> float:
        return budgets_filled(self.operator_budget, nbytes, rows)

    async def compute(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """For work that waits for no other rank's code."""
        if self.threads == 1:
            with self.runtime.recorder.span(*compute_span.get()):
                return function(*args)
        async with self._thread_slots:
            return await compute(function, *args)

    async def send(
        self, frames: Iterator[RecordBatch], sink: Sender[PartitionBatch], part: int = 0
    ) -> None:
        """Each is computed when the one before has been sent."""
        while (frame := await self.compute(next, frames, None)) is not None:
            if frame.rows:
                await sink.send(PartitionBatch(part, frame))

    async def map_in_order(
        self,
        source: Receiver[PartitionBatch],
        function: Callable[[RecordBatch], Iterator[RecordBatch]],
        use: Callable[[PartitionBatch], Any],
    ) -> None:
        """Await ``use`` for all that ``function`` makes, in order, with several frames in hand."""

        def begin(chunk: PartitionBatch) -> tuple[int, list[RecordBatch], Iterator[RecordBatch]]:
            frames = function(chunk.frame)
            return chunk.part, list(islice(frames, 2)), frames

        async def finish(begun: tuple[int, list[RecordBatch], Iterator[RecordBatch]]) -> None:
            part, ready, rest = begun
            more = len(ready) == 2
            while ready:
                if (frame := ready.pop(0)).rows:
                    await use(PartitionBatch(part, frame))
                if more and not ready:
                    ready = await self.compute(list, islice(rest, 1))

        await process_in_order(source, partial(self.compute, begin), finish, self.threads)


class SplitAndRetry:
    """Gives a pure function fewer rows at a time if it runs out of memory, then slowly more."""

    def __init__(self) -> None:
        self._most_rows = 1 << 31

    def __call__(
        self, function: Callable[[RecordBatch], Iterator[RecordBatch]], frame: RecordBatch
    ) -> Iterator[RecordBatch]:
        start = 0
        while rows := min(self._most_rows, frame.rows - start):
            try:
                made = function(frame.slice(start, rows))
                first = list(islice(made, 1))
            except (OutOfMemory, TakeTooLarge):
                if rows == 1:
                    raise
                self._most_rows = rows // 2
                continue
            start, self._most_rows = start + rows, max(self._most_rows, rows + rows // 8 + 1)
            while first:
                yield first.pop()
            yield from made


def budgets_filled(room: int, nbytes: float, rows: float) -> float:
    """How many times over rows would fill a room, with their hash table. They number in 31 bits."""
    return max(nbytes / room, 32 * rows / room, rows / (1 << 30))


async def gather_from_ranks(ctx: Context, value: _Result) -> list[_Result]:
    return [value] if ctx.size == 1 else await all_gather_async(value, ctx)


@dataclass(frozen=True)
class GlobalSize:
    """Of what all ranks have of something. ``room`` is the least that any of them has."""

    nbytes: int
    rows: int
    is_complete: bool
    operator_budget: int

    @property
    def budgets_filled(self) -> float:
        return budgets_filled(self.operator_budget, self.nbytes, self.rows)


async def global_sizes(
    ctx: Context, run: TaskContext, sizes: Sequence[InputSize]
) -> list[GlobalSize]:
    rooms, everyones = zip(*await gather_from_ranks(ctx, (run.operator_budget, sizes)), strict=True)
    columns = (zip(*same, strict=True) for same in zip(*everyones, strict=True))
    return [
        GlobalSize(sum(nbytes), sum(rows), all(whole), min(rooms))
        for nbytes, rows, whole in columns
    ]
