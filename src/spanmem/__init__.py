"""GPUs, host memory and disks as one memory.

The names in ``__all__`` are the public API; the subpackages are private. Each name is imported on
first use, so importing spanmem loads no other library and touches no GPU.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "CUDAWorker": "cluster.cuda_worker",
    "Column": "table.column",
    "Context": "context",
    "DamagedData": "errors",
    "DeviceUnusable": "errors",
    "DiskFull": "errors",
    "LocalCUDACluster": "cluster.local",
    "OutOfMemory": "errors",
    "RankFailed": "errors",
    "Session": "launch.session",
    "Shuffler": "collectives.shuffler",
    "SpanmemError": "errors",
    "Stats": "stats",
    "Table": "table.table",
    "all_gather": "collectives.values",
    "barrier": "collectives.values",
    "init": "launch.attach",
    "initialize": "cluster.initialize",
    "run": "launch.session",
    "worker_spec": "cluster.spec",
}

__all__ = [
    "CUDAWorker",
    "Column",
    "Context",
    "DamagedData",
    "DeviceUnusable",
    "DiskFull",
    "LocalCUDACluster",
    "OutOfMemory",
    "RankFailed",
    "Session",
    "Shuffler",
    "SpanmemError",
    "Stats",
    "Table",
    "all_gather",
    "barrier",
    "init",
    "initialize",
    "run",
    "worker_spec",
]

if _TYPE_CHECKING:
    from spanmem.cluster.cuda_worker import CUDAWorker
    from spanmem.cluster.initialize import initialize
    from spanmem.cluster.local import LocalCUDACluster
    from spanmem.cluster.spec import worker_spec
    from spanmem.collectives.shuffler import Shuffler
    from spanmem.collectives.values import all_gather, barrier
    from spanmem.context import Context
    from spanmem.errors import (
        DamagedData,
        DeviceUnusable,
        DiskFull,
        OutOfMemory,
        RankFailed,
        SpanmemError,
    )
    from spanmem.launch.attach import init
    from spanmem.launch.session import Session, run
    from spanmem.stats import Stats
    from spanmem.table.column import Column
    from spanmem.table.table import Table
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'spanmem' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"spanmem.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
