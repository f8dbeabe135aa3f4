"""Lets a client wait for its cluster's workers, and read their settings."""

import os
import time
from collections.abc import Callable
from typing import Any

import dask
from distributed import Client, Worker

from spanmem.cluster.devices import get_n_gpus

_MEMORY_SETTINGS = (
    "memory_limit",
    "memory_target_fraction",
    "memory_spill_fraction",
    "memory_pause_fraction",
)


def wait_workers(
    client: Client,
    min_timeout: float = 10,
    seconds_per_gpu: float = 2,
    n_gpus: int | None = None,
    timeout_callback: Callable[[], object] | None = None,
) -> bool:
    """Wait for a worker for each GPU, or one without any, and return whether they came in time."""
    count = n_gpus or get_n_gpus() or 1
    min_timeout = float(os.environ.get("DASK_CUDA_WAIT_WORKERS_MIN_TIMEOUT", min_timeout))
    deadline = time.monotonic() + max(min_timeout, seconds_per_gpu * count)
    while len(client.nthreads()) < count:
        if time.monotonic() > deadline:
            if timeout_callback:
                timeout_callback()
            return False
        time.sleep(0.05)
    return True


def get_cluster_configuration(client: Client) -> Any:
    """Return the scheduler's and the first worker's settings, and each worker's under "workers".

    Await it if the client is asynchronous.
    """
    return client.sync(_configuration, client)


async def _configuration(client: Client) -> dict[str, Any]:
    reports = (await client.run(_worker_configuration)).values()
    workers = {str(worker["name"]): worker for worker in sorted(reports, key=_natural_order)}
    first_worker: dict[str, Any] = next(iter(workers.values()), {})
    scheduler = await client.run_on_scheduler(
        lambda dask_scheduler: {  # a lambda, because the scheduler may lack spanmem
            "distributed.scheduler.worker-ttl": dask_scheduler.worker_ttl,
            "active-extensions": list(dask_scheduler.extensions),
        }
    )
    return {
        **first_worker,
        **scheduler,
        "nworkers": len(workers),
        "nthreads": sum(worker["nthreads"] for worker in workers.values()),
        "workers": workers,
    }


def _natural_order(worker: dict[str, Any]) -> tuple[int, str]:
    return len(str(worker["name"])), str(worker["name"])


def _worker_configuration(dask_worker: Worker) -> dict[str, Any]:
    protocol = dask_worker.address.partition("://")[0]
    configuration = {
        "name": dask_worker.name,
        "nthreads": dask_worker.state.nthreads,
        "protocol": protocol,
        "distributed.comm.timeouts": dask.config.get("distributed.comm.timeouts"),
    }
    for name in _MEMORY_SETTINGS:
        configuration[name] = getattr(dask_worker.memory_manager, name)
    if protocol.startswith("ucx"):
        import ucxx

        configuration["ucx-transports"] = sorted(ucxx.get_active_transports())
    if budget_extension := dask_worker.extensions.get("spanmem"):
        configuration |= budget_extension.describe()
    return configuration
