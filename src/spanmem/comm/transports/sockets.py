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

from spanmem.comm.lanes.protocol import TransferChannel
from spanmem.comm.transports import tcp, unix
from spanmem.comm.transports.endpoint import (
    Endpoint,
    SocketAddress,
    interrupt_socket,
    open_connection,
)
from spanmem.comm.transports.multiplexer import SocketMultiplexer
from spanmem.comm.transports.protocol import DIED, MAX_MESSAGE_BYTES, OnLoss, OnMessage
from spanmem.config import Settings
from spanmem.errors import RankFailed

_CONTROL = 0  # the number of a pair's first line


@dataclass(frozen=True, slots=True)
class _ConnectionKey:
    """Names a payload's line. The end that writes to it has chosen the number."""

    peer: int
    number: int
    writing: bool


def raise_descriptor_limit(count: int) -> None:
    """The usual limit of 1,024 descriptors is less than a large job needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * count:
        wanted = soft + count
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


class SocketTransport:
    """Listens at ``address``, or with None on a Unix socket.

    A pair has one line for control messages. A payload has a line to itself, which is kept for the
    next, so that it goes straight from and to its memory in one call that holds no GIL.
    """

    most_piece_bytes = 1 << 30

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
        self._rank, self._secret, self._settings = rank, secret, settings
        self._tls = tls if address else None
        self.name = "tls" if self._tls else "tcp" if address else "unix"
        name = unix.socket_name(secret, "control", rank)
        listener = tcp.listen(address) if address else unix.listen(name)
        self.contact = listener.getsockname()[:2] if address else name
        self._endpoint = Endpoint(listener, size, secret, settings.heartbeat_timeout, self._tls)
        self._places: list[SocketAddress] = []
        self._board: SocketMultiplexer | None = None
        self._lock = threading.Lock()
        self._numbers = itertools.count(_CONTROL + 1)
        self._idle: dict[_ConnectionKey, socket.socket] = {}
        self._busy: dict[_ConnectionKey, socket.socket] = {}
        self._lost: set[int] = set()

    def connect(self, contacts: Sequence[Any]) -> None:
        self._places = [c if isinstance(c, str) else (c[0], c[1]) for c in contacts]
        patience = self._settings.startup_timeout
        deadline, lines = time.monotonic() + patience, {}
        with contextlib.ExitStack() as stack:
            for peer in reversed(range(self._rank)):
                try:
                    line = open_connection(
                        self._places[peer], self._secret, self._tls, patience, self._rank
                    )
                    lines[peer] = stack.enter_context(line)
                except OSError as error:
                    raise RankFailed(peer, self._unreachable(peer, error)) from None
            for peer in range(self._rank + 1, len(contacts)):
                try:
                    line = self._endpoint.accept(peer, _CONTROL, deadline - time.monotonic())
                except OSError:
                    raise RankFailed(peer, f"did not connect within {patience:g} s") from None
                lines[peer] = stack.enter_context(line)
            stack.pop_all()
        self._board = SocketMultiplexer(lines, self._settings.heartbeat_timeout, MAX_MESSAGE_BYTES)

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        def lose(peer: int, reason: str) -> None:
            on_loss(peer, reason)  # first, so that broken transfers are put down to it
            self._drop({peer})

        assert self._board is not None
        self._board.start(on_message, lose)

    def send(self, peer: int, message: bytes) -> None:
        assert self._board is not None
        self._board.send(peer, message)

    def write(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        with self._lock:
            key = next((key for key in self._idle if key.peer == talk.peer and key.writing), None)
            line = key and self._idle.pop(key)
        key = key or _ConnectionKey(talk.peer, next(self._numbers), writing=True)
        with self._using(key):
            line = self._watch(key, line) if line else self._call(key)
            talk.say(key.number)
            for piece in pieces:
                with _as_broken():
                    line.sendall(piece, _flag(line, socket.MSG_NOSIGNAL))
            talk.hear()

    def read(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        key = _ConnectionKey(talk.peer, talk.hear(), writing=False)
        with self._lock:
            line = self._idle.pop(key, None)
        line = line or self._endpoint.accept(key.peer, key.number, self._settings.heartbeat_timeout)
        with self._using(key):
            self._watch(key, line)
            for piece in pieces:
                with _as_broken():
                    _fill(line, piece)
        talk.say(None)

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._endpoint.close()
        self._drop(set(range(len(self._places))))

    def _call(self, key: _ConnectionKey) -> socket.socket:
        """Waits longer than heartbeats do, because they can tell who is at fault."""
        timeout, watch = 2 * self._settings.heartbeat_timeout, partial(self._watch, key)
        place = self._places[key.peer]
        with _as_broken():
            return open_connection(
                place, self._secret, self._tls, timeout, self._rank, key.number, watch
            )

    def _watch(self, key: _ConnectionKey, line: socket.socket) -> socket.socket:
        with self._lock:
            self._busy[key] = line
            if key.peer in self._lost:
                raise ConnectionError(f"rank {key.peer} is lost")
        return line

    def _unreachable(self, peer: int, error: OSError) -> str:
        if isinstance(place := self._places[peer], str):
            return DIED
        return (
            f"cannot be reached from rank {self._rank} at {place[0]}, port {place[1]} ({error}); "
            "check the firewall, the setting interface, and any TLS files"
        )

    @contextlib.contextmanager
    def _using(self, key: _ConnectionKey) -> Iterator[None]:
        """After an error the line is closed, which the other end notices."""
        whole = False
        try:
            yield
            whole = True
        finally:
            with self._lock:
                line = self._busy.pop(key, None)
                if line and whole and key.peer not in self._lost:
                    self._idle[key] = line
                elif line:
                    interrupt_socket(line)
                    line.close()

    def _drop(self, peers: set[int]) -> None:
        with self._lock:
            self._lost |= peers
            for key in [key for key in self._idle if key.peer in peers]:
                self._idle.pop(key).close()
            for key, line in self._busy.items():
                if key.peer in peers:
                    interrupt_socket(line)


def _flag(line: socket.socket, flag: int) -> int:
    return 0 if isinstance(line, ssl.SSLSocket) else flag


def _fill(line: socket.socket, piece: memoryview) -> None:
    flag = _flag(line, socket.MSG_WAITALL)
    while piece:
        if not (count := line.recv_into(piece, len(piece), flag)):
            raise ConnectionError("the line was closed")
        piece = piece[count:]


@contextlib.contextmanager
def _as_broken() -> Iterator[None]:
    """Tells a socket's errors from a disk's."""
    try:
        yield
    except OSError as error:
        raise ConnectionError(str(error)) from None
