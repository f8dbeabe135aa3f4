"""Turns a plan into a network of actors, and runs it."""

import asyncio
import contextlib
import queue
from collections import Counter
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Inlet, Placement, Run
from spanmem.dataset.inputs import Held, Scan
from spanmem.dataset.plan import Rowwise, Step, run_together
from spanmem.streaming import Network, Receiver, Sender, channel, fan_out
from spanmem.table import schemas

_Result = TypeVar("_Result")
Consumer = Callable[[Context, Run, Inlet], Awaitable[_Result]]


def agree(ctx: Context, plan: Step, action: str) -> pa.Schema:
    """The result's schema, once all ranks are seen to have the same plan. All raise alike."""
    steps = list(plan.walk())
    if any(isinstance(step, Held) and step.chunks is None for step in steps):
        raise ValueError("this dataset, or one that it was made from, is closed")
    if ctx.size == 1:
        return plan.schema
    found = all_gather((action, [(type(step).__name__, step.schema) for step in steps]), ctx)
    (first, ours), schema = found[0], found[0][1][0][1]
    for rank, (their_action, theirs) in enumerate(found):
        if their_action != first or [kind for kind, _ in theirs] != [kind for kind, _ in ours]:
            raise ValueError(
                f"rank 0 called {first} and rank {rank} called {their_action} on "
                f"{'another' if their_action == first else 'a'} dataset; "
                "all ranks must build the same plan and make the same calls"
            )
        for (_, a), (_, b) in reversed(list(zip(ours, theirs, strict=True))):
            schemas.merge(a, b, "rank 0's dataset", f"rank {rank}'s")
        schema = schemas.merge(schema, theirs[0][1], "", "")
    # Our own where it will do: no serialised form keeps the names inside a map type.
    return plan.schema if plan.schema.equals(schema) else schema


def is_local(ctx: Context, plan: Step) -> bool:
    return ctx.size == 1 or all(step.is_local for step in plan.walk())


class _Wiring:
    """A step that several others read runs once, unless it only reads or holds rows."""

    def __init__(self, ctx: Context, plan: Step) -> None:
        self.network = Network(ctx)
        self._readers, self._branches = Counter[Step](), dict[Step, list[Receiver[Chunk]]]()
        self._count(plan)
        scans = sum(count for step, count in self._readers.items() if isinstance(step, Scan))
        self.run = Run(ctx, scans)

    def _count(self, step: Step) -> None:
        self._readers[step] += 1
        if self._readers[step] == 1:
            for source in step.inputs:
                self._count(source)

    def _is_shared(self, step: Step) -> bool:
        return self._readers[step] > 1 and bool(step.inputs)

    def output_of(self, step: Step) -> Receiver[Chunk]:
        if not self._is_shared(step):
            return self._start(step)
        if step not in self._branches:
            senders, receivers = zip(*(channel() for _ in range(self._readers[step])), strict=True)
            self.network.add(fan_out, self._start(step), senders, buffered=True)
            self._branches[step] = list(receivers)
        return self._branches[step].pop()

    def _start(self, step: Step) -> Receiver[Chunk]:
        sender, receiver = channel()
        chain, source = list[Rowwise](), step
        while isinstance(source, Rowwise) and not (chain and self._is_shared(source)):
            chain.insert(0, source)
            source = source.inputs[0]
        run = self.run

        async def act(ctx: Context, sources: list[Receiver[Chunk]], sink: Sender[Chunk]) -> None:
            inlets = list(map(Inlet, sources))
            if chain:
                await run_together(chain, run, inlets[0], sink)
            else:
                await step.run(ctx, run, inlets, sink)

        self.network.add(act, list(map(self.output_of, [source] if chain else step.inputs)), sender)
        return receiver


def _network(ctx: Context, plan: Step, consumer: Consumer[Any]) -> Network:
    wiring = _Wiring(ctx, plan)

    async def consume(ctx: Context, source: Receiver[Chunk]) -> Any:
        await (inlet := Inlet(source)).open()
        return await consumer(ctx, wiring.run, inlet)

    wiring.network.add(consume, wiring.output_of(plan))
    return wiring.network


def execute(ctx: Context, plan: Step, consumer: Consumer[_Result]) -> _Result:
    """All ranks call this together, after `agree`."""
    result: _Result = _network(ctx, plan, consumer).run()[-1]
    return result


@contextlib.contextmanager
def streamed(ctx: Context, plan: Step) -> Generator[tuple[Placement | None, Generator[Chunk]]]:
    """Runs a plan on another thread, a chunk ahead of the reader, who may stop at any point.

    Only a plan that `is_local` may be read at a pace that depends on other ranks.
    """
    if is_local(ctx, plan):
        ctx = ctx._alone()
    news = queue.SimpleQueue[tuple[Any, Callable[[], object]] | None]()

    async def hand_over(ctx: Context, run: Run, inlet: Inlet) -> None:
        loop, taken = asyncio.get_running_loop(), asyncio.Event()
        news.put((inlet.placement, lambda: None))
        async for chunk in inlet.receiver:
            news.put((chunk, partial(loop.call_soon_threadsafe, taken.set)))
            del chunk
            await taken.wait()
            taken.clear()

    def items() -> Generator[Any]:
        while item := news.get():
            with contextlib.suppress(RuntimeError):  # the network has failed, and says so next
                item[1]()
            yield item[0]
        outcome.result()

    network = _network(ctx, plan, hand_over)
    outcome = network._start()
    outcome.add_done_callback(lambda _: news.put(None))
    try:
        chunks = items()
        yield next(chunks), chunks
    except Exception as error:
        if ctx.size > 1 and not ctx._comm.failure():
            ctx._comm.fail(error)
        raise
    finally:
        network._stop()
        outcome.exception()
