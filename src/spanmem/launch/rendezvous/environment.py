"""Which launcher started this process, and as which rank, by its environment variables."""

import contextlib
import os
from dataclasses import dataclass

from spanmem.comm.hosts import is_loopback
from spanmem.comm.launcher_variables import KNOWN_LAUNCHERS, LauncherVariables, find_variables


@dataclass(frozen=True)
class LaunchEnvironment:
    """Where no variable names the job, its ``identity`` is the ranks' common parent."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    one_host: bool = True
    identity: tuple[object, ...] = ()


def read_launch_environment() -> LaunchEnvironment:
    known = find_variables()
    if known is None:
        return LaunchEnvironment()
    rank, size = _number(known.rank), _number(known.size)
    if not 0 <= rank < size:
        raise ValueError(f"{known.rank} is {rank}, but {known.size} is {size}")
    identity = tuple(os.environ[name] for name in known.identity if name in os.environ)
    return LaunchEnvironment(
        known.launcher, rank, size, _is_one_host(known, size), identity or (os.getppid(),)
    )


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} is {os.environ[name]!r}, which is not a number") from None


def _is_one_host(known: LauncherVariables, size: int) -> bool:
    given = os.environ
    if known.launcher == "mpi":
        with contextlib.suppress(OSError):  # it cannot see that a wrapper gave each its own network
            if not os.path.samefile("/proc/self/ns/net", f"/proc/{os.getppid()}/ns/net"):
                return False
    if known.local_size in given:
        return given[known.local_size] == str(size)
    if known.launcher == "torch":  # the script may have set these from another launcher's
        others = (
            o for o in KNOWN_LAUNCHERS if given.get(o.size) == given.get(o.local_size) == str(size)
        )
        return any(others) or is_loopback(given.get("MASTER_ADDR", "localhost"))
    return known.launcher != "slurm" or given.get("SLURM_STEP_NUM_NODES", "1") == "1"
