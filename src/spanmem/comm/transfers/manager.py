"""Moves `PackedBuffers` payloads between ranks, with flow control.

The sender *offers* a payload, which stays spillable. The receiver allocates, and only then *grants*
it. The sender holds each buffer where it lies and picks the first lane that can carry it. So a
granted transfer needs nothing more from either budget or from users' code, and always ends.

A buffer that never spills is *lent*: the offer says where it lies, to be pulled at once.
"""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.lanes.protocol import RECEIVERS, SENDERS, Lane, PinnedSource
from spanmem.comm.lanes.pull import PullLane
from spanmem.comm.threads import Threads
from spanmem.comm.transfers.channel import ControlTransferChannel
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Tier, UnmanagedBuffer
from spanmem.memory.packed import PackedBuffers
from spanmem.memory.pools.disk import Extent
from spanmem.runtime.runtime import Runtime

_EXPLANATION_SECONDS = 2.0


class PayloadHandler(Protocol):
    def deliver(self, source: int, packed: PackedBuffers) -> None:
        """Called on a courier's thread, in no particular order."""


@dataclass(frozen=True)
class _PendingSend:
    peer: int
    packed: PackedBuffers
    epoch: int
    on_done: Callable[[], None]


class _Offer(NamedTuple):
    """A ``loan`` is a lane's name, and a location on it. A dataclass would pickle more slowly."""

    epoch: int
    address: Hashable
    header: bytes
    codec: str
    sizes: list[tuple[Tier, int]]
    loan: tuple[str, Any] | None


def _goal(tier: Tier, room: Block | Extent) -> Tier | None:
    return tier if isinstance(room, Block) else None


