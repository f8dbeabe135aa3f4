"""Actors that many networks need."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.streaming._channel import EndOfChannel, Receiver, Sender
from spanmem.streaming._message import share_message
from spanmem.streaming._scheduler import Waiters, compute, park, wake

_In = TypeVar("_In")
_Out = TypeVar("_Out")


async def fan_out(
    ctx: Context, source: Receiver[_In], sinks: Sequence[Sender[_In]], *, buffered: bool = False
) -> None:
    """Pass every message, and all metadata, to each sink, sharing its memory.

    The slowest sink sets the pace. If ``buffered``, the fastest does, and what the others have
    yet to receive waits, spillable: use that where one is read only after another has ended.
    """
    sinks = list(sinks)
    incoming = source.queue
    enough_have_room = any if buffered else all
    waiters: Waiters = []
    with contextlib.suppress(EndOfChannel), contextlib.ExitStack() as watching:
        for end in (*sinks, source):
            watching.enter_context(end.queue.watched(waiters))
        while True:
            sinks = [sink for sink in sinks if sink.queue.receivers]
            if not sinks:
                return
            while incoming.metadata:
                metadata = incoming.metadata.popleft()
                for sink in sinks:
                    sink.send_metadata(metadata)
            if not incoming.messages:
                await source.wait_for_message_or_metadata()
            elif enough_have_room(sink.queue.has_room() for sink in sinks):
                message = incoming.take()
                for sink in sinks:
                    sink.queue.put(share_message(message))
                del message  # so that its memory goes once the last receiver is done with it
                await asyncio.sleep(0)
            else:
                await park(waiters, "waits for its sinks to receive")


async def restore_order(
    ctx: Context, sources: Sequence[Receiver[tuple[int, _In]]], sink: Sender[_In]
) -> None:
    """Pass values on in the order of their numbers, holding one from each source at most.

    Each source gives ``(number, value)`` in rising order. Numbers from 0 with no gaps flow
    fastest, since at a gap every source must first show its next.
    """
    sources = list(sources)
    heads: dict[Receiver[Any], tuple[int, Any]] = {}
    last_numbers = dict.fromkeys(sources, 0)
    next_number = 0
    waiters: Waiters = []
    with contextlib.ExitStack() as watching:
        for source in sources:
            watching.enter_context(source.queue.watched(waiters))
        while sources or heads:
            for source in [source for source in sources if source not in heads]:
                if source.queue.messages:
                    heads[source] = await source.receive()
                    number = heads[source][0]
                    _check_rising(source, number, last_numbers[source])
                    last_numbers[source] = number
                elif not source.queue.senders:
                    sources.remove(source)
            first = min(heads, key=lambda source: heads[source][0], default=None)
            all_have_shown = len(heads) == len(sources)
            if first and (heads[first][0] <= next_number or all_have_shown):
                next_number = heads[first][0] + 1
                await sink.send(heads.pop(first)[1])
            elif sources:
                await park(waiters, f"waits for message {next_number}")


def _check_rising(source: Receiver[Any], number: int, least: int) -> None:
    if number < least:
        raise ValueError(
            f"{source.queue.name} gave message {number} where the least allowed is {least}; "
            "number each source's messages in rising order from 0"
        )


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
    if threads is None:
        threads = 1 if ctx.runtime.gpu else ctx.runtime.cores.count
    else:
        threads = whole_number("threads", threads, 1)
    await process_in_order(source, lambda message: compute(function, message), sink.send, threads)


async def process_in_order(
    source: Receiver[_In],
    work: Callable[[_In], Awaitable[_Out]],
    use: Callable[[_Out], Awaitable[None]],
    max_running: int,
) -> None:
    """Await ``work`` on up to ``max_running`` messages at once, and ``use`` the results in order.

    A result never waits for a later message to come.
    """
    if max_running == 1:
        async for message in source:
            await use(await work(message))
        return
    queue = source.queue
    running = deque[asyncio.Future[_Out]]()
    waiters: Waiters = []
    try:
        with queue.watched(waiters):
            while running or queue.messages or queue.senders:
                if queue.messages and len(running) < max_running:
                    running.append(asyncio.ensure_future(work(await source.receive())))
                    running[-1].add_done_callback(lambda _: wake(waiters))
                elif running and running[0].done():
                    await use(running.popleft().result())
                else:
                    await park(waiters, f"waits to receive from {queue.name}")
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
