"""A rank on a thread of a process that Dask or Ray owns. Its session drives it by remote calls."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable
from typing import Any, Literal

from spanmem.launch.ranks.messages import EXIT_SECONDS
from spanmem.launch.ranks.server import RankServer
from spanmem.launch.rendezvous.bootstrap import EngineResources
from spanmem.threads import start_thread

_POLL_SECONDS = 2.0

RemoteMethod = Literal["send", "poll", "ping", "stop"]
"""What a `RemoteLauncher` may ask of a `HostedRank`."""


class HostedRank:
    """A `RankServer` on a thread of its own. Make it on the event loop that will call `handle`."""

    def __init__(self, engine: EngineResources, *, shares_process: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._outbox = asyncio.Queue[bytes | None]()
        self._server = RankServer(self._put_in_outbox, engine, shares_process=shares_process)
        self._thread = start_thread("rank", self._server.serve, runs_user_code=True)

    async def handle(self, method: RemoteMethod, argument: Any) -> list[bytes] | None:
        """Carry out one remote call.

        "send" delivers a pickled message, and "poll" returns those that the rank has sent. "stop"
        takes ``gently`` as its argument. "ping" only shows that the process is alive.
        """
        if method == "send":
            self._server.inbox.put(argument)
        elif method == "poll":
            return await self._poll()
        elif method == "stop":
            await self.stop(gently=argument)
        return None

    async def stop(self, *, gently: bool = False) -> None:
        """End the rank, waiting at most `EXIT_SECONDS`. ``gently`` first asks it to end itself."""
        ended = asyncio.Event()
        self._outbox.put_nowait(None)  # wakes a poll that is waiting

        def stop_server() -> None:
            if gently:
                self._server.inbox.put(pickle.dumps(None))
                self._thread.join(EXIT_SECONDS / 2)
            self._server.stop()
            self._call_on_loop(ended.set)

        start_thread("stop", stop_server)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), EXIT_SECONDS)

    async def _poll(self) -> list[bytes]:
        """Wait a short while for a message, and return all that there are."""
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                messages = [await self._outbox.get()]
        except TimeoutError:
            return []
        while not self._outbox.empty():
            messages.append(self._outbox.get_nowait())
        return [message for message in messages if message]

    def _put_in_outbox(self, message: bytes) -> None:
        self._call_on_loop(lambda: self._outbox.put_nowait(message))

    def _call_on_loop(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)
