"""The all-gather of streams that outgrow memory."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, NoReturn, Self

from spanmem.collectives.delivery import (
    discard_frames,
    receive_frames,
    send_frames,
    wait_until_delivered,
)
from spanmem.collectives.serialization import ValueFrames, ValueHeader, serialize
from spanmem.comm.control.communicator import as_rank_failed
from spanmem.comm.control.wait import Wait
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.comm.transfers.eager_queue import MessageSlot
from spanmem.comm.transfers.receive_queue import SendCounter
from spanmem.context import Context, resolve_joined
from spanmem.errors import RankFailed
from spanmem.memory.reservation import refuse_pickling

_NAME = "AllGather()"

_Message = ValueHeader | RankFailed | None
"""What one rank sends another: a header for each value, and then None or why it gave up."""


class AllGather:
    """Brings every value that any rank inserts to all of them, where it waits, spillable.

    All ranks make it together, and all call `finish`. Values are what `all_gather` takes.
    Iterating, with ``for`` or ``async for``, takes each out once as ``(source, value)``: by source
    and then in the order inserted, or unless ``ordered`` as they come. That may begin at any time.
    """

    def __init__(self, ordered: bool = True, ctx: Context | None = None) -> None:
        self._ctx = resolve_joined(ctx)
        self._ordered = ordered
        self._group = self._ctx.process_group
        self._comm = self._ctx.communicator
        self._progress = self._ctx.comm_runtime.progress
        self._epoch = self._comm.epoch
        self._finished = False
        self._closed = False

        # Whether the other ranks made this call too is checked when the first value is wanted.
        self._key = self._group.next_call_key()
        self._group.post_to_all(self._key, lambda rank: (_NAME, None))
        self._has_compared_calls = False
        self._mismatch: Exception | None = None

        self._slots = {rank: self._claim_next_message(rank) for rank in range(self._group.size)}
        """A slot for the next message of each rank that has not ended."""
        self._next_value: tuple[int, ValueHeader | ValueFrames] | None = None
        """The source and the parts of a value whose message has been taken."""
        self._async_next: Pending[tuple[int, Any] | None] | None = None

    def insert(self, value: Any) -> None:
        """Send a value to all ranks, and return once it may change.

        This waits for no other rank's code.
        """
        self._progress.run(self._insert(value))

    def insert_async(self, value: Any) -> Pending[None]:
        """Start an `insert`."""
        return self._progress.start(self._insert(value))

    def finish(self) -> None:
        """Say that this rank inserts no more. This never waits."""
        self._check()
        self._send_end(None)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self

    def __next__(self) -> tuple[int, Any]:
        started, self._async_next = self._async_next, None
        item = started.result() if started else self._progress.run(self._next())
        if item is None:
            raise StopIteration
        return item

    def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        if self._async_next is None:
            self._async_next = self._progress.start(self._next(), optional=True)
        try:
            item = await self._async_next
        except Exception:  # but not when cancelled, so that the value is not lost
            self._async_next = None
            raise
        self._async_next = None
        if item is None:
            raise StopAsyncIteration
        return item

    def close(self) -> None:
        """Free what was not taken out. Before `finish`, this fails the gathering on all ranks."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _check(self) -> None:
        self._group.check()
        if self._closed:
            raise ValueError("this AllGather is closed")
        if self._comm.epoch != self._epoch:
            raise ValueError("a job failed while this AllGather was under way; start a new one")

    def _insert(self, value: Any) -> CallSteps[None]:
        self._check()
        if self._finished:
            raise ValueError("this AllGather is finished, and takes no more values")
        ctx = self._ctx
        queue = self._group.eager_queue
        members = self._group.members

        # This rank keeps a snapshot. The others are sent large arrays from where they lie.
        max_inline_bytes = min(map(queue.max_message_bytes, members))
        for_self = serialize(ctx, value, max_inline_bytes, snapshot=True)
        for_peers = for_self
        if for_self.bundles and ctx.size > 1:
            for_peers = serialize(ctx, value, max_inline_bytes)
        outgoing = dict.fromkeys(self._group.peers(), for_peers)
        outgoing[ctx.rank] = for_self

        sends = SendCounter(self._comm)
        for rank, frames in outgoing.items():
            send_frames(ctx, rank, frames, sends)
        with self._comm.changed:  # so that threads' values come in one order on all ranks
            for rank, frames in outgoing.items():
                queue.send(members[rank], self._key, frames.header, frames.header.inline_bytes)
        yield from wait_until_delivered(ctx, sends)

    def _send_end(self, failure: RankFailed | None) -> None:
        if not self._finished:
            self._finished = True
            for member in self._group.members:
                self._group.eager_queue.send(member, self._key, failure)

    def _next(self) -> CallSteps[tuple[int, Any] | None]:
        """Return the next source and value, or None at the end. If this raises, none is lost."""
        self._check()
        yield from self._check_all_called()
        while self._slots and not self._next_value:
            yield self._message_arrival()
            with self._comm.changed:
                self._check()
                self._take_message()
        if not self._next_value:
            self._check()
            return None
        source, parts = self._next_value
        if isinstance(parts, ValueHeader):
            parts = yield from receive_frames(self._ctx, parts)
            self._next_value = source, parts
        value = parts.deserialize(self._ctx.runtime)
        self._next_value = None
        return source, value

    def _check_all_called(self) -> CallSteps[None]:
        if not self._has_compared_calls:
            yield self._group.values_posted(self._key, _NAME)
            with self._comm.changed:
                self._check()
                names = [name for name, _ in self._group.take_values(self._key)]
                self._mismatch = self._group.find_mismatch(names)
                self._has_compared_calls = True
        if self._mismatch:
            raise self._mismatch

    def _claim_next_message(self, source: int) -> MessageSlot:
        return self._group.eager_queue.claim(self._group.members[source], self._key)

    def _eligible_sources(self) -> list[int]:
        """Return the ranks from which the next value may come."""
        return sorted(self._slots)[:1] if self._ordered else list(self._slots)

    def _message_arrival(self) -> Wait:
        members = self._group.members
        with self._comm.changed:
            slots = {members[source]: self._slots[source] for source in self._eligible_sources()}

        def done() -> bool:
            return self._closed or any(slots.values())

        return Wait(
            done=done,
            what=self._group.describe_call("next(AllGather)"),
            absent=lambda: () if done() else slots,
            counterpart=self._group.describe_call("AllGather.finish()"),
            any_will_do=True,
        )

    def _take_message(self) -> None:
        source = next(source for source in self._eligible_sources() if self._slots[source])
        message: _Message = self._slots[source][0]
        if isinstance(message, RankFailed):
            raise message
        del self._slots[source]  # it goes to the back, so that unordered sources take turns
        if message is not None:
            self._next_value = source, message
            self._slots[source] = self._claim_next_message(source)
            self._group.eager_queue.acknowledge(self._group.members[source], message.inline_bytes)

    def _close(self, error: BaseException | None) -> None:
        comm = self._comm
        with comm.changed:
            if not self._closed and comm.epoch == self._epoch:
                too_early = RankFailed(comm.rank, "closed an AllGather without calling finish()")
                self._send_end(as_rank_failed(comm.rank, error or too_early))
                self._discard_unread()
            self._closed = True
            self._next_value = None
            self._slots.clear()
            comm.changed.notify_all()

    def _discard_unread(self) -> None:
        """Free what has come and not been taken out, and whatever is yet to come."""
        queue = self._group.eager_queue
        if not self._has_compared_calls:
            queue.discard_when_full(self._key, self._group.size)
        for source, slot in self._slots.items():
            member = self._group.members[source]
            queue.unclaim(member, self._key, slot)
            queue.divert(member, self._key, partial(_discard_message, self._ctx, member))
        is_being_received = self._async_next and not self._async_next.done()
        if self._next_value and not is_being_received:
            _, parts = self._next_value
            discard_frames(self._ctx, [parts])


def _discard_message(ctx: Context, member: int, message: _Message) -> bool:
    """Drop a message and its frames, and return whether it was that rank's last."""
    if not isinstance(message, ValueHeader):
        return True
    discard_frames(ctx, [message])
    ctx.process_group.eager_queue.acknowledge(member, message.inline_bytes)
    return False
