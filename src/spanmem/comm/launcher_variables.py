"""The environment variables by which each launcher tells a process its rank."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LauncherVariables:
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
KNOWN_LAUNCHERS = (
    LauncherVariables("torch", *_TORCH, sign="TORCHELASTIC_RUN_ID"),
    LauncherVariables(
        "spanmem", "SPANMEM_RUN_RANK", "SPANMEM_RUN_SIZE", "SPANMEM_RUN_SIZE", ("SPANMEM_RUN_ID",)
    ),
    LauncherVariables("torch", *_TORCH),
    LauncherVariables(
        "mpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    LauncherVariables("mpi", *_PMI, sign="MPI_LOCALNRANKS"),
    LauncherVariables(
        "slurm",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_STEP_TASKS_PER_NODE",
        ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
    LauncherVariables("mpi", *_PMI),
)


def find_variables() -> LauncherVariables | None:
    """Find the variables of the innermost launcher that started this process, if any did."""
    for known in KNOWN_LAUNCHERS:
        if all(name in os.environ for name in (known.rank, known.size, known.sign or known.rank)):
            return known
    return None
