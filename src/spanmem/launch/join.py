"""How processes that have met become a job: each takes a card and memory, and they connect."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, Self

from spanmem.comm import hosts
from spanmem.comm.communicator import Communicator, failure_of
from spanmem.comm.group import Group
from spanmem.comm.streams import StreamTransport
from spanmem.comm.tcp import Tls
from spanmem.comm.transport import Transport
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.device import machine_code
from spanmem.device.discovery import Card, choose_cards, visible_cards
from spanmem.errors import RankFailed
from spanmem.launch.seating import Seat, Seating
from spanmem.memory.budgets import Budgets
from spanmem.memory.manager import Manager
from spanmem.memory.process import make_manager
from spanmem.memory.reservation import Memory
from spanmem.profiling.relay import Relay
from spanmem.profiling.scribe import trace_target

_NEEDS = {
    "mpi": "sm.init() under mpiexec or srun, and an mpi4py with MPI_THREAD_MULTIPLE",
    "ucx": "client= on a Dask cluster that uses UCX",
}


class Meeting(Protocol):
    """A slow, private way for ranks to tell each other what they need in order to connect."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def secret(self) -> bytes: ...

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in JSON's types. Raises `RankFailed`."""


@dataclass(frozen=True)
class Site:
    """What the engine that runs a rank has for it.

    ``address`` is one at which other hosts are known to reach it. ``transports`` make the engine's
    own, from the meeting and an address. ``memory`` is a manager to share; without one, ``furnish``
    makes one. ``insisted`` has the memory settings that were arguments, which a shared one refuses.
    """

    address: str | None = None
    tls: Tls | None = None
    transports: dict[str, Callable[[Meeting, Settings, str], Transport]] = field(
        default_factory=dict
    )
    memory: Manager | None = None
    insisted: dict[str, Any] = field(default_factory=dict)
    furnish: Callable[[Settings, Card | None, Budgets], Manager] = make_manager


def join(
    meeting: Meeting, settings: Settings, site: Site, budgets: Budgets | None = None
) -> Context:
    """All ranks call this, and if one raises then all do. Takes ``budgets`` if they are settled."""
    with _Round(meeting) as first:
        cards, tls = _cards(meeting.rank, settings, site), site.tls or Tls.of(settings)
        first.say(asdict(_seat(settings, site, cards, tls)))
    seating = Seating([Seat(**answer) for answer in first.answers], meeting.rank)
    settings = replace(settings, heartbeat_timeout=seating.heartbeat_timeout)
    with contextlib.ExitStack() as undo:
        with _Round(meeting) as second:
            seating.check_alike()
            writes = settings.profile and seating.trace_writer == meeting.rank
            target = trace_target(str(settings.profile)) if writes else None
            card = cards[seating.turn] if cards else None
            memory = site.memory or site.furnish(
                settings, card, budgets or seating.budgets(settings, card)
            )
            if settings.rmm or not site.memory:
                Memory(memory).rmm = settings.rmm
            memory.compress, machine_code.cache_dir = settings.compress, settings.cache_dir
            if meeting.size > 1:
                transport = _open(meeting, seating, settings, site, tls)
                undo.callback(transport.close)
                second.say(transport.contact)
        if meeting.size == 1:
            group = Group.alone(memory)
        else:
            transport.connect(second.answers)
            undo.pop_all()
            comm = Communicator(meeting.rank, meeting.size, transport)
            group = Group.over(comm, memory, settings, meeting.secret, one_host=seating.on_one_host)
            undo.callback(group.close)
        ctx = Context(memory, group)
        if (writer := seating.trace_writer) is not None:
            patience = settings.heartbeat_timeout
            relay = Relay(group, memory, ctx._totals, _program(), writer, target, patience)
            ctx._before_close.append(relay.close)
        undo.pop_all()
    return ctx


def _program() -> str:
    """Without its arguments, which may hold secrets."""
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return module.removesuffix(".__main__") or os.path.basename(next(iter(sys.argv), ""))


class _Round:
    """On leaving it, each rank has what all said, or else raises because one of them did."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        self._said: object = None
        self.answers: list[Any] = []

    def say(self, value: object) -> None:
        self._said = value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            failure = failure_of(self._meeting.rank, error)
            with contextlib.suppress(RankFailed):
                self._meeting.gather([None, [failure.reason, failure.traceback]])
        elif error is None:
            for rank, (answer, failed) in enumerate(self._meeting.gather([self._said, None])):
                if failed:
                    raise RankFailed(rank, *failed)
                self.answers.append(answer)


def _cards(rank: int, settings: Settings, site: Site) -> list[Card]:
    if not site.memory:
        silently = rank and settings.device == "auto" and not visible_cards()  # rank 0 says so
        return [] if silently else choose_cards(settings.device)
    gpu = site.memory.gpu
    for name, value in site.insisted.items():
        if not (name == "device" and value in ("auto", "cuda" if gpu else "cpu")):
            raise ValueError(
                f"{name}={value!r} cannot apply, since a rank shares its Dask worker's device and "
                "budgets; give it to the cluster or to `spanmem worker` instead"
            )
    return [gpu.card] if gpu else []


def _seat(settings: Settings, site: Site, cards: list[Card], tls: Tls | None) -> Seat:
    address = hosts.addresses(settings.interface)[0] if settings.interface else site.address
    device = "cuda" if cards else "cpu"
    return Seat(
        host=hosts.host_id(),
        cpus=hash(frozenset(os.sched_getaffinity(0))),
        cards=[card.uuid for card in cards],
        address=None if address and hosts.is_loopback(address) else address,
        offers=list(site.transports),
        alike={"device": device, "transport": settings.transport, "TLS": tls is not None},
        heartbeat_timeout=settings.heartbeat_timeout,
        profiles=settings.profile is not None,
    )


def _open(
    meeting: Meeting, seating: Seating, settings: Settings, site: Site, tls: Tls | None
) -> Transport:
    name, offered = settings.transport, seating.offered_by_all
    if name == "auto" and seating.on_one_host:
        return StreamTransport(meeting.rank, meeting.size, meeting.secret, settings)
    if name == "auto":
        name = offered[0] if offered and not tls else "tcp"
    if name == "tcp":
        address = hosts.LOOPBACK if seating.on_one_host else seating.address()
        return StreamTransport(meeting.rank, meeting.size, meeting.secret, settings, address, tls)
    if name not in offered:
        raise ValueError(f"transport={name!r} needs {_NEEDS[name]}; choose 'auto' or 'tcp'")
    if tls:
        raise ValueError(f"transport={name!r} cannot use TLS; choose 'auto' or 'tcp'")
    return site.transports[name](meeting, settings, seating.address())
