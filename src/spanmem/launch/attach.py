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

_rounds = itertools.count()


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
    resolved, launch = Settings.resolve(**settings), read_launch_environment()
    if settings.get("ranks") not in (None, launch.size):
        raise ValueError(
            f"init() cannot start ranks, and this process is one of {launch.size}, not of "
            f"{resolved.ranks}; use spanmem.run(job, ranks=...) or a launcher"
        )
    if launch.launcher == "spanmem":
        sys.setswitchinterval(SWITCH_SECONDS)
    own = any(settings.get(name) for name in MEMORY_SETTINGS)
    site = EngineResources(runtime=None if own else current.installed())  # a Dask worker's
    enter = _join_by_mpi if _is_by_mpi(launch, resolved) else _join_by_star
    return context.install_context(enter(launch, resolved, site))


def wait_for_all_ranks(board: AddressStore, settings: dict[str, Any]) -> None:
    """Before an `init` that the other ranks may never call, since starting MPI has no timeout.

    Raises as `init` would, unless all come to this board.
    """
    resolved, launch = Settings.resolve(**settings), read_launch_environment()
    if _is_by_mpi(launch, resolved):
        with contextlib.closing(SocketRendezvous(launch.rank, launch.size, resolved)) as star:
            star.meet_across_hosts(board)
            star.gather(None)


def _is_by_mpi(launch: LaunchEnvironment, settings: Settings) -> bool:
    across_hosts = launch.launcher == "mpi" and not launch.one_host
    return launch.size > 1 and (across_hosts or settings.transport == "mpi")


def _join_by_star(
    launch: LaunchEnvironment, settings: Settings, site: EngineResources
) -> context.Context:
    with contextlib.closing(SocketRendezvous(launch.rank, launch.size, settings)) as star:
        if launch.size > 1:
            identity = launch.identity, next(_rounds)
            if launch.one_host:
                star.meet_on_this_host((os.geteuid(), identity))
            else:
                star.meet_across_hosts(_board(launch, settings, identity))
        return join_job(star, settings, replace(site, address=star.address))


def _board(launch: LaunchEnvironment, settings: Settings, identity: object) -> AddressStore:
    has_store = launch.launcher == "torch" and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if has_store and not settings.meeting_dir and importlib.util.find_spec("torch"):
        return TorchAddressStore(launch.rank, identity, settings.startup_timeout)
    if launch.launcher == "torch" and not has_store:
        raise ValueError("a job on several hosts needs MASTER_ADDR and MASTER_PORT; set them")
    return FileAddressStore(
        settings.meeting_dir or os.path.join(settings.cache_dir, "meetings"), identity
    )


def _join_by_mpi(
    launch: LaunchEnvironment, settings: Settings, site: EngineResources
) -> context.Context:
    if not importlib.util.find_spec("mpi4py"):
        raise ImportError("joining ranks through MPI needs mpi4py; run pip install mpi4py")
    from spanmem.launch.rendezvous.mpi import MpiRendezvous

    with contextlib.closing(MpiRendezvous(launch.rank, launch.size, settings)) as meeting:
        ctx = join_job(meeting, settings, replace(site, transports=meeting.transports))
        meeting.look_after(ctx)
    return ctx


@atexit.register
def _leave(owner: int = os.getpid()) -> None:
    """A script that never closes its context has not died. An uncaught exception is passed on."""
    if os.getpid() != owner:
        return
    if ctx := context.running():
        ctx.__exit__(None, getattr(sys, "last_value", None), None)
    if mpi := sys.modules.get("spanmem.launch.rendezvous.mpi"):
        mpi.limit_finalizing()
