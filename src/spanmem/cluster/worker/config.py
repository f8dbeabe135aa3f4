"""What the caller tells a worker's process about itself. Sizes are in bytes."""

from dataclasses import dataclass

from spanmem.device.discovery import DeviceInfo


@dataclass(frozen=True)
class WorkerBudgets:
    """A worker's part of the machine. It changes as the cluster grows or shrinks."""

    device_budget: int = 0
    """The hard cap on the worker's GPU memory, for results and tasks together."""
    spill_limit: int | None = None
    """The ``device_memory_limit``: results beyond it leave the GPU. None is off."""
    host_fraction: float = 1
    """The worker's host memory, as a fraction of what it had in the cluster's first size."""


@dataclass(frozen=True)
class RmmConfig:
    """The ``rmm_*`` options. The fields' names are those that ``spanmem config`` prints."""

    initial_pool_size: int | None = None
    maximum_pool_size: int | None = None
    managed_memory: bool = False
    async_alloc: bool = False
    release_threshold: int | None = None
    log_directory: str | None = None
    track_allocations: bool = False
    libraries: tuple[str, ...] = ()

    @property
    def replaces_the_pool(self) -> bool:
        """Whether one of RMM's resources takes the place of spanmem's own device pool."""
        return self.initial_pool_size is not None or self.managed_memory or self.async_alloc


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All that a worker's process needs in order to set up its GPU and its memory."""

    device: DeviceInfo | None
    budgets: WorkerBudgets
    max_device_budget: int
    """What the device budget can grow to, when other workers leave the GPU."""
    host_memory: int | None
    """The host budget. None derives it from Dask's ``memory_limit``."""
    workers_on_host: int
    spill_dir: str | None
    """None prefers Dask's ``local_directory``."""
    cache_dir: str
    rmm: RmmConfig
    cudf_spill: bool
    cudf_spill_stats: int
    log_spilling: bool
    pre_import: tuple[str, ...]
