"""Sets up a new worker's process: its CPUs, its GPU, its memory, and then the Dask worker."""

import contextlib
import ctypes
import importlib
import logging
import os
import sys
from dataclasses import asdict, dataclass, replace
from typing import Any

import dask
import psutil
from distributed import Worker
from distributed.diagnostics import nvml

from spanmem.cluster.worker import rapids, serialisers
from spanmem.cluster.worker.config import WorkerBudgets, WorkerConfig
from spanmem.cluster.worker.spilling_worker import SpillingWorker
from spanmem.cluster.worker.store import ResultStore
from spanmem.device import host
from spanmem.device.discovery import DeviceInfo
from spanmem.device.gpu import Gpu
from spanmem.memory.budgets import MIN_HOST_BYTES, Budgets
from spanmem.memory.buffer import Tier
from spanmem.memory.cupy_allocator import caching_allocator
from spanmem.memory.pools.spill_folder import SpillFolder
from spanmem.runtime import current
from spanmem.runtime.runtime import Runtime

# A copy is a few short steps of Python, and by default each could wait 5 ms behind a task.
_SWITCH_SECONDS = 0.001


@dataclass
class WorkerFactory:
    """Stands in for the worker's class in a nanny, which pickles it anew at each restart."""

    config: WorkerConfig
    worker_class: type[Worker]

    def __call__(self, **options: Any) -> Worker:
        """Set up this process, which is the worker's own, and return the worker."""
        config = self.config
        sys.setswitchinterval(_SWITCH_SECONDS)
        gpu = None
        if config.device:
            _bind_all_threads(host.cpus_near(config.device.cpus))
            logging.getLogger("distributed_ucxx.ucxx").addFilter(_is_not_about_our_context)
            gpu = _start_gpu(config.device, config.cache_dir)

        baseline_bytes = psutil.Process().memory_info().rss
        host_rule = _HostBudgetRule(config, options["memory_limit"], baseline_bytes)
        runtime = _install_runtime(config, gpu, host_rule.host_budget(1), options["name"])

        serialisers.register()
        if config.cudf_spill:
            rapids.enable_cudf_spilling(config.cudf_spill_stats)
        for module in config.pre_import:
            importlib.import_module(module)

        worker = self._make_worker(runtime, options)
        disk = runtime.memory.disk
        disk.folder = SpillFolder.choose(config.spill_dir, preferred=worker.local_directory)
        disk.limit = worker.memory_manager.max_spill or None

        extension = BudgetExtension(worker, config, runtime, host_rule)
        worker.extensions["spanmem"] = extension
        extension.set_budgets(**asdict(config.budgets))
        return worker

    def _make_worker(self, runtime: Runtime, options: dict[str, Any]) -> Worker:
        """Return a worker with a `ResultStore`, unless the user gave a ``data`` of their own."""
        worker_class = self.worker_class
        if options.get("data") is not None:
            return worker_class(**options)
        store = ResultStore(runtime, self.config.budgets.spill_limit)
        store.evictor.log_spilling = self.config.log_spilling
        if worker_class is Worker:
            worker_class = SpillingWorker
        else:
            worker_class = type(worker_class.__name__, (SpillingWorker, worker_class), {})
        options["data"] = store
        return worker_class(**options)


