"""Runs a session's ranks on the workers of a Dask cluster, one on each."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from distributed import Client
from distributed.comm import get_address_host
from distributed.protocol import to_serialize

from spanmem.comm.transports.protocol import DIED
from spanmem.config import MEMORY_SETTINGS, Settings
from spanmem.launch.launchers.remote import RemoteLauncher
from spanmem.launch.ranks.dask_extension import HANDLER, start_hosted_rank
from spanmem.launch.ranks.hosted import RemoteMethod

_RESTART_SECONDS = 30.0
_POLL_SECONDS = 0.1
_LEAVING_STATUSES = ("closing", "closing_gracefully", "closed")


class DaskLauncherFactory:
    """A `LauncherFactory` for a Dask cluster. A retry leaves out the workers that were lost.

    Every call goes through the scheduler, which may be all that the client can reach.
    """

    def __init__(self, client: Any, given_settings: dict[str, Any]) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client must be a distributed.Client, not {client!r}")
        if client.asynchronous:
            raise TypeError(
                "a session blocks, and this client is asynchronous; use a plain Client, from a "
                "thread other than its event loop's"
            )
        self._client: Any = client
        self._explicit_settings = {
            name: given_settings[name] for name in MEMORY_SETTINGS if given_settings.get(name)
        }
        self._previous_launcher: RemoteLauncher | None = None
        self._previous_workers: list[str] = []
        self._lost_workers: dict[str, float | None] = {}
        """Each lost worker's last heartbeat. A worker is used again once it has sent another."""

    def __call__(self, chosen_settings: dict[str, Any]) -> RemoteLauncher:
        workers = self._choose_workers(Settings(**chosen_settings))
        session_id = secrets.token_hex(8)
        startups: dict[int, asyncio.Future[None]] = {}

        async def call(rank: int, method: RemoteMethod, argument: Any) -> Any:
            if rank not in startups:  # the first call starts the rank
                startups[rank] = asyncio.ensure_future(self._start_rank(workers[rank], session_id))
            await asyncio.shield(startups[rank])
            request = {
                "op": HANDLER,
                "session_id": session_id,
                "method": method,
                "argument": to_serialize(argument) if isinstance(argument, bytes) else argument,
            }
            return await self._call_through_scheduler(workers[rank], request)

        locations = [f"the Dask worker {address}" for address in workers]
        launcher = RemoteLauncher(locations, call, chosen_settings)
        self._previous_launcher = launcher
        self._previous_workers = workers
        return launcher

    def _choose_workers(self, settings: Settings) -> list[str]:
        """Return each rank's worker. After a loss, this gives a nanny time to start another."""
        required = settings.ranks or 1
        wanted = required
        if self._previous_launcher:
            for rank in list(self._previous_launcher.lost_ranks):
                self._lost_workers[self._previous_workers[rank]] = None
            wanted = len(self._previous_workers)

        deadline = time.monotonic() + min(_RESTART_SECONDS, settings.startup_timeout)
        workers = self._usable_workers()
        while len(workers) < wanted and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            workers = self._usable_workers()
        if len(workers) < required:
            raise ValueError(
                f"the job needs {required} of the Dask cluster's workers, one for each rank, and "
                f"there are {len(workers)}; start more, or ask for fewer ranks"
            )
        return workers[: settings.ranks]

    def _usable_workers(self) -> list[str]:
        """Return the workers that are neither lost nor closing, by host and then by name."""
        if self._client.status != "running":
            raise RuntimeError(f"the Dask client is {self._client.status}; connect a new one")
        known = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]

        for address, last_seen in list(self._lost_workers.items()):
            if address not in known or last_seen not in (None, known[address]["last_seen"]):
                del self._lost_workers[address]
            else:
                self._lost_workers[address] = known[address]["last_seen"]

        def sort_key(address: str) -> tuple[str, int, str]:
            name = str(known[address]["name"])
            return get_address_host(address), len(name), name  # so that "2" comes before "10"

        staying = {
            address for address in known if known[address]["status"] not in _LEAVING_STATUSES
        }
        return sorted(staying - self._lost_workers.keys(), key=sort_key)

    async def _start_rank(self, worker: str, session_id: str) -> None:
        def run_on_worker() -> Any:
            arguments = session_id, self._client.id, self._explicit_settings
            return self._client.run(
                start_hosted_rank, *arguments, workers=[worker], on_error="return"
            )

        replies = await self._run_on_client_loop(run_on_worker)
        error = replies[worker]
        if isinstance(error, Exception):
            raise ConnectionError(DIED if isinstance(error, OSError) else f"raised {error!r}")

    async def _call_through_scheduler(self, worker: str, request: dict[str, Any]) -> Any:
        def broadcast() -> Any:
            return self._client.scheduler.broadcast(
                msg=request, workers=[worker], on_error="return_pickle"
            )

        replies = await self._run_on_client_loop(broadcast)
        reply = replies[worker]
        if isinstance(reply, bytes):  # a pickled error: the scheduler could not reach the worker
            raise ConnectionError(DIED)
        if reply["status"] != "OK":
            raise ConnectionError("was stopped")
        return reply["messages"]

    async def _run_on_client_loop(self, start: Callable[[], Any]) -> Any:
        """Call ``start`` on the client's event loop, and await what it returns there."""

        async def run() -> Any:
            return await start()

        with contextlib.suppress(Exception):
            if self._client.status == "running":
                loop = self._client.loop.asyncio_loop
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
        raise ConnectionError("is out of reach, since the client has lost its scheduler")
