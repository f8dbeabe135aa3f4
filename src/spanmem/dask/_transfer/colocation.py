"""Runs Dask tasks in the worker process that hosts a given rank."""

import time
from collections.abc import Callable
from typing import Any

from distributed import Client, Future, Reschedule, get_client, get_worker

from spanmem.dask._transfer.staging import ranks_in_this_process

_PAUSE_SECONDS = 0.1


def current_client() -> Client | None:
    try:
        return get_client()
    except ValueError:
        return None


def workers_of_ranks(client: Client, token: str, size: int) -> list[str] | None:
    """Return the address of each rank's worker, or None unless they are all this client's."""
    ranks_by_worker = client.run(ranks_in_this_process, token, size, on_error="ignore")
    worker_of = {rank: worker for worker, ranks in ranks_by_worker.items() for rank in ranks}
    if len(worker_of) != size:
        return None
    return [worker_of[rank] for rank in range(size)]


def submit_to(
    client: Client, worker: str, key: str, call: Callable[..., Any], *args: Any
) -> "Future[Any]":
    """Submit a task that runs on ``worker``, or fails if that has gone.

    Dask is given only a loose restriction, because a task bound to a dead worker waits for ever.
    """
    future: Future[Any] = client.submit(
        _call_on, worker, call, *args, key=key, workers=[worker], allow_other_workers=True
    )
    return future


def _call_on(worker: str, call: Callable[..., Any], *args: Any) -> Any:
    if get_worker().address == worker:
        return call(*args)
    if worker not in get_client().nthreads():
        raise RuntimeError(
            f"the Dask worker {worker} has gone, and with it a rank's rows; start a new session"
        )
    time.sleep(_PAUSE_SECONDS)  # The worker may be paused, and then the task comes straight back.
    raise Reschedule
