"""GPUs, host memory and disks as one memory.

The names in ``__all__``, and in the subpackages `compat`, `dask`, `polars`, `pyg`, `ray`,
`streaming` and `torch`, are the public API; the other subpackages are private. Each name is
imported on first use, so importing spanmem loads no other library and touches no GPU.
"""

from importlib import import_module as _import_module
from time import time_ns as _time_ns
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.2.0"
_IMPORTED_NS = _time_ns()

_MODULE_OF = {
    "AllGather": "collectives.streaming_all_gather",
    "CUDAWorker": "cluster.cuda_worker",
    "Cache": "store.cache.policy",
    "Column": "table.column",
    "Context": "context",
    "DamagedData": "errors",
    "Dataset": "query.dataset",
    "DeviceUnusable": "errors",
    "DiskFull": "errors",
    "DistTensor": "store.tensor",
    "Graph": "graph.graph",
    "HeteroGraph": "graph.hetero",
    "KVStore": "store.kv",
    "LocalCUDACluster": "cluster.local",
    "OutOfMemory": "errors",
    "Pending": "comm.groups.progress",
    "RankFailed": "errors",
    "Session": "launch.session",
    "Shuffler": "shuffle.shuffler",
    "SpanmemError": "errors",
    "Stats": "stats",
    "Table": "table.table",
    "Unsupported": "errors",
    "all_gather": "collectives.values",
    "all_gather_async": "collectives.values",
    "all_reduce": "collectives.reduction",
    "all_reduce_async": "collectives.reduction",
    "all_to_all": "collectives.values",
    "all_to_all_async": "collectives.values",
    "add_self_loops": "graph.operations",
    "append_unique": "graph.operations",
    "barrier": "collectives.values",
    "barrier_async": "collectives.values",
    "broadcast": "collectives.values",
    "broadcast_async": "collectives.values",
    "concat": "query.from_memory",
    "from_arrow": "query.from_memory",
    "from_polars": "query.from_polars",
    "init": "launch.attach",
    "initialize": "cluster.initialize",
    "read_csv": "query.from_files",
    "read_ipc": "query.from_files",
    "read_json": "query.from_files",
    "read_parquet": "query.from_files",
    "recv": "collectives.point_to_point",
    "recv_async": "collectives.point_to_point",
    "run": "launch.session",
    "send": "collectives.point_to_point",
    "send_async": "collectives.point_to_point",
    "where": "table.column",
    "worker_spec": "cluster.spec",
}

__all__ = [
    "AllGather",
    "CUDAWorker",
    "Cache",
    "Column",
    "Context",
    "DamagedData",
    "Dataset",
    "DeviceUnusable",
    "DiskFull",
    "DistTensor",
    "Graph",
    "HeteroGraph",
    "KVStore",
    "LocalCUDACluster",
    "OutOfMemory",
    "Pending",
    "RankFailed",
    "Session",
    "Shuffler",
    "SpanmemError",
    "Stats",
    "Table",
    "Unsupported",
    "add_self_loops",
    "all_gather",
    "all_gather_async",
    "all_reduce",
    "all_reduce_async",
    "all_to_all",
    "all_to_all_async",
    "append_unique",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_async",
    "concat",
    "from_arrow",
    "from_polars",
    "init",
    "initialize",
    "read_csv",
    "read_ipc",
    "read_json",
    "read_parquet",
    "recv",
    "recv_async",
    "run",
    "send",
    "send_async",
    "where",
    "worker_spec",
]

if _TYPE_CHECKING:
    from spanmem.cluster.cuda_worker import CUDAWorker
    from spanmem.cluster.initialize import initialize
    from spanmem.cluster.local import LocalCUDACluster
    from spanmem.cluster.spec import worker_spec
    from spanmem.collectives.point_to_point import recv, recv_async, send, send_async
    from spanmem.collectives.reduction import all_reduce, all_reduce_async
    from spanmem.collectives.streaming_all_gather import AllGather
    from spanmem.collectives.values import (
        all_gather,
        all_gather_async,
        all_to_all,
        all_to_all_async,
        barrier,
        barrier_async,
        broadcast,
        broadcast_async,
    )
    from spanmem.comm.groups.progress import Pending
    from spanmem.context import Context
    from spanmem.errors import (
        DamagedData,
        DeviceUnusable,
        DiskFull,
        OutOfMemory,
        RankFailed,
        SpanmemError,
        Unsupported,
    )
    from spanmem.graph.graph import Graph
    from spanmem.graph.hetero import HeteroGraph
    from spanmem.graph.operations import add_self_loops, append_unique
    from spanmem.launch.attach import init
    from spanmem.launch.session import Session, run
    from spanmem.query.dataset import Dataset
    from spanmem.query.from_files import read_csv, read_ipc, read_json, read_parquet
    from spanmem.query.from_memory import concat, from_arrow
    from spanmem.query.from_polars import from_polars
    from spanmem.shuffle.shuffler import Shuffler
    from spanmem.stats import Stats
    from spanmem.store.cache.policy import Cache
    from spanmem.store.kv import KVStore
    from spanmem.store.tensor import DistTensor
    from spanmem.table.column import Column, where
    from spanmem.table.table import Table
else:

    def __getattr__(name: str) -> object:
        if name in ("compat", "dask", "polars", "pyg", "ray", "streaming", "torch"):
            return _import_module(f"spanmem.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'spanmem' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"spanmem.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
