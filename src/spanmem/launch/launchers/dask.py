"""A session's ranks on the workers of a Dask cluster."""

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

_RESTART_SECONDS = 30.0
_POLL_SECONDS = 0.1


class DaskLauncherFactory:
    """Makes a crew for each attempt at a job, without the workers that earlier ones lost.

    Everything goes through the scheduler, which may be all that the client can reach.
    """

    def __init__(self, client: Any, given: dict[str, Any]) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client must be a distributed.Client, not {client!r}")
        if client.asynchronous:
            raise TypeError(
                "a session blocks, and this client is asynchronous; use a plain Client, from a "
                "thread other than its event loop's"
            )
        self._client: Any = client
        self._insisted = {name: given[name] for name in MEMORY_SETTINGS if given.get(name)}
        self._last: tuple[RemoteLauncher, list[str]] | None = None
        self._shunned: dict[str, float | None] = {}
        """Lost workers, and their last heartbeats. One is taken again once it has sent another."""

    def __call__(self, chosen: dict[str, Any]) -> RemoteLauncher:
        workers, session = self._choose_workers(Settings(**chosen)), secrets.token_hex(8)
        lodgings: dict[int, asyncio.Future[None]] = {}

        async def ask(rank: int, question: str, argument: Any) -> Any:
            if rank not in lodgings:
                lodgings[rank] = asyncio.ensure_future(self._lodge(workers[rank], session))
            await asyncio.shield(lodgings[rank])
            argument = to_serialize(argument) if isinstance(argument, bytes) else argument
            message = {"op": HANDLER, "session": session, "question": question}
            return await self._relay(workers[rank], message | {"argument": argument})

        crew = RemoteLauncher([f"the Dask worker {address}" for address in workers], ask, chosen)
        self._last = crew, workers
        return crew

    def _choose_workers(self, settings: Settings) -> list[str]:
        """By host and then by name. After a loss, a nanny is given time to start another."""
        least = wanted = settings.ranks or 1
        if self._last:
            crew, before = self._last
            self._shunned |= dict.fromkeys(before[rank] for rank in crew.lost)
            wanted = len(before)
        deadline = time.monotonic() + min(_RESTART_SECONDS, settings.startup_timeout)
        while len(workers := self._workers()) < wanted and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if len(workers) < least:
            raise ValueError(
                f"the job needs {least} of the Dask cluster's workers, one for each rank, and "
                f"there are {len(workers)}; start more, or ask for fewer ranks"
            )
        return workers[: settings.ranks]

    def _workers(self) -> list[str]:
        if self._client.status != "running":
            raise RuntimeError(f"the Dask client is {self._client.status}; connect a new one")
        found = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]

        def order(address: str) -> tuple[str, int, str]:
            name = str(found[address]["name"])
            return get_address_host(address), len(name), name

        for address, last in list(self._shunned.items()):
            if address not in found or last not in (None, found[address]["last_seen"]):
                del self._shunned[address]
            else:
                self._shunned[address] = found[address]["last_seen"]
        leaving = ("closing", "closing_gracefully", "closed")
        staying = (address for address, about in found.items() if about["status"] not in leaving)
        return sorted(set(staying) - self._shunned.keys(), key=order)

    async def _lodge(self, worker: str, session: str) -> None:
        arguments = start_hosted_rank, session, self._client.id, self._insisted
        answers = await self._on_clients_loop(
            lambda: self._client.run(*arguments, workers=[worker], on_error="return")
        )
        if isinstance(error := answers[worker], Exception):
            raise ConnectionError(DIED if isinstance(error, OSError) else f"raised {error!r}")

    async def _relay(self, worker: str, message: dict[str, Any]) -> Any:
        def broadcast() -> Any:
            return self._client.scheduler.broadcast(
                msg=message, workers=[worker], on_error="return_pickle"
            )

        answer = (await self._on_clients_loop(broadcast))[worker]
        if isinstance(answer, bytes):
            raise ConnectionError(DIED)
        if answer["status"] != "OK":
            raise ConnectionError("was stopped")
        return answer["answer"]

    async def _on_clients_loop(self, start: Callable[[], Any]) -> Any:
        async def run() -> Any:
            return await start()

        with contextlib.suppress(Exception):
            if self._client.status == "running":
                loop = self._client.loop.asyncio_loop
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
        raise ConnectionError("is out of reach, since the client has lost its scheduler")
