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
from spanmem.streaming._actors import in_order
from spanmem.streaming._stage import doing
from spanmem.table.frame import Frame
from spanmem.table.take import TooLarge

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Placement:
    """Each row is in the hash partition of its ``keys``. Ranks own runs of those, in turn."""

    keys: tuple[str, ...]
    partitions: int

    def __str__(self) -> str:
        return f"partitioned on {', '.join(self.keys)} into {self.partitions:,}"


def renamed(placement: Placement | None, names: Mapping[str, str]) -> Placement | None:
    """None unless every key has a new name."""
    if placement is None or not all(key in names for key in placement.keys):
        return None
    return Placement(tuple(names[key] for key in placement.keys), placement.partitions)


class Chunk(NamedTuple):
    """``part`` never falls. It is the partition where there is a `Placement`, and else the input
    of a concat that the rows came from.
    """

    part: int
    frame: Frame


class Seen(NamedTuple):
    """Of what a rank has of something. If ``whole``, that is all there will be."""

    nbytes: int
    rows: int
    whole: bool


class Inlet:
    """A step's input. Await `open` first, which starts the step that fills it."""

    def __init__(self, receiver: Receiver[Chunk], starter: Sender[None]) -> None:
        self.receiver, self._starter, self.ended = receiver, starter, False
        self.placement: Placement | None = None
        self.kept = deque[Chunk]()
        """Read ahead, and not yet taken."""
        self.rows = self.nbytes = 0
        """Of all that has been read ahead."""

    async def open(self) -> Placement | None:
        self._starter.send_metadata("start")
        found: Placement | None = await self.receiver.receive_metadata()
        self.placement = found
        return found

    @property
    def seen(self) -> Seen:
        return Seen(self.nbytes, self.rows, self.ended)

    async def read_ahead(self) -> bool:
        """False at the end."""
        if chunk := await anext(self.receiver, None):
            self.kept.append(chunk)
            self.rows, self.nbytes = self.rows + chunk.frame.rows, self.nbytes + chunk.frame.nbytes
        self.ended = chunk is None
        return not self.ended

    async def read_all(self) -> None:
        while await self.read_ahead():
            pass

    def take_kept(self) -> list[Frame]:
        return [self.kept.popleft().frame for _ in range(len(self.kept))]

    async def take(self, part: int) -> list[Frame]:
        frames = []
        while (self.kept or await self.read_ahead()) and self.kept[0].part <= part:
            frames.append(self.kept.popleft().frame)
        return frames

    def put_back(self) -> Receiver[Chunk]:
        """The receiver, with what was read ahead before the rest."""
        while self.kept:
            self.receiver._queue.messages.appendleft(self.kept.pop())
        return self.receiver


class Run:
    """What the steps of one action share on a rank.

    ``room`` is the most bytes that a step works on as one frame. On a GPU the work is queued from
    the loop's own thread, since waking another would take longer than most kernels.
    """

    def __init__(self, ctx: Context, scans: int) -> None:
        self.ranks = ctx
        """Those that share the files out, even where the steps run in a context of one rank."""
        self.memory = memory = ctx._manager
        self.room = memory.room_bytes
        self.read_allowance = memory.working_bytes(Tier.HOST) // 4 // max(scans, 1)
        fitting = max(2 * self.room // memory.batch_bytes, 1)
        self.threads = 1 if memory.gpu else min(memory.cores.count, fitting)
        self._turns = asyncio.Semaphore(self.threads)

    def fits(self, nbytes: float, rows: float) -> bool:
        return self.parts_for(nbytes, rows) <= 1 or rows <= 1

    def parts_for(self, nbytes: float, rows: float) -> float:
        return parts_of(self.room, nbytes, rows)

    async def do(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """For work that waits for no other rank's code."""
        if self.threads == 1:
            with self.memory.recorder.span(*doing.get()):
                return function(*args)
        async with self._turns:
            return await compute(function, *args)

    async def send(self, frames: Iterator[Frame], sink: Sender[Chunk], part: int = 0) -> None:
        """Each is computed when the one before has been sent."""
        while (frame := await self.do(next, frames, None)) is not None:
            if frame.rows:
                await sink.send(Chunk(part, frame))

    async def each(
        self,
        source: Receiver[Chunk],
        function: Callable[[Frame], Iterator[Frame]],
        use: Callable[[Chunk], Any],
    ) -> None:
        """Await ``use`` for all that ``function`` makes, in order, with several frames in hand."""

        def begin(chunk: Chunk) -> tuple[int, list[Frame], Iterator[Frame]]:
            frames = function(chunk.frame)
            return chunk.part, list(islice(frames, 2)), frames

        async def finish(begun: tuple[int, list[Frame], Iterator[Frame]]) -> None:
            part, ready, rest = begun
            more = len(ready) == 2
            while ready:
                if (frame := ready.pop(0)).rows:
                    await use(Chunk(part, frame))
                if more and not ready:
                    ready = await self.do(list, islice(rest, 1))

        await in_order(source, partial(self.do, begin), finish, self.threads)


class Halving:
    """Gives a pure function fewer rows at a time if it runs out of memory, then slowly more."""

    def __init__(self) -> None:
        self._most_rows = 1 << 31

    def __call__(
        self, function: Callable[[Frame], Iterator[Frame]], frame: Frame
    ) -> Iterator[Frame]:
        start = 0
        while rows := min(self._most_rows, frame.rows - start):
            try:
                made = function(frame.part(start, rows))
                first = list(islice(made, 1))
            except (OutOfMemory, TooLarge):
                if rows == 1:
                    raise
                self._most_rows = rows // 2
                continue
            start, self._most_rows = start + rows, max(self._most_rows, rows + rows // 8 + 1)
            while first:
                yield first.pop()
            yield from made


def parts_of(room: int, nbytes: float, rows: float) -> float:
    """How many times over rows would fill a room, with their hash table. They number in 31 bits."""
    return max(nbytes / room, 32 * rows / room, rows / (1 << 30))


async def from_all(ctx: Context, value: _Result) -> list[_Result]:
    return [value] if ctx.size == 1 else await all_gather_async(value, ctx)


@dataclass(frozen=True)
class Total:
    """Of what all ranks have of something. ``room`` is the least that any of them has."""

    nbytes: int
    rows: int
    whole: bool
    room: int

    @property
    def parts(self) -> float:
        return parts_of(self.room, self.nbytes, self.rows)


async def totals(ctx: Context, run: Run, sizes: Sequence[Seen]) -> list[Total]:
    rooms, everyones = zip(*await from_all(ctx, (run.room, sizes)), strict=True)
    columns = (zip(*same, strict=True) for same in zip(*everyones, strict=True))
    return [
        Total(sum(nbytes), sum(rows), all(whole), min(rooms)) for nbytes, rows, whole in columns
    ]
