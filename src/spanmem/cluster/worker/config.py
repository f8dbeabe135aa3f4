"""What a worker's process is told about itself. Sizes are bytes."""

from dataclasses import dataclass

from spanmem.device.discovery import DeviceInfo


@dataclass(frozen=True)
class WorkerBudgets:
    """A worker's part of its card: the hard ``budget``, and where results start to spill.

    It has ``host`` times the host memory that it would have had in the cluster as that began.
    """

    budget: int = 0
    limit: int | None = None
    host: float = 1


@dataclass(frozen=True)
class RmmConfig:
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
        return self.initial_pool_size is not None or self.managed_memory or self.async_alloc


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """``largest_budget`` is what the share can grow to, when others leave the card.

    With no ``host_memory`` or ``spill_dir``, those follow from Dask's own settings.
    """

    card: DeviceInfo | None
    share: WorkerBudgets
    largest_budget: int
    host_memory: int | None
    workers_on_host: int
    spill_dir: str | None
    cache_dir: str
    rmm: RmmConfig
    cudf_spill: bool
    cudf_spill_stats: int
    log_spilling: bool
    pre_import: tuple[str, ...]
