"""Moves payloads between ranks by a rendezvous protocol, so that no receiver runs out of memory.

1. The sender *offers* a payload, which stays spillable.
2. The receiver allocates room for it, and only then *grants* it.
3. The sender pins each buffer where it lies, and sends it on the first lane that can carry it.

So a granted transfer needs nothing more from either budget or from users' code, and always ends.

A caller's own array never spills, so its offer says where it lies. A receiver that can reach that
memory pulls it at once, and answers *pulled* in place of a grant.
"""

import itertools
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.lanes.protocol import MAX_RECEIVES, MAX_SENDS, Lane, PinnedSource
from spanmem.comm.lanes.pull import PullLane
from spanmem.comm.transfers.channel import ControlTransferChannel
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Tier, UnmanagedBuffer
from spanmem.memory.packed import PackedBuffers
from spanmem.memory.pools.disk import Extent
from spanmem.runtime.runtime import Runtime
from spanmem.threads import start_thread

_EXPLANATION_SECONDS = 2.0


class PayloadHandler(Protocol):
    def deliver(self, source: int, packed: PackedBuffers) -> None:
        """Take a payload. This is called on a receiving thread, in no particular order."""


@dataclass(frozen=True)
class _PendingSend:
    """A payload that has been offered, and that the receiver has yet to answer for."""

    peer: int
    packed: PackedBuffers
    epoch: int
    on_done: Callable[[], None]


class _Offer(NamedTuple):
    """The message that offers a payload. A dataclass would pickle more slowly."""

    epoch: int
    address: Hashable
    header: bytes
    codec: str
    sizes: list[tuple[Tier, int]]
    """For each buffer, the tier that it should be received into, and its bytes."""
    pull_from: tuple[str, Any] | None
    """If the one buffer can be pulled at once, the name of a lane and its location on that."""


class _ReceiveTarget(NamedTuple):
    """The memory or disk space that a receiver has allocated for one buffer."""

    tier: Tier
    destination: MemoryBlock | Extent

    @property
    def memory_tier(self) -> Tier | None:
        return self.tier if isinstance(self.destination, MemoryBlock) else None


_Tasks = queue.SimpleQueue[Callable[[], None] | None]


