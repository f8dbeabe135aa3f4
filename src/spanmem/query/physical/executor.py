"""Turns a plan into a network of actors, and runs it."""

import asyncio
import contextlib
import os
import queue
from collections import Counter
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device import forks
from spanmem.query.physical.arrow_scan import ArrowScan, check_shares
from spanmem.query.physical.plan import PlanNode, RowwiseNode, run_pipeline
from spanmem.query.physical.scan import FileScan, MemoryScan
from spanmem.query.physical.task_context import (
    BatchStream,
    HashPartitioning,
    PartitionBatch,
    TaskContext,
)
from spanmem.streaming import EndOfChannel, Network, Receiver, Sender, channel, fan_out
from spanmem.streaming._scheduler import compute_span
from spanmem.table import schemas

_Result = TypeVar("_Result")
Consumer = Callable[[Context, TaskContext, BatchStream], Awaitable[_Result]]


def check_same_plan(ctx: Context, plan: PlanNode, action: str) -> pa.Schema:
    """The result's schema, once all ranks are seen to have the same plan. All raise alike."""
    steps = list(plan.walk())
    for step in steps:
        if isinstance(step, MemoryScan):
            step.open_chunks()
    if ctx.size == 1:
        return plan.schema
    own = [(action, plan.schema), *((step.signature(), step.schema) for step in steps)]
    given = {place: step for place, step in enumerate(steps) if isinstance(step, ArrowScan)}
    own_summaries = {place: step.summary for place, step in given.items()}
    found, summaries = zip(*all_gather((own, own_summaries), ctx), strict=True)
    schema = plan.schema
    for rank, theirs in enumerate(found):
        pairs = list(zip(found[0], theirs, strict=False))
        for first, other in ((a, b) for (a, _), (b, _) in pairs if a != b):
            raise ValueError(
                f"rank 0 has {first} where rank {rank} has {other}; all ranks must build the same "
                "plan, from the same files, and call the same action"
            )
        for (_, a), (_, b) in reversed(pairs):
            schemas.merge(a, b, "rank 0's dataset", f"rank {rank}'s")
        schema = schemas.merge(schema if rank else theirs[0][1], theirs[0][1], "", "")
    inputs = [
        (step, [theirs[place] for theirs in summaries])
        for place, step in given.items()
        if all(place in theirs for theirs in summaries)
    ]
    check_shares(ctx, inputs)
    # Our own where it will do: no serialised form keeps the names inside a map type.
    return plan.schema if plan.schema.equals(schema) else schema


def is_local(ctx: Context, plan: PlanNode) -> bool:
    return ctx.size == 1 or plan.all_local


Ends = tuple[Receiver[PartitionBatch], Sender[None]]
"""A step's rows, and the way to start it."""


class _ActorGraphBuilder:
    """A step that several others read runs once, unless it only reads or holds rows."""

    def __init__(self, ctx: Context, plan: PlanNode, alone: bool) -> None:
        self.network = Network(ctx.single_rank() if alone else ctx)
        self.network._span = "plan"
        self.run = TaskContext(ctx, plan.open_scans)
        self._readers = Counter(source for step in plan.walk() for source in step.inputs)
        self._branches: dict[PlanNode, list[Ends]] = {}
        self._unwired: list[tuple[PlanNode, Receiver[None], Sender[PartitionBatch]]] = []

    def _is_shared(self, step: PlanNode) -> bool:
        return self._readers[step] > 1 and bool(step.inputs)

    def wire(self, plan: PlanNode) -> Ends:
        """Add an actor for each step, or for each run of `RowwiseNode` ones, with no recursion."""
        ends = self._ends_of(plan)
        while self._unwired:
            self._add_actor(*self._unwired.pop())
        return ends

    def _ends_of(self, step: PlanNode) -> Ends:
        if not self._is_shared(step):
            return self._connect(step)
        if step not in self._branches:
            source, starter = self._connect(step)
            senders, receivers = zip(*(channel() for _ in range(self._readers[step])), strict=True)
            self.network.add(fan_out, source, senders, buffered=True)
            self._branches[step] = [(receiver, starter) for receiver in receivers]
        return self._branches[step].pop()

    def _connect(self, step: PlanNode) -> Ends:
        (sink, receiver), (starter, start) = channel(), channel()
        self._unwired.append((step, start, sink))
        return receiver, starter

    def _add_actor(
        self, step: PlanNode, start: Receiver[None], sink: Sender[PartitionBatch]
    ) -> None:
        chain, source = list[RowwiseNode](), step
        while isinstance(source, RowwiseNode) and not (chain and self._is_shared(source)):
            chain.append(source)
            source = source.inputs[0]
        chain.reverse()
        inputs = [self._ends_of(each) for each in ([source] if chain else step.inputs)]
        self.network.add(_act, self.run, chain or step, inputs, start, sink)


