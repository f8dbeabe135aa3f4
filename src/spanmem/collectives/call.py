"""The rounds that collectives are made of."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from spanmem.collectives.delivery import (
    discard_frames,
    receive_frames,
    send_frames,
    wait_until_delivered,
    wait_while_sending,
)
from spanmem.collectives.serialization import ValueFrames, ValueHeader, serialize
from spanmem.comm.control.wait import Wait
from spanmem.comm.groups.progress import CallSteps
from spanmem.comm.transfers.receive_queue import SendCounter
from spanmem.config import whole_number
from spanmem.context import Context

_INLINE_BYTES_PER_ROUND = 1 << 20  # in the headers that one rank receives, from all ranks together
_TREE_BRANCHES = 2


def check_rank(ctx: Context, name: str, rank: Any) -> int:
    """Return an argument as one of the context's ranks, or raise an error that names it."""
    number = whole_number(name, rank, -(1 << 63))
    if not 0 <= number < ctx.size:
        raise ValueError(f"{name} is {number}, but the ranks are 0 to {ctx.size - 1}")
    return number


class CollectiveCall:
    """One collective call, which ``name`` describes in the same words on all ranks.

    In its first round every rank tells every other what it called, so a mismatch is an error on all
    of them. No later round waits for users' code.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        ctx.process_group.check()
        self._ctx = ctx
        self._group = ctx.process_group
        self._name = name
        self._round_key: Any = None
        self.max_inline_bytes = min(max(_INLINE_BYTES_PER_ROUND // ctx.size, 1 << 10), 64 << 10)
        """The largest value that travels within its header."""

    def serialize(self, value: object) -> ValueFrames:
        return serialize(self._ctx, value, self.max_inline_bytes)

    def exchange(self, outgoing: Mapping[int, ValueFrames]) -> CallSteps[dict[int, ValueFrames]]:
        """Run a round that sends values to some ranks, and return those that came, by source."""
        ctx = self._ctx
        sends = SendCounter(ctx.communicator)
        all_posted = self._post_headers({rank: value.header for rank, value in outgoing.items()})
        for rank in self._group.peers():
            if rank in outgoing:
                send_frames(ctx, rank, outgoing[rank], sends)

        headers = yield from self._receive_headers(all_posted, sends)
        incoming = {}
        for rank, header in enumerate(headers):
            if header is None:
                continue
            if rank == ctx.rank:
                incoming[rank] = outgoing[rank]
            else:
                incoming[rank] = yield from receive_frames(ctx, header, sends)
        yield from wait_until_delivered(ctx, sends)
        return incoming

    def exchange_with_all(self, value: object) -> CallSteps[dict[int, ValueFrames]]:
        """Run a round in which each rank sends one value to every rank, itself included."""
        return self.exchange(dict.fromkeys(range(self._ctx.size), self.serialize(value)))

    def broadcast(self, root: int, value: ValueFrames | None) -> CallSteps[ValueFrames]:
        """Run a round in which the root's value goes down a tree, a bundle at a time.

        The other ranks give None.
        """
        ctx = self._ctx
        queue = ctx.comm_runtime.receive_queue
        sends = SendCounter(ctx.communicator)
        own_headers = dict.fromkeys(range(ctx.size), value.header) if value else {}
        headers = yield from self._receive_headers(self._post_headers(own_headers), sends)
        header = headers[root]

        children = self._children_in_tree(root)
        bundles = list(value.bundles) if value else []
        with self.failing_all_ranks_on_error():
            for index in range(header.bundle_count):
                if not value:
                    yield queue.arrival(header.label, index)
                    ctx.communicator.check()
                    bundles.append(queue.take(header.label, index))
                for child in children:
                    queue.send(child, header.label, index, bundles[index], sends)
        yield from wait_until_delivered(ctx, sends)
        return ValueFrames(header, bundles)

    @contextlib.contextmanager
    def failing_all_ranks_on_error(self) -> Iterator[None]:
        """Guard work that the other ranks will wait for, even if this one catches the error."""
        try:
            yield
        except BaseException as error:
            if not self._group.comm.failure():
                self._group.comm.fail(error)
            raise

    def _children_in_tree(self, root: int) -> list[int]:
        """Return the job's ranks to which this one forwards a broadcast."""
        size = self._group.size
        position = (self._group.rank - root) % size
        first_child = position * _TREE_BRANCHES + 1
        positions = range(first_child, min(first_child + _TREE_BRANCHES, size))
        return [self._group.members[(root + child) % size] for child in positions]

    def _post_headers(self, headers: Mapping[int, ValueHeader]) -> Wait:
        """Begin a round, and return the wait for every rank's header."""
        is_first_round = self._round_key is None
        key = self._group.next_call_key() if is_first_round else (self._round_key, "next")
        self._round_key = key
        self._group.post_to_all(key, lambda rank: (self._name, headers.get(rank)))
        all_posted = self._group.values_posted(key, self._name)
        # After the first round all ranks are known to be in the call, so none counts as absent.
        return all_posted if is_first_round else Wait(all_posted.done)

    def _receive_headers(self, all_posted: Wait, sends: SendCounter) -> CallSteps[list[Any]]:
        """Return each rank's header for this one, or None. Raise if they made different calls."""
        yield from wait_while_sending(self._ctx, sends, all_posted)
        names, headers = zip(*self._group.take_values(self._round_key), strict=True)
        if error := self._group.find_mismatch(names):
            discard_frames(self._ctx, [headers[peer] for peer in self._group.peers()])
            raise error
        return list(headers)
