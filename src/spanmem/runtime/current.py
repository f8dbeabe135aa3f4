"""The process's one manager."""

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
"""Each may know a manager for the calling thread, which comes before the process's."""


def make_runtime(settings: Settings, card: DeviceInfo | None, budgets: Budgets) -> Runtime:
    check_spill_dir(settings.spill_dir)
    return Runtime(budgets, Gpu(card, settings.cache_dir) if card else None, settings.spill_dir)


def install(runtime: Runtime | None) -> None:
    """Make a job's manager the current one; None goes back to the default."""
    global _installed
    _installed = runtime
    if runtime and _default:
        _default.memory.trim()


def installed() -> Runtime | None:
    return _installed


def current_runtime() -> Runtime:
    """The running job's manager, or outside any job one made from the environment's settings."""
    global _default
    if found := next(filter(None, (find() for find in finders)), _installed):
        return found
    with _lock:
        if _default is None:
            settings = Settings.resolve()
            card = next(iter(choose_devices(settings.device)), None)
            _default = make_runtime(settings, card, Budgets.choose(settings, card))
            _default.memory.rmm, _default.compress = settings.rmm, settings.compress
        return _default
