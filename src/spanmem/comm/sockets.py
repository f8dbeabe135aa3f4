"""A `Transport` over connected stream sockets, with heartbeats."""

import contextlib
import os
import selectors
import socket
import struct
import threading
import time
import weakref
from collections import deque

from spanmem.comm.transport import OnLoss, OnMessage

_LENGTH = struct.Struct("<Q")  # before each message; alone, and 0, it is a heartbeat
_BEATS_PER_TIMEOUT = 6
_READ_BYTES = 256 << 10


_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked child's copy of a socket would hide its parent's death."""
    for connection in list(_open):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        _open.add(connection)
        self.socket = connection
        self.lock = threading.Lock()
        self.outgoing: deque[memoryview] = deque()
        self.incoming = bytearray()
        self.heard = time.monotonic()

    def flush(self) -> bool:
        """Send what the socket will take. True if nothing is left."""
        with self.lock:
            try:
                while self.outgoing:
                    sent = self.socket.send(self.outgoing[0], socket.MSG_NOSIGNAL)
                    self.outgoing[0] = self.outgoing[0][sent:]
                    if not self.outgoing[0]:
                        self.outgoing.popleft()
            except BlockingIOError:
                return False
            except OSError:
                self.outgoing.clear()  # reading will find the loss
        return True


class SocketTransport:
    """A peer that is silent for ``timeout`` seconds is lost, while ``watching`` is true.

    A sender writes from its own thread where the socket has room, which saves a thread switch.
    """

    def __init__(self, sockets: dict[int, socket.socket], timeout: float) -> None:
        self.watching = True
        self._timeout = timeout
        self._links = {peer: _Link(connection) for peer, connection in sockets.items()}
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
        self._closing = self.watching = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()
        for link in self._links.values():
            link.socket.close()
        self._links.clear()
        self._selector.close()
        self._bell.close()
        self._ringer.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"!")

    def _run(self) -> None:
        interval = self._timeout / _BEATS_PER_TIMEOUT
        beaten = time.monotonic()
        while not self._closing or any(link.outgoing for link in self._links.values()):
            for key, events in self._selector.select(beaten + interval - time.monotonic()):
                if key.data is None:
                    self._bell.recv(4096)
                    for peer in self._links:
                        self._flush(peer)
                    continue
                if events & selectors.EVENT_WRITE:
                    self._flush(key.data)
                if events & selectors.EVENT_READ:
                    self._read(key.data)
            if (now := time.monotonic()) >= beaten + interval:
                # If this process stood still itself, it cannot tell whether the others did.
                self._beat(now, interval, judge=self.watching and now < beaten + 3 * interval)
                beaten = now

    def _beat(self, now: float, interval: float, judge: bool) -> None:
        for peer, link in list(self._links.items()):
            if not judge:
                link.heard = now
            # Beats and checks come an interval apart, so this notices within the timeout.
            if now - link.heard >= self._timeout - interval:
                self._lose(peer, f"stopped answering (heartbeat_timeout is {self._timeout:g} s)")
            else:
                self.send(peer, b"")

    def _flush(self, peer: int) -> None:
        link = self._links[peer]
        events = selectors.EVENT_READ | (0 if link.flush() else selectors.EVENT_WRITE)
        self._selector.modify(link.socket, events, peer)

    def _read(self, peer: int) -> None:
        link = self._links[peer]
        try:
            data = link.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lose(peer, "died")
            return
        link.heard = time.monotonic()
        link.incoming += data
        while len(link.incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(link.incoming)[0]
            if len(link.incoming) < end:
                break
            message = bytes(memoryview(link.incoming)[_LENGTH.size : end])
            del link.incoming[:end]
            if message:
                self._on_message(peer, message)

    def _lose(self, peer: int, reason: str) -> None:
        link = self._links.pop(peer)
        self._selector.unregister(link.socket)
        with link.lock:
            link.socket.close()
        self._on_loss(peer, reason)