class TransferManager:
    """``lanes`` go from fastest to slowest, and the last that reaches a peer carries anything.

    An error in a transfer fails the epoch in which it was sent.
    """

    def __init__(self, comm: Communicator, runtime: Runtime, lanes: list[Lane]) -> None:
        self._comm, self._runtime = comm, runtime
        self._lanes = {lane.name: lane for lane in lanes}
        self._addressees: weakref.WeakValueDictionary[Hashable, PayloadHandler]
        self._addressees = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._offered: dict[int, _PendingSend] = {}
        self._talks: dict[tuple[int, int, bool], ControlTransferChannel] = {}
        self._sent: Counter[tuple[int, str]] = Counter()
        self._gone: set[int] = set()
        self._closed = False
        self._senders = Threads(SENDERS * bool(lanes), "spanmem-send", runtime.activate)
        self._receivers = Threads(RECEIVERS * bool(lanes), "spanmem-receive", runtime.activate)
        comm.handle("offer", self._on_offer)
        comm.handle("grant", self._on_grant)
        comm.handle("taken", self._on_taken)
        comm.handle("note", self._on_note)
        comm.handle("over", self._on_over)
        comm.on_loss.append(self._on_loss)

    def lane_to(self, peer: int) -> str:
        """The name of the fastest, for payloads in the tier that is worked in."""
        reaching = (lane for lane in self._lanes.values() if lane.reaches(peer))
        tier = self._runtime.memory.compute_tier
        return next(x.name for x in reaching if not isinstance(x, PullLane) or x.tier is tier)

    def sent(self) -> dict[tuple[int, str], int]:
        """The bytes that have gone so far, by peer and lane."""
        with self._lock:
            return dict(self._sent)

    def listen(self, address: Hashable, addressee: PayloadHandler) -> None:
        """Until `forget`, or until it is collected. Payloads for no addressee are refused."""
        self._addressees[address] = addressee

    def forget(self, address: Hashable) -> None:
        self._addressees.pop(address, None)

    def send(
        self, peer: int, address: Hashable, packed: PackedBuffers, on_done: Callable[[], None]
    ) -> None:
        """Never blocks. ``on_done`` is called once the payload is delivered, refused or lost."""
        number, epoch = next(self._numbers), self._comm.epoch
        # What is spilled is received into host memory, so that it crosses no bus for nothing.
        tiers = [self._runtime.memory.pin_in_place(b).tier or Tier.HOST for b in packed.buffers]
        sizes = [(tier, b.nbytes) for tier, b in zip(tiers, packed.buffers, strict=True)]
        with self._lock:
            self._offered[number] = _PendingSend(peer, packed, epoch, on_done)
        offer = _Offer(epoch, address, packed.header, packed.codec, sizes, self._loan(peer, packed))
        self._comm.post(peer, "offer", number, offer)
        if peer in self._gone:
            self._on_over(peer, number, True)

    def close(self) -> None:
        self._closed = True
        for peer in self._comm.peers:
            self._on_loss(peer)
        self._senders.close()
        self._receivers.close()
        for lane in self._lanes.values():
            lane.close()

    def _converse(
        self, threads: Threads, talk: ControlTransferChannel, epoch: int, part: Callable[[], None]
    ) -> None:
        """Play our part in a transfer. If it fails, tell the other end."""

        def run() -> None:
            try:
                with self._runtime.memory.operations:
                    if not self._closed:
                        part()
            except ConnectionError as error:
                self._account_for(talk, epoch, error)
                talk.end()
            except Exception as error:
                self._comm.fail(error, epoch)
                talk.end()
            finally:
                with self._lock:
                    del self._talks[talk.key]

        with self._lock:
            if talk.peer not in self._gone:
                self._talks[talk.key] = talk
                threads.submit(run)

    def _account_for(
        self, talk: ControlTransferChannel, epoch: int, error: ConnectionError
    ) -> None:
        """A line can break before word comes of why. With no word, the path to the peer is cut."""
        comm = self._comm

        def is_explained() -> object:
            return comm.failure() or comm.epoch != epoch or (talk.sending and talk.over)

        with comm.changed:
            comm.changed.wait_for(lambda: is_explained() or talk.over, _EXPLANATION_SECONDS)
        if not is_explained():
            comm.declare_lost(talk.peer, f"broke off a transfer ({error})")

    def _loan(self, peer: int, packed: PackedBuffers) -> tuple[str, Any] | None:
        if len(packed.buffers) == 1 and isinstance(packed.buffers[0], UnmanagedBuffer):
            source = self._runtime.memory.pin_in_place(packed.buffers[0])
            lane, block = next(self._able(peer, source, source.tier)), source.copy
            assert isinstance(block, Block)
            if isinstance(lane, PullLane) and (block.ready is None or block.ready.done):
                return lane.name, lane.locate(block)
        return None

    def _able(self, peer: int, source: PinnedSource, goal: Tier | None) -> Iterator[Lane]:
        lanes = self._lanes.values()
        return (lane for lane in lanes if lane.reaches(peer) and lane.carries(source, goal))

    def _on_offer(self, peer: int, number: int, offer: _Offer) -> None:
        talk = ControlTransferChannel(self._comm, peer, number, sending=False)
        self._converse(self._receivers, talk, offer.epoch, partial(self._receive, talk, offer))

    def _receive(self, talk: ControlTransferChannel, offer: _Offer) -> None:
        if offer.address not in self._addressees:
            talk.end()
            return
        runtime, sizes = self._runtime, offer.sizes
        rooms = [
            runtime.memory.allocate_anywhere(t if runtime.gpu else Tier.HOST, n) for t, n in sizes
        ]
        if taken := offer.loan and self._take(talk, *offer.loan, *rooms[0]):
            buffers: tuple[Buffer, ...] = (runtime.memory.make_spillable(*rooms.pop()),)
        else:
            self._comm.post(talk.peer, "grant", talk.number, [_goal(*room) for room in rooms])
            buffers = tuple(self._fill(talk, *rooms.pop(0)) for _ in sizes)
        packed = PackedBuffers(offer.header, buffers, offer.codec)
        runtime.recorder.add("received_bytes", packed.nbytes)
        if (addressee := self._addressees.get(offer.address)) is not None:
            addressee.deliver(talk.peer, packed)
        if taken and offer.loan:
            self._comm.post(talk.peer, "taken", talk.number, offer.loan[0])

    def _take(
        self,
        talk: ControlTransferChannel,
        name: str,
        location: Any,
        tier: Tier,
        room: Block | Extent,
    ) -> bool:
        lane = self._lanes[name]
        assert isinstance(lane, PullLane)
        with self._runtime.recorder.phase("receive"):
            return isinstance(room, Block) and tier is lane.tier and lane.take(talk, location, room)

    def _on_taken(self, peer: int, number: int, lane: str) -> None:
        with self._lock:
            shipment = self._offered.pop(number, None)
        if shipment:
            self._count_sent(peer, lane, shipment.packed.nbytes)
            shipment.on_done()

    def _fill(self, talk: ControlTransferChannel, tier: Tier, room: Block | Extent) -> Buffer:
        with self._runtime.recorder.phase("receive"):
            while not self._lanes[talk.hear()].receive(talk, room, _goal(tier, room)):
                pass
        return self._runtime.memory.make_spillable(tier, room)

    def _on_grant(self, peer: int, number: int, goals: list[Tier | None]) -> None:
        with self._lock:
            shipment = self._offered.pop(number, None)
        if shipment is None:
            return
        buffers, on_done = list(shipment.packed.buffers), shipment.on_done

        def send() -> None:
            try:
                for goal in goals:  # each buffer is freed as soon as it has gone
                    self._carry(talk, buffers.pop(0), goal)
            finally:
                on_done()

        talk = ControlTransferChannel(self._comm, peer, number, sending=True)
        self._converse(self._senders, talk, shipment.epoch, send)

    def _carry(self, talk: ControlTransferChannel, buffer: Buffer, goal: Tier | None) -> None:
        source = self._runtime.memory.pin_in_place(buffer)
        with self._runtime.recorder.phase("send"):
            for lane in self._able(talk.peer, source, goal):
                talk.say(lane.name)
                if lane.send(talk, source, goal):
                    break
        self._count_sent(talk.peer, lane.name, buffer.nbytes)

    def _count_sent(self, peer: int, lane: str, nbytes: int) -> None:
        self._runtime.recorder.add_sent(lane, nbytes)
        with self._lock:
            self._sent[peer, lane] += nbytes

    def _on_note(self, peer: int, number: int, sending: bool, note: object) -> None:
        if talk := self._talks.get((peer, number, sending)):
            talk.notes.put(note)

    def _on_over(self, peer: int, number: int, sending: bool) -> None:
        if talk := self._talks.get((peer, number, sending)):
            talk.break_off()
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
