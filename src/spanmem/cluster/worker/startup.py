"""Sets a new worker's process up: its CPUs, its GPU, its memory, and then the worker."""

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
from spanmem.memory.budgets import LEAST_HOST_BYTES, Budgets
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

    plan: WorkerConfig
    base: type[Worker]

    def __call__(self, **options: Any) -> Worker:
        plan, base = self.plan, self.base
        if plan.card:
            _keep_to(host.cpus_near(plan.card.cpus))
            logging.getLogger("distributed_ucxx.ucxx").addFilter(_is_not_about_our_context)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gpu = _start_gpu(plan.card, plan.cache_dir) if plan.card else None
        room = _HostBudgetRule(plan, options["memory_limit"], psutil.Process().memory_info().rss)
        runtime = _make_manager(plan, gpu, room.budget(1), options["name"])
        serialisers.register()
        if plan.cudf_spill:
            rapids.let_cudf_spill(plan.cudf_spill_stats)
        for module in plan.pre_import:
            importlib.import_module(module)
        if options.get("data") is None:
            options["data"] = store = ResultStore(runtime, plan.share.limit)
            store.evictor.logs = plan.log_spilling
            bases = (SpillingWorker, base)
            base = SpillingWorker if base is Worker else type(base.__name__, bases, {})
        worker = base(**options)
        runtime.memory.disk.folder = SpillFolder.choose(
            plan.spill_dir, preferred=worker.local_directory
        )
        runtime.memory.disk.limit = worker.memory_manager.max_spill or None
        worker.extensions["spanmem"] = allowance = BudgetExtension(worker, plan, runtime, room)
        allowance.reshare(**asdict(plan.share))
        return worker


@dataclass(frozen=True)
class _HostBudgetRule:
    """``taken`` is what the process had before any result."""

    plan: WorkerConfig
    memory_limit: int | None
    taken: int

    def limit(self, share: float) -> int | None:
        return self.memory_limit and int(share * self.memory_limit)

    def budget(self, share: float) -> int:
        """By default Dask's target for results, but low enough that the whole process stays under
        the level at which Dask spills and pauses.
        """
        if self.plan.host_memory:
            return self.plan.host_memory
        if not (limit := self.limit(share)):
            return int(0.9 * share * host.memory_bytes() / self.plan.workers_on_host)
        levels = dask.config.get("distributed.worker.memory")
        budget = (levels["target"] or levels["spill"] or 1) * limit
        if levels["spill"]:
            budget = min(budget, levels["spill"] * limit - self.taken)
        return max(int(budget), limit // 20, LEAST_HOST_BYTES)


class BudgetExtension:
    """A worker's extension, through which its budgets are read and changed."""

    def __init__(
        self, worker: Worker, plan: WorkerConfig, runtime: Runtime, room: _HostBudgetRule
    ) -> None:
        self._worker, self._plan, self._runtime, self._room = worker, plan, runtime, room
        self._store = worker.data if isinstance(worker.data, ResultStore) else None
        worker.handlers["spanmem_reshare"] = self.reshare

    def reshare(self, budget: int, limit: int | None, host: float) -> None:
        """What no longer fits spills in the background."""
        budget = min(budget, self._plan.largest_budget)
        self._plan = replace(self._plan, share=WorkerBudgets(budget, limit, host))
        self._worker.memory_manager.memory_limit = self._room.limit(host)
        self._runtime.set_budget(Tier.HOST, self._room.budget(host))
        if self._runtime.gpu:
            self._runtime.set_budget(Tier.DEVICE, budget)
        if self._store is not None:
            self._store.spiller.limit = limit
            self._store.wake()

    def close(self) -> None:
        if self._plan.rmm.log_directory:
            rapids.flush_log()

    def describe(self) -> dict[str, Any]:
        plan, card = self._plan, self._plan.card
        return {
            "device": card.uuid if card else "cpu",
            "device-name": card.name if card else None,
            "device-memory": plan.share.budget or None,
            "device-memory-limit": plan.share.limit,
            "host-memory": self._runtime.memory.pools[Tier.HOST].budget,
            "spill-dir": self._runtime.memory.disk.folder.path,
            "rmm": asdict(plan.rmm),
            "cudf-spill": plan.cudf_spill,
            "pre-import": list(plan.pre_import),
        }


def _start_gpu(card: DeviceInfo, cache_dir: str) -> Gpu:
    # In a forked process CUDA crashes on new threads, unless the driver is woken like this first.
    nvml.init_once()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    return Gpu(card, cache_dir)


def _make_manager(plan: WorkerConfig, gpu: Gpu | None, host_bytes: int, name: object) -> Runtime:
    cores = max(host.core_count() // plan.workers_on_host, 1)
    budgets = Budgets(plan.largest_budget, host_bytes, cores)
    if not gpu:
        runtime = Runtime(budgets, None, plan.spill_dir)
    else:
        runtime = rapids.manager_with_rmm(plan, budgets, gpu, plan.spill_dir, name)
        runtime.set_budget(Tier.DEVICE, plan.share.budget)
        if "cupy" not in plan.rmm.libraries:
            gpu.cupy.cuda.set_allocator(caching_allocator(runtime.memory))
    current.install(runtime)
    return runtime


def _keep_to(cpus: frozenset[int]) -> None:
    """Affinity belongs to a thread, and imports have started some already."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def _is_not_about_our_context(record: logging.LogRecord) -> bool:
    """UCX takes a context that it did not make for a sign of the wrong GPU."""
    return "already exists on process" not in record.getMessage()
