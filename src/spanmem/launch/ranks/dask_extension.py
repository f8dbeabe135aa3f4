"""Hosts the ranks of sessions inside any Dask worker, beside its tasks."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, replace
from typing import Any

from distributed import Worker
from distributed.protocol import to_serialize

from spanmem.comm.transports.dask import DaskTransport
from spanmem.comm.transports.protocol import Transport
from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo
from spanmem.launch.ranks.hosted import HostedRank, RemoteMethod
from spanmem.launch.rendezvous.bootstrap import EngineResources
from spanmem.launch.rendezvous.interface import Rendezvous
from spanmem.memory.budgets import MIN_HOST_BYTES, Budgets
from spanmem.runtime import current
from spanmem.runtime.runtime import Runtime

HANDLER = "spanmem_rank"
"""The name of the worker's extension, and of its handler for remote calls."""

_SILENCE_SECONDS = 5.0


async def start_hosted_rank(
    session_id: str, client_id: str, explicit_settings: dict[str, Any], dask_worker: Worker
) -> None:
    """Start a rank in this worker. The client calls this through ``Client.run``."""
    if HANDLER not in dask_worker.extensions:
        dask_worker.extensions[HANDLER] = _HostedRanks(dask_worker)
    extension: _HostedRanks = dask_worker.extensions[HANDLER]
    extension.start_rank(session_id, client_id, explicit_settings)


@dataclass
class _HostedSession:
    """One session's rank in this worker."""

    rank: HostedRank
    client_watch: asyncio.Task[None]
    last_call_time: float


class _HostedRanks:
    """The worker's extension that keeps its ranks, and stops one whose client has gone."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._sessions: dict[str, _HostedSession] = {}
        self._runtimes: dict[object, Runtime] = {}
        worker.handlers[HANDLER] = self._handle

    def start_rank(
        self, session_id: str, client_id: str, explicit_settings: dict[str, Any]
    ) -> None:
        self._sessions[session_id] = _HostedSession(
            rank=HostedRank(self._engine_resources(explicit_settings), shares_process=True),
            client_watch=asyncio.create_task(self._watch_client(session_id, client_id)),
            last_call_time=time.monotonic(),
        )

    async def close(self) -> None:
        """Stop all the ranks. Dask calls this as the worker closes."""
        await asyncio.gather(*map(self._stop, list(self._sessions)))

    def _engine_resources(self, explicit_settings: dict[str, Any]) -> EngineResources:
        worker = self._worker
        loop = asyncio.get_running_loop()
        scheme = worker.address.partition(":")[0]
        tls = None
        if scheme in ("tls", "wss"):
            listening = worker.security.get_listen_args("worker")["ssl_context"]
            connecting = worker.security.get_connection_args("worker")["ssl_context"]
            tls = Tls(listening, connecting)

        def open_ucx(rendezvous: Rendezvous, settings: Settings, address: str) -> Transport:
            url = f"{scheme}://{address}"
            return DaskTransport(rendezvous.rank, rendezvous.secret, settings, url, loop)

        return EngineResources(
            address=None if scheme == "inproc" else worker.ip,
            tls=tls,
            transports={"ucx": open_ucx} if scheme.startswith("ucx") else {},
            runtime=current.installed() if "spanmem" in worker.extensions else None,
            explicit_settings=explicit_settings,
            make_runtime=self._runtime_in_plain_worker,
        )

    def _runtime_in_plain_worker(
        self, settings: Settings, device: DeviceInfo | None, budgets: Budgets
    ) -> Runtime:
        """Return a runtime for a worker that spanmem did not start, and so has none to share.

        The default host budget stays well under the worker's memory limit, near which its nanny
        would kill it. Sessions that ask for the same budgets get the same runtime, since a runtime
        never gives back the addresses that it has reserved.
        """
        memory_limit = self._worker.memory_manager.memory_limit
        if settings.host_memory is None and memory_limit:
            safe_bytes = max(memory_limit // 3, MIN_HOST_BYTES)
            budgets = replace(budgets, host=min(budgets.host, safe_bytes))
        uuid = device.uuid if device else None
        key = uuid, settings.device_memory, budgets.host, settings.spill_dir
        if key not in self._runtimes:
            self._runtimes[key] = current.make_runtime(settings, device, budgets)
        return self._runtimes[key]

    async def _handle(self, session_id: str, method: RemoteMethod, argument: Any) -> dict[str, Any]:
        session = self._sessions.get(session_id)
        if session is None:
            return {"status": "gone"}
        session.last_call_time = time.monotonic()
        if method == "stop":
            await self._stop(session_id, gently=argument)
            return {"status": "OK", "messages": []}
        messages = await session.rank.handle(method, argument) or []
        return {"status": "OK", "messages": [to_serialize(message) for message in messages]}

    async def _stop(self, session_id: str, *, gently: bool = False) -> None:
        if session := self._sessions.pop(session_id, None):
            if session.client_watch is not asyncio.current_task():
                session.client_watch.cancel()
            await session.rank.stop(gently=gently)

    async def _watch_client(self, session_id: str, client_id: str) -> None:
        """Stop the rank once the scheduler says that its client has gone.

        Silence is not enough, since a busy or suspended client is not a dead one.
        """
        while True:
            await asyncio.sleep(_SILENCE_SECONDS / 4)
            if time.monotonic() - self._sessions[session_id].last_call_time > _SILENCE_SECONDS:
                with contextlib.suppress(OSError):
                    events = await self._worker.scheduler.events(topic=client_id)
                    if any(_says_client_has_gone(event) for _, event in events[-1:]):
                        return await self._stop(session_id)


def _says_client_has_gone(event: object) -> bool:
    return isinstance(event, dict) and event.get("action") == "remove-client"
