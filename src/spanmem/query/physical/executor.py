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
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.physical.metrics import OperatorMetrics, running_operator
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import RowwiseNode, run_pipeline
from spanmem.query.physical.scans.arrow import ArrowScan, check_shares
from spanmem.query.physical.scans.files import FileScan
from spanmem.query.physical.scans.memory import MemoryScan
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    PartitionBatch,
    TaskContext,
)
from spanmem.streaming import EndOfChannel, Network, Receiver, Sender, channel, fan_out
from spanmem.streaming._scheduler import compute_span
from spanmem.table import schemas

_MAX_OVERLAPPING_SCANS = 12
_IDLE_SECONDS = 0.5
"""The longest wait. Once Polars is imported, Ctrl-C no longer ends one that has no timeout."""
_Result = TypeVar("_Result")
Consumer = Callable[[Context, TaskContext, BatchStream], Awaitable[_Result]]


def check_same_plan(ctx: Context, plan: PlanNode, action: str) -> pa.Schema:
    """Check that all ranks run the same plan and action, and return the result's schema.

    All ranks call this, and all raise the same error.
    """
    nodes = list(plan.walk())
    for node in nodes:
        if isinstance(node, MemoryScan):
            node.open_batches()
    if ctx.size == 1:
        return plan.schema
    own = [(action, plan.schema), *((node.signature(), node.schema) for node in nodes)]
    given = {index: node for index, node in enumerate(nodes) if isinstance(node, ArrowScan)}
    own_summaries = {index: node.summary for index, node in given.items()}
    found, summaries = zip(*all_gather((own, own_summaries), ctx), strict=True)
    schema = plan.schema
    for rank, theirs in enumerate(found):
        pairs = list(zip(found[0], theirs, strict=False))
        for (first, _), (other, _) in pairs:
            if first != other:
                raise ValueError(
                    f"rank 0 has {first} where rank {rank} has {other}; all ranks must build the "
                    "same plan, from the same files, and call the same action"
                )
        for (_, a), (_, b) in reversed(pairs):
            schemas.merge(a, b, "rank 0's dataset", f"rank {rank}'s")
        schema = schemas.merge(schema if rank else theirs[0][1], theirs[0][1], "", "")
    inputs = [
        (node, [theirs[index] for theirs in summaries])
        for index, node in given.items()
        if all(index in theirs for theirs in summaries)
    ]
    check_shares(ctx, inputs)
    # Our own where it will do: no serialised form keeps the names inside a map type.
    return plan.schema if plan.schema.equals(schema) else schema


def is_local(ctx: Context, plan: PlanNode) -> bool:
    """Say whether a plan runs with no collective call."""
    return ctx.size == 1 or plan.all_local


def _scans_may_overlap(ctx: Context, nodes: list[PlanNode]) -> bool:
    """Say whether a GPU has room for all that a plan reads, so that its scans can run at once."""
    scans = [node for node in nodes if isinstance(node, FileScan)]
    if not (ctx.runtime.gpu and 1 < len(scans) <= _MAX_OVERLAPPING_SCANS):
        return False
    return sum(scan.source.nbytes for scan in scans) <= 2 * ctx.runtime.operator_budget


NodeChannels = tuple[Receiver[PartitionBatch], Sender[None]]
"""The channel that carries a node's rows, and the one that starts the node."""


class _ActorGraphBuilder:
    """Builds the network of actors for a plan.

    A node that several others read runs once, unless it `runs_for_each_reader`.
    """

    def __init__(self, ctx: Context, plan: PlanNode, alone: bool) -> None:
        self.network = Network(ctx.single_rank() if alone else ctx)
        self.network.span_kind = "plan"
        self.task = TaskContext(ctx, plan.open_scans)
        nodes = list(plan.walk())
        for node in nodes:
            node.metrics.restart()
        self.task.scans_may_overlap = _scans_may_overlap(ctx, nodes)
        self._readers = Counter(source for node in nodes for source in node.inputs)
        self._branches: dict[PlanNode, list[NodeChannels]] = {}
        self._unwired: list[tuple[PlanNode, Receiver[None], Sender[PartitionBatch], bool]] = []

    def _is_shared(self, node: PlanNode) -> bool:
        return self._readers[node] > 1 and not node.runs_for_each_reader

    def wire(self, plan: PlanNode) -> NodeChannels:
        """Add an actor for each node, or for each run of `RowwiseNode` ones, with no recursion."""
        channels = self._channels_of(plan, takes_pending=False)
        while self._unwired:
            self._add_actor(*self._unwired.pop())
        return channels

    def _channels_of(self, node: PlanNode, takes_pending: bool) -> NodeChannels:
        if not self._is_shared(node):
            return self._connect(node, takes_pending)
        if node not in self._branches:
            source, starter = self._connect(node, takes_pending=False)
            senders, receivers = zip(*(channel() for _ in range(self._readers[node])), strict=True)
            self.network.add(fan_out, source, senders, buffered=True)
            self._branches[node] = [(receiver, starter) for receiver in receivers]
        return self._branches[node].pop()

    def _connect(self, node: PlanNode, takes_pending: bool) -> NodeChannels:
        (sender, receiver), (starter, start) = channel(), channel()
        self._unwired.append((node, start, sender, takes_pending))
        return receiver, starter

    def _add_actor(
        self,
        node: PlanNode,
        start: Receiver[None],
        sender: Sender[PartitionBatch],
        keeps_pending: bool,
    ) -> None:
        chain, source = list[RowwiseNode](), node
        while isinstance(source, RowwiseNode) and not (chain and self._is_shared(source)):
            chain.append(source)
            source = source.inputs[0]
        chain.reverse()
        sources = [source] if chain else node.inputs
        inputs = [self._channels_of(each, node.takes_pending) for each in sources]
        self.network.add(_run_node, self.task, chain or node, inputs, start, sender, keeps_pending)


