"""The lane through shared memory, for payloads in any tier, on one host."""

import mmap
import os
import threading
from collections import deque
from collections.abc import Collection

import numpy as np

from spanmem.comm.lanes.protocol import SENDERS, PinnedSource, TransferChannel, cell_size
from spanmem.comm.transports.descriptors import DescriptorServer, DescriptorService
from spanmem.device import arrays
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent
from spanmem.memory.reservation import Reservation
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime

_CELLS_A_TRANSFER = 2  # one being filled while the other is read
_CELLS = SENDERS * _CELLS_A_TRANSFER


class RingLane:
    """Each rank has one ring, of a fixed size that counts against its host budget.

    The sender fills a cell and names it; the receiver reads it through a descriptor and says so.
    Receivers never map a ring, so a rank's resident memory does not grow with the number of ranks.
    The ring has no name, and ends with its process.
    """

    name = "ring"

    def __init__(
        self, runtime: Runtime, descriptors: DescriptorServer, peers: Collection[int]
    ) -> None:
        self._runtime, self._descriptors, self._peers = runtime, descriptors, set(peers)
        self._cell_bytes = cell_size(runtime.memory.pools[Tier.HOST].budget, _CELLS)
        nbytes = _CELLS * self._cell_bytes
        self._reservation = Reservation(runtime.memory, Tier.HOST, nbytes)
        self._file = os.memfd_create("spanmem-ring")
        os.ftruncate(self._file, nbytes)
        self._ring = np.frombuffer(mmap.mmap(self._file, nbytes), np.uint8)
        self._idle = deque(range(0, nbytes, self._cell_bytes))
        descriptors.services[DescriptorService.RING] = lambda peer, number: os.dup(self._file)
        self._rings: dict[int, int] = {}
        self._lock = threading.Lock()

    def reaches(self, peer: int) -> bool:
        return peer in self._peers

    def carries(self, source: PinnedSource, goal: Tier | None) -> bool:
        return True

    def send(self, talk: TransferChannel, source: PinnedSource, goal: Tier | None) -> bool:
        cells = [self._idle.pop() for _ in range(_CELLS_A_TRANSFER)]
        nbytes, unread = source.copy.nbytes, 0
        try:
            for turn, offset in enumerate(range(0, nbytes, self._cell_bytes)):
                if unread == len(cells):
                    talk.hear()
                    unread -= 1
                cell, length = cells[turn % len(cells)], min(self._cell_bytes, nbytes - offset)
                buffer_access.read_into(
                    self._runtime, source, offset, self._ring[cell : cell + length]
                )
                talk.say((cell, length))
                unread += 1
            for _ in range(unread):
                talk.hear()
        finally:
            self._idle.extend(cells)
        return True

    def receive(self, talk: TransferChannel, target: Block | Extent, goal: Tier | None) -> bool:
        ring, gpu, offset = self._ring_of(talk.peer), self._runtime.gpu, 0
        while offset < target.nbytes:
            cell, length = talk.hear()
            if isinstance(target, Extent):
                target.append(memoryview(os.pread(ring, length, cell)))
            elif gpu and goal is Tier.DEVICE:
                landing = np.frombuffer(os.pread(ring, length, cell), np.uint8)
                gpu.copy(
                    target.address + offset, arrays.address_of(landing), length, gpu.default_stream
                )
                gpu.default_stream.synchronize()
            else:
                os.preadv(ring, [arrays.view(target.address + offset, length).data], cell)
            talk.say(None)
            offset += length
        return True

    def _ring_of(self, peer: int) -> int:
        with self._lock:
            if peer not in self._rings:
                with self._descriptors.request(peer, DescriptorService.RING) as descriptor:
                    self._rings[peer] = os.dup(descriptor)
            return self._rings[peer]

    def close(self) -> None:
        self._descriptors.services.pop(DescriptorService.RING, None)
        for descriptor in (self._file, *self._rings.values()):
            os.close(descriptor)
        del self._ring
        self._reservation.close()
