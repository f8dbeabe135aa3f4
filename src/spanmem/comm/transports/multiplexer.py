"""Sends messages and heartbeats over connected stream sockets, which one thread reads."""

import contextlib
import math
import selectors
import socket
import ssl
import struct
import threading
import time
from collections import deque

from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import DIED, LINGER_SECONDS, OVERSIZED, OnLoss, OnMessage
from spanmem.device import forks
from spanmem.threads import start_thread

_LENGTH = struct.Struct("<Q")  # comes before each message; an empty message is a heartbeat
_READ_BYTES = 256 << 10  # more than a TLS record, so nothing waits unseen in TLS's own buffer
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _PeerSocket:
    """The non-blocking socket to one peer, with its buffers."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        # A forked child's copy would hide its parent's death.
        forks.in_child(connection, lambda copy: copy.close())
        self.socket = connection
        self.lock = threading.Lock()
        """Covers reading as well as writing, since TLS cannot do both at once."""
        self.outgoing: deque[memoryview] = deque()
        self.incoming = bytearray()
        self._hung_up = False
        self._send_flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_NOSIGNAL

    def flush(self) -> bool:
        """Send what the socket will take, and return whether nothing is left."""
        with self.lock:
            try:
                while self.outgoing and not self._hung_up:
                    sent = self.socket.send(self.outgoing[0], self._send_flags)
                    self.outgoing[0] = self.outgoing[0][sent:]
                    if not self.outgoing[0]:
                        self.outgoing.popleft()
            except _WOULD_BLOCK:
                return False
            except OSError:
                self._hung_up = True  # reading will find the loss
            if self._hung_up:
                self.outgoing.clear()
        return True

    def hang_up(self) -> None:
        """Stop sending, but go on receiving."""
        with self.lock, contextlib.suppress(OSError):
            self._hung_up = True
            socket.socket.shutdown(self.socket, socket.SHUT_WR)  # TLS's own would end reading too

    def close(self) -> None:
        with self.lock:
            self.socket.close()


class SocketMultiplexer:
    """The control half of a `Transport`, on sockets that are connected already.

    A sender writes from its own thread where the socket has room, which saves a thread switch. A
    peer that sends a message longer than ``max_message_bytes`` is counted as lost.
    """

    def __init__(
        self, sockets: dict[int, socket.socket], timeout: float, max_message_bytes: float = math.inf
    ) -> None:
        self.heartbeats = HeartbeatMonitor(sockets, timeout)
        self._max_message_bytes = max_message_bytes
        self._links = {peer: _PeerSocket(connection) for peer, connection in sockets.items()}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._closing = False
        self._thread: threading.Thread | None = None

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message = on_message
        self._on_loss = on_loss
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        for peer, link in self._links.items():
            self._selector.register(link.socket, selectors.EVENT_READ, peer)
        self._thread = start_thread("control", self._run)

    def send(self, peer: int, message: bytes) -> None:
        if link := self._links.get(peer):
            link.outgoing.append(memoryview(_LENGTH.pack(len(message)) + message))
            if not link.flush():
                self._wake()

    def close(self) -> None:
        """Deliver what is queued to the peers that are still alive, and stop."""
        self._closing = True
        self.heartbeats.watching = True  # so that a frozen peer cannot hold this up for ever
        self._wake()
        if self._thread and self._thread.is_alive():
            self._thread.join()
        for link in self._links.values():
            link.close()
        self._links.clear()
        self._selector.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wakeup_writer.send(b"!")

    # The rest runs on the multiplexer's thread.

    def _run(self) -> None:
        while not self._closing or any(link.outgoing for link in self._links.values()):
            self._poll(self.heartbeats.seconds_to_next)
            self.heartbeats.beat(lambda peer: self.send(peer, b""), self._lose)
        # Closing a TCP socket with unread bytes would throw away those that are not yet sent.
        for link in self._links.values():
            link.hang_up()
        deadline = time.monotonic() + LINGER_SECONDS
        while self._links and time.monotonic() < deadline:
            self._poll(deadline - time.monotonic())

    def _poll(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            if key.data is None:  # a sender has left bytes that its socket would not take
                self._wakeup_reader.recv(4096)
                for peer in self._links:
                    self._flush(peer)
                continue
            if events & selectors.EVENT_WRITE:
                self._flush(key.data)
            if events & selectors.EVENT_READ:
                self._read(key.data)

    def _flush(self, peer: int) -> None:
        link = self._links[peer]
        events = selectors.EVENT_READ
        if not link.flush():
            events |= selectors.EVENT_WRITE
        self._selector.modify(link.socket, events, peer)

    def _read(self, peer: int) -> None:
        link = self._links[peer]
        try:
            with link.lock:
                data = link.socket.recv(_READ_BYTES)
        except _WOULD_BLOCK:
            return
        except OSError:
            data = b""
        if not data:
            self._lose(peer, DIED)
            return
        self.heartbeats.heard_from(peer)
        link.incoming += data
        self._deliver_whole_messages(peer, link.incoming)

    def _deliver_whole_messages(self, peer: int, incoming: bytearray) -> None:
        while len(incoming) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(incoming)
            if length > self._max_message_bytes:
                self._lose(peer, OVERSIZED)
                return
            end = _LENGTH.size + length
            if len(incoming) < end:
                return
            message = bytes(memoryview(incoming)[_LENGTH.size : end])
            del incoming[:end]
            if message:
                self._on_message(peer, message)

    def _lose(self, peer: int, reason: str) -> None:
        link = self._links.pop(peer)
        self.heartbeats.forget(peer)
        self._selector.unregister(link.socket)
        link.close()
        self._on_loss(peer, reason)
