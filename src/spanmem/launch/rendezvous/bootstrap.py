"""How processes that have met become a job: each takes a card and memory, and they connect."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, Self

from spanmem.comm import hosts
from spanmem.comm.control.communicator import Communicator, as_rank_failed
from spanmem.comm.groups.runtime import CommRuntime
from spanmem.comm.transports.protocol import Transport
from spanmem.comm.transports.sockets import SocketTransport
from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.device.discovery import DeviceInfo, choose_devices, visible_cards
from spanmem.errors import RankFailed
from spanmem.launch.topology.job_topology import JobTopology, RankDescription
from spanmem.memory.budgets import Budgets
from spanmem.memory.reservation import Memory
from spanmem.profiling.relay import ProfileRelay
from spanmem.profiling.trace_writer import trace_file
from spanmem.runtime.current import make_runtime
from spanmem.runtime.runtime import Runtime

_NEEDS = {
    "mpi": "sm.init() under mpiexec or srun, and an mpi4py with MPI_THREAD_MULTIPLE",
    "ucx": "client= on a Dask cluster that uses UCX",
}


class Rendezvous(Protocol):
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
class EngineResources:
    """What the engine that runs a rank has for it.

    ``address`` is one at which other hosts are known to reach it. ``transports`` make the engine's
    own, from the meeting and an address. ``memory`` is a manager to share; without one, ``furnish``
    makes one. ``insisted`` has the memory settings that were arguments, which a shared one refuses.
    """

    address: str | None = None
    tls: Tls | None = None
    transports: dict[str, Callable[[Rendezvous, Settings, str], Transport]] = field(
        default_factory=dict
    )
    runtime: Runtime | None = None
    explicit_settings: dict[str, Any] = field(default_factory=dict)
    make_runtime: Callable[[Settings, DeviceInfo | None, Budgets], Runtime] = make_runtime


def join_job(
    meeting: Rendezvous, settings: Settings, site: EngineResources, budgets: Budgets | None = None
) -> Context:
    """All ranks call this, and if one raises then all do. Takes ``budgets`` if they are settled."""
    with _RendezvousRound(meeting) as first:
        cards, tls = _cards(meeting.rank, settings, site), site.tls or Tls.of(settings)
        first.say(asdict(_seat(settings, site, cards, tls)))
    seating = JobTopology([RankDescription(**answer) for answer in first.answers], meeting.rank)
    settings = replace(settings, heartbeat_timeout=seating.heartbeat_timeout)
    with contextlib.ExitStack() as undo:
        with _RendezvousRound(meeting) as second:
            seating.check_alike()
            writes = settings.profile and seating.trace_writer == meeting.rank
            target = trace_file(str(settings.profile)) if writes else None
            card = cards[seating.turn] if cards else None
            runtime = site.runtime or site.make_runtime(
                settings, card, budgets or seating.budgets(settings, card)
            )
            if settings.rmm or not site.runtime:
                Memory(runtime.memory).rmm = settings.rmm
            runtime.compress = settings.compress
            if meeting.size > 1:
                transport = _open(meeting, seating, settings, site, tls)
                undo.callback(transport.close)
                second.say(transport.contact)
        if meeting.size == 1:
            group = CommRuntime.single_rank(runtime)
        else:
            transport.connect(second.answers)
            undo.pop_all()
            comm = Communicator(meeting.rank, meeting.size, transport)
            group = CommRuntime.connect(
                comm, runtime, settings, meeting.secret, one_host=seating.on_one_host
            )
            undo.callback(group.close)
        ctx = Context(runtime, group)
        if (writer := seating.trace_writer) is not None:
            patience = settings.heartbeat_timeout
            relay = ProfileRelay(
                group, runtime, ctx.totals_so_far, _program(), writer, target, patience
            )
            ctx.before_close.append(relay.close)
        undo.pop_all()
    return ctx


def _program() -> str:
    """Without its arguments, which may hold secrets."""
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return module.removesuffix(".__main__") or os.path.basename(next(iter(sys.argv), ""))


class _RendezvousRound:
    """On leaving it, each rank has what all said, or else raises because one of them did."""

    def __init__(self, meeting: Rendezvous) -> None:
        self._meeting = meeting
        self._said: object = None
        self.answers: list[Any] = []

    def say(self, value: object) -> None:
        self._said = value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            failure = as_rank_failed(self._meeting.rank, error)
            with contextlib.suppress(RankFailed):
                self._meeting.gather([None, [failure.reason, failure.traceback]])
        elif error is None:
            for rank, (answer, failed) in enumerate(self._meeting.gather([self._said, None])):
                if failed:
                    raise RankFailed(rank, *failed)
                self.answers.append(answer)


def _cards(rank: int, settings: Settings, site: EngineResources) -> list[DeviceInfo]:
    if not site.runtime:
        silently = rank and settings.device == "auto" and not visible_cards()  # rank 0 says so
        return [] if silently else choose_devices(settings.device)
    gpu = site.runtime.gpu
    for name, value in site.explicit_settings.items():
        if not (name == "device" and value in ("auto", "cuda" if gpu else "cpu")):
            raise ValueError(
                f"{name}={value!r} cannot apply, since a rank shares its Dask worker's device and "
                "budgets; give it to the cluster or to `spanmem worker` instead"
            )
    return [gpu.info] if gpu else []


def _seat(
    settings: Settings, site: EngineResources, cards: list[DeviceInfo], tls: Tls | None
) -> RankDescription:
    address = hosts.addresses(settings.interface)[0] if settings.interface else site.address
    device = "cuda" if cards else "cpu"
    return RankDescription(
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
    meeting: Rendezvous,
    seating: JobTopology,
    settings: Settings,
    site: EngineResources,
    tls: Tls | None,
) -> Transport:
    name, offered = settings.transport, seating.offered_by_all
    if name == "auto" and seating.on_one_host:
        return SocketTransport(meeting.rank, meeting.size, meeting.secret, settings)
    if name == "auto":
        name = offered[0] if offered and not tls else "tcp"
    if name == "tcp":
        address = hosts.LOOPBACK if seating.on_one_host else seating.address()
        return SocketTransport(meeting.rank, meeting.size, meeting.secret, settings, address, tls)
    if name not in offered:
        raise ValueError(f"transport={name!r} needs {_NEEDS[name]}; choose 'auto' or 'tcp'")
    if tls:
        raise ValueError(f"transport={name!r} cannot use TLS; choose 'auto' or 'tcp'")
    return site.transports[name](meeting, settings, seating.address())
