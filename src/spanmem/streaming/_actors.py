"""Actors that many networks need."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.streaming._channel import EndOfChannel, Receiver, Sender
from spanmem.streaming._message import share
from spanmem.streaming._scheduler import compute, park, wake

_In = TypeVar("_In")
_Out = TypeVar("_Out")


async def fan_out(
    ctx: Context, source: Receiver[_In], sinks: Sequence[Sender[_In]], *, buffered: bool = False
) -> None:
    """Pass every message, and all metadata, to each sink, sharing its memory.

    The slowest sink sets the pace. If ``buffered``, the fastest does, and what the others have
    yet to receive waits, spillable: use that where one is read only after another has ended.
    """
    sinks, queue = list(sinks), source._queue
    alarm: list[asyncio.Future[None]] = []
    with contextlib.suppress(EndOfChannel), contextlib.ExitStack() as watching:
        for sink in sinks:
            watching.enter_context(sink._queue.watched(alarm))
        watching.enter_context(queue.watched(alarm))
        while sinks := [sink for sink in sinks if sink._queue.receivers]:
            while queue.metadata:
                metadata = queue.metadata.popleft()
                for sink in sinks:
                    sink.send_metadata(metadata)
            if not queue.messages:
                await source._arrival(queue.messages, "to receive", or_metadata=True)
            elif (any if buffered else all)(sink._queue.has_room() for sink in sinks):
                message = source._take()
                for sink in sinks:
                    sink._put(share(message))
                del message
                await asyncio.sleep(0)
            else:
                await park(alarm, "waits for its sinks to receive")


async def restore_order(
    ctx: Context, sources: Sequence[Receiver[tuple[int, _In]]], sink: Sender[_In]
) -> None:
    """Pass values on in the order of their numbers, holding one from each source at most.

    Each source gives ``(number, value)`` in rising order. Numbers from 0 with no gaps flow
    fastest, since at a gap every source must first show its next.
    """
    heads: dict[Receiver[Any], tuple[int, Any]] = {}
    sources, due, latest = list(sources), 0, dict[Receiver[Any], int]()
    alarm: list[asyncio.Future[None]] = []
    with contextlib.ExitStack() as watching:
        for source in sources:
            watching.enter_context(source._queue.watched(alarm))
        while sources or heads:
            for source in [s for s in sources if s not in heads]:
                if source._queue.messages:
                    number, _ = heads[source] = await source.receive()
                    if number < (least := latest.get(source, 0)):
                        raise ValueError(
                            f"{source._queue.name} gave message {number} where the least allowed "
                            f"is {least}; number each source's messages in rising order from 0"
                        )
                    latest[source] = number
                elif not source._queue.senders:
                    sources.remove(source)
            first = min(heads, key=lambda source: heads[source][0], default=None)
            if first and (heads[first][0] <= due or len(heads) == len(sources)):
                due = heads[first][0] + 1
                await sink.send(heads.pop(first)[1])
            elif sources:
                await park(alarm, f"waits for message {due}")


async def map_in_order(
    ctx: Context,
    source: Receiver[_In],
    sink: Sender[_Out],
    function: Callable[[_In], _Out],
    *,
    threads: int | None = None,
) -> None:
    """Send ``function(message)`` for each message, in order, computing several at once.

    ``threads`` is by default the rank's cores, or 1 on a GPU.
    """
    default = 1 if ctx.runtime.gpu else ctx.runtime.cores.count
    most = default if threads is None else whole_number("threads", threads, 1)
    await process_in_order(source, lambda message: compute(function, message), sink.send, most)


async def process_in_order(
    source: Receiver[_In],
    work: Callable[[_In], Awaitable[_Out]],
    use: Callable[[_Out], Awaitable[None]],
    most: int,
) -> None:
    """`map_in_order` for any step after it. A result never waits for a later message to come."""
    if most == 1:
        async for message in source:
            await use(await work(message))
        return
    running, queue = deque[asyncio.Future[_Out]](), source._queue
    alarm: list[asyncio.Future[None]] = []
    try:
        with queue.watched(alarm):
            while running or queue.messages or queue.senders:
                if queue.messages and len(running) < most:
                    running.append(asyncio.ensure_future(work(await source.receive())))
                    running[-1].add_done_callback(lambda _: wake(alarm))
                elif running and running[0].done():
                    await use(running.popleft().result())
                else:
                    await park(alarm, f"waits to receive from {queue.name}")
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
