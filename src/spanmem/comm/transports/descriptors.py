"""Passes file descriptors for shared memory between the ranks on one host."""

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

_REQUEST = struct.Struct("<Bq")  # the service, and the number that it is called with


class DescriptorService(enum.IntEnum):
    """What one rank can ask of another."""

    RING = 0
    """Give the shared memory of your `RingLane`."""
    EXPORT = 1
    """Give a slab of your device pool, for the `MappedLane`."""
    RECALL = 2
    """Unmap a slab of mine, which I am about to release. This gives no descriptor."""
    SHARD = 3
    """Give your share of a store."""


class DescriptorServer:
    """Serves this rank's descriptors over a Unix socket, and requests those of other ranks."""

    def __init__(self, rank: int, size: int, secret: bytes, timeout: float) -> None:
        self.offered: dict[int, int] = {}
        """The descriptors that `DescriptorService.SHARD` gives, by number."""
        self.services: dict[DescriptorService, Callable[[int, int], int | None]] = {
            DescriptorService.SHARD: lambda peer, number: os.dup(self.offered[number])
        }
        """Each takes ``(peer, number)``, and returns None or a descriptor for us to close."""
        self._rank = rank
        self._secret = secret
        self._timeout = timeout
        self._connections: dict[int, socket.socket] = {}
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        listener = unix.listen(self._socket_name(rank))
        self._endpoint = Endpoint(listener, size, secret, timeout, serve=self._serve)

    @contextlib.contextmanager
    def request(self, peer: int, service: DescriptorService, number: int = 0) -> Iterator[int]:
        """Yield a peer's descriptor, or -1 for none, and close it afterwards.

        Raises `ConnectionError` if the peer is gone.
        """
        with self._locks[peer]:
            descriptors = self._call(peer, _REQUEST.pack(service, number))
        try:
            yield descriptors[0] if descriptors else -1
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def close(self) -> None:
        self.services.clear()
        for connection in list(self._connections.values()):
            connection.close()
        self._endpoint.close()

    def _socket_name(self, rank: int) -> str:
        return unix.socket_name(self._secret, "descriptors", rank)

    def _call(self, peer: int, request: bytes) -> list[int]:
        with contextlib.suppress(ConnectionError, TimeoutError):
            if peer not in self._connections:
                self._connections[peer] = open_connection(
                    self._socket_name(peer), self._secret, None, self._timeout, self._rank
                )
            connection = self._connections[peer]
            connection.settimeout(self._timeout)
            connection.sendall(request, socket.MSG_NOSIGNAL)
            reply, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            if reply:
                return descriptors
        if broken := self._connections.pop(peer, None):
            broken.close()
        raise ConnectionError(f"rank {peer} does not answer")

    def _serve(self, peer: int, connection: socket.socket) -> None:
        while request := connection.recv(_REQUEST.size, socket.MSG_WAITALL):
            code, number = _REQUEST.unpack(request)
            service = self.services.get(code)
            if service is None:
                return
            descriptor = service(peer, number)
            if descriptor is None:
                connection.sendall(b"-", socket.MSG_NOSIGNAL)
                continue
            try:
                socket.send_fds(connection, [b"+"], [descriptor])
            finally:
                os.close(descriptor)
