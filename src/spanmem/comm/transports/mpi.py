"""The `Transport` on MPI, through mpi4py."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import (
    DIED,
    LINGER_SECONDS,
    MAX_MESSAGE_BYTES,
    OVERSIZED,
    OnLoss,
    OnMessage,
    TransferChannel,
    aborted_by,
)
from spanmem.threads import start_thread

_MESSAGE_TAG = 0  # an empty message is a heartbeat
_GOODBYE_TAG = 1
_TAG_COUNT = 1 << 15  # all that the standard promises
_MAX_PROBES_PER_POLL = 256
_SPIN_SECONDS = 0.002
_MAX_SLEEP_SECONDS = 0.001
_SLOWEST_BYTES_PER_SECOND = 1e8

abandoned: list[Any] = []
"""Requests that a failure left unfinished. MPI may still use their memory, and may never end."""


class _IncomingMessage(NamedTuple):
    request: Any
    tag: int
    data: bytearray


class MpiTransport:
    """A `Transport` on an MPI library that any thread may call.

    It takes over two communicators, one for ``control`` messages and one for ``payloads``.
    """

    name = "mpi"
    contact = None
    max_piece_bytes = 1 << 30  # counts are 32-bit before MPI 4

    def __init__(self, control: Any, payloads: Any, timeout: float) -> None:
        self._control = control
        self._payloads = payloads
        self._timeout = timeout
        self._heartbeats = HeartbeatMonitor((), timeout)
        self._thread: threading.Thread | None = None
        self._last_activity = time.monotonic()
        self._closing = False

        self._lock = threading.RLock()
        self._peers = set(range(control.size)) - {control.rank}
        self._sending: dict[int, deque[Any]] = {}
        self._receiving: dict[int, deque[_IncomingMessage]] = {}
        self._goodbye_sent: set[int] = set()
        self._goodbye_awaited = set(self._peers)  # these may yet have messages on the way
        self._is_freed = False

    def connect(self, contacts: Sequence[Any]) -> None:
        self._heartbeats = HeartbeatMonitor(self._peers, self._timeout)

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message = on_message
        self._on_loss = on_loss
        self._thread = start_thread("control", self._run)

    def send(self, peer: int, message: bytes) -> None:
        if not self._closing:
            self._send(peer, _MESSAGE_TAG, message)
            self._last_activity = time.monotonic()

    def write(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        for piece in pieces:
            self._transfer_piece(channel, self._payloads.Isend, piece)
        channel.receive()

    def read(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        for piece in pieces:
            self._transfer_piece(channel, self._payloads.Irecv, piece)
        channel.send(None)

    def close(self) -> None:
        self._closing = True
        if self._thread and self._thread.is_alive():
            self._thread.join()
        for peer in {*self._peers, *self._sending}:
            self._forget(peer)
        # If messages may still arrive, a later communicator could be handed them.
        if not (self._goodbye_awaited or abandoned or self._is_freed):
            self._is_freed = True
            self._control.Free()
            self._payloads.Free()

    def _transfer_piece(
        self, channel: TransferChannel, begin: Callable[..., Any], piece: memoryview
    ) -> None:
        try:
            request = begin(piece, channel.peer, channel.number % _TAG_COUNT)
            # Bytes move only while we call MPI, so sleep only once this has surely stalled.
            due = time.monotonic() + len(piece) / _SLOWEST_BYTES_PER_SECOND
            while not request.Test():
                if channel.aborted:
                    abandoned.append(request)
                    raise aborted_by(channel.peer)
                _back_off(idle_since=min(due, time.monotonic()))
        except MPI.Exception as error:
            raise ConnectionError(str(error)) from None

    def _send(self, peer: int, tag: int, message: bytes) -> None:
        # After an error, the peer's silence will show that it is lost.
        with self._lock, contextlib.suppress(MPI.Exception):
            if peer in self._peers:
                request = self._control.Isend(message, peer, tag)
                if peer in self._sending or not request.Test():
                    self._sending.setdefault(peer, deque()).append(request)

    def _run(self) -> None:
        while not self._closing or self._peers & self._sending.keys():
            self._poll()
            self._heartbeats.beat(self._ping, self._lose)
        for peer in list(self._peers):
            self._say_goodbye(peer)
        deadline = time.monotonic() + LINGER_SECONDS
        while (self._peers or self._sending) and time.monotonic() < deadline:
            self._poll()

    def _ping(self, peer: int) -> None:
        if peer not in self._sending:
            self.send(peer, b"")

    def _poll(self) -> None:
        with contextlib.suppress(MPI.Exception):
            self._start_receives()
        self._reap_sends()
        for peer in list(self._receiving):
            self._deliver_received(peer)
        idle_since = self._last_activity
        if self._sending or self._receiving:
            idle_since = max(idle_since, time.monotonic() - _SPIN_SECONDS)
        _back_off(idle_since)

    def _start_receives(self) -> None:
        status = MPI.Status()
        for _ in range(_MAX_PROBES_PER_POLL):
            matched = self._control.Improbe(status=status)
            if not matched:
                return
            peer = status.Get_source()
            length = status.Get_count(MPI.BYTE)
            self._heartbeats.heard_from(peer)
            if not 0 <= length <= MAX_MESSAGE_BYTES:
                self._say_goodbye(peer)
                self._lose(peer, OVERSIZED)
                continue
            data = bytearray(length)
            message = _IncomingMessage(request=matched.Irecv(data), tag=status.Get_tag(), data=data)
            self._receiving.setdefault(peer, deque()).append(message)

    def _reap_sends(self) -> None:
        with self._lock:
            for peer, requests in list(self._sending.items()):
                while requests and _has_ended(requests[0]):
                    requests.popleft()
                if not requests:
                    del self._sending[peer]

    def _deliver_received(self, peer: int) -> None:
        messages = self._receiving[peer]
        try:
            while messages and messages[0].request.Test():
                message = messages.popleft()
                if message.tag == _GOODBYE_TAG:
                    self._on_goodbye(peer)
                elif message.data and peer in self._peers:
                    self._on_message(peer, bytes(message.data))
                    self._last_activity = time.monotonic()
        except MPI.Exception:
            self._lose(peer, DIED)
        if not messages:
            self._receiving.pop(peer, None)

    def _on_goodbye(self, peer: int) -> None:
        self._goodbye_awaited.discard(peer)
        with self._lock:  # so that no message follows our own goodbye
            if peer not in self._peers:
                return
            self._say_goodbye(peer)
            self._peers.discard(peer)
        self._heartbeats.forget(peer)
        self._on_loss(peer, DIED)

    def _say_goodbye(self, peer: int) -> None:
        if peer not in self._goodbye_sent:
            self._goodbye_sent.add(peer)
            self._send(peer, _GOODBYE_TAG, b"")

    def _lose(self, peer: int, reason: str) -> None:
        if peer in self._peers:
            self._forget(peer)
            self._on_loss(peer, reason)

    def _forget(self, peer: int) -> None:
        self._heartbeats.forget(peer)
        with self._lock:
            self._peers.discard(peer)
            sends = self._sending.pop(peer, ())
            abandoned.extend(request for request in sends if not _has_ended(request))
        messages = self._receiving.pop(peer, deque())
        abandoned.extend(message.request for message in messages)
        messages.clear()


def _back_off(idle_since: float) -> None:
    """Pause between polls: hardly at all just after activity, and then for ever longer.

    MPI has no wait that sleeps.
    """
    idle_seconds = time.monotonic() - idle_since
    if idle_seconds < _SPIN_SECONDS:
        os.sched_yield()
        time.sleep(0)
    else:
        time.sleep(min(idle_seconds / 100, _MAX_SLEEP_SECONDS))


def _has_ended(request: Any) -> bool:
    try:
        return bool(request.Test())
    except MPI.Exception:
        return True
