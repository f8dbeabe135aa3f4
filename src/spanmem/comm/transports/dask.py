"""The `Transport` on Dask's own comms, which is how ranks use a cluster's UCX."""

import asyncio
import contextlib
import hmac
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from distributed.comm import Comm, connect, listen
from distributed.protocol import to_serialize

from spanmem.comm.lanes.protocol import TransferChannel, ended_by
from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import (
    DIED,
    LINGER_SECONDS,
    MAX_MESSAGE_BYTES,
    OVERSIZED,
    OnLoss,
    OnMessage,
)
from spanmem.config import Settings
from spanmem.errors import RankFailed

_MESSAGE, _GOODBYE = -1, -2  # other numbers are those of transfers
_PIECES_AHEAD = 2
_POLL_SECONDS = 0.05


class DaskTransport:
    """Listens at an ``address`` such as "ucx://10.0.0.1". Make it on a thread other than that of
    ``loop``, which is running.

    Dask's listener unpickles before we can look, so this is only for a network that is trusted.
    Its comms allocate what they receive, so payloads go in short pieces.
    """

    most_piece_bytes = 4 << 20

    def __init__(
        self,
        rank: int,
        secret: bytes,
        settings: Settings,
        address: str,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.name = address.partition(":")[0].replace("ucxx", "ucx")
        self._rank, self._secret, self._settings, self._loop = rank, secret, settings, loop
        self._comms: dict[int, Comm] = {}
        self._outboxes: dict[int, asyncio.Queue[tuple[int, Any, threading.Event | None]]] = {}
        self._tasks: dict[int, tuple[asyncio.Task[None], asyncio.Task[None]]] = {}
        self._pieces: dict[tuple[int, int], queue.SimpleQueue[Any]] = {}
        self._changed = asyncio.Event()
        self._beating: asyncio.Task[None] | None = None
        self._listener = self._on_loop(self._listen(address))
        self.contact = self._listener.contact_address

    def connect(self, contacts: Sequence[Any]) -> None:
        self._on_loop(self._connect(contacts))

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message, self._on_loss = on_message, on_loss
        self._on_loop(self._start())

    def send(self, peer: int, message: bytes) -> None:
        self._queue(peer, _MESSAGE, message)

    def write(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        credit = 0
        for piece in pieces:
            credit = credit or talk.hear()
            self._queue(talk.peer, talk.number, piece, sent := threading.Event())
            credit -= 1
            while not sent.wait(_POLL_SECONDS):
                _check(talk)
        while talk.hear():
            pass

    def read(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        arrivals = self._pieces[talk.peer, talk.number] = queue.SimpleQueue()
        try:
            talk.say(_PIECES_AHEAD)
            for piece in pieces:
                while (found := _next_of(arrivals)) is None:
                    _check(talk)
                talk.say(1)
                piece[:] = memoryview(found).cast("B")
        finally:
            del self._pieces[talk.peer, talk.number]
        talk.say(0)

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._on_loop(self._close())

    def _on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self._loop.is_running():
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            while self._loop.is_running():
                with contextlib.suppress(TimeoutError):
                    future.exception(1)
                    break
            if future.done():
                return future.result()
        coroutine.close()
        raise ConnectionError("the Dask worker has closed")

    def _queue(
        self, peer: int, number: int, data: Any, sent: threading.Event | None = None
    ) -> None:
        if outbox := self._outboxes.get(peer):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(outbox.put_nowait, (number, data, sent))

    def _proof(self, rank: int) -> bytes:
        return hmac.digest(self._secret, b"rank %d" % rank, "sha256")

    # The rest runs on the loop.

    async def _listen(self, address: str) -> Any:
        return await listen(address, self._admit, deserialize=True, allow_offload=False)

    async def _admit(self, comm: Comm) -> None:
        with contextlib.suppress(Exception):
            peer, proof = await asyncio.wait_for(comm.read(), self._settings.startup_timeout)
            if hmac.compare_digest(proof, self._proof(peer)) and peer not in self._comms:
                self._comms[peer] = comm
                self._changed.set()
                return
        comm.abort()

    async def _connect(self, contacts: Sequence[str]) -> None:
        patience = self._settings.startup_timeout
        for peer in range(self._rank):
            try:
                comm = self._comms[peer] = await connect(contacts[peer], timeout=patience)
                comm.allow_offload = False
                await comm.write([self._rank, self._proof(self._rank)])
            except OSError as error:
                raise RankFailed(peer, f"cannot be reached at {contacts[peer]} ({error})") from None
        if not await self._until(lambda: len(self._comms) == len(contacts) - 1, patience):
            late = min({*range(len(contacts))} - {self._rank, *self._comms})
            raise RankFailed(late, f"did not connect within {patience:g} s")
        self._listener.stop()

    async def _until(self, condition: Callable[[], object], seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return bool(condition())

    async def _start(self) -> None:
        self._pulse = HeartbeatMonitor(self._comms, self._settings.heartbeat_timeout)
        for peer, comm in self._comms.items():
            self._outboxes[peer] = asyncio.Queue()
            jobs = self._keep_writing(peer, comm), self._keep_reading(peer, comm)
            self._tasks[peer] = asyncio.create_task(jobs[0]), asyncio.create_task(jobs[1])
        self._beating = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._pulse.seconds_to_next)
            self._pulse.beat(lambda peer: self.send(peer, b""), self._lose)

    async def _keep_writing(self, peer: int, comm: Comm) -> None:
        outbox, number = self._outboxes[peer], _MESSAGE
        with contextlib.suppress(Exception):  # reading will find the loss
            while number != _GOODBYE:
                number, data, sent = await outbox.get()
                await comm.write([number, to_serialize(data) if sent else data])
                await _drained(comm)
                if sent:
                    sent.set()
                del data
        self._changed.set()

    async def _keep_reading(self, peer: int, comm: Comm) -> None:
        reason = DIED
        with contextlib.suppress(Exception):
            while (found := await comm.read())[0] != _GOODBYE:
                number, data = found
                self._pulse.heard_from(peer)
                if number != _MESSAGE:
                    if arrivals := self._pieces.get((peer, number)):
                        arrivals.put(data)
                elif len(data) > MAX_MESSAGE_BYTES:
                    reason = OVERSIZED
                    break
                elif data:
                    self._on_message(peer, data)
                del found, data
        self._lose(peer, reason)

    def _lose(self, peer: int, reason: str) -> None:
        if peer in self._outboxes:
            self._drop(peer)
            self._on_loss(peer, reason)

    def _drop(self, peer: int) -> None:
        self._outboxes.pop(peer, None)
        for task in self._tasks.pop(peer, ()):
            task.cancel()
            self._pulse.forget(peer)
        self._comms.pop(peer).abort()
        self._changed.set()

    async def _close(self) -> None:
        self._listener.stop()
        for outbox in self._outboxes.values():
            outbox.put_nowait((_GOODBYE, b"", None))
        if self._beating:
            written = self._settings.heartbeat_timeout
            await self._until(lambda: all(task.done() for task, _ in self._tasks.values()), written)
            await self._until(lambda: not self._comms, LINGER_SECONDS)
            self._beating.cancel()
        for peer in list(self._comms):
            self._drop(peer)


async def _drained(comm: Comm) -> None:
    """Dask's TCP returns from a write while it still refers to the bytes."""
    if (stream := getattr(comm, "stream", None)) and stream.writing():
        await stream.write(b"")


def _next_of(arrivals: queue.SimpleQueue[Any]) -> Any:
    try:
        return arrivals.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        return None


def _check(talk: TransferChannel) -> None:
    if talk.over:
        raise ended_by(talk.peer)
