"""Reads from the environment which launcher started this process, and as which rank."""

import contextlib
import os
from dataclasses import dataclass

from spanmem.comm.hosts import is_loopback
from spanmem.comm.launcher_variables import KNOWN_LAUNCHERS, LauncherVariables, find_variables


@dataclass(frozen=True)
class LaunchEnvironment:
    """This process's place in its launcher's job. The defaults describe a lone process."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    one_host: bool = True
    identity: tuple[object, ...] = ()
    """Tells this job from others. Where no variable names it, this is the ranks' common parent."""


def read_launch_environment() -> LaunchEnvironment:
    variables = find_variables()
    if variables is None:
        return LaunchEnvironment()
    rank = _read_number(variables.rank)
    size = _read_number(variables.size)
    if not 0 <= rank < size:
        raise ValueError(f"{variables.rank} is {rank}, but {variables.size} is {size}")
    identity = tuple(os.environ[name] for name in variables.identity if name in os.environ)
    return LaunchEnvironment(
        launcher=variables.launcher,
        rank=rank,
        size=size,
        one_host=_is_one_host(variables, size),
        identity=identity or (os.getppid(),),
    )


def _read_number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} is {os.environ[name]!r}, which is not a number") from None


def _is_one_host(variables: LauncherVariables, size: int) -> bool:
    if variables.launcher == "mpi":
        # MPI cannot see that a wrapper has given each rank a network of its own.
        with contextlib.suppress(OSError):
            if not os.path.samefile("/proc/self/ns/net", f"/proc/{os.getppid()}/ns/net"):
                return False
    if variables.local_size in os.environ:
        return os.environ[variables.local_size] == str(size)
    if variables.launcher == "torch":
        # The script may have set torch's variables from another launcher's.
        for other in KNOWN_LAUNCHERS:
            if os.environ.get(other.size) == os.environ.get(other.local_size) == str(size):
                return True
        return is_loopback(os.environ.get("MASTER_ADDR", "localhost"))
    if variables.launcher == "slurm":
        return os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1"
    return True
