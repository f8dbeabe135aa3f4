"""This machine's GPUs as workers of a scheduler that runs elsewhere."""

import asyncio
import atexit
import contextlib
import os
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import dask
from distributed import Nanny, Status
from distributed.comm.addressing import get_address_host_port
from distributed.deploy.cluster import Cluster
from distributed.utils import parse_ports

from spanmem.cluster.machine import Machine
from spanmem.cluster.nanny import refuse_unknown
from spanmem.cluster.options import Given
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
        given = Given.among(locals())
        if worker_class is None:
            refuse_unknown(kwargs, CUDAWorker)
        address = scheduler_address(scheduler or kwargs.pop("scheduler_ip", None), scheduler_file)
        threads = whole_number("nthreads", 1 if nthreads is None else nthreads, 1)
        machine = Machine(given, CUDA_VISIBLE_DEVICES, n_workers, memory_limit, worker_class)
        seats = machine.first
        scheme, _, place = (address or "").rpartition("://")
        protocol = machine.options.transports.protocol(kwargs.get("protocol") or scheme or None)
        _check_addresses(host, interface, listen_address, contact_address, worker_port, len(seats))
        if listen_address:
            host, worker_port = get_address_host_port(listen_address, strict=True)
        if isinstance(scheduler, Cluster):
            security = security or getattr(scheduler, "security", None)
        common = kwargs | {
            "scheduler_ip": f"{protocol}://{place}"
            if protocol and place and not scheme
            else address,
            "scheduler_file": scheduler_file and os.fsdecode(scheduler_file),
            "nthreads": threads,
            "host": host,
            "interface": interface,
            "protocol": protocol,
            "contact_address": contact_address,
            "resources": _resources(resources),
            "security": security,
            "preload": [preload] if isinstance(preload, str) else list(preload or ()) or None,
            "dashboard": dashboard,
            "dashboard_address": dashboard_address,
            "http_prefix": dashboard_prefix or "/",
        }
        ports = _ports(worker_port, len(seats))
        self._pid_file = pid_file and Path(pid_file).absolute()
        if self._pid_file:
            self._pid_file.write_text(str(os.getpid()))
            atexit.register(self._pid_file.unlink, missing_ok=True)
        machine.prepare_the_caller()
        self.nannies: list[Nanny] = [
            machine.nanny_class(
                **machine.nanny_options(seat, seats, **common),
                name=name if name is None or len(seats) == 1 else f"{name}-{number}",
                worker_port=ports[number],
            )
            for number, seat in enumerate(seats)
        ]

    @property
    def status(self) -> Status:
        """Running if any of the nannies is."""
        states = [nanny.status for nanny in self.nannies]
        return Status.running if Status.running in states else states[0]

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def start(self) -> Self:
        """If one worker cannot start, none is left running."""
        outcomes = await asyncio.gather(*self.nannies, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                await self.close()
                raise outcome
        return self

    async def finished(self) -> None:
        await asyncio.gather(*(nanny.finished() for nanny in self.nannies))

    async def close(self, timeout: float = 5) -> None:
        await asyncio.gather(*(nanny.close(timeout=timeout) for nanny in self.nannies))
        if self._pid_file:
            self._pid_file.unlink(missing_ok=True)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def scheduler_address(scheduler: Any, scheduler_file: Any) -> str | None:
    """None where it is in the file."""
    if isinstance(scheduler, Cluster):
        scheduler = scheduler.scheduler_address
    if str(scheduler).startswith("-"):
        raise ValueError(f"there is no option {scheduler}, and an address cannot start with '-'")
    if scheduler_file:
        return None
    if not (address := scheduler or dask.config.get("scheduler-address", None)):
        raise ValueError(
            "no scheduler specified; give its address, a scheduler file, or Dask's "
            "scheduler-address setting"
        )
    if not isinstance(address, str):
        raise TypeError(f"the scheduler must be an address or a cluster, not {address!r}")
    return address


def _check_addresses(
    host: Any, interface: Any, listen: Any, contact: Any, port: Any, workers: int
) -> None:
    if host and interface:
        raise ValueError("host and interface both say where to listen; drop one")
    if listen and (host or interface or port):
        raise ValueError("listen_address replaces host, interface and worker_port; drop those")
    if contact and not listen:
        raise ValueError("contact_address needs listen_address, the address that it forwards to")
    if listen and workers > 1:
        raise ValueError(
            f"{workers} workers cannot share one listen_address; give host and a range for "
            "worker_port, or start one for each GPU with CUDA_VISIBLE_DEVICES"
        )


def _ports(given: Any, workers: int) -> list[Any]:
    """With several workers, each may try every one that is not another's first choice."""
    ports = parse_ports(given or 0)
    if ports == [0]:
        return [0] * workers
    if len(ports) < workers:
        raise ValueError(
            f"not enough ports in worker_port for {workers} workers; give a range such as "
            f"{ports[0]}:{(ports[0] or 0) + workers - 1}"
        )
    return [[port, *ports[workers:]] for port in ports[:workers]]


def _resources(given: str | Mapping[str, float] | None) -> dict[str, float] | None:
    with contextlib.suppress(ValueError):
        if isinstance(given, str):
            pairs = (pair.split("=") for pair in given.replace(",", " ").split())
            return {name: float(amount) for name, amount in pairs} or None
        return dict(given) if given else None
    raise ValueError(f"cannot read the resources {given!r}; write them like 'GPU=1 MEM=10e9'")