async def _act(
    ctx: Context,
    run: TaskContext,
    work: PlanNode | list[RowwiseNode],
    inputs: list[Ends],
    start: Receiver[None],
    sink: Sender[PartitionBatch],
) -> None:
    try:
        await start.receive_metadata()
    except EndOfChannel:  # its readers have stopped short of it
        return
    inlets = [BatchStream(*ends) for ends in inputs]
    if isinstance(work, FileScan):
        compute_span.set(("read", work.source.description))
    else:
        steps = [work] if isinstance(work, PlanNode) else work
        compute_span.set(("operator", "; ".join(step.describe() for step in steps)))
    if isinstance(work, PlanNode):
        await work.run(ctx, run, inlets, sink)
    else:
        await run_pipeline(work, run, inlets[0], sink)


def _network(
    ctx: Context,
    plan: PlanNode,
    consumer: Consumer[Any],
    alone: bool = False,
    room: int | None = None,
) -> Network:
    wiring = _ActorGraphBuilder(ctx, plan, alone)
    wiring.run.operator_budget = min(wiring.run.operator_budget, room or wiring.run.operator_budget)

    async def consume(ctx: Context, run: TaskContext, ends: Ends) -> Any:
        compute_span.set(("operator", "the action"))
        await (inlet := BatchStream(*ends)).open()
        return await consumer(ctx, run, inlet)

    wiring.network.add(consume, wiring.run, wiring.wire(plan))
    return wiring.network


def execute(
    ctx: Context, plan: PlanNode, consumer: Consumer[_Result], room: int | None = None
) -> _Result:
    """All ranks call this together, after `check_same_plan`. ``room`` can lower `TaskContext.room`."""
    result: _Result = _network(ctx, plan, consumer, room=room).run()[-1]
    return result


@contextlib.contextmanager
def execute_in_background(
    ctx: Context, plan: PlanNode
) -> Generator[tuple[HashPartitioning | None, Generator[PartitionBatch]]]:
    """Runs a plan on another thread, a chunk ahead of the reader, who may stop at any point.

    Only a plan that `is_local` may be read at a pace that depends on other ranks.
    """
    alone, owner = is_local(ctx, plan), os.getpid()
    news = queue.SimpleQueue[tuple[Any, Callable[[], object]] | None]()

    async def hand_over(ctx: Context, run: TaskContext, inlet: BatchStream) -> None:
        loop, taken = asyncio.get_running_loop(), asyncio.Event()
        news.put((inlet.partitioning, lambda: None))
        async for chunk in inlet.receiver:
            news.put((chunk, partial(loop.call_soon_threadsafe, taken.set)))
            del chunk
            await taken.wait()
            taken.clear()

    def next_item() -> tuple[Any, Callable[[], object]] | None:
        if os.getpid() != owner:
            raise RuntimeError(forks.LEFT_BEHIND)
        with ctx.runtime.recorder.span("idle", "the next batch"):
            return news.get()

    def items() -> Generator[Any]:
        while item := next_item():
            with contextlib.suppress(RuntimeError):  # the network has failed, and says so next
                item[1]()
            yield item[0]
        outcome.result()

    network = _network(ctx, plan, hand_over, alone)
    outcome = network._start()
    outcome.add_done_callback(lambda _: news.put(None))
    try:
        chunks = items()
        yield next(chunks), chunks
    except Exception as error:
        if not (alone or ctx.communicator.failure()):
            ctx.communicator.fail(error)
        raise
    finally:
        if os.getpid() == owner:
            network._stop()
            outcome.exception()
