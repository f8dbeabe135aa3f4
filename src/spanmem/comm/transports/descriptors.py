"""Hands file descriptors for shared memory to the other ranks on this host."""

import contextlib
import enum
import os
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

from spanmem.comm.transports import unix
from spanmem.comm.transports.endpoint import Endpoint, open_connection

_REQUEST = struct.Struct("<Bq")


class DescriptorService(enum.IntEnum):
    RING = 0
    EXPORT = 1
    RECALL = 2
    SHARD = 3


class DescriptorServer:
    """A service is ``function(peer, number)``, and gives a descriptor for us to close, or None."""

    def __init__(self, rank: int, size: int, secret: bytes, timeout: float) -> None:
        self.services: dict[DescriptorService, Callable[[int, int], int | None]] = {}
        self.offered: dict[int, int] = {}
        """What `DescriptorService.SHARD` gives, by number."""
        self.services[DescriptorService.SHARD] = lambda peer, number: os.dup(self.offered[number])
        self._rank, self._secret, self._timeout = rank, secret, timeout
        self._connections: dict[int, socket.socket] = {}
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        listener = unix.listen(self._name(rank))
        self._endpoint = Endpoint(listener, size, secret, timeout, serve=self._serve)

    @contextlib.contextmanager
    def request(self, peer: int, service: DescriptorService, number: int = 0) -> Iterator[int]:
        """Yields the descriptor, or -1 for none. Raises `ConnectionError` if the peer is gone."""
        with self._locks[peer]:
            try:
                if peer not in self._connections:
                    self._connections[peer] = open_connection(
                        self._name(peer), self._secret, None, self._timeout, self._rank
                    )
                connection = self._connections[peer]
                connection.settimeout(self._timeout)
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
        self.services.clear()
        for connection in list(self._connections.values()):
            connection.close()
        self._endpoint.close()

    def _name(self, rank: int) -> str:
        return unix.socket_name(self._secret, "descriptors", rank)

    def _serve(self, peer: int, connection: socket.socket) -> None:
        while request := connection.recv(_REQUEST.size, socket.MSG_WAITALL):
            name, number = _REQUEST.unpack(request)
            if not (service := self.services.get(name)):
                return
            if (descriptor := service(peer, number)) is None:
                connection.sendall(b"-", socket.MSG_NOSIGNAL)
                continue
            try:
                socket.send_fds(connection, [b"+"], [descriptor])
            finally:
                os.close(descriptor)
