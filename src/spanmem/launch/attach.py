"""Makes this process a rank of a job that something else started."""

import atexit
import contextlib
import itertools
import os
import socket
import sys
from dataclasses import dataclass
from typing import Any

from spanmem import context
from spanmem.comm.group import Group
from spanmem.comm.local import STARTUP_SECONDS, dial, is_same_user, socket_name
from spanmem.comm.secret import SECRET_BYTES, new_secret, receive_exactly
from spanmem.config import Settings
from spanmem.errors import RankFailed
from spanmem.launch.placement import place
from spanmem.memory.process import make_manager

_rounds = itertools.count()


@dataclass(frozen=True)
class _Launcher:
    """The variables that give a rank, the job's size, its size on this host, and its identity.

    With no identity, the ranks are known by their common parent.
    """

    rank: str
    size: str
    local_size: str
    identity: tuple[str, ...]


_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_JOBID", "PMIX_NAMESPACE")),
    _Launcher(
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_STEP_TASKS_PER_NODE",
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
)


def init(**settings: Any) -> context.Context:
    """Join the other processes that a launcher started on this host, or run alone as one rank.

    Takes the settings of `Session`. All ranks call it. Until it is closed, the context is the one
    that ``ctx=None`` means. CuPy's allocator is left as it is, so CuPy arrays count against the
    budget only while a table refers to them.
    """
    if context.running():
        raise RuntimeError("this process is a rank already; use its context, or close that first")
    resolved = Settings.resolve(**settings)
    rank, size, identity = _who_am_i()
    if settings.get("ranks") not in (None, size):
        raise ValueError(
            f"init() cannot start ranks, and this process is one of {size}, not of "
            f"{resolved.ranks}; use spanmem.run(job, ranks=...) or a launcher"
        )
    secret = _agree_on_secret(rank, size, identity) if size > 1 else b""
    placement = place(resolved, size)[rank]
    memory = make_manager(resolved, placement.card, placement.budgets)
    return context.start(memory, Group.on_this_host(memory, resolved, rank, size, secret))


@atexit.register
def _leave(owner: int = os.getpid()) -> None:
    """A script that never closes its context has not died. An uncaught exception is passed on."""
    if os.getpid() == owner and (ctx := context.running()):
        ctx.__exit__(None, getattr(sys, "last_value", None), None)


def _who_am_i() -> tuple[int, int, object]:
    given = os.environ
    for launcher in _LAUNCHERS:
        if launcher.rank in given and launcher.size in given:
            rank, size = int(given[launcher.rank]), int(given[launcher.size])
            if not 0 <= rank < size:
                raise ValueError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}")
            if given.get(launcher.local_size, str(size)) != str(size):
                raise ValueError(
                    f"this job's {size} ranks are on several hosts ({launcher.local_size} is "
                    f"{given[launcher.local_size]}), and spanmem runs on one; start them all on one"
                )
            identity = [given[name] for name in launcher.identity if name in given]
            return rank, size, identity or os.getppid()
    return 0, 1, None


def _agree_on_secret(rank: int, size: int, identity: object) -> bytes:
    """Rank 0 makes it, and hands it to processes that the kernel says are this user's."""
    name = socket_name("rendezvous", os.geteuid(), identity, size, next(_rounds))
    if rank:
        try:
            with dial(name, STARTUP_SECONDS) as connection:
                connection.sendall(rank.to_bytes(4))
                return receive_exactly(connection, SECRET_BYTES, STARTUP_SECONDS)
        except OSError:
            raise RankFailed(0, f"did not call init() within {STARTUP_SECONDS:g} s") from None
    secret, missing = new_secret(), set(range(1, size))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen(size)
        listener.settimeout(STARTUP_SECONDS)
        while missing:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                late = f"did not call init() within {STARTUP_SECONDS:g} s"
                raise RankFailed(min(missing), late) from None
            with connection, contextlib.suppress(OSError):
                if is_same_user(connection):
                    missing.discard(int.from_bytes(receive_exactly(connection, 4, 5)))
                    connection.sendall(secret)
    return secret
