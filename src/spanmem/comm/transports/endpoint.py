"""The door by which a rank connects to others and admits them, on Unix sockets or TCP."""

import contextlib
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable

from spanmem.comm.transports import tcp, unix
from spanmem.comm.transports.authentication import challenge, receive_exactly

SocketAddress = str | tuple[str, int]
"""A Unix socket's name, or an address and a port."""

_HELLO = struct.Struct("<IQ")  # the caller's rank, and its number for this line
_MOST_STRANGERS = 128
_HANDSHAKE_SECONDS = 30.0
_TRIES = 5


def interrupt_socket(connection: socket.socket) -> None:
    """Wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own is not thread-safe


def open_connection(
    place: SocketAddress,
    secret: bytes,
    tls: tcp.Tls | None,
    timeout: float,
    rank: int,
    line: int = 0,
    watch: Callable[[socket.socket], object] = lambda connection: None,
) -> socket.socket:
    """A blocking connection that the `Endpoint` at ``place`` has admitted, or an `OSError`.

    ``watch`` gets each socket before this waits on it, so that another thread can `interrupt_socket`.
    """
    tries = _TRIES
    while True:
        connection = unix.dial(place) if isinstance(place, str) else tcp.new(place[0], tls, timeout)
        try:
            watch(connection)
            if not isinstance(place, str):
                connection.connect(place)
            challenge(connection, secret, timeout, listener=False)
            connection.sendall(_HELLO.pack(rank, line))
            receive_exactly(connection, 1, timeout)
            connection.settimeout(None)
            return connection
        except BaseException as error:
            connection.close()
            # A flood of strangers can push a rank out of the queue.
            if not (isinstance(error, ConnectionError | ssl.SSLEOFError) and (tries := tries - 1)):
                raise


class Endpoint:
    """Admits callers that know the secret and, on a Unix socket, are this user's.

    Strangers cost a thread each until they fail the challenge or time out, so the oldest is dropped
    when there are too many. An admitted connection waits for `accept`, or else is given to
    ``serve`` on a thread of its own.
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
        self._listener, self._secret, self._timeout = listener, secret, timeout
        self._tls, self._serve, self._size = tls, serve, size
        self._unproven: dict[socket.socket, None] = {}
        self._admitted: dict[tuple[int, int], socket.socket] = {}
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._listen, name="spanmem-listener", daemon=True).start()

    def accept(self, peer: int, line: int, patience: float) -> socket.socket:
        with self._changed:
            self._changed.wait_for(
                lambda: (peer, line) in self._admitted or self._closed, max(patience, 0)
            )
            if (peer, line) not in self._admitted:
                raise ConnectionError(f"rank {peer} did not call")
            return self._admitted.pop((peer, line))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for connection in (self._listener, *self._unproven):
                interrupt_socket(connection)
            while self._admitted:
                self._admitted.popitem()[1].close()
            self._changed.notify_all()
        self._listener.close()

    def _listen(self) -> None:
        while not self._closed:
            try:
                self._greet(self._listener.accept()[0])
            except (OSError, RuntimeError):
                time.sleep(0.01)  # a caller has hung up, or descriptors or threads ran out

    def _greet(self, connection: socket.socket) -> None:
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
                if len(self._unproven) >= _MOST_STRANGERS + self._size:
                    interrupt_socket(oldest := next(iter(self._unproven)))
                    del self._unproven[oldest]
                self._unproven[connection] = None
            threading.Thread(None, self._admit, "spanmem-peer", (connection,), daemon=True).start()
        except BaseException:
            connection.close()
            raise

    def _admit(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.enter_context(connection)
            peer, line = self._examine(connection)
            if self._serve:
                self._serve(peer, connection)
                return
            with self._changed:
                if not self._closed:
                    stack.pop_all()
                    self._admitted[peer, line] = connection
                    self._changed.notify_all()

    def _examine(self, connection: socket.socket) -> tuple[int, int]:
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
            challenge(connection, self._secret, _HANDSHAKE_SECONDS, listener=True)
            hello = receive_exactly(connection, _HELLO.size, _HANDSHAKE_SECONDS)
        finally:
            with self._changed:
                self._unproven.pop(connection, None)
        connection.sendall(b"+")
        connection.settimeout(None)
        return _HELLO.unpack(hello)
