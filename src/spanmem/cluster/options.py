"""Parses and checks, in the caller, the options that every way of starting workers shares."""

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
    """The shared options as the user wrote them, with their defaults."""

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
    def select_from(cls, arguments: dict[str, Any]) -> Self:
        """Take the shared options out of a function's arguments, and ignore the rest."""
        return cls(**{name: arguments[name] for name in cls.names() & arguments.keys()})

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in fields(cls)}


class WorkerOptions:
    """The shared options, parsed and checked as far as they can be without knowing the GPUs.

    A size of None is absent or off. Making this creates the folders that the options name.
    """

    def __init__(self, arguments: WorkerArguments) -> None:
        self.arguments = arguments
        self.settings = Settings.resolve(
            device=arguments.device,
            device_memory=arguments.device_memory,
            host_memory=arguments.host_memory,
            spill_dir=arguments.spill_dir,
        )
        self.ucx = UcxTransports(
            tcp=arguments.enable_tcp_over_ucx,
            infiniband=arguments.enable_infiniband,
            nvlink=arguments.enable_nvlink,
            rdmacm=arguments.enable_rdmacm,
        )
        self.device_memory_limit = _parse_device_memory_limit(arguments.device_memory_limit)

        self.rmm_pool_size = read_size("rmm_pool_size", arguments.rmm_pool_size)
        self.rmm_maximum_pool_size = read_size(
            "rmm_maximum_pool_size", arguments.rmm_maximum_pool_size
        )
        self.rmm_release_threshold = read_size(
            "rmm_release_threshold", arguments.rmm_release_threshold
        )
        self.rmm_libraries = _parse_names(
            "rmm_allocator_external_lib_list", arguments.rmm_allocator_external_lib_list
        )
        self.pre_import = _parse_names("pre_import", arguments.pre_import)
        whole_number("cudf_spill_stats", arguments.cudf_spill_stats, 0)

        self._refuse_conflicts()
        self._require_packages()

        self.spill_dir = self._choose_spill_dir()
        self.rmm_log_directory: str | None = None
        if folder := arguments.rmm_log_directory:
            self.rmm_log_directory = _make_writable("rmm_log_directory", folder)

    @property
    def rmm_option_names(self) -> list[str]:
        """The names of the RMM options that are set."""
        names = sorted(name for name in WorkerArguments.names() if name.startswith("rmm_"))
        return [name for name in names if getattr(self.arguments, name)]

    def _refuse_conflicts(self) -> None:
        arguments = self.arguments
        if arguments.rmm_managed_memory and arguments.rmm_async:
            raise ValueError("rmm_managed_memory is incompatible with rmm_async; choose one")
        if arguments.rmm_managed_memory and arguments.enable_nvlink:
            raise ValueError("NVLink cannot carry managed memory; drop rmm_managed_memory")
        if arguments.rmm_release_threshold is not None and not arguments.rmm_async:
            raise ValueError("rmm_release_threshold requires rmm_async; add that, or drop it")
        if self.rmm_maximum_pool_size and not (self.rmm_pool_size or arguments.rmm_async):
            raise ValueError(
                "rmm_maximum_pool_size needs rmm_pool_size or rmm_async; to cap a worker without "
                "an RMM pool, use device_memory"
            )
        for library in self.rmm_libraries:
            if library not in ("cupy", "torch"):
                raise ValueError(f"RMM cannot allocate for {library!r}; choose 'cupy' or 'torch'")
        if arguments.enable_nvlink and not self.rmm_pool_size:
            warnings.warn("UCX sends over NVLink only from RMM; set rmm_pool_size", stacklevel=4)

    def _require_packages(self) -> None:
        if rmm_options := self.rmm_option_names:
            require("rmm", rmm_options[0], "rmm-cu{cuda}")
        if "torch" in self.rmm_libraries:
            require("torch", "rmm_allocator_external_lib_list", "torch")
        if self.arguments.enable_cudf_spill:
            require("cudf", "enable_cudf_spill", "cudf-cu{cuda}")
        for module in self.pre_import:
            require(module.partition(".")[0], "pre_import")

    def _choose_spill_dir(self) -> str | None:
        """Return the folder to spill to, or None to leave the choice to each worker."""
        arguments = self.arguments
        spill_dir = None
        if arguments.local_directory:
            local_directory = _make_writable("local_directory", arguments.local_directory)
            if is_in_memory(local_directory):  # a worker passes over it unless it is named
                spill_dir = local_directory
        from_environment = os.environ.get("SPANMEM_SPILL_DIR") and not arguments.local_directory
        if arguments.spill_dir is not None or from_environment:
            spill_dir = self.settings.spill_dir
            check_spill_dir(spill_dir)
        return spill_dir


def _parse_device_memory_limit(value: Any) -> Size | str | None:
    """Return a size, None for "off", or one of the words that depend on the GPU."""
    if value in ("default", "auto"):
        return str(value)
    return read_size("device_memory_limit", value)


def read_size(name: str, value: Any) -> Size | None:
    """Parse as `parse_size` does, but give None for 0 and None, and allow fractions of a byte."""
    if value is None or str(value).strip().lower().rstrip("kmgtib ") in ("0", "0.0", "none"):
        return None
    try:
        if isinstance(value, float) and value >= 1024:  # bytes, and not a share of the GPU
            value = int(value)
        return parse_size(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from None


def _parse_names(option: str, value: Any) -> tuple[str, ...]:
    """Return the names in a comma-separated text, or in any iterable."""
    if value is None:
        return ()
    items = value.split(",") if isinstance(value, str) else value
    names = list(items) if isinstance(items, Iterable) else [items]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{option} takes a list of names, or 'one,two', not {value!r}")
    return tuple(filter(None, map(str.strip, names)))


def _make_writable(option: str, folder: Any) -> str:
    """Create a folder if need be, check that it can be written, and return its absolute path."""
    path = os.path.abspath(os.fsdecode(folder))
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make {path}: {error.strerror}; choose another {option}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write in {path}; choose another {option}")
    return path