class TransferManager:
    """Sends and receives a rank's payloads, each on one of a few threads of its own.

    ``lanes`` go from fastest to slowest, and the last that reaches a peer carries anything. An
    error in a transfer fails the epoch in which it was sent.
    """

    def __init__(self, comm: Communicator, runtime: Runtime, lanes: list[Lane]) -> None:
        self._comm = comm
        self._runtime = runtime
        self._lanes = {lane.name: lane for lane in lanes}
        self._handlers = weakref.WeakValueDictionary[Hashable, PayloadHandler]()
        self._numbers = itertools.count()
        self._closed = False

        self._lock = threading.Lock()
        self._offered: dict[int, _PendingSend] = {}
        self._channels: dict[tuple[int, int, bool], ControlTransferChannel] = {}
        """Those of the transfers under way, by peer, number, and whether this end sends."""
        self._sent_bytes: Counter[tuple[int, str]] = Counter()
        self._disconnected: set[int] = set()

        # These are not a `ThreadPool`, because transfers must go on while the interpreter exits.
        self._sends = _Tasks()
        self._receives = _Tasks()
        self._workers: list[tuple[threading.Thread, _Tasks]] = []
        if lanes:
            self._start_workers("send", MAX_SENDS, self._sends)
            self._start_workers("receive", MAX_RECEIVES, self._receives)

        comm.handle("offer", self._on_offer)
        comm.handle("grant", self._on_grant)
        comm.handle("pulled", self._on_pulled)
        comm.handle("note", self._on_note)
        comm.handle("abort", self._on_abort)
        comm.on_loss.append(self._abort_all_with)

    def lane_to(self, peer: int) -> str:
        """Return the name of the fastest lane to a peer, for payloads in the compute tier."""
        tier = self._runtime.memory.compute_tier
        return next(
            lane.name
            for lane in self._lanes.values()
            if lane.reaches(peer) and (not isinstance(lane, PullLane) or lane.tier is tier)
        )

    def sent(self) -> dict[tuple[int, str], int]:
        """Return the bytes that have been sent so far, by peer and lane."""
        with self._lock:
            return dict(self._sent_bytes)

    def register(self, address: Hashable, handler: PayloadHandler) -> None:
        """Give a handler the payloads for an address, until it is unregistered or collected.

        Payloads for an address that has no handler are refused.
        """
        self._handlers[address] = handler

    def unregister(self, address: Hashable) -> None:
        self._handlers.pop(address, None)

    def send(
        self, peer: int, address: Hashable, packed: PackedBuffers, on_done: Callable[[], None]
    ) -> None:
        """Offer a payload, without blocking.

        ``on_done`` is called once it has been delivered, refused or lost.
        """
        number = next(self._numbers)
        epoch = self._comm.epoch
        pin = self._runtime.memory.pin_in_place
        # What is on the disk is received into host memory, so that it crosses no bus for nothing.
        sizes = [(pin(buffer).tier or Tier.HOST, buffer.nbytes) for buffer in packed.buffers]
        with self._lock:
            self._offered[number] = _PendingSend(peer, packed, epoch, on_done)
        offer = _Offer(
            epoch=epoch,
            address=address,
            header=packed.header,
            codec=packed.codec,
            sizes=sizes,
            pull_from=self._pull_location(peer, packed),
        )
        self._comm.post(peer, "offer", number, offer)
        if peer in self._disconnected:
            self._on_abort(peer, number, is_sender=True)

    def close(self) -> None:
        """Abort the transfers under way, wait for the threads to end, and close the lanes."""
        self._closed = True
        for peer in self._comm.peers:
            self._abort_all_with(peer)
        for _, tasks in self._workers:
            tasks.put(None)
        for thread, _ in self._workers:
            thread.join()
        for lane in self._lanes.values():
            lane.close()

    # Sending

    def _pull_location(self, peer: int, packed: PackedBuffers) -> tuple[str, Any] | None:
        if len(packed.buffers) != 1 or not isinstance(packed.buffers[0], UnmanagedBuffer):
            return None
        source = self._runtime.memory.pin_in_place(packed.buffers[0])
        block = source.copy
        assert isinstance(block, MemoryBlock)
        lane = next(self._usable_lanes(peer, source, source.tier))
        if isinstance(lane, PullLane) and (block.ready is None or block.ready.done):
            return lane.name, lane.locate(block)
        return None

    def _usable_lanes(
        self, peer: int, source: PinnedSource, target_tier: Tier | None
    ) -> Iterator[Lane]:
        lanes = self._lanes.values()
        return (lane for lane in lanes if lane.reaches(peer) and lane.carries(source, target_tier))

    def _on_pulled(self, peer: int, number: int, lane_name: str) -> None:
        with self._lock:
            pending = self._offered.pop(number, None)
        if pending:
            self._count_sent(peer, lane_name, pending.packed.nbytes)
            pending.on_done()

    def _on_grant(self, peer: int, number: int, target_tiers: list[Tier | None]) -> None:
        with self._lock:
            pending = self._offered.pop(number, None)
        if pending is None:
            return
        # `send_all` must not refer to the payload, so that each buffer is freed once it has gone.
        buffers = list(pending.packed.buffers)
        on_done = pending.on_done
        channel = ControlTransferChannel(self._comm, peer, number, is_sender=True)

        def send_all() -> None:
            try:
                for target_tier in target_tiers:
                    self._carry(channel, buffers.pop(0), target_tier)
            finally:
                on_done()

        self._submit(self._sends, channel, pending.epoch, send_all)

    def _carry(
        self, channel: ControlTransferChannel, buffer: Buffer, target_tier: Tier | None
    ) -> None:
        """Send one buffer, on the first lane that succeeds."""
        source = self._runtime.memory.pin_in_place(buffer)
        with self._runtime.recorder.phase("send"):
            for lane in self._usable_lanes(channel.peer, source, target_tier):
                channel.send(lane.name)
                if lane.send(channel, source, target_tier):
                    break
        self._count_sent(channel.peer, lane.name, buffer.nbytes)

    def _count_sent(self, peer: int, lane_name: str, nbytes: int) -> None:
        self._runtime.recorder.add_sent(lane_name, nbytes)
        with self._lock:
            self._sent_bytes[peer, lane_name] += nbytes

    # Receiving

    def _on_offer(self, peer: int, number: int, offer: _Offer) -> None:
        channel = ControlTransferChannel(self._comm, peer, number, is_sender=False)
        self._submit(self._receives, channel, offer.epoch, partial(self._receive, channel, offer))

    def _receive(self, channel: ControlTransferChannel, offer: _Offer) -> None:
        if offer.address not in self._handlers:
            channel.abort()
            return
        # Targets are popped once filled, or they would keep the memory of buffers that spill.
        targets = [self._allocate(tier, nbytes) for tier, nbytes in offer.sizes]
        pulled_on = self._try_pull(channel, offer.pull_from, targets[0]) if offer.pull_from else ""
        buffers: tuple[Buffer, ...]
        if pulled_on:
            buffers = (self._runtime.memory.make_spillable(*targets.pop()),)
        else:
            tiers = [target.memory_tier for target in targets]
            self._comm.post(channel.peer, "grant", channel.number, tiers)
            buffers = tuple(self._fill(channel, targets.pop(0)) for _ in offer.sizes)

        packed = PackedBuffers(offer.header, buffers, offer.codec)
        self._runtime.recorder.add("received_bytes", packed.nbytes)
        handler = self._handlers.get(offer.address)
        if handler is not None:
            handler.deliver(channel.peer, packed)
        if pulled_on:
            self._comm.post(channel.peer, "pulled", channel.number, pulled_on)

    def _allocate(self, tier: Tier, nbytes: int) -> _ReceiveTarget:
        preferred = tier if self._runtime.gpu else Tier.HOST
        return _ReceiveTarget(*self._runtime.memory.allocate_anywhere(preferred, nbytes))

    def _try_pull(
        self, channel: ControlTransferChannel, pull_from: tuple[str, Any], target: _ReceiveTarget
    ) -> str:
        """Return the name of the lane on which the target was filled, or "" if it was not."""
        lane_name, location = pull_from
        lane = self._lanes[lane_name]
        assert isinstance(lane, PullLane)
        with self._runtime.recorder.phase("receive"):
            if not isinstance(target.destination, MemoryBlock) or target.tier is not lane.tier:
                return ""
            return lane_name if lane.pull(channel, location, target.destination) else ""

    def _fill(self, channel: ControlTransferChannel, target: _ReceiveTarget) -> Buffer:
        """Receive one buffer, on each lane that the sender names until one succeeds."""
        with self._runtime.recorder.phase("receive"):
            is_filled = False
            while not is_filled:
                lane = self._lanes[channel.receive()]
                is_filled = lane.receive(channel, target.destination, target.memory_tier)
        return self._runtime.memory.make_spillable(target.tier, target.destination)

    # Both ends

    def _start_workers(self, name: str, count: int, tasks: _Tasks) -> None:
        for index in range(count):
            thread = start_thread(f"{name}-{index}", _run_tasks, self._runtime, tasks)
            self._workers.append((thread, tasks))

    def _submit(
        self, tasks: _Tasks, channel: ControlTransferChannel, epoch: int, work: Callable[[], None]
    ) -> None:
        """Queue this end's part of a transfer. If that fails, the other end is told."""
        key = channel.peer, channel.number, channel.is_sender

        def run() -> None:
            try:
                with self._runtime.memory.operations:
                    if not self._closed:
                        work()
            except ConnectionError as error:
                self._blame_peer_unless_explained(channel, epoch, error)
                channel.abort()
            except Exception as error:
                self._comm.fail(error, epoch)
                channel.abort()
            finally:
                with self._lock:
                    del self._channels[key]

        with self._lock:
            if channel.peer not in self._disconnected:
                self._channels[key] = channel
                tasks.put(run)

    def _blame_peer_unless_explained(
        self, channel: ControlTransferChannel, epoch: int, error: ConnectionError
    ) -> None:
        """Wait briefly to hear why a connection broke, and failing that count the peer as lost."""
        comm = self._comm

        def is_explained() -> bool:
            was_refused = channel.is_sender and channel.aborted
            return bool(comm.failure() or comm.epoch != epoch or was_refused)

        with comm.changed:
            comm.changed.wait_for(lambda: is_explained() or channel.aborted, _EXPLANATION_SECONDS)
        if not is_explained():
            comm.declare_lost(channel.peer, f"broke off a transfer ({error})")

    def _on_note(self, peer: int, number: int, is_sender: bool, note: object) -> None:
        if channel := self._channels.get((peer, number, is_sender)):
            channel.on_note(note)

    def _on_abort(self, peer: int, number: int, is_sender: bool) -> None:
        if channel := self._channels.get((peer, number, is_sender)):
            channel.on_abort()
        if is_sender:
            with self._lock:
                refused = self._offered.pop(number, None)
            if refused:
                refused.on_done()

    def _abort_all_with(self, peer: int) -> None:
        with self._lock:
            self._disconnected.add(peer)
            under_way = [channel for channel in self._channels.values() if channel.peer == peer]
            offered = [number for number, pending in self._offered.items() if pending.peer == peer]
        for channel in under_way:
            self._on_abort(peer, channel.number, channel.is_sender)
        for number in offered:
            self._on_abort(peer, number, is_sender=True)


def _run_tasks(runtime: Runtime, tasks: _Tasks) -> None:
    """Run tasks, which must not raise, until None comes."""
    runtime.activate()
    while task := tasks.get():
        task()
        del task  # with the memory that it refers to
