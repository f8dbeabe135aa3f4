"""Ranks inside a Dask worker, beside its tasks."""

import asyncio
import contextlib
import time
from dataclasses import replace
from typing import Any

from distributed import Worker
from distributed.protocol import to_serialize

from spanmem.comm.transports.dask import DaskTransport
from spanmem.comm.transports.protocol import Transport
from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo
from spanmem.launch.launchers.remote import HostedRank
from spanmem.launch.rendezvous.bootstrap import EngineResources, Rendezvous
from spanmem.memory.budgets import LEAST_HOST_BYTES, Budgets
from spanmem.runtime import current
from spanmem.runtime.runtime import Runtime

HANDLER = "spanmem_rank"
_SILENCE_SECONDS = 5.0


async def start_hosted_rank(
    session: str, client: str, insisted: dict[str, Any], dask_worker: Worker
) -> None:
    """Start a rank. For ``insisted``, see `EngineResources`."""
    if HANDLER not in dask_worker.extensions:
        dask_worker.extensions[HANDLER] = _HostedRanks(dask_worker)
    guests: _HostedRanks = dask_worker.extensions[HANDLER]
    guests.admit(session, client, insisted)


class _HostedRanks:
    """A worker's extension. A rank whose client has gone is stopped."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lodgers: dict[str, HostedRank] = {}
        self._asked_at: dict[str, float] = {}
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._runtimes: dict[object, Runtime] = {}
        worker.handlers[HANDLER] = self._answer

    def admit(self, session: str, client: str, insisted: dict[str, Any]) -> None:
        self._lodgers[session] = HostedRank(self._site(insisted), guest=True)
        self._asked_at[session] = time.monotonic()
        self._watches[session] = asyncio.create_task(self._watch(session, client))

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._lodgers)))

    def _site(self, insisted: dict[str, Any]) -> EngineResources:
        worker, loop = self._worker, asyncio.get_running_loop()
        scheme, tls = worker.address.partition(":")[0], None
        if scheme in ("tls", "wss"):
            listening = worker.security.get_listen_args("worker")["ssl_context"]
            tls = Tls(listening, worker.security.get_connection_args("worker")["ssl_context"])

        def over_ucx(meeting: Rendezvous, settings: Settings, address: str) -> Transport:
            place = f"{scheme}://{address}"
            return DaskTransport(meeting.rank, meeting.secret, settings, place, loop)

        return EngineResources(
            address=None if scheme == "inproc" else worker.ip,
            tls=tls,
            transports={"ucx": over_ucx} if scheme.startswith("ucx") else {},
            runtime=current.installed() if "spanmem" in worker.extensions else None,
            explicit_settings=insisted,
            make_runtime=self._furnish,
        )

    def _furnish(self, settings: Settings, card: DeviceInfo | None, budgets: Budgets) -> Runtime:
        """For a worker that is not ours. Its nanny would kill it near its memory limit.

        Sessions that ask for the same get the same, since a manager keeps its addresses.
        """
        if settings.host_memory is None and (limit := self._worker.memory_manager.memory_limit):
            budgets = replace(budgets, host=min(budgets.host, max(limit // 3, LEAST_HOST_BYTES)))
        key = card and card.uuid, settings.device_memory, budgets.host, settings.spill_dir
        if key not in self._runtimes:
            self._runtimes[key] = current.make_runtime(settings, card, budgets)
        return self._runtimes[key]

    async def _answer(self, session: str, question: str, argument: Any) -> dict[str, Any]:
        if session not in self._lodgers:
            return {"status": "gone"}
        self._asked_at[session] = time.monotonic()
        if question == "stop":
            await self._stop(session, gently=argument)
            return {"status": "OK", "answer": []}
        answer = await self._lodgers[session].answer(question, argument)
        return {"status": "OK", "answer": [to_serialize(news) for news in answer or ()]}

    async def _stop(self, session: str, *, gently: bool = False) -> None:
        if lodger := self._lodgers.pop(session, None):
            del self._asked_at[session]
            if (watch := self._watches.pop(session)) is not asyncio.current_task():
                watch.cancel()
            await lodger.stop(gently=gently)

    async def _watch(self, session: str, client: str) -> None:
        """Silence is not enough, since a busy or suspended client is not a dead one."""
        while True:
            await asyncio.sleep(_SILENCE_SECONDS / 4)
            if time.monotonic() - self._asked_at[session] > _SILENCE_SECONDS:
                with contextlib.suppress(OSError):
                    events = await self._worker.scheduler.events(topic=client)
                    if any(_says_gone(event) for _, event in events[-1:]):
                        return await self._stop(session)


def _says_gone(event: object) -> bool:
    return isinstance(event, dict) and event.get("action") == "remove-client"
