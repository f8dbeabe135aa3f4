"""Sends and receives the frames of a serialized value. Its header travels separately."""

from collections.abc import Iterable

from spanmem.collectives.serialization import ValueFrames, ValueHeader
from spanmem.comm.control.wait import Wait
from spanmem.comm.groups.progress import CallSteps
from spanmem.comm.transfers.receive_queue import SendCounter
from spanmem.context import Context


def send_frames(ctx: Context, rank: int, frames: ValueFrames, sends: SendCounter) -> None:
    """Start sending a value's frames to one of the context's ranks."""
    member = ctx.process_group.members[rank]
    for index, bundle in enumerate(frames.bundles):
        ctx.comm_runtime.receive_queue.send(member, frames.header.label, index, bundle, sends)


def wait_while_sending(ctx: Context, sends: SendCounter, wait: Wait) -> CallSteps[None]:
    """Wait for something while the caller's arrays may be on their way.

    If the wait is cut short, as by Ctrl-C, the caller is free to change them. So no rank may use
    what arrives, and the job fails.
    """
    try:
        yield wait
    except BaseException as error:
        if not (sends.all_delivered.done() or ctx.communicator.failure()):
            ctx.communicator.fail(error)
        raise


def wait_until_delivered(ctx: Context, sends: SendCounter) -> CallSteps[None]:
    """Wait until what was sent has been delivered, after which the caller's arrays may change."""
    if sends.was_used:
        yield from wait_while_sending(ctx, sends, sends.all_delivered)
        ctx.communicator.check()  # the loss of a rank ends a transfer too


def receive_frames(
    ctx: Context, header: ValueHeader, sends: SendCounter | None = None
) -> CallSteps[ValueFrames]:
    """Wait for the frames that a header announces, and take all of them or, on an error, none.

    ``sends`` counts what the same call is sending meanwhile.
    """
    queue = ctx.comm_runtime.receive_queue
    indices = range(header.bundle_count)
    for index in indices:
        arrival = queue.arrival(header.label, index)
        yield from wait_while_sending(ctx, sends or SendCounter(ctx.communicator), arrival)
        ctx.communicator.check()
    return ValueFrames(header, [queue.take(header.label, index) for index in indices])


def discard_frames(ctx: Context, headers: Iterable[object]) -> None:
    """Drop the frames that these headers announce, now or when they come. Skip other objects."""
    for header in headers:
        if isinstance(header, ValueHeader):
            ctx.comm_runtime.receive_queue.discard(header.label, range(header.bundle_count))
