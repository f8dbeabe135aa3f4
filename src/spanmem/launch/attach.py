"""Makes this process a rank of a job that something else started."""

import atexit
import contextlib
import importlib.util
import itertools
import os
import sys
from dataclasses import replace
from typing import Any

from spanmem import context
from spanmem.config import MEMORY_SETTINGS, Settings
from spanmem.launch.ranks.server import SWITCH_SECONDS
from spanmem.launch.rendezvous.address_stores import (
    AddressStore,
    FileAddressStore,
    TorchAddressStore,
)
from spanmem.launch.rendezvous.bootstrap import EngineResources, join_job
from spanmem.launch.rendezvous.environment import LaunchEnvironment, read_launch_environment
from spanmem.launch.rendezvous.sockets import SocketRendezvous
from spanmem.runtime import current

_init_calls = itertools.count()
"""Numbers this process's rendezvous, so that a second `init` cannot meet the first one's."""


def init(**settings: Any) -> context.Context:
    """Join the other processes that a launcher started, or run alone as one rank.

    Takes the settings of `Session`. All ranks call it. Until it is closed, the context is the one
    that ``ctx=None`` means. CuPy's allocator is left as it is, so CuPy arrays count against the
    budget only while a table refers to them.

    With ``profile``, the first rank that was given one writes the trace of all. On closing, it
    waits up to ``heartbeat_timeout`` for the others to close too.
    """
    if context.running():
        raise RuntimeError("this process is a rank already; use its context, or close that first")
    resolved = Settings.resolve(**settings)
    launch = read_launch_environment()
    if settings.get("ranks") not in (None, launch.size):
        raise ValueError(
            f"init() cannot start ranks, and this process is one of {launch.size}, not of "
            f"{resolved.ranks}; use spanmem.run(job, ranks=...) or a launcher"
        )
    if launch.launcher == "spanmem":
        sys.setswitchinterval(SWITCH_SECONDS)

    # In a Dask worker the rank shares the worker's runtime, unless it was given its own budgets.
    has_own_budgets = any(settings.get(name) for name in MEMORY_SETTINGS)
    engine = EngineResources(runtime=None if has_own_budgets else current.installed())
    join = _join_through_mpi if _uses_mpi(launch, resolved) else _join_through_sockets
    return context.install_context(join(launch, resolved, engine))


def wait_for_all_ranks(store: AddressStore, settings: dict[str, Any]) -> None:
    """Raise as `init` would, unless all the launcher's ranks call this with the same ``store``.

    Call it before an `init` that the other ranks may never call, since starting MPI has no
    timeout. It does nothing where `init` would not use MPI.
    """
    resolved = Settings.resolve(**settings)
    launch = read_launch_environment()
    if _uses_mpi(launch, resolved):
        with contextlib.closing(SocketRendezvous(launch.rank, launch.size, resolved)) as rendezvous:
            rendezvous.meet_across_hosts(store)
            rendezvous.gather(None)


def _uses_mpi(launch: LaunchEnvironment, settings: Settings) -> bool:
    mpi_across_hosts = launch.launcher == "mpi" and not launch.one_host
    return launch.size > 1 and (mpi_across_hosts or settings.transport == "mpi")


def _join_through_sockets(
    launch: LaunchEnvironment, settings: Settings, engine: EngineResources
) -> context.Context:
    with contextlib.closing(SocketRendezvous(launch.rank, launch.size, settings)) as rendezvous:
        if launch.size > 1:
            identity = launch.identity, next(_init_calls)
            if launch.one_host:
                rendezvous.meet_on_this_host((os.geteuid(), identity))
            else:
                rendezvous.meet_across_hosts(_choose_address_store(launch, settings, identity))
        return join_job(rendezvous, settings, replace(engine, address=rendezvous.address))


def _choose_address_store(
    launch: LaunchEnvironment, settings: Settings, identity: object
) -> AddressStore:
    if launch.launcher == "torch":
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise ValueError("a job on several hosts needs MASTER_ADDR and MASTER_PORT; set them")
        if not settings.meeting_dir and importlib.util.find_spec("torch"):
            return TorchAddressStore(launch.rank, identity, settings.startup_timeout)
    folder = settings.meeting_dir or os.path.join(settings.cache_dir, "meetings")
    return FileAddressStore(folder, identity)


def _join_through_mpi(
    launch: LaunchEnvironment, settings: Settings, engine: EngineResources
) -> context.Context:
    if not importlib.util.find_spec("mpi4py"):
        raise ImportError("joining ranks through MPI needs mpi4py; run pip install mpi4py")
    from spanmem.launch.rendezvous.mpi import MpiRendezvous, close_before_finalize

    with contextlib.closing(MpiRendezvous(launch.rank, launch.size, settings)) as rendezvous:
        ctx = join_job(rendezvous, settings, replace(engine, transports=rendezvous.transports))
        close_before_finalize(ctx)
    return ctx


@atexit.register
def _leave_at_exit(owner_pid: int = os.getpid()) -> None:
    """Close a context that the script left open, so that other ranks do not take it for dead.

    An uncaught exception fails the job on those ranks. A forked child does nothing here.
    """
    if os.getpid() != owner_pid:
        return
    if ctx := context.running():
        ctx.__exit__(None, getattr(sys, "last_value", None), None)
    if mpi := sys.modules.get("spanmem.launch.rendezvous.mpi"):
        mpi.limit_finalizing()
