"""What follows for a rank from where all the ranks turn out to be."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spanmem.comm import hosts
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo
from spanmem.memory.budgets import Budgets


@dataclass(frozen=True)
class RankDescription:
    """``cpus`` is equal for equal affinities, and ``cards`` are the visible ones. ``address`` is
    known to be reachable, ``offers`` are the engine's transports, and ``alike`` must match.
    ``profiles`` is whether it was asked for a trace.
    """

    host: str
    cpus: int
    cards: list[str]
    address: str | None
    offers: list[str]
    alike: dict[str, Any]
    heartbeat_timeout: float
    profiles: bool


class JobTopology:
    """``turn`` is the place of this rank's card among those that it sees.

    Ranks on a host that all see the same cards take them in turn. Otherwise something has given
    each its own, and put that first.
    """

    def __init__(self, seats: list[RankDescription], rank: int) -> None:
        self._seats, self._own = seats, seats[rank]
        views = Counter(host for host, _ in {(seat.host, tuple(seat.cards)) for seat in seats})
        seated, self._turns = Counter[str](), list[int]()
        for seat in seats:
            in_turn = seat.cards and views[seat.host] == 1
            self._turns.append(seated[seat.host] % len(seat.cards) if in_turn else 0)
            seated[seat.host] += 1
        self.turn = self._turns[rank]
        self.heartbeat_timeout = max(seat.heartbeat_timeout for seat in seats)
        self.trace_writer = next((n for n, seat in enumerate(seats) if seat.profiles), None)
        self.on_one_host = len(seated) == 1
        self.offered_by_all = [o for o in self._own.offers if all(o in s.offers for s in seats)]

    def check_alike(self) -> None:
        check_same_on_all_ranks([seat.alike for seat in self._seats], "all ranks")

    def budgets(self, settings: Settings, card: DeviceInfo | None) -> Budgets:
        near = [seat for seat in self._seats if seat.host == self._own.host]
        on_cpus = sum(seat.cpus == self._own.cpus for seat in near)
        taken = (seat.cards[turn] for seat, turn in zip(self._seats, self._turns, strict=True))
        on_card = sum(uuid == card.uuid for uuid in taken) if card else 1
        return Budgets.choose(settings, card, on_card, len(near), on_cpus)

    def address(self) -> str:
        """Ours for other hosts: the known one, else the one that leads to theirs, else a guess."""
        theirs = (s.address for s in self._seats if s.address and s.host != self._own.host)
        found = self._own.address or next(filter(None, map(hosts.address_towards, theirs)), None)
        return found or next(iter(hosts.addresses()), hosts.LOOPBACK)


def check_same_on_all_ranks(values: Sequence[Mapping[str, object]], who: str) -> None:
    """``values`` are each rank's, by name. ``who`` says which ranks must agree."""
    for name, first in values[0].items():
        for rank, theirs in enumerate(values):
            if theirs[name] != first:
                raise ValueError(
                    f"{name} is {first!r} on rank 0 and {theirs[name]!r} on rank {rank}; "
                    f"give {who} the same"
                )
