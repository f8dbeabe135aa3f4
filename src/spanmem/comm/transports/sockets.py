"""The `Transport` on stream sockets: Unix ones within a host, and TCP or TLS between hosts."""

import contextlib
import itertools
import resource
import socket
import ssl
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from spanmem.comm.transports import tcp, unix
from spanmem.comm.transports.endpoint import (
    Endpoint,
    SocketAddress,
    interrupt_socket,
    open_connection,
)
from spanmem.comm.transports.multiplexer import SocketMultiplexer
from spanmem.comm.transports.protocol import (
    DIED,
    MAX_MESSAGE_BYTES,
    OnLoss,
    OnMessage,
    TransferChannel,
)
from spanmem.config import Settings
from spanmem.errors import RankFailed

_CONTROL = 0  # the number of a pair's connection for control messages


@dataclass(frozen=True, slots=True)
class _ConnectionKey:
    """Names a connection for payloads. The end that writes to it has chosen the number."""

    peer: int
    number: int
    writing: bool


def raise_descriptor_limit(count: int) -> None:
    """Make room for ``count`` more descriptors, since a large job needs over the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # a negative one is unlimited
    if 0 <= soft < 2 * count:
        wanted = soft + count if hard < 0 else min(soft + count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class SocketTransport:
    """A `Transport` that listens at the IP ``address``, or with None on a Unix socket.

    A pair of ranks has one connection for control messages. A payload has a connection to itself,
    so that it goes straight from and to its memory in one call that holds no GIL. That connection
    is kept for the next payload.
    """

    max_piece_bytes = 1 << 30

    def __init__(
        self,
        rank: int,
        size: int,
        secret: bytes,
        settings: Settings,
        address: str | None = None,
        tls: tcp.Tls | None = None,
    ) -> None:
        raise_descriptor_limit(10 * size)
        self._rank = rank
        self._secret = secret
        self._settings = settings
        self._tls = tls if address else None

        self.contact: SocketAddress
        if address:
            self.name = "tls" if tls else "tcp"
            listener = tcp.listen(address)
            self.contact = listener.getsockname()[:2]
        else:
            self.name = "unix"
            self.contact = unix.socket_name(secret, "control", rank)
            listener = unix.listen(self.contact)
        self._endpoint = Endpoint(listener, size, secret, settings.heartbeat_timeout, self._tls)
        self._addresses: list[SocketAddress] = []
        self._multiplexer: SocketMultiplexer | None = None

        self._lock = threading.Lock()
        self._numbers = itertools.count(_CONTROL + 1)
        self._idle: dict[_ConnectionKey, socket.socket] = {}
        self._busy: dict[_ConnectionKey, socket.socket] = {}
        self._lost: set[int] = set()

    def connect(self, contacts: Sequence[Any]) -> None:
        """Open a control connection to each lower rank, and accept one from each higher rank."""
        self._addresses = [each if isinstance(each, str) else tuple(each) for each in contacts]
        timeout = self._settings.startup_timeout
        deadline = time.monotonic() + timeout
        connections = {}
        with contextlib.ExitStack() as undo:
            for peer in reversed(range(self._rank)):
                connections[peer] = undo.enter_context(self._open_control_connection(peer))
            for peer in range(self._rank + 1, len(contacts)):
                try:
                    accepted = self._endpoint.accept(peer, _CONTROL, deadline - time.monotonic())
                except OSError:
                    raise RankFailed(peer, f"did not connect within {timeout:g} s") from None
                connections[peer] = undo.enter_context(accepted)
            undo.pop_all()
        self._multiplexer = SocketMultiplexer(
            connections, self._settings.heartbeat_timeout, MAX_MESSAGE_BYTES
        )

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        def lose(peer: int, reason: str) -> None:
            on_loss(peer, reason)  # first, so that broken transfers are put down to it
            self._disconnect({peer})

        assert self._multiplexer is not None
        self._multiplexer.start(on_message, lose)

    def send(self, peer: int, message: bytes) -> None:
        assert self._multiplexer is not None
        self._multiplexer.send(peer, message)

    def write(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        key, idle = self._reserve_for_writing(channel.peer)
        with self._using(key):
            connection = self._mark_busy(key, idle) if idle else self._open_payload_connection(key)
            channel.send(key.number)
            for piece in pieces:
                with _as_connection_error():
                    connection.sendall(piece, _unless_tls(connection, socket.MSG_NOSIGNAL))
            channel.receive()

    def read(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        key = _ConnectionKey(channel.peer, number=channel.receive(), writing=False)
        with self._lock:
            connection = self._idle.pop(key, None)
        if connection is None:
            timeout = self._settings.heartbeat_timeout
            connection = self._endpoint.accept(key.peer, key.number, timeout)
        with self._using(key):
            self._mark_busy(key, connection)
            for piece in pieces:
                with _as_connection_error():
                    _receive_into(connection, piece)
        channel.send(None)

    def close(self) -> None:
        if self._multiplexer:
            self._multiplexer.close()
        self._endpoint.close()
        self._disconnect(set(range(len(self._addresses))))

    def _open_control_connection(self, peer: int) -> socket.socket:
        address = self._addresses[peer]
        timeout = self._settings.startup_timeout
        try:
            return open_connection(address, self._secret, self._tls, timeout, self._rank, _CONTROL)
        except OSError as error:
            if isinstance(address, str):
                raise RankFailed(peer, DIED) from None
            host, port = address
            raise RankFailed(
                peer,
                f"cannot be reached from rank {self._rank} at {host}, port {port} ({error}); "
                "check the firewall, the setting interface, and any TLS files",
            ) from None

    def _open_payload_connection(self, key: _ConnectionKey) -> socket.socket:
        # This waits longer than heartbeats do, because they can tell who is at fault.
        timeout = 2 * self._settings.heartbeat_timeout
        with _as_connection_error():
            return open_connection(
                self._addresses[key.peer],
                self._secret,
                self._tls,
                timeout,
                self._rank,
                key.number,
                on_socket=partial(self._mark_busy, key),
            )

    def _reserve_for_writing(self, peer: int) -> tuple[_ConnectionKey, socket.socket | None]:
        """Take an idle connection to a peer, or else return the key for a new one, and None."""
        with self._lock:
            for key in self._idle:
                if key.peer == peer and key.writing:
                    return key, self._idle.pop(key)
        return _ConnectionKey(peer, next(self._numbers), writing=True), None

    def _mark_busy(self, key: _ConnectionKey, connection: socket.socket) -> socket.socket:
        """Record a connection as in use, so that the loss of its peer interrupts it."""
        with self._lock:
            self._busy[key] = connection
            if key.peer in self._lost:
                raise ConnectionError(f"rank {key.peer} is lost")
        return connection

    @contextlib.contextmanager
    def _using(self, key: _ConnectionKey) -> Iterator[None]:
        """Keep a connection for reuse afterwards, or on an error close it, which the peer sees."""
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            with self._lock:
                connection = self._busy.pop(key, None)
                if connection and succeeded and key.peer not in self._lost:
                    self._idle[key] = connection
                elif connection:
                    interrupt_socket(connection)
                    connection.close()

    def _disconnect(self, peers: set[int]) -> None:
        with self._lock:
            self._lost |= peers
            for key in list(self._idle):
                if key.peer in peers:
                    self._idle.pop(key).close()
            for key, connection in self._busy.items():
                if key.peer in peers:
                    interrupt_socket(connection)


def _unless_tls(connection: socket.socket, flag: int) -> int:
    """Return a flag for ``send`` or ``recv``, or 0 on a TLS socket, which takes none."""
    return 0 if isinstance(connection, ssl.SSLSocket) else flag


def _receive_into(connection: socket.socket, piece: memoryview) -> None:
    flag = _unless_tls(connection, socket.MSG_WAITALL)
    while piece:
        count = connection.recv_into(piece, len(piece), flag)
        if not count:
            raise ConnectionError("the connection was closed")
        piece = piece[count:]


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    """Turn a socket's errors into `ConnectionError`, so that they can be told from a disk's."""
    try:
        yield
    except OSError as error:
        raise ConnectionError(str(error)) from None
