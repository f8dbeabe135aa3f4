"""A Dask cluster on this machine's GPUs."""

import asyncio
import itertools
import math
from typing import Any

import dask
from dask.utils import parse_bytes, parse_timedelta
from distributed import LocalCluster, SpecCluster

from spanmem.cluster.nanny import refuse_unknown
from spanmem.cluster.options import WorkerArguments
from spanmem.cluster.planner import WorkerPlanner, WorkerSlot
from spanmem.config import whole_number
from spanmem.device import host

_LOOPBACK = ("127.0.0.1", "localhost")


class LocalCUDACluster(LocalCluster):
    """A Dask cluster with a worker for each GPU, or one on the CPU where there is none.

    It takes dask-cuda's arguments, and passes other keywords to ``LocalCluster``. Sizes are for
    each worker: bytes, text such as "10GB", or a share of the card such as 0.8.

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
        given = WorkerArguments.among(locals())
        whole_number("threads_per_worker", threads_per_worker, 1)
        if kwargs.pop("processes", True) is False:
            raise ValueError("each worker needs a process for its GPU; drop processes=False")
        if (worker_class := kwargs.pop("worker_class", None)) is None:
            refuse_unknown(kwargs, LocalCUDACluster, LocalCluster)
        scheme, _, place = (kwargs.get("host") or "").rpartition("://")
        machine = WorkerPlanner(given, CUDA_VISIBLE_DEVICES, n_workers, memory_limit, worker_class)
        protocol = machine.options.transports.protocol(protocol or scheme or None)
        configured = dask.config.get("distributed.comm.tls.scheduler.cert", None)
        if protocol == "tls" and not (kwargs.get("security") or configured):
            raise ValueError("TLS needs certificates; pass security=True, or a Security")
        if not kwargs.get("interface") and (place or "localhost") in _LOOPBACK:
            kwargs.setdefault("dashboard_address", "127.0.0.1:8787")
        machine.prepare_the_caller()
        self._machine = machine
        self._seats: dict[int | str, WorkerSlot] = {}
        self.cuda_visible_devices = machine.device_names
        self.memory_limit = machine.memory_limit
        self.device_memory_limit = machine.share(machine.first[0], machine.first).limit
        super().__init__(  # type: ignore[no-untyped-call]
            n_workers=0,
            threads_per_worker=threads_per_worker,
            memory_limit=machine.memory_limit,
            processes=True,
            protocol=protocol,
            **kwargs,
        )
        for _ in machine.first:
            self.worker_spec.update(self.new_worker_spec())
        if not self.called_from_running_loop:
            try:
                self.sync(self._start_workers)
            except BaseException:
                self.close()
                raise

    def new_worker_spec(self) -> dict[Any, Any]:
        """The spec of one more worker, by its name. Dask calls this as the cluster grows.

        The specs of the workers that share its card change to make room.
        """
        seat = next(s for s in self._machine.seats() if s.name not in self.worker_spec)
        self._seats[seat.name] = seat
        taken = [*self._taken(), seat]
        specs = {other.name: self._spec(other, taken) for other in taken}
        self.worker_spec.update({name: specs[name] for name in specs if name in self.worker_spec})
        return {seat.name: specs[seat.name]}

    def scale(self, n: int = 0, memory: Any = None, cores: int | None = None) -> Any:
        """Start or stop workers to have ``n``, or enough for so much ``memory`` or ``cores``.

        Those on one card divide its default budgets anew. It raises at once, and changes nothing,
        if that many do not fit the cards.
        """
        wanted = max(n, math.ceil((cores or 0) / self.new_spec["options"]["nthreads"]))
        if memory is not None and self.memory_limit:
            wanted = max(wanted, math.ceil(parse_bytes(memory) / self.memory_limit))
        seats = list(itertools.islice(self._machine.seats(), wanted))
        for seat in seats[: len(self._machine.cards) or 1]:
            self._machine.share(seat, seats)
        try:
            return super().scale(n, memory, cores)  # type: ignore[no-untyped-call]
        finally:
            assert self.loop is not None
            self.loop.add_callback(self._reshare)

    scale_up = scale

    def adapt(self, *args: Any, **kwargs: Any) -> Any:
        """Scale with the load, as Dask's clusters do, and with the same arguments.

        With no ``maximum``, it keeps to one worker for each GPU, or as many as it began with.
        """
        machine = self._machine
        if len(args) < 3 and not any(name.startswith("maximum") for name in kwargs):
            most = max(len(machine.cards) or host.core_count(), len(machine.first))
            kwargs["maximum"] = max(most, kwargs.get("minimum", 0), *args[1:])
        return super().adapt(*args, **kwargs)

    async def scale_down(self, workers: Any) -> None:
        """Close the workers with these names. The rest divide the default budgets anew."""
        await super().scale_down(workers)  # type: ignore[no-untyped-call]
        await self._reshare()

    async def _start_workers(self) -> None:
        await self

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Dask would close the nanny of a worker that is slow to come back, though it is coming."""
        if op == "remove":
            self._look_later(self.scheduler_info["workers"][msg]["name"])
        super(SpecCluster, self)._update_worker_status(op, msg)  # type: ignore[no-untyped-call]

    def _look_later(self, name: int | str) -> None:
        seconds = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        asyncio.get_running_loop().call_later(seconds, self._drop_if_lost, name)

    def _drop_if_lost(self, name: int | str) -> None:
        assert self.scheduler is not None
        if name not in self.workers or name in self.scheduler.aliases:
            return
        if self.workers[name].awaits_a_worker:
            self._look_later(name)
        else:
            self._futures.add(asyncio.ensure_future(self.workers.pop(name).close()))

    async def _reshare(self) -> None:
        assert self.scheduler is not None
        taken, changes = self._taken(), []
        for seat in taken:
            if nanny := self.workers.get(seat.name):
                share = self._machine.share(seat, taken)
                changes.append(nanny.reshare(share))
                if self.memory_limit and (
                    known := self.scheduler.workers.get(nanny.worker_address)
                ):
                    known.memory_limit = int(share.host * self.memory_limit)
        await asyncio.gather(*changes)

    def _taken(self) -> list[WorkerSlot]:
        return [self._seats[name] for name in list(self.worker_spec) if name in self._seats]

    def _spec(self, seat: WorkerSlot, taken: list[WorkerSlot]) -> dict[str, Any]:
        options = self._machine.nanny_options(seat, taken, **self.new_spec["options"])
        return {"cls": self._machine.nanny_class, "options": options}
