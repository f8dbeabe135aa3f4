"""Connections between this user's processes on one host, over Unix sockets that have no file."""

import hashlib
import os
import socket
import struct
import time

_CREDENTIALS = struct.Struct("iII")


def hashed_name(identity: object) -> str:
    """The same in every process for the same ``repr``, which it does not give away."""
    return "spanmem-" + hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def socket_name(*parts: object) -> str:
    return "\0" + hashed_name(parts)


def is_same_user(connection: socket.socket) -> bool:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(raw)[1] == os.geteuid())


def listen(name: str) -> socket.socket:
    return socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def dial(name: str, patience: float = 0) -> socket.socket:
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
