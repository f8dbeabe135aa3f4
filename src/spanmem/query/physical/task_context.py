"""What passes between the nodes of a running plan, and how their work is run."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

from spanmem.collectives.values import all_gather_async
from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.memory.buffer import Tier
from spanmem.query.codegen import kernel
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.query.physical.metrics import OperatorMetrics, running_operator
from spanmem.query.physical.pending import AnyBatch, PendingBatch, materialize
from spanmem.streaming import Receiver, Sender, compute
from spanmem.streaming._actors import process_in_order
from spanmem.streaming._scheduler import compute_span
from spanmem.table.record_batch import RecordBatch

_Result = TypeVar("_Result")
_Batch = TypeVar("_Batch", bound=AnyBatch)


def rename_partitioning(
    partitioning: Partitioning | None, names: Mapping[str, str]
) -> Partitioning | None:
    """Return a partitioning with its keys renamed, or None unless every key has a new name."""
    if partitioning is None or not all(key in names for key in partitioning.keys):
        return None
    return Partitioning(tuple(names[key] for key in partitioning.keys), partitioning.partitions)


class PartitionBatch(NamedTuple):
    """A batch on its way between two nodes, with the part of the rows that it belongs to.

    ``part`` never falls. It is the partition where there is a `Partitioning`, and otherwise the
    input of a concat that the rows came from. On the way to a node that `takes_pending`, ``batch``
    may really be a `PendingBatch`.
    """

    part: int
    batch: RecordBatch


class InputSize(NamedTuple):
    """How much of an input one rank has read. If ``is_complete``, that is all of it."""

    nbytes: int
    rows: int
    is_complete: bool


class BatchStream:
    """A node's input. Await `open` first, which starts the node that fills it.

    If the node `takes_pending`, the receiver's batches may be `PendingBatch`es.
    """

    def __init__(self, receiver: Receiver[PartitionBatch], starter: Sender[None]) -> None:
        self.receiver = receiver
        self._starter = starter
        self._is_started = self.is_open = False
        self.ended = False
        self.partitioning: Partitioning | None = None
        self.buffered = deque[PartitionBatch]()
        """The batches that have been read ahead, and not yet taken."""
        self.rows = self.nbytes = 0
        """The size of all that has been read ahead."""

    def start(self) -> None:
        """Start the node that fills the stream, without waiting for it."""
        if not self._is_started:
            self._is_started = True
            self._starter.send_metadata("start")

    async def open(self) -> Partitioning | None:
        """`start` the stream, and return the partitioning of its rows."""
        if not self.is_open:
            self.start()
            self.partitioning = await self.receiver.receive_metadata()
            self.is_open = True
        return self.partitioning

    @property
    def size(self) -> InputSize:
        return InputSize(self.nbytes, self.rows, self.ended)

    async def read_ahead(self) -> bool:
        """Buffer the rows of one more batch, if it has any. Return False at the stream's end."""
        item = await anext(self.receiver, None)
        if item is None:
            self.ended = True
            return False
        with operator_span(item.batch):
            batches = list(materialize(item.batch))
        for batch in batches:
            self.buffered.append(PartitionBatch(item.part, batch))
            self.rows, self.nbytes = self.rows + batch.rows, self.nbytes + batch.nbytes
        return True

    async def read_all(self) -> None:
        while await self.read_ahead():
            pass

    def take_buffered(self) -> list[RecordBatch]:
        return [self.buffered.popleft().batch for _ in range(len(self.buffered))]

    async def take(self, part: int) -> list[RecordBatch]:
        """Take the batches of every part up to this one."""
        batches = []
        while self.buffered or await self.read_ahead():
            if self.buffered and self.buffered[0].part > part:
                break
            if self.buffered:
                batches.append(self.buffered.popleft().batch)
        return batches

    def put_back(self) -> Receiver[PartitionBatch]:
        """Return the receiver, with the buffered batches put back in front of the rest."""
        while self.buffered:
            self.receiver.put_back(self.buffered.pop())
        return self.receiver


@contextmanager
def operator_span(batch: AnyBatch) -> Iterator[None]:
    """Count the running of a pending batch as work of the operator that gave it."""
    if not isinstance(batch, PendingBatch):
        yield
        return
    metrics = batch.producer or running_operator.get()
    with batch.source.runtime.recorder.span(*compute_span.get()), metrics.timing():
        yield


