"""Dask tasks that must run in the process of a rank."""

import time
from collections.abc import Callable
from typing import Any

from distributed import Client, Future, Reschedule, get_client, get_worker

from spanmem.dask._transfer.staging import ranks_here

_PAUSE_SECONDS = 0.1


def current_client() -> Client | None:
    try:
        return get_client()
    except ValueError:
        return None


def workers_of(client: Client, token: str, size: int) -> list[str] | None:
    """Each rank's worker, if they are all this client's."""
    found = client.run(ranks_here, token, size, on_error="ignore")
    homes = {rank: address for address, ranks in found.items() for rank in ranks}
    return [homes[rank] for rank in range(size)] if len(homes) == size else None


def submit_to(
    client: Client, worker: str, key: str, call: Callable[..., Any], *args: Any
) -> "Future[Any]":
    """Bound loosely, because a task that is bound to a dead worker waits for ever."""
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
    time.sleep(_PAUSE_SECONDS)  # it may be paused, and then the task comes straight back
    raise Reschedule
