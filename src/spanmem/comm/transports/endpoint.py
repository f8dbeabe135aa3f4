"""Opens and accepts authenticated connections between ranks, on Unix sockets or TCP."""

import contextlib
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable

from spanmem.comm.transports import tcp, unix
from spanmem.comm.transports.authentication import challenge, receive_exactly
from spanmem.threads import start_thread

SocketAddress = str | tuple[str, int]
"""A Unix socket's name, or an IP address and a port."""

_HELLO = struct.Struct("<IQ")  # the caller's rank, and its number for this connection
_MAX_UNAUTHENTICATED = 128
_HANDSHAKE_SECONDS = 30.0
_CONNECT_ATTEMPTS = 5


def interrupt_socket(connection: socket.socket) -> None:
    """Shut a socket down, which wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own is not thread-safe


def open_connection(
    address: SocketAddress,
    secret: bytes,
    tls: tcp.Tls | None,
    timeout: float,
    rank: int,
    number: int = 0,
    on_socket: Callable[[socket.socket], object] = lambda connection: None,
) -> socket.socket:
    """Return a blocking connection that the `Endpoint` at ``address`` has admitted.

    The other end accepts it by this caller's ``rank`` and ``number``. ``on_socket`` gets each
    socket before this waits on it, so that another thread can call `interrupt_socket`. Raises an
    `OSError`.
    """
    attempts_left = _CONNECT_ATTEMPTS
    while True:
        if isinstance(address, str):
            connection = unix.dial(address)
        else:
            connection = tcp.new_socket(address[0], tls, timeout)
        try:
            on_socket(connection)
            if not isinstance(address, str):
                connection.connect(address)
            challenge(connection, secret, timeout, listener=False)
            connection.sendall(_HELLO.pack(rank, number))
            receive_exactly(connection, 1, timeout)
            connection.settimeout(None)
            return connection
        except BaseException as error:
            connection.close()
            attempts_left -= 1
            # A flood of strangers can push a rank out of the listener's queue.
            was_dropped = isinstance(error, ConnectionError | ssl.SSLEOFError)
            if not (was_dropped and attempts_left):
                raise


class Endpoint:
    """A listener that admits callers who know the secret and, on a Unix socket, are this user's.

    Strangers cost a thread each until they fail the challenge or time out, so the oldest is dropped
    when there are too many. An admitted connection waits for `accept`, or else is given to
    ``serve(peer, connection)`` on a thread of its own. ``size`` is the number of ranks.
    """

    def __init__(
        self,
        listener: socket.socket,
        size: int,
        secret: bytes,
        timeout: float,
        tls: tcp.Tls | None = None,
        serve: Callable[[int, socket.socket], None] | None = None,
    ) -> None:
        self._listener = listener
        self._max_unauthenticated = _MAX_UNAUTHENTICATED + size
        self._secret = secret
        self._timeout = timeout
        self._tls = tls
        self._serve = serve

        self._changed = threading.Condition()
        self._unauthenticated: dict[socket.socket, None] = {}  # a set, oldest first
        self._admitted: dict[tuple[int, int], socket.socket] = {}
        self._closed = False
        start_thread("listener", self._listen)

    def accept(self, peer: int, number: int, timeout: float) -> socket.socket:
        """Wait for the connection that a peer opens under ``number``, and take it over."""
        key = peer, number
        with self._changed:
            self._changed.wait_for(lambda: key in self._admitted or self._closed, max(timeout, 0))
            if key not in self._admitted:
                raise ConnectionError(f"rank {peer} did not call")
            return self._admitted.pop(key)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for connection in (self._listener, *self._unauthenticated):
                interrupt_socket(connection)
            while self._admitted:
                _, connection = self._admitted.popitem()
                connection.close()
            self._changed.notify_all()
        self._listener.close()

    def _listen(self) -> None:
        while not self._closed:
            try:
                self._start_handshake(self._listener.accept()[0])
            except (OSError, RuntimeError):
                time.sleep(0.01)  # a caller has hung up, or descriptors or threads ran out

    def _start_handshake(self, connection: socket.socket) -> None:
        try:
            if connection.family != socket.AF_UNIX:
                tcp.tune(connection, self._timeout)
            elif not unix.is_same_user(connection):
                raise PermissionError("another user's process")
            if self._tls:
                connection = self._tls.listening.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
            with self._changed:
                if len(self._unauthenticated) >= self._max_unauthenticated:
                    oldest = next(iter(self._unauthenticated))
                    interrupt_socket(oldest)
                    del self._unauthenticated[oldest]
                self._unauthenticated[connection] = None
            start_thread("peer", self._admit, connection)
        except BaseException:
            connection.close()
            raise

    def _admit(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as closer, contextlib.suppress(OSError):
            closer.enter_context(connection)
            peer, number = self._authenticate(connection)
            if self._serve:
                self._serve(peer, connection)
                return
            with self._changed:
                if not self._closed:
                    closer.pop_all()
                    self._admitted[peer, number] = connection
                    self._changed.notify_all()

    def _authenticate(self, connection: socket.socket) -> tuple[int, int]:
        """Return the caller's rank and its number for the connection, or raise an `OSError`."""
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
            challenge(connection, self._secret, _HANDSHAKE_SECONDS, listener=True)
            hello = receive_exactly(connection, _HELLO.size, _HANDSHAKE_SECONDS)
        finally:
            with self._changed:
                self._unauthenticated.pop(connection, None)
        connection.sendall(b"+")
        connection.settimeout(None)
        return _HELLO.unpack(hello)
