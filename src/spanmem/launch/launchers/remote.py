"""Runs a session's ranks in processes that Dask or Ray owns, and that only take remote calls."""

import asyncio
import contextlib
import os
import pickle
import queue
from collections.abc import Awaitable, Callable
from typing import Any

from spanmem.comm.transports.authentication import new_secret
from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import DIED
from spanmem.config import Settings
from spanmem.launch.launchers.interface import RankLoss
from spanmem.launch.ranks.hosted import RemoteMethod
from spanmem.launch.ranks.messages import EXIT_SECONDS, StartRank
from spanmem.threads import start_thread

RemoteCall = Callable[[int, RemoteMethod, Any], Awaitable[Any]]
"""Calls `HostedRank.handle` on a rank. If that is gone, it raises an error that says why."""


class RemoteLauncher:
    """A `Launcher` of `HostedRank`s, which it polls from an event loop on a thread of its own.

    ``locations`` say where each rank is, for messages. ``release`` is called once the ranks have
    been stopped.
    """

    def __init__(
        self,
        locations: list[str],
        call: RemoteCall,
        chosen_settings: dict[str, Any],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self.size = len(locations)
        self.events: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self.lost_ranks: set[int] = set()
        self._locations = locations
        self._call = call
        self._release = release
        self._owner_pid = os.getpid()

        timeout = Settings(**chosen_settings).heartbeat_timeout
        self._heartbeats = HeartbeatMonitor(range(self.size), timeout)
        self._heartbeats.watching = False
        self._pings_in_flight: set[int] = set()

        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._outboxes = [asyncio.Queue[bytes]() for _ in locations]
        self._stop_request: asyncio.Future[bool] = self._loop.create_future()
        """Its result is the ``gently`` of `stop`."""

        secret = new_secret()
        for rank in range(self.size):
            self.send(rank, StartRank(rank, self.size, secret, chosen_settings))
        self._thread = start_thread("launcher", self._run_loop)

    def import_path(self) -> list[str]:
        return []

    def watch_heartbeats(self, timeout: float) -> None:
        self._heartbeats.watch(timeout)

    def send(self, rank: int, message: object) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with contextlib.suppress(RuntimeError):  # another thread has stopped the launcher
            self._loop.call_soon_threadsafe(self._outboxes[rank].put_nowait, pickled)

    def describe_loss(self, rank: int, loss: RankLoss) -> str:
        return f"{loss.reason}, on {self._locations[rank]}"

    def stop(self, *, gently: bool) -> None:
        if os.getpid() == self._owner_pid:
            try:
                self._loop.call_soon_threadsafe(self._stop_request.set_result, gently)
                self._thread.join()
            finally:
                self._release()

    # The rest runs on the launcher's thread.

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._supervise())

    async def _supervise(self) -> None:
        for rank in range(self.size):
            self._start_task(rank, self._send_messages)
            self._start_task(rank, self._poll_messages)
        while not self._stop_request.done():
            # Wake often, since `watch_heartbeats` may shorten the interval.
            seconds = min(self._heartbeats.seconds_to_next, 0.5)
            await asyncio.wait([self._stop_request], timeout=seconds)
            self._heartbeats.beat(lambda rank: self._start_task(rank, self._ping), self._on_loss)

        for task in self._tasks:
            task.cancel()
        # A lost rank is told to stop too, in case it comes back, but is not waited for.
        stops = [self._start_task(rank, self._stop_rank) for rank in range(self.size)]
        awaited = [task for rank, task in enumerate(stops) if rank not in self.lost_ranks]
        await asyncio.wait(awaited or stops, timeout=EXIT_SECONDS if awaited else 0.1)

    def _start_task(self, rank: int, work: Callable[[int], Awaitable[None]]) -> asyncio.Task[None]:
        """Start ``work(rank)``. If it raises, the rank counts as lost."""

        async def guarded() -> None:
            try:
                await work(rank)
            except Exception as error:
                self._on_loss(rank, str(error) or DIED)

        task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _send_messages(self, rank: int) -> None:
        while True:
            await self._call(rank, "send", await self._outboxes[rank].get())

    async def _poll_messages(self, rank: int) -> None:
        while True:
            for pickled in await self._call(rank, "poll", None):
                self.events.put((rank, pickle.loads(pickled)))
            self._heartbeats.heard_from(rank)

    async def _ping(self, rank: int) -> None:
        """Check that the rank is alive. A poll cannot serve, as a large result may hold it up."""
        if rank not in self._pings_in_flight:
            self._pings_in_flight.add(rank)
            await self._call(rank, "ping", None)
            self._heartbeats.heard_from(rank)
            self._pings_in_flight.remove(rank)

    async def _stop_rank(self, rank: int) -> None:
        await self._call(rank, "stop", self._stop_request.result())

    def _on_loss(self, rank: int, reason: str) -> None:
        if rank not in self.lost_ranks:
            self.lost_ranks.add(rank)
            self._heartbeats.forget(rank)
            self.events.put((rank, RankLoss(reason)))
