"""Tagged messages from one rank to another."""

from collections.abc import Hashable
from typing import Any

from spanmem.collectives.call import check_rank, delivery, fetch, ship
from spanmem.collectives.serialization import serialize
from spanmem.comm.control.deadlock import Wait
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
    """The next value that rank ``source`` sends here with this tag."""
    ctx = resolve(ctx)
    return ctx.comm_runtime.progress.run(_recv(ctx, source, tag))


def recv_async(source: int, tag: int | str = 0, ctx: Context | None = None) -> Pending[Any]:
    """Start a `recv`. One that no message has come for is dropped when the job ends."""
    ctx = resolve(ctx)
    return ctx.comm_runtime.progress.start(_recv(ctx, source, tag), optional=True)


def _queue(ctx: Context, peer: int, tag: Any) -> Hashable:
    ctx.process_group.check(alone=peer == ctx.rank)
    if not isinstance(tag, str):
        tag = whole_number("a tag that is not text", tag, -(1 << 63))
    return ctx.process_group.name, "tag", tag


def _send(ctx: Context, value: Any, to: int, tag: Any) -> CallSteps[None]:
    to, key, out = check_rank(ctx, "to", to), _queue(ctx, to, tag), SendCounter(ctx.communicator)
    mail, member = ctx.process_group.eager_queue, ctx.process_group.members[to]
    freight = serialize(ctx, value, mail.room_at(member), snapshot=to == ctx.rank)
    ship(ctx, to, freight, out)
    mail.write(member, key, freight.header, freight.header.inline_bytes)
    yield from delivery(ctx, out)


def _recv(ctx: Context, source: int, tag: Any) -> CallSteps[Any]:
    team, key = ctx.process_group, _queue(ctx, source, tag)
    member = team.members[check_rank(ctx, "source", source)]
    slot = team.eager_queue.claim(member, key)
    try:
        yield Wait(
            lambda: slot,
            team.label(f"recv(source={source}, tag={tag!r})"),
            lambda: () if slot else (member,),
            team.label(f"send(to={ctx.rank}, tag={tag!r})"),
        )
        freight = yield from fetch(ctx, slot[0])
    except BaseException:
        team.eager_queue.withdraw(member, key, slot)
        raise
    team.eager_queue.confirm(member, freight.header.inline_bytes)
    return freight.deserialize(ctx.runtime)
