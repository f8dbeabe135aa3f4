"""Turns processes that have met into a job: each takes a GPU and memory, and they connect."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from spanmem.comm import hosts
from spanmem.comm.control.communicator import Communicator, as_rank_failed
from spanmem.comm.groups.runtime import CommRuntime
from spanmem.comm.transports.protocol import Transport
from spanmem.comm.transports.sockets import SocketTransport
from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.device.discovery import DeviceInfo, choose_devices, visible_devices
from spanmem.errors import RankFailed
from spanmem.launch.rendezvous.interface import Rendezvous, TransportFactory
from spanmem.launch.topology.job_topology import JobTopology, RankDescription
from spanmem.launch.topology.placement import RankPlacement
from spanmem.memory.budgets import Budgets
from spanmem.memory.reservation import Memory
from spanmem.profiling.relay import ProfileRelay
from spanmem.profiling.trace_writer import trace_file
from spanmem.runtime.current import make_runtime
from spanmem.runtime.runtime import Runtime

_TRANSPORT_REQUIREMENTS = {
    "mpi": "sm.init() under mpiexec or srun, and an mpi4py with MPI_THREAD_MULTIPLE",
    "ucx": "client= on a Dask cluster that uses UCX",
}


@dataclass(frozen=True)
class EngineResources:
    """What the engine that runs a rank, such as Dask, Ray or MPI, provides for it."""

    address: str | None = None
    """An address at which other hosts are known to reach the rank."""
    tls: Tls | None = None
    transports: dict[str, TransportFactory] = field(default_factory=dict)
    """The engine's own transports, by name."""
    runtime: Runtime | None = None
    """A Dask worker's runtime, for the rank to share."""
    explicit_settings: dict[str, Any] = field(default_factory=dict)
    """The memory settings that the user gave as arguments. A shared ``runtime`` refuses them."""
    make_runtime: Callable[[Settings, DeviceInfo | None, Budgets], Runtime] = make_runtime
    """Makes the rank's runtime if there is none to share."""


def join_job(
    rendezvous: Rendezvous,
    settings: Settings,
    engine: EngineResources,
    placement: RankPlacement | None = None,
) -> Context:
    """Connect to the other ranks, and return this rank's context.

    All ranks call this, and if one raises then all do. A ``placement`` is given where the
    launcher has chosen the GPUs and the budgets already.
    """
    rank, size = rendezvous.rank, rendezvous.size

    # In the first round, the ranks learn who shares a host or a GPU.
    with _RendezvousRound(rendezvous) as descriptions:
        devices = list(placement.devices) if placement else _usable_devices(rank, settings, engine)
        tls = engine.tls or Tls.of(settings)
        descriptions.contribute(asdict(_describe_rank(settings, engine, devices, tls)))
    topology = JobTopology([RankDescription(**value) for value in descriptions.values], rank)
    settings = replace(settings, heartbeat_timeout=topology.heartbeat_timeout)

    with contextlib.ExitStack() as on_failure:
        # In the second, each takes its memory, and says where it listens.
        with _RendezvousRound(rendezvous) as contacts:
            topology.check_settings_agree()
            writes_trace = settings.profile and topology.trace_writer == rank
            trace = trace_file(str(settings.profile)) if writes_trace else None
            device = devices[topology.device_index] if devices else None
            budgets = placement.budgets if placement else None
            runtime = _prepare_runtime(settings, engine, topology, device, budgets)
            if size > 1:
                transport = _open_transport(rendezvous, topology, settings, engine, tls)
                on_failure.callback(transport.close)
                contacts.contribute(transport.contact)

        if size == 1:
            comm_runtime = CommRuntime.single_rank(runtime)
        else:
            transport.connect(contacts.values)
            on_failure.pop_all()  # the communicator owns the transport from here on
            communicator = Communicator(rank, size, transport)
            comm_runtime = CommRuntime.connect(
                communicator, runtime, settings, rendezvous.secret, one_host=topology.on_one_host
            )
            on_failure.callback(comm_runtime.close)

        ctx = Context(runtime, comm_runtime)
        if topology.trace_writer is not None:
            relay = ProfileRelay(
                comm_runtime,
                runtime,
                ctx.totals_so_far,
                _program_name(),
                topology.trace_writer,
                trace,
                settings.heartbeat_timeout,
            )
            ctx.before_close.append(relay.close)
        on_failure.pop_all()
    return ctx


