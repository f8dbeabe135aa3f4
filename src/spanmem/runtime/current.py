"""Finds the `Runtime` for code that was given no context."""

import sys
import threading
from collections.abc import Callable

from spanmem.config import Settings
from spanmem.device import forks
from spanmem.device.discovery import DeviceInfo, choose_devices
from spanmem.device.gpu import Gpu
from spanmem.memory.budgets import Budgets
from spanmem.memory.pools.spill_folder import check_spill_dir
from spanmem.runtime.runtime import Runtime

_lock = threading.Lock()
forks.renew(sys.modules[__name__])
_installed: Runtime | None = None
_default: Runtime | None = None
finders: list[Callable[[], Runtime | None]] = []
"""Functions that may know a runtime for the calling thread, which comes before the process's."""


def make_runtime(settings: Settings, device: DeviceInfo | None, budgets: Budgets) -> Runtime:
    """Return a new runtime on a GPU, or with None on the CPU."""
    check_spill_dir(settings.spill_dir)
    return Runtime(budgets, Gpu(device, settings.cache_dir) if device else None, settings.spill_dir)


def install(runtime: Runtime | None) -> None:
    """Make a job's runtime the current one. None goes back to the default."""
    global _installed
    _installed = runtime
    if runtime and _default:
        _default.memory.trim()


def installed() -> Runtime | None:
    return _installed


def current_runtime() -> Runtime:
    """Return the running job's runtime, or outside any job one with the environment's settings."""
    global _default
    for find in finders:
        if found := find():
            return found
    if found := _installed:
        return found
    with _lock:
        if _default is None:
            settings = Settings.resolve()
            device = next(iter(choose_devices(settings.device)), None)
            _default = make_runtime(settings, device, Budgets.choose(settings, device))
            _default.memory.rmm = settings.rmm
            _default.compress = settings.compress
            _default.host_decompression = settings.host_decompression
        return _default
