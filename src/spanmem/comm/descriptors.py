"""Hands file descriptors for shared memory to the other ranks on this host."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator

from spanmem.comm.local import Endpoint, Purpose

_REQUEST = struct.Struct("<Bq")


class Descriptors:
    """A service is ``function(peer, number)``, and gives a descriptor for us to close, or None."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._services: list[Callable[[int, int], int | None]] = []
        self._connections: dict[int, socket.socket] = {}
        self._locks = [threading.Lock() for _ in range(endpoint.size)]
        endpoint.on_descriptors = self._serve

    def offer(self, service: Callable[[int, int], int | None]) -> int:
        """The number by which to ask for it. All ranks offer the same services in one order."""
        self._services.append(service)
        return len(self._services) - 1

    @contextlib.contextmanager
    def ask(self, peer: int, service: int, number: int = 0) -> Iterator[int]:
        """Yields the descriptor, or -1 for none. Raises `ConnectionError` if the peer is gone."""
        with self._locks[peer]:
            try:
                if peer not in self._connections:
                    self._connections[peer] = self._endpoint.connect(peer, Purpose.DESCRIPTORS)
                connection = self._connections[peer]
                connection.settimeout(self._endpoint.timeout)
                connection.sendall(_REQUEST.pack(service, number), socket.MSG_NOSIGNAL)
                answer, found, _, _ = socket.recv_fds(connection, 1, 1)
            except (ConnectionError, TimeoutError):
                answer, found = b"", []
            if not answer:
                if broken := self._connections.pop(peer, None):
                    broken.close()
                raise ConnectionError(f"rank {peer} does not answer")
        try:
            yield found[0] if found else -1
        finally:
            for descriptor in found:
                os.close(descriptor)

    def close(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()
        self._endpoint.close()

    def _serve(self, peer: int, connection: socket.socket) -> None:
        while request := connection.recv(_REQUEST.size, socket.MSG_WAITALL):
            service, number = _REQUEST.unpack(request)
            descriptor = self._services[service](peer, number)
            if descriptor is None:
                connection.sendall(b"-", socket.MSG_NOSIGNAL)
                continue
            try:
                socket.send_fds(connection, [b"+"], [descriptor])
            finally:
                os.close(descriptor)
