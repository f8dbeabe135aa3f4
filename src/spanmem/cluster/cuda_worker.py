"""`CUDAWorker`, which joins this machine's GPUs to a scheduler that runs elsewhere."""

import asyncio
import atexit
import contextlib
import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from distributed import Nanny, Status
from distributed.comm.addressing import get_address_host_port
from distributed.deploy.cluster import Cluster

from spanmem.cluster.addresses import check_addresses, ports_for, scheduler_address
from spanmem.cluster.nanny import refuse_unknown_options
from spanmem.cluster.options import WorkerArguments
from spanmem.cluster.planner import WorkerPlanner
from spanmem.config import whole_number


class CUDAWorker:
    """A Dask worker for each GPU of this machine: what ``spanmem worker`` runs.

    Make it inside an event loop, and await it or use ``async with``. ``scheduler`` is an address
    or a cluster. The options are that command's, and those of `LocalCUDACluster`. Other keywords
    go to each of its ``nannies``.
    """

    def __init__(
        self,
        scheduler: Any = None,
        host: str | None = None,
        listen_address: str | None = None,
        contact_address: str | None = None,
        nthreads: int | None = 1,
        name: Any = None,
        memory_limit: int | float | str | None = "auto",
        device_memory_limit: int | float | str | None = "default",
        enable_cudf_spill: bool = False,
        cudf_spill_stats: int = 0,
        rmm_pool_size: int | float | str | None = None,
        rmm_maximum_pool_size: int | float | str | None = None,
        rmm_managed_memory: bool = False,
        rmm_async: bool = False,
        rmm_allocator_external_lib_list: str | list[str] | None = None,
        rmm_release_threshold: int | float | str | None = None,
        rmm_log_directory: Any = None,
        rmm_track_allocations: bool = False,
        pid_file: Any = None,
        resources: str | Mapping[str, float] | None = None,
        dashboard: bool = True,
        dashboard_address: str | None = None,
        local_directory: Any = None,
        scheduler_file: Any = None,
        interface: str | None = None,
        preload: str | Iterable[str] | None = None,
        dashboard_prefix: str | None = None,
        security: Any = None,
        enable_tcp_over_ucx: bool | None = None,
        enable_infiniband: bool | None = None,
        enable_nvlink: bool | None = None,
        enable_rdmacm: bool | None = None,
        worker_class: Any = None,
        pre_import: str | list[str] | None = None,
        worker_port: int | str | None = None,
        *,
        n_workers: int | None = None,
        CUDA_VISIBLE_DEVICES: Any = None,
        device: str | None = None,
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        spill_dir: Any = None,
        log_spilling: bool = False,
        jit_unspill: bool | None = None,
        shared_filesystem: bool | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = WorkerArguments.select_from(locals())
        if worker_class is None:
            refuse_unknown_options(kwargs, CUDAWorker)
        address = scheduler_address(scheduler or kwargs.pop("scheduler_ip", None), scheduler_file)
        threads = whole_number("nthreads", 1 if nthreads is None else nthreads, 1)

        # Choose each worker's GPU and budgets.
        planner = WorkerPlanner(
            arguments, CUDA_VISIBLE_DEVICES, n_workers, memory_limit, worker_class
        )
        slots = planner.initial_slots

        # Choose where and how the workers listen.
        scheduler_scheme = (address or "").rpartition("://")[0]
        protocol = planner.options.ucx.protocol(kwargs.get("protocol") or scheduler_scheme or None)
        check_addresses(host, interface, listen_address, contact_address, worker_port, len(slots))
        if listen_address:
            host, worker_port = get_address_host_port(listen_address, strict=True)
        ports = ports_for(worker_port, len(slots))
        if isinstance(scheduler, Cluster):
            security = security or getattr(scheduler, "security", None)

        common_options = kwargs | {
            "scheduler_ip": _scheduler_url(address, protocol),
            "scheduler_file": scheduler_file and os.fsdecode(scheduler_file),
            "nthreads": threads,
            "host": host,
            "interface": interface,
            "protocol": protocol,
            "contact_address": contact_address,
            "resources": _parse_resources(resources),
            "security": security,
            "preload": _preload_list(preload),
            "dashboard": dashboard,
            "dashboard_address": dashboard_address,
            "http_prefix": dashboard_prefix or "/",
        }

        # All the options are good, so now change things.
        self._pid_file = _write_pid_file(pid_file) if pid_file else None
        planner.prepare_this_process()
        self.nannies: list[Nanny] = []
        for number, slot in enumerate(slots):
            options = planner.nanny_options(slot, slots, **common_options)
            worker_name = name if name is None or len(slots) == 1 else f"{name}-{number}"
            nanny = planner.nanny_class(**options, name=worker_name, worker_port=ports[number])
            self.nannies.append(nanny)

    @property
    def status(self) -> Status:
        """The workers' status, which is "running" if any of the nannies is running."""
        states = [nanny.status for nanny in self.nannies]
        return Status.running if Status.running in states else states[0]

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def start(self) -> Self:
        """Start the workers, as awaiting does. If one cannot start, none is left running."""
        outcomes = await asyncio.gather(*self.nannies, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                await self.close()
                raise outcome
        return self

    async def finished(self) -> None:
        """Wait until every worker has been closed, from here or by the scheduler."""
        await asyncio.gather(*(nanny.finished() for nanny in self.nannies))

    async def close(self, timeout: float = 5) -> None:
        """Stop the workers and remove ``pid_file``. After ``timeout`` seconds they are killed."""
        await asyncio.gather(*(nanny.close(timeout=timeout) for nanny in self.nannies))
        if self._pid_file:
            self._pid_file.unlink(missing_ok=True)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def _scheduler_url(address: str | None, protocol: str | None) -> str | None:
    """Return the address, with the protocol in front if it names none."""
    if address and protocol and "://" not in address:
        return f"{protocol}://{address}"
    return address


def _preload_list(given: str | Iterable[str] | None) -> list[str] | None:
    """Return a list of modules, or None to leave the choice to Dask's settings."""
    if isinstance(given, str):
        return [given]
    return list(given or ()) or None


def _write_pid_file(path: Any) -> Path:
    pid_file = Path(path).absolute()
    pid_file.write_text(str(os.getpid()))
    atexit.register(pid_file.unlink, missing_ok=True)
    return pid_file


def _parse_resources(given: str | Mapping[str, float] | None) -> dict[str, float] | None:
    with contextlib.suppress(ValueError):
        if isinstance(given, str):
            pairs = (pair.split("=") for pair in given.replace(",", " ").split())
            return {name: float(amount) for name, amount in pairs} or None
        return dict(given) if given else None
    raise ValueError(f"cannot read the resources {given!r}; write them like 'GPU=1 MEM=10e9'")
