"""Connections between the ranks on one host, over Unix sockets that have no file."""

import contextlib
import enum
import hashlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

from spanmem.comm.secret import challenge, receive_exactly
from spanmem.errors import RankFailed

STARTUP_SECONDS = 120.0
_HELLO = struct.Struct("<BI")
_CREDENTIALS = struct.Struct("iII")


class Purpose(enum.IntEnum):
    CONTROL = 0
    DESCRIPTORS = 1


def socket_name(*parts: object) -> str:
    return "\0spanmem-" + hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def is_same_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def dial(name: str, patience: float) -> socket.socket:
    """Connect to a listener of this user's, waiting up to ``patience`` for it to appear."""
    deadline = time.monotonic() + patience
    while True:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if not connection.connect_ex(name) and is_same_user(connection):
            connection.setblocking(True)
            return connection
        connection.close()
        if time.monotonic() >= deadline:
            raise ConnectionRefusedError("nothing of this user's listens there")
        time.sleep(0.01)


class Endpoint:
    """A rank's listener. Only this user's processes that know the secret get past it.

    ``on_descriptors`` serves each connection of that purpose, on a thread of its own.
    """

    def __init__(self, rank: int, size: int, secret: bytes, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.on_descriptors: Callable[[int, socket.socket], None] = lambda peer, connection: None
        self._secret = secret
        self._control: dict[int, socket.socket] = {}
        self._arrived = threading.Condition()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(socket_name(secret, rank))
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="spanmem-listener", daemon=True).start()

    def connect(self, peer: int, purpose: Purpose, patience: float = 0) -> socket.socket:
        connection = dial(socket_name(self._secret, peer), patience)
        try:
            challenge(connection, self._secret, max(self.timeout, patience), listener=False)
            connection.sendall(_HELLO.pack(purpose, self.rank))
        except OSError:
            connection.close()
            raise
        return connection

    def connect_all(self) -> dict[int, socket.socket]:
        """A control connection to every other rank. All ranks call this."""
        late = f"did not join within {STARTUP_SECONDS:g} s"
        for peer in range(self.rank):
            try:
                self._control[peer] = self.connect(peer, Purpose.CONTROL, STARTUP_SECONDS)
            except OSError:
                raise RankFailed(peer, late) from None
        with self._arrived:
            if not self._arrived.wait_for(
                lambda: len(self._control) == self.size - 1, STARTUP_SECONDS
            ):
                raise RankFailed(min({*range(self.size)} - {self.rank, *self._control}), late)
        return self._control

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if is_same_user(connection):
                    threading.Thread(
                        None, self._admit, "spanmem-peer", (connection,), daemon=True
                    ).start()
                else:
                    connection.close()

    def _admit(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            challenge(connection, self._secret, self.timeout, listener=True)
            purpose, peer = _HELLO.unpack(receive_exactly(connection, _HELLO.size, self.timeout))
            connection.settimeout(None)
            if purpose == Purpose.DESCRIPTORS:
                self.on_descriptors(peer, connection)
            else:
                with self._arrived:
                    self._control[peer] = socket.socket(fileno=connection.detach())
                    self._arrived.notify()
