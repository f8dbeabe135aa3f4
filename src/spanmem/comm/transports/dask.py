"""The `Transport` on Dask's own comms, which is how ranks use a cluster's UCX."""

import asyncio
import contextlib
import hmac
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple

from distributed.comm import Comm, connect, listen
from distributed.protocol import to_serialize

from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import (
    DIED,
    LINGER_SECONDS,
    MAX_MESSAGE_BYTES,
    OVERSIZED,
    OnLoss,
    OnMessage,
    TransferChannel,
    aborted_by,
)
from spanmem.config import Settings
from spanmem.errors import RankFailed

# A comm carries ``[tag, data]``. The tag of a payload's piece is its transfer's number.
_MESSAGE_TAG = -1
_GOODBYE_TAG = -2
_PIECES_IN_FLIGHT = 2
_POLL_SECONDS = 0.05


class _QueuedWrite(NamedTuple):
    tag: int
    data: Any
    sent: threading.Event | None = None
    """For a payload's piece: it is set once the piece's memory may be reused."""


class _PeerTasks(NamedTuple):
    writer: asyncio.Task[None]
    reader: asyncio.Task[None]


class DaskTransport:
    """A `Transport` that listens at an ``address`` such as "ucx://10.0.0.1".

    Make it on a thread other than that of ``loop``, which must be running. Dask's listener
    unpickles before we can look, so this is only for a network that is trusted. Its comms allocate
    what they receive, so payloads go in short pieces, for which the reader grants credit.
    """

    max_piece_bytes = 4 << 20

    def __init__(
        self,
        rank: int,
        secret: bytes,
        settings: Settings,
        address: str,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.name = address.partition(":")[0].replace("ucxx", "ucx")
        self._rank = rank
        self._secret = secret
        self._settings = settings
        self._loop = loop

        self._comms: dict[int, Comm] = {}
        self._outboxes: dict[int, asyncio.Queue[_QueuedWrite]] = {}
        self._tasks: dict[int, _PeerTasks] = {}
        self._incoming_pieces: dict[tuple[int, int], queue.SimpleQueue[Any]] = {}
        """For each `read` that is under way, by its peer and number."""
        self._changed = asyncio.Event()
        self._heartbeat_task: asyncio.Task[None] | None = None

        self._listener = self._run_on_loop(self._listen(address))
        self.contact = self._listener.contact_address

    def connect(self, contacts: Sequence[Any]) -> None:
        self._run_on_loop(self._connect(contacts))

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message = on_message
        self._on_loss = on_loss
        self._run_on_loop(self._start())

    def send(self, peer: int, message: bytes) -> None:
        self._enqueue(peer, _QueuedWrite(_MESSAGE_TAG, message))

    def write(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        credit = 0
        for piece in pieces:
            if not credit:
                credit = channel.receive()
            sent = threading.Event()
            self._enqueue(channel.peer, _QueuedWrite(channel.number, piece, sent))
            credit -= 1
            while not sent.wait(_POLL_SECONDS):
                _check_not_aborted(channel)
        while channel.receive():  # a credit of 0 says that everything has been read
            pass

    def read(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        key = channel.peer, channel.number
        incoming = self._incoming_pieces[key] = queue.SimpleQueue()
        try:
            channel.send(_PIECES_IN_FLIGHT)
            for piece in pieces:
                data = _next_piece(incoming, channel)
                channel.send(1)
                piece[:] = memoryview(data).cast("B")
        finally:
            del self._incoming_pieces[key]
        channel.send(0)

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._run_on_loop(self._close())

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Return a coroutine's result, or raise `ConnectionError` if the loop stops first."""
        if self._loop.is_running():
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            while self._loop.is_running():
                with contextlib.suppress(TimeoutError):
                    future.exception(timeout=1)
                    break
            if future.done():
                return future.result()
        coroutine.close()
        raise ConnectionError("the Dask worker has closed")

    def _enqueue(self, peer: int, write: _QueuedWrite) -> None:
        if outbox := self._outboxes.get(peer):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(outbox.put_nowait, write)

    def _proof_of(self, rank: int) -> bytes:
        return hmac.digest(self._secret, b"rank %d" % rank, "sha256")

    # The rest runs on the loop.

    async def _listen(self, address: str) -> Any:
        return await listen(address, self._admit, deserialize=True, allow_offload=False)

    async def _admit(self, comm: Comm) -> None:
        with contextlib.suppress(Exception):
            peer, proof = await asyncio.wait_for(comm.read(), self._settings.startup_timeout)
            if hmac.compare_digest(proof, self._proof_of(peer)) and peer not in self._comms:
                self._comms[peer] = comm
                self._changed.set()
                return
        comm.abort()

    async def _connect(self, contacts: Sequence[str]) -> None:
        timeout = self._settings.startup_timeout
        for peer in range(self._rank):
            try:
                comm = self._comms[peer] = await connect(contacts[peer], timeout=timeout)
                comm.allow_offload = False
                await comm.write([self._rank, self._proof_of(self._rank)])
            except OSError as error:
                raise RankFailed(peer, f"cannot be reached at {contacts[peer]} ({error})") from None
        if not await self._wait_until(lambda: len(self._comms) == len(contacts) - 1, timeout):
            missing = set(range(len(contacts))) - {self._rank, *self._comms}
            raise RankFailed(min(missing), f"did not connect within {timeout:g} s")
        self._listener.stop()

    async def _wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return bool(condition())

    async def _start(self) -> None:
        self._heartbeats = HeartbeatMonitor(self._comms, self._settings.heartbeat_timeout)
        for peer, comm in self._comms.items():
            self._outboxes[peer] = asyncio.Queue()
            self._tasks[peer] = _PeerTasks(
                writer=asyncio.create_task(self._write_loop(peer, comm)),
                reader=asyncio.create_task(self._read_loop(peer, comm)),
            )
        self._heartbeat_task = asyncio.create_task(self._heartbeat_loop())

    async def _heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeats.seconds_to_next)
            self._heartbeats.beat(lambda peer: self.send(peer, b""), self._lose)

    async def _write_loop(self, peer: int, comm: Comm) -> None:
        outbox = self._outboxes[peer]
        tag = _MESSAGE_TAG
        with contextlib.suppress(Exception):  # reading will find the loss
            while tag != _GOODBYE_TAG:
                tag, data, sent = await outbox.get()
                await comm.write([tag, to_serialize(data) if sent else data])
                await _drain(comm)
                if sent:
                    sent.set()
                del data  # so that a payload's memory is not kept while we wait
        self._changed.set()

    async def _read_loop(self, peer: int, comm: Comm) -> None:
        reason = DIED
        with contextlib.suppress(Exception):
            while True:
                tag, data = await comm.read()
                if tag == _GOODBYE_TAG:
                    break
                self._heartbeats.heard_from(peer)
                if tag != _MESSAGE_TAG:
                    if incoming := self._incoming_pieces.get((peer, tag)):
                        incoming.put(data)
                elif len(data) > MAX_MESSAGE_BYTES:
                    reason = OVERSIZED
                    break
                elif data:  # an empty message is a heartbeat
                    self._on_message(peer, data)
                del data
        self._lose(peer, reason)

    def _lose(self, peer: int, reason: str) -> None:
        if peer in self._outboxes:
            self._disconnect(peer)
            self._on_loss(peer, reason)

    def _disconnect(self, peer: int) -> None:
        self._outboxes.pop(peer, None)
        if tasks := self._tasks.pop(peer, None):
            tasks.writer.cancel()
            tasks.reader.cancel()
            self._heartbeats.forget(peer)
        self._comms.pop(peer).abort()
        self._changed.set()

    async def _close(self) -> None:
        def all_is_written() -> bool:
            return all(tasks.writer.done() for tasks in self._tasks.values())

        self._listener.stop()
        for outbox in self._outboxes.values():
            outbox.put_nowait(_QueuedWrite(_GOODBYE_TAG, b""))
        if self._heartbeat_task:
            await self._wait_until(all_is_written, self._settings.heartbeat_timeout)
            await self._wait_until(lambda: not self._comms, LINGER_SECONDS)
            self._heartbeat_task.cancel()
        for peer in list(self._comms):
            self._disconnect(peer)


async def _drain(comm: Comm) -> None:
    """Wait until written bytes have gone: Dask's TCP returns while it still refers to them."""
    stream = getattr(comm, "stream", None)
    if stream and stream.writing():
        await stream.write(b"")


def _next_piece(incoming: queue.SimpleQueue[Any], channel: TransferChannel) -> Any:
    while True:
        with contextlib.suppress(queue.Empty):
            return incoming.get(timeout=_POLL_SECONDS)
        _check_not_aborted(channel)


def _check_not_aborted(channel: TransferChannel) -> None:
    if channel.aborted:
        raise aborted_by(channel.peer)