class TaskContext:
    """The budgets and threads that the nodes of one action share on a rank.

    ``operator_budget`` is the most bytes that a node works on as one batch. On a GPU the work is
    queued from the loop's own thread, since waking another would take longer than most kernels.
    """

    def __init__(self, ctx: Context, scans: int) -> None:
        self.ranks = ctx
        """The ranks that share out the files, even if the nodes run in a context of one rank."""
        self.runtime = runtime = ctx.runtime
        self.operator_budget = runtime.operator_budget
        self.read_allowance = runtime.working_bytes(Tier.HOST) // 4 // max(scans, 1)
        fitting = max(2 * self.operator_budget // runtime.batch_bytes, 1)
        self.threads = 1 if runtime.gpu else min(runtime.cores.count, fitting)
        self.generates_code = kernel.is_available(runtime)
        self.scans_may_overlap = False
        """Whether memory is so ample that a join may start both its sides at once."""
        self.has_paused_side = False
        """Whether a join has left a side half read, and with it a scan open."""
        self.key_filters = defaultdict[object, list[KeyFilter]](list)
        """The runtime filters of each scan. Joins add to a list while the scan may be running."""
        self._thread_slots = asyncio.Semaphore(self.threads)

    def fits(self, nbytes: float, rows: float) -> bool:
        """Say whether rows of this size can be worked on as one batch."""
        return self.budgets_filled(nbytes, rows) <= 1 or rows <= 1

    def budgets_filled(self, nbytes: float, rows: float) -> float:
        return budgets_filled(self.operator_budget, nbytes, rows)

    async def compute(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Call a function, on a thread if there are several. It must wait for no other rank."""
        timing = running_operator.get().timing()
        if self.threads == 1:
            with self.runtime.recorder.span(*compute_span.get()), timing:
                return function(*args)
        async with self._thread_slots:
            with timing:
                return await compute(function, *args)

    async def send(self, batches: Iterator[AnyBatch], sink: "BatchSink", part: int = 0) -> None:
        """Send the batches that have rows, computing each when the one before has been sent."""
        while (batch := await self.compute(next, batches, None)) is not None:
            if batch.rows:
                await sink.send((part, batch))

    async def map_in_order(
        self,
        source: Receiver[PartitionBatch],
        function: Callable[[AnyBatch], Iterator[_Batch]],
        use: Callable[[int, _Batch], Any],
    ) -> None:
        """Await ``use(part, batch)`` for all that ``function`` makes, in order, on threads."""

        def begin(item: PartitionBatch) -> tuple[int, list[_Batch], Iterator[_Batch]]:
            batches = function(item.batch)
            return item.part, list(islice(batches, 2)), batches

        async def finish(begun: tuple[int, list[_Batch], Iterator[_Batch]]) -> None:
            part, ready, rest = begun
            more = len(ready) == 2
            while ready:
                batch = ready.pop(0)
                if batch.rows:
                    await use(part, batch)
                if more and not ready:
                    ready = await self.compute(list, islice(rest, 1))

        await process_in_order(source, partial(self.compute, begin), finish, self.threads)


class BatchSink:
    """A node's output. It runs a pending batch's steps, unless the reader `takes_pending`."""

    def __init__(
        self,
        task: TaskContext,
        sender: Sender[PartitionBatch],
        metrics: OperatorMetrics,
        keeps_pending: bool,
    ) -> None:
        self._task, self._sender = task, sender
        self._metrics, self._keeps_pending = metrics, keeps_pending

    def send_metadata(self, partitioning: Partitioning | None) -> None:
        self._sender.send_metadata(partitioning)

    async def send(self, item: tuple[int, AnyBatch]) -> None:
        """Send a batch, after the part that it belongs to."""
        part, batch = item
        del item
        if isinstance(batch, RecordBatch):
            self._metrics.rows += batch.rows
            await self._sender.send(PartitionBatch(part, batch))
        elif self._keeps_pending:
            pending = PendingBatch(batch.source, batch.steps, self._metrics)
            await self._sender.send(PartitionBatch(part, cast(RecordBatch, pending)))
        else:
            await self._task.send(materialize(batch), self, part)


def budgets_filled(budget: int, nbytes: float, rows: float) -> float:
    """Return how many times over some rows and their hash table would fill a budget.

    Row numbers have 31 bits, which limits a batch too.
    """
    return max(nbytes / budget, 32 * rows / budget, rows / (1 << 30))


async def gather_from_ranks(ctx: Context, value: _Result) -> list[_Result]:
    return [value] if ctx.size == 1 else await all_gather_async(value, ctx)


@dataclass(frozen=True)
class GlobalSize:
    """The sum of all ranks' `InputSize`, with the least ``operator_budget`` that any has."""

    nbytes: int
    rows: int
    is_complete: bool
    operator_budget: int

    @property
    def budgets_filled(self) -> float:
        return budgets_filled(self.operator_budget, self.nbytes, self.rows)


async def global_sizes(
    ctx: Context, task: TaskContext, sizes: Sequence[InputSize]
) -> list[GlobalSize]:
    """Sum the sizes of some inputs over the ranks. All ranks call this."""
    budgets, everyones = zip(
        *await gather_from_ranks(ctx, (task.operator_budget, sizes)), strict=True
    )
    columns = (zip(*same, strict=True) for same in zip(*everyones, strict=True))
    return [
        GlobalSize(sum(nbytes), sum(rows), all(whole), min(budgets))
        for nbytes, rows, whole in columns
    ]
