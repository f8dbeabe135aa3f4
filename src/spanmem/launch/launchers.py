"""Which launcher started this process, and as which rank, by its environment variables."""

import contextlib
import os
from dataclasses import dataclass

from spanmem.comm.hosts import is_loopback


@dataclass(frozen=True)
class _Variables:
    """Those that give a rank, the job's size, its size on this host, and its identity."""

    launcher: str
    rank: str
    size: str
    local_size: str
    identity: tuple[str, ...]
    sign: str = ""
    """One more that must be set, where other launchers set the first two as well."""


_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("MASTER_PORT", "TORCHELASTIC_RUN_ID"))
_PMI = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_JOBID", "PMIX_NAMESPACE"))

# The innermost first: torchrun and mpiexec are often started by srun.
_KNOWN = (
    _Variables("torch", *_TORCH, sign="TORCHELASTIC_RUN_ID"),
    _Variables(
        "spanmem", "SPANMEM_RUN_RANK", "SPANMEM_RUN_SIZE", "SPANMEM_RUN_SIZE", ("SPANMEM_RUN_ID",)
    ),
    _Variables("torch", *_TORCH),
    _Variables(
        "mpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    _Variables("mpi", *_PMI, sign="MPI_LOCALNRANKS"),
    _Variables(
        "slurm",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_STEP_TASKS_PER_NODE",
        ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
    _Variables("mpi", *_PMI),
)


@dataclass(frozen=True)
class Launch:
    """Where no variable names the job, its ``identity`` is the ranks' common parent."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    one_host: bool = True
    identity: tuple[object, ...] = ()


def find_launch() -> Launch:
    given = os.environ
    for known in _KNOWN:
        if all(name in given for name in (known.rank, known.size, known.sign or known.rank)):
            rank, size = _number(known.rank), _number(known.size)
            if not 0 <= rank < size:
                raise ValueError(f"{known.rank} is {rank}, but {known.size} is {size}")
            identity = tuple(given[name] for name in known.identity if name in given)
            return Launch(
                known.launcher, rank, size, _is_one_host(known, size), identity or (os.getppid(),)
            )
    return Launch()


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} is {os.environ[name]!r}, which is not a number") from None


def _is_one_host(known: _Variables, size: int) -> bool:
    given = os.environ
    if known.launcher == "mpi":
        with contextlib.suppress(OSError):  # it cannot see that a wrapper gave each its own network
            if not os.path.samefile("/proc/self/ns/net", f"/proc/{os.getppid()}/ns/net"):
                return False
    if known.local_size in given:
        return given[known.local_size] == str(size)
    if known.launcher == "torch":  # the script may have set these from another launcher's
        others = (o for o in _KNOWN if given.get(o.size) == given.get(o.local_size) == str(size))
        return any(others) or is_loopback(given.get("MASTER_ADDR", "localhost"))
    return known.launcher != "slurm" or given.get("SLURM_STEP_NUM_NODES", "1") == "1"
