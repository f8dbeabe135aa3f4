"""The options that every way of starting workers shares, checked in the caller."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

from spanmem.cluster.packages import require
from spanmem.cluster.ucx import UcxTransports
from spanmem.config import Settings, Size, parse_size, whole_number
from spanmem.memory.pools.spill_folder import check_spill_dir, is_in_memory


@dataclass(frozen=True, kw_only=True)
class WorkerArguments:
    """As the user wrote them."""

    device_memory_limit: Any = "default"
    enable_cudf_spill: bool = False
    cudf_spill_stats: int = 0
    local_directory: Any = None
    enable_tcp_over_ucx: bool | None = None
    enable_infiniband: bool | None = None
    enable_nvlink: bool | None = None
    enable_rdmacm: bool | None = None
    rmm_pool_size: Any = None
    rmm_maximum_pool_size: Any = None
    rmm_managed_memory: bool = False
    rmm_async: bool = False
    rmm_allocator_external_lib_list: Any = None
    rmm_release_threshold: Any = None
    rmm_log_directory: Any = None
    rmm_track_allocations: bool = False
    log_spilling: bool = False
    pre_import: Any = None
    device: str | None = None
    device_memory: Any = None
    host_memory: Any = None
    spill_dir: Any = None
    jit_unspill: bool | None = None
    shared_filesystem: bool | None = None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        return cls(**{name: arguments[name] for name in cls.names() & arguments.keys()})

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in fields(cls)}


class WorkerOptions:
    """Whatever can be checked without knowing the cards. A size of None is absent or off."""

    def __init__(self, given: WorkerArguments) -> None:
        self.given = given
        self.settings = Settings.resolve(
            device=given.device,
            device_memory=given.device_memory,
            host_memory=given.host_memory,
            spill_dir=given.spill_dir,
        )
        self.transports = UcxTransports(
            given.enable_tcp_over_ucx,
            given.enable_infiniband,
            given.enable_nvlink,
            given.enable_rdmacm,
        )
        limit = given.device_memory_limit
        self.limit: Size | str | None = (
            limit if limit in ("default", "auto") else read_size("device_memory_limit", limit)
        )
        self.pool_size = read_size("rmm_pool_size", given.rmm_pool_size)
        self.maximum_pool_size = read_size("rmm_maximum_pool_size", given.rmm_maximum_pool_size)
        self.release_threshold = read_size("rmm_release_threshold", given.rmm_release_threshold)
        self.libraries = _names(
            "rmm_allocator_external_lib_list", given.rmm_allocator_external_lib_list
        )
        self.pre_import = _names("pre_import", given.pre_import)
        whole_number("cudf_spill_stats", given.cudf_spill_stats, 0)
        self._refuse_conflicts()
        self._require_packages()
        self.spill_dir, self.log_directory = self._folders()

    @property
    def rmm_options(self) -> list[str]:
        """The names of those that are set."""
        return sorted(
            n for n in WorkerArguments.names() if n.startswith("rmm_") and getattr(self.given, n)
        )

    def _refuse_conflicts(self) -> None:
        given = self.given
        if given.rmm_managed_memory and given.rmm_async:
            raise ValueError("rmm_managed_memory is incompatible with rmm_async; choose one")
        if given.rmm_managed_memory and given.enable_nvlink:
            raise ValueError("NVLink cannot carry managed memory; drop rmm_managed_memory")
        if given.rmm_release_threshold is not None and not given.rmm_async:
            raise ValueError("rmm_release_threshold requires rmm_async; add that, or drop it")
        if self.maximum_pool_size and not (self.pool_size or given.rmm_async):
            raise ValueError(
                "rmm_maximum_pool_size needs rmm_pool_size or rmm_async; to cap a worker without "
                "an RMM pool, use device_memory"
            )
        for library in self.libraries:
            if library not in ("cupy", "torch"):
                raise ValueError(f"RMM cannot allocate for {library!r}; choose 'cupy' or 'torch'")
        if given.enable_nvlink and not self.pool_size:
            warnings.warn("UCX sends over NVLink only from RMM; set rmm_pool_size", stacklevel=4)

    def _require_packages(self) -> None:
        for name in self.rmm_options[:1]:
            require("rmm", name, "rmm-cu{cuda}")
        if "torch" in self.libraries:
            require("torch", "rmm_allocator_external_lib_list", "torch")
        if self.given.enable_cudf_spill:
            require("cudf", "enable_cudf_spill", "cudf-cu{cuda}")
        for module in self.pre_import:
            require(module.partition(".")[0], "pre_import")

    def _folders(self) -> tuple[str | None, str | None]:
        given, spill_dir, log_directory = self.given, None, None
        if given.local_directory:
            local_directory = _make_writable("local_directory", given.local_directory)
            if is_in_memory(local_directory):  # a worker passes over it unless it is named
                spill_dir = local_directory
        from_environment = os.environ.get("SPANMEM_SPILL_DIR") and not given.local_directory
        if given.spill_dir is not None or from_environment:
            check_spill_dir(spill_dir := self.settings.spill_dir)
        if given.rmm_log_directory:
            log_directory = _make_writable("rmm_log_directory", given.rmm_log_directory)
        return spill_dir, log_directory


def read_size(name: str, value: Any) -> Size | None:
    """As `parse_size`, but 0 and None are off, and a count of bytes may have a fraction."""
    if value is None or str(value).strip().lower().rstrip("kmgtib ") in ("0", "0.0", "none"):
        return None
    try:
        return parse_size(int(value) if isinstance(value, float) and value >= 1024 else value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from None


def _names(option: str, value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else () if value is None else value
    names = list(items) if isinstance(items, Iterable) else [items]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{option} takes a list of names, or 'one,two', not {value!r}")
    return tuple(filter(None, map(str.strip, names)))


def _make_writable(option: str, folder: Any) -> str:
    path = os.path.abspath(os.fsdecode(folder))
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make {path}: {error.strerror}; choose another {option}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write in {path}; choose another {option}")
    return path
