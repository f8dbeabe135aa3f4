"""What a client can learn of its cluster's workers."""

import os
import time
from collections.abc import Callable
from typing import Any

import dask
from distributed import Client, Worker

from spanmem.cluster.devices import get_n_gpus

_FRACTIONS = ("memory_target_fraction", "memory_spill_fraction", "memory_pause_fraction")


def wait_workers(
    client: Client,
    min_timeout: float = 10,
    seconds_per_gpu: float = 2,
    n_gpus: int | None = None,
    timeout_callback: Callable[[], object] | None = None,
) -> bool:
    """Whether a worker for each GPU has come in time. A machine with none counts as one."""
    count = n_gpus or get_n_gpus() or 1
    least = float(os.environ.get("DASK_CUDA_WAIT_WORKERS_MIN_TIMEOUT", min_timeout))
    deadline = time.monotonic() + max(least, seconds_per_gpu * count)
    while len(client.nthreads()) < count:
        if time.monotonic() > deadline:
            if timeout_callback:
                timeout_callback()
            return False
        time.sleep(0.05)
    return True


def get_cluster_configuration(client: Client) -> Any:
    """The scheduler's settings and its first worker's, with each worker's under "workers".

    Await it if the client is asynchronous.
    """
    return client.sync(_configuration, client)


async def _configuration(client: Client) -> dict[str, Any]:
    found = (await client.run(_of_worker)).values()
    workers = {str(worker["name"]): worker for worker in sorted(found, key=_natural_order)}
    return {
        **next(iter(workers.values()), {}),
        **await client.run_on_scheduler(
            lambda dask_scheduler: {  # a lambda, because the scheduler may lack spanmem
                "distributed.scheduler.worker-ttl": dask_scheduler.worker_ttl,
                "active-extensions": list(dask_scheduler.extensions),
            }
        ),
        "nworkers": len(workers),
        "nthreads": sum(worker["nthreads"] for worker in workers.values()),
        "workers": workers,
    }


def _natural_order(worker: dict[str, Any]) -> tuple[int, str]:
    return len(str(worker["name"])), str(worker["name"])


def _of_worker(dask_worker: Worker) -> dict[str, Any]:
    protocol = dask_worker.address.partition("://")[0]
    found = {
        "name": dask_worker.name,
        "nthreads": dask_worker.state.nthreads,
        "protocol": protocol,
        "distributed.comm.timeouts": dask.config.get("distributed.comm.timeouts"),
        **{n: getattr(dask_worker.memory_manager, n) for n in ("memory_limit", *_FRACTIONS)},
    }
    if protocol.startswith("ucx"):
        import ucxx

        found["ucx-transports"] = sorted(ucxx.get_active_transports())
    allowance = dask_worker.extensions.get("spanmem")
    return found | (allowance.describe() if allowance else {})
