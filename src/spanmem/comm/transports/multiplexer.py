"""Messages over connected stream sockets, with heartbeats, all read by one thread."""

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

_LENGTH = struct.Struct("<Q")  # before each message; alone, and 0, it is a heartbeat
_READ_BYTES = 256 << 10  # more than a TLS record, so nothing waits unseen in TLS's own buffer
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _PeerSocket:
    """The lock covers reading too, since TLS cannot do both at once."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        # A forked child's copy would hide its parent's death.
        forks.in_child(connection, lambda copy: copy.close())
        self.socket = connection
        self.lock = threading.Lock()
        self.outgoing: deque[memoryview] = deque()
        self.incoming = bytearray()
        self.hung_up = False
        self._flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_NOSIGNAL

    def flush(self) -> bool:
        """Send what the socket will take. True if nothing is left."""
        with self.lock:
            try:
                while self.outgoing and not self.hung_up:
                    sent = self.socket.send(self.outgoing[0], self._flags)
                    self.outgoing[0] = self.outgoing[0][sent:]
                    if not self.outgoing[0]:
                        self.outgoing.popleft()
            except _NOT_NOW:
                return False
            except OSError:
                self.hung_up = True  # reading will find the loss
            if self.hung_up:
                self.outgoing.clear()
        return True

    def hang_up(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            self.hung_up = True
            socket.socket.shutdown(self.socket, socket.SHUT_WR)  # TLS's own would end reading too


class SocketMultiplexer:
    """The control half of a `Transport`. A peer that sends more than ``most_bytes`` is lost.

    A sender writes from its own thread where the socket has room, which saves a thread switch.
    """

    def __init__(
        self, sockets: dict[int, socket.socket], timeout: float, most_bytes: float = math.inf
    ) -> None:
        self.heartbeats = HeartbeatMonitor(sockets, timeout)
        self._most_bytes = most_bytes
        self._links = {peer: _PeerSocket(connection) for peer, connection in sockets.items()}
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="spanmem-control", daemon=True)

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message, self._on_loss = on_message, on_loss
        self._selector.register(self._bell, selectors.EVENT_READ)
        for peer, link in self._links.items():
            self._selector.register(link.socket, selectors.EVENT_READ, peer)
        self._thread.start()

    def send(self, peer: int, message: bytes) -> None:
        if link := self._links.get(peer):
            link.outgoing.append(memoryview(_LENGTH.pack(len(message)) + message))
            if not link.flush():
                self._wake()

    def close(self) -> None:
        self._closing = self.heartbeats.watching = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()
        for link in self._links.values():
            with link.lock:
                link.socket.close()
        self._links.clear()
        self._selector.close()
        self._bell.close()
        self._ringer.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def _run(self) -> None:
        while not self._closing or any(link.outgoing for link in self._links.values()):
            self._serve(self.heartbeats.seconds_to_next)
            self.heartbeats.beat(lambda peer: self.send(peer, b""), self._lose)
        # Closing a TCP socket with unread bytes would throw away those that are not yet sent.
        for link in self._links.values():
            link.hang_up()
        deadline = time.monotonic() + LINGER_SECONDS
        while self._links and (left := deadline - time.monotonic()) > 0:
            self._serve(left)

    def _serve(self, seconds: float) -> None:
        for key, events in self._selector.select(seconds):
            if key.data is None:
                self._bell.recv(4096)
                for peer in self._links:
                    self._flush(peer)
                continue
            if events & selectors.EVENT_WRITE:
                self._flush(key.data)
            if events & selectors.EVENT_READ:
                self._read(key.data)

    def _flush(self, peer: int) -> None:
        link = self._links[peer]
        events = selectors.EVENT_READ | (0 if link.flush() else selectors.EVENT_WRITE)
        self._selector.modify(link.socket, events, peer)

    def _read(self, peer: int) -> None:
        link = self._links[peer]
        try:
            with link.lock:
                data = link.socket.recv(_READ_BYTES)
        except _NOT_NOW:
            return
        except OSError:
            data = b""
        if not data:
            self._lose(peer, DIED)
            return
        self.heartbeats.heard_from(peer)
        link.incoming += data
        while len(link.incoming) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(link.incoming)
            if length > self._most_bytes:
                self._lose(peer, OVERSIZED)
                return
            if len(link.incoming) < (end := _LENGTH.size + length):
                break
            message = bytes(memoryview(link.incoming)[_LENGTH.size : end])
            del link.incoming[:end]
            if message:
                self._on_message(peer, message)

    def _lose(self, peer: int, reason: str) -> None:
        link = self._links.pop(peer)
        self.heartbeats.forget(peer)
        self._selector.unregister(link.socket)
        with link.lock:
            link.socket.close()
        self._on_loss(peer, reason)
