"""Moves `Packed` payloads between ranks, with flow control.

The sender *offers* a payload, which stays spillable. The receiver allocates, and only then *grants*
it. The sender holds each buffer where it lies and picks the first lane that can carry it. So a
granted transfer needs nothing more from either budget or from users' code, and always ends.
"""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from spanmem.comm.communicator import Communicator
from spanmem.comm.lane import SENDERS, Lane
from spanmem.errors import RankFailed
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Tier
from spanmem.memory.disk import Extent
from spanmem.memory.manager import Manager
from spanmem.memory.packed import Packed

_RECEIVERS = 3
_OVER = object()


class Addressee(Protocol):
    def deliver(self, source: int, packed: Packed) -> None:
        """Called on a courier's thread, in no particular order."""


@dataclass(frozen=True)
class _Shipment:
    peer: int
    packed: Packed
    epoch: int
    on_done: Callable[[], None]


class _Talk:
    """A `Conversation`. The sender's number for the transfer names it at both ends."""

    def __init__(self, comm: Communicator, peer: int, number: int, sending: bool) -> None:
        self.peer, self.sending, self.key = peer, sending, (peer, number, sending)
        self.notes: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._comm = comm

    def say(self, note: object) -> None:
        self._comm.post(self.peer, "note", self.key[1], not self.sending, note)

    def end(self) -> None:
        self._comm.post(self.peer, "over", self.key[1], not self.sending)

    def hear(self) -> Any:
        if (note := self.notes.get()) is _OVER:
            raise ConnectionError(f"rank {self.peer} ended the transfer")
        return note


class Courier:
    """``lanes`` go from fastest to slowest, are alike on all ranks, and the last carries anything.

    An error in a transfer fails the epoch in which it was sent.
    """

    def __init__(self, comm: Communicator, memory: Manager, lanes: list[Lane]) -> None:
        self._comm, self._memory, self._lanes = comm, memory, lanes
        self._addressees: weakref.WeakValueDictionary[Hashable, Addressee]
        self._addressees = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._offered: dict[int, _Shipment] = {}
        self._talks: dict[tuple[int, int, bool], _Talk] = {}
        self._gone: set[int] = set()
        self._senders = ThreadPoolExecutor(SENDERS, "spanmem-send", memory.activate)
        self._receivers = ThreadPoolExecutor(_RECEIVERS, "spanmem-receive", memory.activate)
        comm.handle("offer", self._on_offer)
        comm.handle("grant", self._on_grant)
        comm.handle("note", self._on_note)
        comm.handle("over", self._on_over)
        comm.on_loss.append(self._on_loss)

    def listen(self, address: Hashable, addressee: Addressee) -> None:
        """Until `forget`, or until it is collected. Payloads for no addressee are refused."""
        self._addressees[address] = addressee

    def forget(self, address: Hashable) -> None:
        self._addressees.pop(address, None)

    def send(
        self, peer: int, address: Hashable, packed: Packed, on_done: Callable[[], None]
    ) -> None:
        """Never blocks. ``on_done`` is called once the payload is delivered, refused or lost."""
        number, epoch = next(self._numbers), self._comm.epoch
        # What is spilled is received into host memory, so that it crosses no bus for nothing.
        tiers = [self._memory.hold_in_place(b).tier or Tier.HOST for b in packed.buffers]
        sizes = [(tier, b.nbytes) for tier, b in zip(tiers, packed.buffers, strict=True)]
        with self._lock:
            self._offered[number] = _Shipment(peer, packed, epoch, on_done)
        self._comm.post(peer, "offer", number, epoch, address, packed.header, packed.codec, sizes)
        if peer in self._gone:
            self._on_over(peer, number, True)

    def close(self) -> None:
        for peer in self._comm.peers:
            self._on_loss(peer)
        self._senders.shutdown(cancel_futures=True)
        self._receivers.shutdown(cancel_futures=True)
        for lane in self._lanes:
            lane.close()

    def _converse(
        self, threads: ThreadPoolExecutor, talk: _Talk, epoch: int, part: Callable[[], None]
    ) -> None:
        """Play our part in a transfer. If it fails, tell the other end."""

        def run() -> None:
            try:
                with self._memory.working:
                    part()
            except Exception as error:
                if not isinstance(error, ConnectionError):
                    self._comm.fail(error, epoch)
                elif not (talk.sending or self._comm.failure()):
                    self._comm.fail(RankFailed(talk.peer, "broke off a transfer"), epoch)
                talk.end()
            finally:
                with self._lock:
                    del self._talks[talk.key]

        with self._lock:
            if talk.peer not in self._gone:
                self._talks[talk.key] = talk
                threads.submit(run)

    def _on_offer(
        self,
        peer: int,
        number: int,
        epoch: int,
        address: Hashable,
        header: bytes,
        codec: str,
        sizes: list[tuple[Tier, int]],
    ) -> None:
        def receive() -> None:
            if address not in self._addressees:
                talk.end()
                return
            memory = self._memory
            rooms = [memory.allocate_anywhere(t if memory.gpu else Tier.HOST, n) for t, n in sizes]
            self._comm.post(peer, "grant", number)
            buffers = tuple(self._fill(talk, *rooms.pop(0)) for _ in sizes)
            packed = Packed(header, buffers, codec)
            self._memory.recorder.add("received_bytes", packed.nbytes)
            if (addressee := self._addressees.get(address)) is not None:
                addressee.deliver(peer, packed)

        talk = _Talk(self._comm, peer, number, sending=False)
        self._converse(self._receivers, talk, epoch, receive)

    def _fill(self, talk: _Talk, tier: Tier, room: Block | Extent) -> Buffer:
        with self._memory.recorder.phase("receive"):
            while not self._lanes[talk.hear()].receive(talk, room, tier):
                pass
        return self._memory.publish(tier, room)

    def _on_grant(self, peer: int, number: int) -> None:
        with self._lock:
            shipment = self._offered.pop(number, None)
        if shipment is None:
            return
        buffers, on_done = list(shipment.packed.buffers), shipment.on_done

        def send() -> None:
            try:
                while buffers:  # each is freed as soon as it has gone
                    self._carry(talk, buffers.pop(0))
            finally:
                on_done()

        talk = _Talk(self._comm, peer, number, sending=True)
        self._converse(self._senders, talk, shipment.epoch, send)

    def _carry(self, talk: _Talk, buffer: Buffer) -> None:
        source = self._memory.hold_in_place(buffer)
        with self._memory.recorder.phase("send"):
            for index, lane in enumerate(self._lanes):
                if lane.carries(talk.peer, source.copy):
                    talk.say(index)
                    if lane.send(talk, source):
                        break
        self._memory.recorder.add("sent_bytes", buffer.nbytes)

    def _on_note(self, peer: int, number: int, sending: bool, note: object) -> None:
        if talk := self._talks.get((peer, number, sending)):
            talk.notes.put(note)

    def _on_over(self, peer: int, number: int, sending: bool) -> None:
        self._on_note(peer, number, sending, _OVER)
        with self._lock:
            refused = self._offered.pop(number, None) if sending else None
        if refused:
            refused.on_done()

    def _on_loss(self, peer: int) -> None:
        with self._lock:
            self._gone.add(peer)
            keys = [key for key in self._talks if key[0] == peer]
            keys += [(peer, n, True) for n, offer in self._offered.items() if offer.peer == peer]
        for key in keys:
            self._on_over(*key)
