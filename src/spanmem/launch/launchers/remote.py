"""Ranks in processes that another engine keeps, and that we can only put questions to."""

import asyncio
import contextlib
import os
import pickle
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from spanmem.comm.transports.authentication import new_secret
from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import DIED
from spanmem.config import Settings
from spanmem.launch.launchers.interface import EXIT_SECONDS, RankLoss
from spanmem.launch.ranks.messages import StartRank
from spanmem.launch.ranks.server import RankServer
from spanmem.launch.rendezvous.bootstrap import EngineResources

_LISTEN_SECONDS = 2.0

Ask = Callable[[int, str, Any], Awaitable[Any]]
"""Has a rank's `HostedRank` answer. Raises if the rank is gone, with the reason as its message."""


class HostedRank:
    """A rank on a thread of its own. Make it on the event loop that will call `answer`."""

    def __init__(self, site: EngineResources, *, guest: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Queue[bytes | None]()
        self._rank = RankServer(self._post, site, guest=guest)
        self._thread = threading.Thread(target=self._rank.serve, name="rank", daemon=True)
        self._thread.start()

    async def answer(self, question: str, argument: Any) -> Any:
        if question == "tell":
            self._rank.orders.put(argument)
        elif question == "listen":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LISTEN_SECONDS):
                    first = await self._news.get()
                more = (self._news.get_nowait() for _ in range(self._news.qsize()))
                return [news for news in (first, *more) if news]
            return []
        elif question == "stop":
            await self.stop(gently=argument)
        return None

    async def stop(self, *, gently: bool = False) -> None:
        ended = asyncio.Event()
        self._news.put_nowait(None)  # for whoever is listening

        def end() -> None:
            if gently:
                self._rank.orders.put(pickle.dumps(None))
                self._thread.join(EXIT_SECONDS / 2)
            self._rank.stop()
            self._call_soon(ended.set)

        threading.Thread(target=end, name="spanmem-stop", daemon=True).start()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), EXIT_SECONDS)

    def _post(self, news: bytes) -> None:
        self._call_soon(lambda: self._news.put_nowait(news))

    def _call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)


class RemoteLauncher:
    """A `Crew` of `HostedRank`s. ``names`` say where each is. ``lost`` has the ranks that went.

    ``release`` is called once they have been stopped.
    """

    def __init__(
        self,
        names: list[str],
        ask: Ask,
        chosen: dict[str, Any],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self.size, self.lost = len(names), set[int]()
        self.news: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self._names, self._ask, self._release, self._owner = names, ask, release, os.getpid()
        self._pulse = HeartbeatMonitor(range(self.size), Settings(**chosen).heartbeat_timeout)
        self._pulse.watching = False
        self._orders = [asyncio.Queue[bytes]() for _ in names]
        self._tasks: set[asyncio.Task[None]] = set()
        self._pinged: set[int] = set()
        self._loop = asyncio.new_event_loop()
        self._stopping: asyncio.Future[bool] = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="spanmem-crew", daemon=True)
        secret = new_secret()
        for rank in range(self.size):
            self.tell(rank, StartRank(rank, self.size, secret, chosen))
        self._thread.start()

    def import_path(self) -> list[str]:
        return []

    def watch(self, timeout: float) -> None:
        self._pulse.watch(timeout)

    def tell(self, rank: int, order: object) -> None:
        data = pickle.dumps(order, pickle.HIGHEST_PROTOCOL)
        with contextlib.suppress(RuntimeError):  # another thread has stopped the crew
            self._loop.call_soon_threadsafe(self._orders[rank].put_nowait, data)

    def explain(self, rank: int, loss: RankLoss) -> str:
        return f"{loss.reason}, on {self._names[rank]}"

    def stop(self, *, gently: bool) -> None:
        if os.getpid() == self._owner:
            try:
                self._loop.call_soon_threadsafe(self._stopping.set_result, gently)
                self._thread.join()
            finally:
                self._release()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._keep())

    async def _keep(self) -> None:
        for rank in range(self.size):
            self._begin(rank, self._keep_telling)
            self._begin(rank, self._keep_listening)
        while not self._stopping.done():
            nap = min(self._pulse.seconds_to_next, 0.5)  # since `watch` may quicken the pulse
            await asyncio.wait([self._stopping], timeout=nap)
            self._pulse.beat(lambda rank: self._begin(rank, self._ping), self._lose)
        for task in self._tasks:
            task.cancel()
        stops = [self._begin(rank, self._stop) for rank in range(self.size)]
        # A lost rank is asked too, in case it comes back, but is not waited for.
        awaited = [task for rank, task in enumerate(stops) if rank not in self.lost]
        await asyncio.wait(awaited or stops, timeout=EXIT_SECONDS if awaited else 0.1)

    def _begin(self, rank: int, work: Callable[[int], Awaitable[None]]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work(rank)
            except Exception as error:
                self._lose(rank, str(error) or DIED)

        self._tasks.add(task := asyncio.create_task(guarded()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_telling(self, rank: int) -> None:
        while True:
            await self._ask(rank, "tell", await self._orders[rank].get())

    async def _keep_listening(self, rank: int) -> None:
        while True:
            for news in await self._ask(rank, "listen", None):
                self.news.put((rank, pickle.loads(news)))
            self._pulse.heard_from(rank)

    async def _ping(self, rank: int) -> None:
        """Apart from listening, which a large result may hold up."""
        if rank not in self._pinged:
            self._pinged.add(rank)
            await self._ask(rank, "ping", None)
            self._pulse.heard_from(rank)
            self._pinged.remove(rank)

    async def _stop(self, rank: int) -> None:
        await self._ask(rank, "stop", self._stopping.result())

    def _lose(self, rank: int, reason: str) -> None:
        if rank not in self.lost:
            self.lost.add(rank)
            self._pulse.forget(rank)
            self.news.put((rank, RankLoss(reason)))
