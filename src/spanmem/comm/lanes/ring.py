"""The lane through shared memory, for payloads in any tier, on one host."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Collection

import numpy as np

from spanmem.comm.lanes.protocol import MAX_SENDS, PinnedSource, staging_buffer_bytes
from spanmem.comm.transports.descriptors import DescriptorServer, DescriptorService
from spanmem.comm.transports.protocol import TransferChannel
from spanmem.device import arrays
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent
from spanmem.memory.reservation import Reservation
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime

_SLOTS_PER_TRANSFER = 2  # one is filled while the other is read
_SLOT_COUNT = MAX_SENDS * _SLOTS_PER_TRANSFER


class RingLane:
    """The sender stages a buffer, a slot at a time, in its own ring of shared memory.

    It fills a slot and sends its offset. The receiver reads the slot through a descriptor, and
    acknowledges it. Receivers never map a ring, so a rank's resident memory does not grow with the
    number of ranks. The ring has a fixed size that counts against the host budget. It has no name,
    and ends with its process.
    """

    name = "ring"

    def __init__(
        self, runtime: Runtime, descriptors: DescriptorServer, peers: Collection[int]
    ) -> None:
        self._runtime = runtime
        self._descriptors = descriptors
        self._peers = set(peers)

        host_budget = runtime.memory.pools[Tier.HOST].budget
        self._slot_bytes = staging_buffer_bytes(host_budget, _SLOT_COUNT)
        ring_bytes = _SLOT_COUNT * self._slot_bytes
        self._reservation = Reservation(runtime.memory, Tier.HOST, ring_bytes)
        self._file = os.memfd_create("spanmem-ring")
        os.ftruncate(self._file, ring_bytes)
        self._ring = np.frombuffer(mmap.mmap(self._file, ring_bytes), np.uint8)
        self._free_slots = deque(range(0, ring_bytes, self._slot_bytes))
        """Their offsets in the ring."""

        self._peer_files: dict[int, int] = {}
        self._lock = threading.Lock()
        descriptors.services[DescriptorService.RING] = lambda peer, number: os.dup(self._file)

    def reaches(self, peer: int) -> bool:
        return peer in self._peers

    def carries(self, source: PinnedSource, target_tier: Tier | None) -> bool:
        return True

    def send(
        self, channel: TransferChannel, source: PinnedSource, target_tier: Tier | None
    ) -> bool:
        slots = [self._free_slots.pop() for _ in range(_SLOTS_PER_TRANSFER)]
        nbytes = source.copy.nbytes
        unacknowledged = 0
        try:
            for index, offset in enumerate(range(0, nbytes, self._slot_bytes)):
                if unacknowledged == len(slots):
                    channel.receive()
                    unacknowledged -= 1
                slot = slots[index % len(slots)]
                length = min(self._slot_bytes, nbytes - offset)
                staged = self._ring[slot : slot + length]
                buffer_access.read_into(self._runtime, source, offset, staged)
                channel.send((slot, length))
                unacknowledged += 1
            for _ in range(unacknowledged):
                channel.receive()
        finally:
            self._free_slots.extend(slots)
        return True

    def receive(
        self, channel: TransferChannel, target: MemoryBlock | Extent, target_tier: Tier | None
    ) -> bool:
        ring = self._file_of(channel.peer)
        gpu = self._runtime.gpu
        offset = 0
        while offset < target.nbytes:
            slot, length = channel.receive()
            if isinstance(target, Extent):
                target.append(memoryview(os.pread(ring, length, slot)))
            elif gpu and target_tier is Tier.DEVICE:
                on_host = np.frombuffer(os.pread(ring, length, slot), np.uint8)
                stream = gpu.default_stream
                gpu.copy(target.address + offset, arrays.address_of(on_host), length, stream)
                stream.synchronize()
            else:
                os.preadv(ring, [arrays.view(target.address + offset, length).data], slot)
            channel.send(None)
            offset += length
        return True

    def close(self) -> None:
        self._descriptors.services.pop(DescriptorService.RING, None)
        for descriptor in (self._file, *self._peer_files.values()):
            os.close(descriptor)
        del self._ring
        self._reservation.close()

    def _file_of(self, peer: int) -> int:
        """Return a descriptor for a peer's ring."""
        with self._lock:
            if peer not in self._peer_files:
                with self._descriptors.request(peer, DescriptorService.RING) as descriptor:
                    self._peer_files[peer] = os.dup(descriptor)
            return self._peer_files[peer]
