"""The environment variables by which each launcher tells a process its rank."""

import os
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class LauncherVariables:
    """The names of one launcher's variables."""

    launcher: str
    rank: str
    size: str
    local_size: str
    """The variable with the number of ranks on this host."""
    identity: tuple[str, ...]
    """The variables that tell this job from others."""
    marker: str = ""
    """A variable that must be set too, where other launchers also set ``rank`` and ``size``."""


_TORCH = LauncherVariables(
    launcher="torch",
    rank="RANK",
    size="WORLD_SIZE",
    local_size="LOCAL_WORLD_SIZE",
    identity=("MASTER_PORT", "TORCHELASTIC_RUN_ID"),
)
_SPANMEM_RUN = LauncherVariables(
    launcher="spanmem",
    rank="SPANMEM_RUN_RANK",
    size="SPANMEM_RUN_SIZE",
    local_size="SPANMEM_RUN_SIZE",
    identity=("SPANMEM_RUN_ID",),
)
_OPEN_MPI = LauncherVariables(
    launcher="mpi",
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    identity=("PMIX_NAMESPACE",),
)
_PMI = LauncherVariables(
    launcher="mpi",
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_size="MPI_LOCALNRANKS",
    identity=("PMI_JOBID", "PMIX_NAMESPACE"),
)
_SLURM = LauncherVariables(
    launcher="slurm",
    rank="SLURM_PROCID",
    size="SLURM_STEP_NUM_TASKS",
    local_size="SLURM_STEP_TASKS_PER_NODE",
    identity=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)

KNOWN_LAUNCHERS = (
    replace(_TORCH, marker="TORCHELASTIC_RUN_ID"),
    _SPANMEM_RUN,
    _TORCH,
    _OPEN_MPI,
    replace(_PMI, marker="MPI_LOCALNRANKS"),
    _SLURM,
    _PMI,
)
"""The launchers, innermost first: torchrun and mpiexec are often started by srun."""


def find_variables() -> LauncherVariables | None:
    """Find the variables of the innermost launcher that started this process, if any did."""
    for known in KNOWN_LAUNCHERS:
        required = known.rank, known.size, known.marker or known.rank
        if all(name in os.environ for name in required):
            return known
    return None
