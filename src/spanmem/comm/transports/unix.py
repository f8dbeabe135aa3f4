"""Connections between this user's processes on one host, over Unix sockets that have no file."""

import hashlib
import os
import socket
import struct
import time

_CREDENTIALS = struct.Struct("iII")  # Linux's struct ucred: pid, uid, gid


def hashed_name(identity: object) -> str:
    """Return a name that depends only on ``repr(identity)``, and does not give it away."""
    return "spanmem-" + hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def socket_name(*parts: object) -> str:
    """Return an address in Linux's abstract namespace, which vanishes with its listener."""
    return "\0" + hashed_name(parts)


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end belongs to this user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def listen(name: str) -> socket.socket:
    return socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def dial(name: str, timeout: float = 0) -> socket.socket:
    """Connect to a listener of this user's, waiting up to ``timeout`` seconds for it to appear."""
    deadline = time.monotonic() + timeout
    while True:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if connection.connect_ex(name) == 0 and is_same_user(connection):
            connection.setblocking(True)
            return connection
        connection.close()
        if time.monotonic() >= deadline:
            raise ConnectionRefusedError("nothing of this user's listens there")
        time.sleep(0.01)