class _RendezvousRound:
    """One exchange among all ranks, as a ``with`` block that shares its errors.

    After the block, ``values`` has what each rank contributed. If the block raised on any rank,
    it raises on all.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._contribution: object = None
        self.values: list[Any] = []

    def contribute(self, value: object) -> None:
        self._contribution = value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            failure = as_rank_failed(self._rendezvous.rank, error)
            with contextlib.suppress(RankFailed):
                self._rendezvous.gather({"failure": [failure.reason, failure.traceback]})
        elif error is None:
            for rank, message in enumerate(self._rendezvous.gather({"value": self._contribution})):
                if "failure" in message:
                    reason, traceback = message["failure"]
                    raise RankFailed(rank, reason, traceback)
                self.values.append(message["value"])


def _usable_devices(rank: int, settings: Settings, engine: EngineResources) -> list[DeviceInfo]:
    """Return the GPUs among which this rank may choose. On a CPU there are none."""
    if not engine.runtime:
        if rank != 0 and settings.device == "auto" and not visible_devices():
            return []  # only rank 0 gives the notice that there is no GPU
        return choose_devices(settings.device)

    gpu = engine.runtime.gpu
    for name, value in engine.explicit_settings.items():
        is_harmless = name == "device" and value in ("auto", "cuda" if gpu else "cpu")
        if not is_harmless:
            raise ValueError(
                f"{name}={value!r} cannot apply, since a rank shares its Dask worker's device and "
                "budgets; give it to the cluster or to `spanmem worker` instead"
            )
    return [gpu.info] if gpu else []


def _describe_rank(
    settings: Settings, engine: EngineResources, devices: list[DeviceInfo], tls: Tls | None
) -> RankDescription:
    address = hosts.addresses(settings.interface)[0] if settings.interface else engine.address
    if address and hosts.is_loopback(address):
        address = None
    return RankDescription(
        host=hosts.host_id(),
        affinity_hash=hash(frozenset(os.sched_getaffinity(0))),
        visible_devices=[device.uuid for device in devices],
        address=address,
        engine_transports=list(engine.transports),
        shared_settings={
            "device": "cuda" if devices else "cpu",
            "transport": settings.transport,
            "TLS": tls is not None,
        },
        heartbeat_timeout=settings.heartbeat_timeout,
        wants_profile=settings.profile is not None,
    )


def _prepare_runtime(
    settings: Settings,
    engine: EngineResources,
    topology: JobTopology,
    device: DeviceInfo | None,
    budgets: Budgets | None,
) -> Runtime:
    """Return the engine's runtime or a new one, with the job's settings applied."""
    runtime = engine.runtime
    if not runtime:
        budgets = budgets or topology.budgets(settings, device)
        runtime = engine.make_runtime(settings, device, budgets)
    if settings.rmm or not engine.runtime:
        Memory(runtime.memory).rmm = settings.rmm
    runtime.compress = settings.compress
    runtime.host_decompression = settings.host_decompression
    return runtime


def _open_transport(
    rendezvous: Rendezvous,
    topology: JobTopology,
    settings: Settings,
    engine: EngineResources,
    tls: Tls | None,
) -> Transport:
    """Start listening on the transport that the settings name.

    "auto" means Unix sockets on one host. Across hosts it means the engine's own, or else TCP.
    """
    rank, size, secret = rendezvous.rank, rendezvous.size, rendezvous.secret
    name = settings.transport
    offered = topology.common_transports()
    if name == "auto" and topology.on_one_host:
        return SocketTransport(rank, size, secret, settings)
    if name == "auto":
        name = offered[0] if offered and not tls else "tcp"
    if name == "tcp":
        address = hosts.LOOPBACK if topology.on_one_host else topology.address()
        return SocketTransport(rank, size, secret, settings, address, tls)
    if name not in offered:
        needs = _TRANSPORT_REQUIREMENTS[name]
        raise ValueError(f"transport={name!r} needs {needs}; choose 'auto' or 'tcp'")
    if tls:
        raise ValueError(f"transport={name!r} cannot use TLS; choose 'auto' or 'tcp'")
    return engine.transports[name](rendezvous, settings, topology.address())


def _program_name() -> str:
    """Return the main module's or script's name, without its arguments, which may hold secrets."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    module = getattr(spec, "name", "").removesuffix(".__main__")
    script = sys.argv[0] if sys.argv else ""
    return module or os.path.basename(script)
