"""`worker_spec`, which describes this machine's GPU workers to a ``SpecCluster``."""

import logging
from typing import Any

from distributed import Nanny

from spanmem.cluster.nanny import refuse_unknown_options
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
    """Return the ``workers=`` of a ``SpecCluster``: one for each GPU of this machine, by name.

    It also takes the workers' options of `LocalCUDACluster` as keywords. Any others go to the
    nannies. ``cls`` is dask-cuda's ``cls=Nanny``; any other class is taken as ``worker_class``.
    """
    arguments = WorkerArguments.select_from(locals() | kwargs)
    shared_names = WorkerArguments.names()
    dask_options = {name: value for name, value in kwargs.items() if name not in shared_names}
    n_workers = dask_options.pop("n_workers", None)
    memory_limit = dask_options.pop("memory_limit", "auto")
    worker_class = dask_options.pop("worker_class", None)
    if cls is not None and cls is not Nanny:
        if worker_class is not None:
            raise TypeError("cls and worker_class both name the workers' class; give only one")
        worker_class = cls
    if worker_class is None:
        refuse_unknown_options(dask_options, WorkerArguments)

    planner = WorkerPlanner(arguments, CUDA_VISIBLE_DEVICES, n_workers, memory_limit, worker_class)
    dask_options |= {
        "interface": interface,
        "protocol": planner.options.ucx.protocol(protocol),
        "dashboard_address": dashboard_address,
        "nthreads": whole_number("threads_per_worker", threads_per_worker, 1),
        "silence_logs": logging.WARNING if silence_logs is True else silence_logs,
    }
    planner.prepare_this_process()
    return {
        slot.name: {
            "cls": planner.nanny_class,
            "options": planner.nanny_options(slot, planner.initial_slots, **dask_options),
        }
        for slot in planner.initial_slots
    }
