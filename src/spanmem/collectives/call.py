"""The steps that collectives are made of."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from spanmem.collectives.serialization import ValueFrames, ValueHeader, serialize
from spanmem.comm.control.deadlock import Wait
from spanmem.comm.groups.progress import CallSteps
from spanmem.comm.transfers.receive_queue import SendCounter
from spanmem.config import whole_number
from spanmem.context import Context

_ROUND_BYTES = 1 << 20
_BRANCHES = 2


def check_rank(ctx: Context, name: str, rank: Any) -> int:
    number = whole_number(name, rank, -(1 << 63))
    if not 0 <= number < ctx.size:
        raise ValueError(f"{name} is {number}, but the ranks are 0 to {ctx.size - 1}")
    return number


def ship(ctx: Context, rank: int, freight: ValueFrames, out: SendCounter) -> None:
    for index, bundle in enumerate(freight.bundles):
        ctx.comm_runtime.receive_queue.ship(
            ctx.process_group.members[rank], freight.header.label, index, bundle, out
        )


def lending(ctx: Context, out: SendCounter, wait: Wait) -> CallSteps[None]:
    """A wait during which the caller's arrays may be on their way. If it is cut short the caller is
    free to change them, so no rank may use what arrives.
    """
    try:
        yield wait
    except BaseException as error:
        if not (out.delivery.done() or ctx.communicator.failure()):
            ctx.communicator.fail(error)
        raise


def delivery(ctx: Context, out: SendCounter) -> CallSteps[None]:
    if out.used:
        yield from lending(ctx, out, out.delivery)
        ctx.communicator.check()  # a loss ends a transfer too


def fetch(
    ctx: Context, envelope: ValueHeader, out: SendCounter | None = None
) -> CallSteps[ValueFrames]:
    """Takes nothing unless it takes all."""
    inbox, indices = ctx.comm_runtime.receive_queue, range(envelope.bundle_count)
    for index in indices:
        yield from lending(
            ctx, out or SendCounter(ctx.communicator), inbox.arrival(envelope.label, index)
        )
        ctx.communicator.check()
    return ValueFrames(envelope, [inbox.take(envelope.label, index) for index in indices])


def refuse(ctx: Context, envelopes: Iterable[object]) -> None:
    for envelope in envelopes:
        if isinstance(envelope, ValueHeader):
            ctx.comm_runtime.receive_queue.refuse(envelope.label, range(envelope.bundle_count))


class CollectiveCall:
    """One collective call, which ``name`` describes alike on all ranks.

    In its first round every rank tells every other what it called, so a mismatch is an error on all
    of them. No later round waits for users' code.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        ctx.process_group.check()
        self._ctx, self._team, self._name = ctx, ctx.process_group, name
        self._key: Any = None
        self.max_inline_bytes = min(max(_ROUND_BYTES // ctx.size, 1 << 10), 64 << 10)

    def pack(self, value: object) -> ValueFrames:
        return serialize(self._ctx, value, self.max_inline_bytes)

    def trade(self, loads: Mapping[int, ValueFrames]) -> CallSteps[dict[int, ValueFrames]]:
        """A round. Takes what to send by rank, and gives what came by rank."""
        ctx, out = self._ctx, SendCounter(self._team.comm)
        arrival = self._announce({rank: load.header for rank, load in loads.items()})
        for rank in self._team.peers():
            if rank in loads:
                ship(ctx, rank, loads[rank], out)
        found = {}
        for rank, envelope in enumerate((yield from self._hear(arrival, out))):
            if envelope:
                found[rank] = (
                    loads[rank] if rank == ctx.rank else (yield from fetch(ctx, envelope, out))
                )
        yield from delivery(ctx, out)
        return found

    def spread(self, root: int, load: ValueFrames | None) -> CallSteps[ValueFrames]:
        """A round in which the root's load goes down a tree, a bundle at a time."""
        ctx, inbox, out = (
            self._ctx,
            self._ctx.comm_runtime.receive_queue,
            SendCounter(self._team.comm),
        )
        everyone = dict.fromkeys(range(ctx.size), load.header) if load else {}
        envelope = (yield from self._hear(self._announce(everyone), out))[root]
        first = (ctx.rank - root) % ctx.size * _BRANCHES + 1
        places = range(first, min(first + _BRANCHES, ctx.size))
        below = [self._team.members[(root + place) % ctx.size] for place in places]
        bundles = list(load.bundles if load else ())
        with self.relied_on():
            for index in range(envelope.bundle_count):
                if not load:
                    yield inbox.arrival(envelope.label, index)
                    ctx.communicator.check()
                    bundles.append(inbox.take(envelope.label, index))
                for member in below:
                    inbox.ship(member, envelope.label, index, bundles[index], out)
        yield from delivery(ctx, out)
        return ValueFrames(envelope, bundles)

    @contextlib.contextmanager
    def relied_on(self) -> Iterator[None]:
        """Around what the other ranks will wait for, whatever this one's code does next."""
        try:
            yield
        except BaseException as error:
            if not self._team.comm.failure():
                self._team.comm.fail(error)
            raise

    def _announce(self, envelopes: Mapping[int, ValueHeader]) -> Wait:
        first = self._key is None
        self._key = self._team.next_call_key() if first else (self._key, "next")
        self._team.post_to_all(self._key, lambda rank: (self._name, envelopes.get(rank)))
        arrival = self._team.values_posted(self._key, self._name)
        return arrival if first else Wait(arrival.done)

    def _hear(self, arrival: Wait, out: SendCounter) -> CallSteps[list[Any]]:
        yield from lending(self._ctx, out, arrival)
        names, envelopes = zip(*self._team.take_values(self._key), strict=True)
        if error := self._team.find_mismatch(names):
            refuse(self._ctx, (e for rank, e in enumerate(envelopes) if rank != self._ctx.rank))
            raise error
        return list(envelopes)
