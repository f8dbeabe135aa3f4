"""The `Transport` on MPI, through mpi4py."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpi4py import MPI

from spanmem.comm.lanes.protocol import TransferChannel, ended_by
from spanmem.comm.transports.heartbeat import HeartbeatMonitor
from spanmem.comm.transports.protocol import (
    DIED,
    LINGER_SECONDS,
    MAX_MESSAGE_BYTES,
    OVERSIZED,
    OnLoss,
    OnMessage,
)

_MESSAGE, _GOODBYE = 0, 1  # tags; an empty message is a heartbeat
_TAGS = 1 << 15  # all that the standard promises
_EAGER_SECONDS = 0.002
_LONGEST_NAP_SECONDS = 0.001

abandoned: list[Any] = []
"""Requests that a failure left unfinished. MPI may still use their memory, and may never end."""


def _rest(idle_since: float) -> None:
    """MPI has no wait that sleeps. So poll: at once after activity, and then ever less often."""
    idle = time.monotonic() - idle_since
    if idle < _EAGER_SECONDS:
        os.sched_yield()
        time.sleep(0)
    else:
        time.sleep(min(idle / 100, _LONGEST_NAP_SECONDS))


class MpiTransport:
    """Takes two communicators of its own, on a library that any thread may call."""

    name = "mpi"
    contact = None
    most_piece_bytes = 1 << 30  # counts are 32-bit before MPI 4

    def __init__(self, control: Any, payloads: Any, timeout: float) -> None:
        self._control, self._payloads, self._timeout = control, payloads, timeout
        self._peers = set(range(control.size)) - {control.rank}
        self._sending: dict[int, deque[Any]] = {}
        self._receiving: dict[int, deque[tuple[Any, int, bytearray]]] = {}
        self._lock = threading.RLock()
        self._active_at = time.monotonic()
        self._closing = False
        self._unheard = set(self._peers)  # who may yet have messages on the way
        self._bidden: set[int] = set()
        self._pulse = HeartbeatMonitor((), timeout)
        self._thread = threading.Thread(target=self._run, name="spanmem-control", daemon=True)

    def connect(self, contacts: Sequence[Any]) -> None:
        self._pulse = HeartbeatMonitor(self._peers, self._timeout)

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        self._on_message, self._on_loss = on_message, on_loss
        self._thread.start()

    def send(self, peer: int, message: bytes) -> None:
        if not self._closing:
            self._send(peer, _MESSAGE, message)
            self._active_at = time.monotonic()

    def write(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        for piece in pieces:
            self._move(talk, self._payloads.Isend, piece)
        talk.hear()

    def read(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        for piece in pieces:
            self._move(talk, self._payloads.Irecv, piece)
        talk.say(None)

    def close(self) -> None:
        self._closing = True
        if self._thread.is_alive():
            self._thread.join()
        for peer in {*self._peers, *self._sending}:
            self._forget(peer)
        if not (self._unheard or abandoned):  # or a later communicator could be handed them
            self._unheard.add(self._control.rank)
            self._control.Free()
            self._payloads.Free()

    def _move(self, talk: TransferChannel, begin: Callable[..., Any], piece: memoryview) -> None:
        try:
            request, began = begin(piece, talk.peer, talk.number % _TAGS), time.monotonic()
            while not request.Test():
                if talk.over:
                    abandoned.append(request)
                    raise ended_by(talk.peer)
                # Bytes move only while we call, so nap only if this has surely stalled.
                _rest(min(began + len(piece) / 1e8, time.monotonic()))
        except MPI.Exception as error:
            raise ConnectionError(str(error)) from None

    def _send(self, peer: int, tag: int, message: bytes) -> None:
        with self._lock, contextlib.suppress(MPI.Exception):  # its silence will tell
            if peer in self._peers:
                request = self._control.Isend(message, peer, tag)
                if peer in self._sending or not request.Test():
                    self._sending.setdefault(peer, deque()).append(request)

    def _run(self) -> None:
        while not self._closing or self._peers & self._sending.keys():
            self._poll()
            self._pulse.beat(self._ping, self._lose)
        for peer in list(self._peers):
            self._bid_farewell(peer)
        deadline = time.monotonic() + LINGER_SECONDS
        while (self._peers or self._sending) and time.monotonic() < deadline:
            self._poll()

    def _ping(self, peer: int) -> None:
        if peer not in self._sending:
            self.send(peer, b"")

    def _poll(self) -> None:
        with contextlib.suppress(MPI.Exception):
            self._match()
        with self._lock:
            for peer, requests in list(self._sending.items()):
                while requests and _has_ended(requests[0]):
                    requests.popleft()
                if not requests:
                    del self._sending[peer]
        for peer in list(self._receiving):
            self._hand_over(peer)
        if self._sending or self._receiving:
            _rest(max(self._active_at, time.monotonic() - _EAGER_SECONDS))
        else:
            _rest(self._active_at)

    def _match(self) -> None:
        status = MPI.Status()
        for _ in range(256):
            if not (found := self._control.Improbe(status=status)):
                return
            peer, length = status.Get_source(), status.Get_count(MPI.BYTE)
            self._pulse.heard_from(peer)
            if not 0 <= length <= MAX_MESSAGE_BYTES:
                self._bid_farewell(peer)
                self._lose(peer, OVERSIZED)
                continue
            message = bytearray(length)
            arrival = found.Irecv(message), status.Get_tag(), message
            self._receiving.setdefault(peer, deque()).append(arrival)

    def _hand_over(self, peer: int) -> None:
        arrivals = self._receiving[peer]
        try:
            while arrivals and arrivals[0][0].Test():
                _, tag, message = arrivals.popleft()
                if tag == _GOODBYE:
                    self._part_with(peer)
                elif message and peer in self._peers:
                    self._on_message(peer, bytes(message))
                    self._active_at = time.monotonic()
        except MPI.Exception:
            self._lose(peer, DIED)
        if not arrivals:
            self._receiving.pop(peer, None)

    def _part_with(self, peer: int) -> None:
        self._unheard.discard(peer)
        with self._lock:  # so that no message follows ours
            if known := peer in self._peers:
                self._bid_farewell(peer)
                self._peers.discard(peer)
        if known:
            self._pulse.forget(peer)
            self._on_loss(peer, DIED)

    def _bid_farewell(self, peer: int) -> None:
        if peer not in self._bidden:
            self._bidden.add(peer)
            self._send(peer, _GOODBYE, b"")

    def _lose(self, peer: int, reason: str) -> None:
        if peer in self._peers:
            self._forget(peer)
            self._on_loss(peer, reason)

    def _forget(self, peer: int) -> None:
        self._pulse.forget(peer)
        with self._lock:
            self._peers.discard(peer)
            abandoned.extend(r for r in self._sending.pop(peer, ()) if not _has_ended(r))
        arrivals = self._receiving.pop(peer, deque())
        abandoned.extend(request for request, _, _ in arrivals)
        arrivals.clear()


def _has_ended(request: Any) -> bool:
    try:
        return bool(request.Test())
    except MPI.Exception:
        return True