async def _run_node(
    ctx: Context,
    task: TaskContext,
    work: PlanNode | list[RowwiseNode],
    inputs: list[NodeChannels],
    start: Receiver[None],
    sender: Sender[PartitionBatch],
    keeps_pending: bool,
) -> None:
    """Run one node, or one pipeline of row-wise nodes, once a reader has opened it."""
    try:
        await start.receive_metadata()
    except EndOfChannel:  # its readers have stopped short of it
        return
    streams = [BatchStream(*channels) for channels in inputs]
    nodes = [work] if isinstance(work, PlanNode) else work
    running_operator.set(nodes[-1].metrics)
    if isinstance(work, FileScan):
        compute_span.set(("read", work.source.description))
    else:
        # Only a profile shows the text, and expressions take long to write.
        described = nodes if task.runtime.recorder.watchers else []
        compute_span.set(("operator", "; ".join(node.describe() for node in described)))
    sink = BatchSink(task, sender, nodes[-1].metrics, keeps_pending)
    if isinstance(work, PlanNode):
        await work.run(ctx, task, streams, sink)
    else:
        await run_pipeline(work, task, streams[0], sink)


def _network(
    ctx: Context,
    plan: PlanNode,
    consumer: Consumer[Any],
    alone: bool = False,
    budget: int | None = None,
) -> Network:
    builder = _ActorGraphBuilder(ctx, plan, alone)
    if budget:
        builder.task.operator_budget = min(builder.task.operator_budget, budget)

    async def consume(ctx: Context, task: TaskContext, channels: NodeChannels) -> Any:
        compute_span.set(("operator", "the action"))
        running_operator.set(OperatorMetrics())
        stream = BatchStream(*channels)
        await stream.open()
        return await consumer(ctx, task, stream)

    builder.network.add(consume, builder.task, builder.wire(plan))
    return builder.network


def execute(
    ctx: Context, plan: PlanNode, consumer: Consumer[_Result], budget: int | None = None
) -> _Result:
    """Run a plan, and return what ``consumer`` makes of this rank's rows.

    All ranks call this together, after `check_same_plan`. ``budget`` can lower
    `TaskContext.operator_budget`.
    """
    result: _Result = _network(ctx, plan, consumer, budget=budget).run()[-1]
    return result


@contextlib.contextmanager
def execute_in_background(
    ctx: Context, plan: PlanNode
) -> Generator[tuple[Partitioning | None, Generator[PartitionBatch]]]:
    """Run a plan on another thread, one batch ahead of the reader, who may stop at any point.

    Only a plan that `is_local` may be read at a pace that depends on other ranks.
    """
    alone, owner = is_local(ctx, plan), os.getpid()
    handoffs = queue.SimpleQueue[tuple[Any, Callable[[], object]] | None]()

    async def hand_over(ctx: Context, task: TaskContext, stream: BatchStream) -> None:
        loop, taken = asyncio.get_running_loop(), asyncio.Event()
        handoffs.put((stream.partitioning, lambda: None))
        async for item in stream.receiver:
            handoffs.put((item, partial(loop.call_soon_threadsafe, taken.set)))
            del item
            await taken.wait()
            taken.clear()

    def next_item() -> tuple[Any, Callable[[], object]] | None:
        if os.getpid() != owner:
            raise RuntimeError(forks.LEFT_BEHIND)
        with ctx.runtime.recorder.span("idle", "the next batch"):
            while True:
                with contextlib.suppress(queue.Empty):
                    return handoffs.get(timeout=_IDLE_SECONDS)

    def received() -> Generator[Any]:
        while handoff := next_item():
            item, acknowledge = handoff
            with contextlib.suppress(RuntimeError):  # the network has failed, and says so next
                acknowledge()
            yield item
        outcome.result()

    network = _network(ctx, plan, hand_over, alone)
    outcome = network.start_in_thread()
    outcome.add_done_callback(lambda _: handoffs.put(None))
    try:
        items = received()
        yield next(items), items
    except Exception as error:
        if not (alone or ctx.communicator.failure()):
            ctx.communicator.fail(error)
        raise
    finally:
        if os.getpid() == owner:
            network.cancel()
            outcome.exception()
