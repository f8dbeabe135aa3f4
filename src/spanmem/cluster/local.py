"""`LocalCUDACluster`, a Dask cluster on this machine's GPUs that can grow and shrink."""

import asyncio
import itertools
import math
from typing import Any

import dask
from dask.utils import parse_bytes, parse_timedelta
from distributed import LocalCluster, SpecCluster

from spanmem.cluster.nanny import refuse_unknown_options
from spanmem.cluster.options import WorkerArguments
from spanmem.cluster.planner import WorkerPlanner, WorkerSlot
from spanmem.config import whole_number
from spanmem.device import host

_LOOPBACK = ("127.0.0.1", "localhost")


class LocalCUDACluster(LocalCluster):
    """A Dask cluster with a worker for each GPU, or one on the CPU where there is none.

    It takes dask-cuda's arguments, and passes other keywords to ``LocalCluster``. Sizes are for
    each worker: bytes, text such as "10GB", or a share of the GPU such as 0.8.

    Results start to leave the GPU at ``device_memory_limit``. ``device_memory`` is the hard budget,
    for results and tasks together: an allocation that would pass it first spills results. They go
    to ``host_memory`` bytes of pinned memory, and then to ``spill_dir`` or ``local_directory``.
    Workers beyond one for each GPU divide the defaults between them, also after `scale`.

    ``jit_unspill`` and ``shared_filesystem`` are accepted, and change nothing.
    """

    def __init__(
        self,
        CUDA_VISIBLE_DEVICES: Any = None,
        n_workers: int | None = None,
        threads_per_worker: int = 1,
        memory_limit: int | float | str | None = "auto",
        device_memory_limit: int | float | str | None = "default",
        enable_cudf_spill: bool = False,
        cudf_spill_stats: int = 0,
        local_directory: Any = None,
        protocol: str | None = None,
        enable_tcp_over_ucx: bool | None = None,
        enable_infiniband: bool | None = None,
        enable_nvlink: bool | None = None,
        enable_rdmacm: bool | None = None,
        rmm_pool_size: int | float | str | None = None,
        rmm_maximum_pool_size: int | float | str | None = None,
        rmm_managed_memory: bool = False,
        rmm_async: bool = False,
        rmm_allocator_external_lib_list: str | list[str] | None = None,
        rmm_release_threshold: int | float | str | None = None,
        rmm_log_directory: Any = None,
        rmm_track_allocations: bool = False,
        log_spilling: bool = False,
        pre_import: str | list[str] | None = None,
        *,
        device: str | None = None,
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        spill_dir: Any = None,
        jit_unspill: bool | None = None,
        shared_filesystem: bool | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = WorkerArguments.select_from(locals())
        whole_number("threads_per_worker", threads_per_worker, 1)
        if kwargs.pop("processes", True) is False:
            raise ValueError("each worker needs a process for its GPU; drop processes=False")
        worker_class = kwargs.pop("worker_class", None)
        if worker_class is None:
            refuse_unknown_options(kwargs, LocalCUDACluster, LocalCluster)

        planner = WorkerPlanner(
            arguments, CUDA_VISIBLE_DEVICES, n_workers, memory_limit, worker_class
        )
        protocol = _choose_protocol(planner, protocol, kwargs)
        if _listens_only_on_loopback(kwargs):  # then the dashboard should too
            kwargs.setdefault("dashboard_address", "127.0.0.1:8787")
        planner.prepare_this_process()

        self._planner = planner
        self._slots: dict[int | str, WorkerSlot] = {}
        first_budgets = planner.budgets(planner.initial_slots[0], planner.initial_slots)
        self.cuda_visible_devices = planner.device_names
        self.memory_limit = planner.memory_limit
        self.device_memory_limit = first_budgets.spill_limit

        # Dask starts only the scheduler. The workers are ours, since each has a spec of its own.
        super().__init__(  # type: ignore[no-untyped-call]
            n_workers=0,
            threads_per_worker=threads_per_worker,
            memory_limit=planner.memory_limit,
            processes=True,
            protocol=protocol,
            **kwargs,
        )
        self._add_initial_workers()

    def new_worker_spec(self) -> dict[Any, Any]:
        """Return the spec of one more worker, by its name. Dask calls this as the cluster grows.

        The specs of the workers that share its GPU change to make room.
        """
        slot = next(slot for slot in self._planner.slots() if slot.name not in self.worker_spec)
        self._slots[slot.name] = slot
        others = self._occupied_slots()
        occupied = [*others, slot]
        # Make all the specs first, so that nothing has changed if one of them raises.
        updated_specs = {other.name: self._spec(other, occupied) for other in others}
        new_spec = self._spec(slot, occupied)
        self.worker_spec.update(updated_specs)
        return {slot.name: new_spec}

    def scale(self, n: int = 0, memory: Any = None, cores: int | None = None) -> Any:
        """Start or stop workers to have ``n``, or enough for so much ``memory`` or ``cores``.

        Those on one GPU divide its default budgets anew. It raises at once, and changes nothing,
        if that many do not fit the GPUs.
        """
        wanted = max(n, math.ceil((cores or 0) / self.new_spec["options"]["nthreads"]))
        if memory is not None and self.memory_limit:
            wanted = max(wanted, math.ceil(parse_bytes(memory) / self.memory_limit))
        slots = list(itertools.islice(self._planner.slots(), wanted))
        for slot in slots[: len(self._planner.devices) or 1]:
            self._planner.budgets(slot, slots)  # raises if the workers on its GPU do not fit
        try:
            return super().scale(n, memory, cores)  # type: ignore[no-untyped-call]
        finally:
            assert self.loop is not None
            self.loop.add_callback(self._rebalance_budgets)

    scale_up = scale

    def adapt(self, *args: Any, **kwargs: Any) -> Any:
        """Scale with the load, as Dask's clusters do, and with the same arguments.

        With no ``maximum``, it keeps to one worker for each GPU, or as many as it began with.
        """
        # The positional arguments are the adaptive class, the minimum and the maximum.
        has_maximum = len(args) >= 3 or any(name.startswith("maximum") for name in kwargs)
        if not has_maximum:
            planner = self._planner
            capacity = max(len(planner.devices) or host.core_count(), len(planner.initial_slots))
            kwargs["maximum"] = max(capacity, kwargs.get("minimum", 0), *args[1:])
        return super().adapt(*args, **kwargs)

    async def scale_down(self, workers: Any) -> None:
        """Close the workers with these names. The rest divide the default budgets anew."""
        await super().scale_down(workers)  # type: ignore[no-untyped-call]
        await self._rebalance_budgets()

    def _add_initial_workers(self) -> None:
        """Add the first workers' specs and, unless the cluster is asynchronous, start them."""
        for _ in self._planner.initial_slots:
            self.worker_spec.update(self.new_worker_spec())
        if not self.called_from_running_loop:
            try:
                self.sync(self._start_workers)
            except BaseException:
                self.close()
                raise

    async def _start_workers(self) -> None:
        await self

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Replace ``SpecCluster``'s handling of a worker that has left.

        That would close the nanny of a worker that is slow to restart, although it is on its way.
        """
        if op == "remove":
            self._check_for_loss_later(self.scheduler_info["workers"][msg]["name"])
        super(SpecCluster, self)._update_worker_status(op, msg)  # type: ignore[no-untyped-call]

    def _check_for_loss_later(self, name: int | str) -> None:
        seconds = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        asyncio.get_running_loop().call_later(seconds, self._drop_if_lost, name)

    def _drop_if_lost(self, name: int | str) -> None:
        assert self.scheduler is not None
        if name not in self.workers or name in self.scheduler.aliases:
            return
        if self.workers[name].awaits_a_worker:
            self._check_for_loss_later(name)
        else:
            nanny = self.workers.pop(name)
            self._futures.add(asyncio.ensure_future(nanny.close()))

    async def _rebalance_budgets(self) -> None:
        """Give each running worker its budgets for the cluster's present size."""
        assert self.scheduler is not None
        occupied = self._occupied_slots()
        updates = []
        for slot in occupied:
            nanny = self.workers.get(slot.name)
            if not nanny:
                continue
            budgets = self._planner.budgets(slot, occupied)
            updates.append(nanny.set_budgets(budgets))
            # The scheduler keeps its own copy of each worker's limit.
            worker_state = self.scheduler.workers.get(nanny.worker_address)
            if self.memory_limit and worker_state:
                worker_state.memory_limit = int(budgets.host_fraction * self.memory_limit)
        await asyncio.gather(*updates)

    def _occupied_slots(self) -> list[WorkerSlot]:
        return [self._slots[name] for name in list(self.worker_spec) if name in self._slots]

    def _spec(self, slot: WorkerSlot, occupied: list[WorkerSlot]) -> dict[str, Any]:
        options = self._planner.nanny_options(slot, occupied, **self.new_spec["options"])
        return {"cls": self._planner.nanny_class, "options": options}


def _choose_protocol(
    planner: WorkerPlanner, given: str | None, cluster_options: dict[str, Any]
) -> str | None:
    """Return the protocol that was given, or else the one that ``host`` or a UCX option implies."""
    host_scheme = (cluster_options.get("host") or "").rpartition("://")[0]
    protocol = planner.options.ucx.protocol(given or host_scheme or None)
    configured_certificate = dask.config.get("distributed.comm.tls.scheduler.cert", None)
    if protocol == "tls" and not (cluster_options.get("security") or configured_certificate):
        raise ValueError("TLS needs certificates; pass security=True, or a Security")
    return protocol


def _listens_only_on_loopback(cluster_options: dict[str, Any]) -> bool:
    hostname = (cluster_options.get("host") or "").rpartition("://")[2] or "localhost"
    return not cluster_options.get("interface") and hostname in _LOOPBACK