@dataclass(frozen=True)
class _HostBudgetRule:
    """Derives a worker's host sizes from its `WorkerBudgets.host_fraction`."""

    config: WorkerConfig
    initial_memory_limit: int | None
    baseline_bytes: int
    """What the process used before it had any result."""

    def memory_limit(self, host_fraction: float) -> int | None:
        """Return Dask's limit for the whole process."""
        return self.initial_memory_limit and int(host_fraction * self.initial_memory_limit)

    def host_budget(self, host_fraction: float) -> int:
        """Return how much host memory results may take before they go to disk.

        The default is Dask's target for results, but low enough that the whole process stays under
        the level at which Dask spills and pauses.
        """
        if self.config.host_memory:
            return self.config.host_memory
        limit = self.memory_limit(host_fraction)
        if not limit:
            return int(0.9 * host_fraction * host.memory_bytes() / self.config.workers_on_host)
        levels = dask.config.get("distributed.worker.memory")
        budget = (levels["target"] or levels["spill"] or 1) * limit
        if levels["spill"]:
            budget = min(budget, levels["spill"] * limit - self.baseline_bytes)
        return max(int(budget), limit // 20, MIN_HOST_BYTES)


class BudgetExtension:
    """The worker's "spanmem" extension, through which its budgets are read and changed."""

    def __init__(
        self, worker: Worker, config: WorkerConfig, runtime: Runtime, host_rule: _HostBudgetRule
    ) -> None:
        self._worker = worker
        self._config = config
        self._runtime = runtime
        self._host_rule = host_rule
        self._store = worker.data if isinstance(worker.data, ResultStore) else None
        worker.handlers["spanmem_set_budgets"] = self.set_budgets

    def set_budgets(
        self, device_budget: int, spill_limit: int | None, host_fraction: float
    ) -> None:
        """Apply the fields of a `WorkerBudgets`. What no longer fits spills in the background."""
        device_budget = min(device_budget, self._config.max_device_budget)
        budgets = WorkerBudgets(device_budget, spill_limit, host_fraction)
        self._config = replace(self._config, budgets=budgets)
        self._worker.memory_manager.memory_limit = self._host_rule.memory_limit(host_fraction)
        self._runtime.set_budget(Tier.HOST, self._host_rule.host_budget(host_fraction))
        if self._runtime.gpu:
            self._runtime.set_budget(Tier.DEVICE, device_budget)
        if self._store is not None:
            self._store.spiller.limit = spill_limit
            self._store.wake()

    def close(self) -> None:
        """Dask calls this as the worker closes."""
        if self._config.rmm.log_directory:
            rapids.flush_log()

    def describe(self) -> dict[str, Any]:
        """Return the worker's settings, for `get_cluster_configuration`."""
        config = self._config
        return {
            "device": config.device.uuid if config.device else "cpu",
            "device-name": config.device.name if config.device else None,
            "device-memory": config.budgets.device_budget or None,
            "device-memory-limit": config.budgets.spill_limit,
            "host-memory": self._runtime.memory.pools[Tier.HOST].budget,
            "spill-dir": self._runtime.memory.disk.folder.path,
            "rmm": asdict(config.rmm),
            "cudf-spill": config.cudf_spill,
            "pre-import": list(config.pre_import),
        }


def _start_gpu(device: DeviceInfo, cache_dir: str) -> Gpu:
    # In a forked process CUDA crashes on new threads, unless the driver is woken like this first.
    nvml.init_once()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    return Gpu(device, cache_dir)


def _install_runtime(
    config: WorkerConfig, gpu: Gpu | None, host_budget: int, worker_name: object
) -> Runtime:
    """Make the process's runtime, and have CuPy and RMM allocate within its budget."""
    cores = max(host.core_count() // config.workers_on_host, 1)
    # A runtime's budget can never grow past its first value, so begin with the largest.
    budgets = Budgets(config.max_device_budget, host_budget, cores)
    if not gpu:
        runtime = Runtime(budgets, None, config.spill_dir)
    else:
        runtime = rapids.make_runtime_with_rmm(
            config.rmm, budgets, gpu, config.spill_dir, worker_name
        )
        runtime.set_budget(Tier.DEVICE, config.budgets.device_budget)
        if "cupy" not in config.rmm.libraries:
            gpu.cupy.cuda.set_allocator(caching_allocator(runtime.memory))
    current.install(runtime)
    return runtime


def _bind_all_threads(cpus: frozenset[int]) -> None:
    """Bind the process to some CPUs. Affinity is a thread's own, and imports have started some."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def _is_not_about_our_context(record: logging.LogRecord) -> bool:
    """Filter out UCX's warning, which takes a context that it did not make for the wrong GPU."""
    return "already exists on process" not in record.getMessage()
