"""Tagged messages from one rank to another."""

from collections.abc import Hashable
from typing import Any

from spanmem.collectives.call import check_rank
from spanmem.collectives.delivery import receive_frames, send_frames, wait_until_delivered
from spanmem.collectives.serialization import serialize
from spanmem.comm.control.wait import Wait
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.comm.transfers.receive_queue import SendCounter
from spanmem.config import whole_number
from spanmem.context import Context, resolve


def send(value: Any, to: int, tag: int | str = 0, ctx: Context | None = None) -> None:
    """Send what `all_gather` takes to one rank, where it waits, spillable, for `recv`.

    This returns once the value may change, without waiting for that call. Messages from one rank
    with one tag are received in the order sent.
    """
    ctx = resolve(ctx)
    ctx.comm_runtime.progress.run(_send(ctx, value, to, tag))


def send_async(
    value: Any, to: int, tag: int | str = 0, ctx: Context | None = None
) -> Pending[None]:
    """Start a `send`."""
    ctx = resolve(ctx)
    return ctx.comm_runtime.progress.start(_send(ctx, value, to, tag))


def recv(source: int, tag: int | str = 0, ctx: Context | None = None) -> Any:
    """Return the next value that rank ``source`` sends here with this tag."""
    ctx = resolve(ctx)
    return ctx.comm_runtime.progress.run(_recv(ctx, source, tag))


def recv_async(source: int, tag: int | str = 0, ctx: Context | None = None) -> Pending[Any]:
    """Start a `recv`. One that no message has come for is dropped when the job ends."""
    ctx = resolve(ctx)
    return ctx.comm_runtime.progress.start(_recv(ctx, source, tag), optional=True)


def _stream_key(ctx: Context, peer: int, tag: Any) -> Hashable:
    """Check that the context and the tag can be used, and return the tag's key in the queue."""
    ctx.process_group.check(alone=peer == ctx.rank)
    if not isinstance(tag, str):
        tag = whole_number("a tag that is not text", tag, -(1 << 63))
    return ctx.process_group.name, "tag", tag


def _send(ctx: Context, value: Any, to: int, tag: Any) -> CallSteps[None]:
    to = check_rank(ctx, "to", to)
    key = _stream_key(ctx, to, tag)
    queue = ctx.process_group.eager_queue
    member = ctx.process_group.members[to]

    frames = serialize(ctx, value, queue.max_message_bytes(member), snapshot=to == ctx.rank)
    sends = SendCounter(ctx.communicator)
    send_frames(ctx, to, frames, sends)
    queue.send(member, key, frames.header, frames.header.inline_bytes)
    yield from wait_until_delivered(ctx, sends)


def _recv(ctx: Context, source: int, tag: Any) -> CallSteps[Any]:
    key = _stream_key(ctx, source, tag)
    group = ctx.process_group
    member = group.members[check_rank(ctx, "source", source)]

    slot = group.eager_queue.claim(member, key)
    try:
        yield Wait(
            done=lambda: slot,
            what=group.describe_call(f"recv(source={source}, tag={tag!r})"),
            absent=lambda: () if slot else (member,),
            counterpart=group.describe_call(f"send(to={ctx.rank}, tag={tag!r})"),
        )
        frames = yield from receive_frames(ctx, slot[0])
    except BaseException:
        group.eager_queue.unclaim(member, key, slot)
        raise
    group.eager_queue.acknowledge(member, frames.header.inline_bytes)
    return frames.deserialize(ctx.runtime)
