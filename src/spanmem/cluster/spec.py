"""Workers for a ``SpecCluster``."""

import logging
from typing import Any

from distributed import Nanny

from spanmem.cluster.nanny import refuse_unknown
from spanmem.cluster.options import WorkerArguments
from spanmem.cluster.planner import WorkerPlanner
from spanmem.config import whole_number


def worker_spec(
    interface: str | None = None,
    protocol: str | None = None,
    dashboard_address: str | None = None,
    threads_per_worker: int = 1,
    silence_logs: bool | int = True,
    CUDA_VISIBLE_DEVICES: Any = None,
    enable_tcp_over_ucx: bool | None = None,
    enable_infiniband: bool | None = None,
    enable_nvlink: bool | None = None,
    *,
    cls: type | str | None = None,
    **kwargs: Any,
) -> dict[int | str, dict[str, Any]]:
    """The ``workers=`` of a ``SpecCluster``: one for each GPU of this machine, by name.

    It also takes the workers' options of `LocalCUDACluster` as keywords. Any others go to the
    nannies. ``cls`` is dask-cuda's ``cls=Nanny``; any other class is taken as ``worker_class``.
    """
    given = WorkerArguments.among(locals() | kwargs)
    others = {name: value for name, value in kwargs.items() if name not in WorkerArguments.names()}
    n_workers, memory_limit = others.pop("n_workers", None), others.pop("memory_limit", "auto")
    worker_class = others.pop("worker_class", None)
    if cls is not None and cls is not Nanny:
        if worker_class is not None:
            raise TypeError("cls and worker_class both name the workers' class; give only one")
        worker_class = cls
    if worker_class is None:
        refuse_unknown(others, WorkerArguments)
    machine = WorkerPlanner(given, CUDA_VISIBLE_DEVICES, n_workers, memory_limit, worker_class)
    others |= {
        "interface": interface,
        "protocol": machine.options.transports.protocol(protocol),
        "dashboard_address": dashboard_address,
        "nthreads": whole_number("threads_per_worker", threads_per_worker, 1),
        "silence_logs": logging.WARNING if silence_logs is True else silence_logs,
    }
    machine.prepare_the_caller()
    return {
        seat.name: {
            "cls": machine.nanny_class,
            "options": machine.nanny_options(seat, machine.first, **others),
        }
        for seat in machine.first
    }
