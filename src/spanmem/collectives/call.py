"""The steps that collectives are made of."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from spanmem.collectives.freight import Envelope, Freight, pack
from spanmem.comm.deadlock import Wait
from spanmem.comm.inbox import Outgoing
from spanmem.comm.progress import Steps
from spanmem.config import whole_number
from spanmem.context import Context

_ROUND_BYTES = 1 << 20
_BRANCHES = 2


def check_rank(ctx: Context, name: str, rank: Any) -> int:
    number = whole_number(name, rank, -(1 << 63))
    if not 0 <= number < ctx.size:
        raise ValueError(f"{name} is {number}, but the ranks are 0 to {ctx.size - 1}")
    return number


def ship(ctx: Context, rank: int, freight: Freight, out: Outgoing) -> None:
    for index, bundle in enumerate(freight.bundles):
        ctx._group.inbox.ship(ctx._team.members[rank], freight.envelope.label, index, bundle, out)


def lending(ctx: Context, out: Outgoing, wait: Wait) -> Steps[None]:
    """A wait during which the caller's arrays may be on their way. If it is cut short the caller is
    free to change them, so no rank may use what arrives.
    """
    try:
        yield wait
    except BaseException as error:
        if not (out.delivery.done() or ctx._comm.failure()):
            ctx._comm.fail(error)
        raise


def delivery(ctx: Context, out: Outgoing) -> Steps[None]:
    if out.used:
        yield from lending(ctx, out, out.delivery)
        ctx._comm.check()  # a loss ends a transfer too


def fetch(ctx: Context, envelope: Envelope, out: Outgoing | None = None) -> Steps[Freight]:
    """Takes nothing unless it takes all."""
    inbox, indices = ctx._group.inbox, range(envelope.bundles)
    for index in indices:
        yield from lending(ctx, out or Outgoing(ctx._comm), inbox.arrival(envelope.label, index))
        ctx._comm.check()
    return Freight(envelope, [inbox.take(envelope.label, index) for index in indices])


def refuse(ctx: Context, envelopes: Iterable[object]) -> None:
    for envelope in envelopes:
        if isinstance(envelope, Envelope):
            ctx._group.inbox.refuse(envelope.label, range(envelope.bundles))


class Call:
    """One collective call, which ``name`` describes alike on all ranks.

    In its first round every rank tells every other what it called, so a mismatch is an error on all
    of them. No later round waits for users' code.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        ctx._team.check()
        self._ctx, self._team, self._name = ctx, ctx._team, name
        self._key: Any = None
        self.most_loose_bytes = min(max(_ROUND_BYTES // ctx.size, 1 << 10), 64 << 10)

    def pack(self, value: object) -> Freight:
        return pack(self._ctx, value, self.most_loose_bytes)

    def trade(self, loads: Mapping[int, Freight]) -> Steps[dict[int, Freight]]:
        """A round. Takes what to send by rank, and gives what came by rank."""
        ctx, out = self._ctx, Outgoing(self._team.comm)
        arrival = self._announce({rank: load.envelope for rank, load in loads.items()})
        for rank in self._team.in_turn():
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

    def spread(self, root: int, load: Freight | None) -> Steps[Freight]:
        """A round in which the root's load goes down a tree, a bundle at a time."""
        ctx, inbox, out = self._ctx, self._ctx._group.inbox, Outgoing(self._team.comm)
        everyone = dict.fromkeys(range(ctx.size), load.envelope) if load else {}
        envelope = (yield from self._hear(self._announce(everyone), out))[root]
        first = (ctx.rank - root) % ctx.size * _BRANCHES + 1
        places = range(first, min(first + _BRANCHES, ctx.size))
        below = [self._team.members[(root + place) % ctx.size] for place in places]
        bundles = list(load.bundles if load else ())
        with self.relied_on():
            for index in range(envelope.bundles):
                if not load:
                    yield inbox.arrival(envelope.label, index)
                    ctx._comm.check()
                    bundles.append(inbox.take(envelope.label, index))
                for member in below:
                    inbox.ship(member, envelope.label, index, bundles[index], out)
        yield from delivery(ctx, out)
        return Freight(envelope, bundles)

    @contextlib.contextmanager
    def relied_on(self) -> Iterator[None]:
        """Around what the other ranks will wait for, whatever this one's code does next."""
        try:
            yield
        except BaseException as error:
            if not self._team.comm.failure():
                self._team.comm.fail(error)
            raise

    def _announce(self, envelopes: Mapping[int, Envelope]) -> Wait:
        first = self._key is None
        self._key = self._team.next_call() if first else (self._key, "next")
        self._team.tell(self._key, lambda rank: (self._name, envelopes.get(rank)))
        arrival = self._team.hearing(self._key, self._name)
        return arrival if first else Wait(arrival.done)

    def _hear(self, arrival: Wait, out: Outgoing) -> Steps[list[Any]]:
        yield from lending(self._ctx, out, arrival)
        names, envelopes = zip(*self._team.heard(self._key), strict=True)
        if error := self._team.disagreement(names):
            refuse(self._ctx, (e for rank, e in enumerate(envelopes) if rank != self._ctx.rank))
            raise error
        return list(envelopes)
