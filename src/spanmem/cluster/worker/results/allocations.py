"""Keeps one spillable buffer for each allocation, however many results have views of it."""

import threading
import weakref
from collections import deque
from collections.abc import Container

from sortedcontainers import SortedDict

from spanmem.cluster.worker.results.array_layout import ArrayRegion
from spanmem.device import arrays
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.runtime.runtime import Runtime


class AllocationIndex:
    """Maps addresses to the buffers that contain them. No method waits for memory, or spills.

    Going by address, it also recognises memory that went through DLPack to another library.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.Lock()
        self._by_start: dict[Tier, SortedDict] = {
            tier: SortedDict() for tier in runtime.memory.pools
        }
        """For each start address, weak references to the block there and to its buffer."""
        self._freed: deque[tuple[Tier, int]] = deque()
        """The tier and address of each freed block. The collector adds them, with no lock."""

    def adopt(
        self, region: ArrayRegion, unchanged: Container[Buffer]
    ) -> tuple[Buffer, Pin[MemoryBlock]]:
        """Return the buffer that a region lies in, and a pin on it. A new buffer copies nothing.

        A task may write into its input and return that. So a buffer that exists already loses its
        lower copies, unless it is known to be ``unchanged``.
        """
        tier = Tier.DEVICE if region.layout.on_device else Tier.HOST
        with self._lock:
            found = self._find(tier, region, unchanged)
            if not found:
                found = self.wrap(tier, region.start, region.nbytes, region.owner)
                self._register(*found)
        buffer, pin = found
        gpu = self.runtime.gpu
        if gpu and tier is Tier.DEVICE and buffer not in unchanged:
            pin.copy.ready = gpu.record(gpu.default_stream)
        return found

    def register(self, buffer: Buffer, pin: Pin[MemoryBlock]) -> None:
        """Record where a buffer lies now, before arrays are built on it."""
        with self._lock:
            self._register(buffer, pin)

    def wrap(
        self, tier: Tier, address: int, nbytes: int, owner: object
    ) -> tuple[Buffer, Pin[MemoryBlock]]:
        """Return a new pinned buffer over memory that exists, and so counts even over budget."""
        pool = self.runtime.memory.pools[tier]
        charge = 0 if pool.owns(address) else nbytes
        pin = Pin(pool.borrowed_block(address, nbytes, owner, charge), tier)
        return self.runtime.memory.make_spillable(tier, pin.copy), pin

    def wrap_bytes(self, data: arrays.Array) -> Buffer:
        """Return a new buffer over a contiguous array, to which nothing is still being written."""
        tier = Tier.DEVICE if arrays.on_device(data) else Tier.HOST
        buffer, _ = self.wrap(tier, arrays.address_of(data), data.nbytes, data)
        return buffer

    # The rest runs under the lock.

    def _register(self, buffer: Buffer, pin: Pin[MemoryBlock]) -> None:
        while self._freed:
            tier, start = self._freed.popleft()
            block_reference, _ = self._by_start[tier].get(start, (None, None))
            if block_reference and block_reference() is None:  # else a new block has the address
                del self._by_start[tier][start]
        assert pin.tier is not None
        freed = self._freed
        place = pin.tier, pin.copy.address
        block = weakref.ref(pin.copy, lambda _: freed.append(place))
        self._by_start[pin.tier][pin.copy.address] = (block, weakref.ref(buffer))

    def _find(
        self, tier: Tier, region: ArrayRegion, unchanged: Container[Buffer]
    ) -> tuple[Buffer, Pin[MemoryBlock]] | None:
        """Pin the known buffer that contains the region, if there is one."""
        entries = self._by_start[tier]
        while index := entries.bisect_right(region.start):
            start, (block_reference, buffer_reference) = entries.peekitem(index - 1)
            block, buffer = block_reference(), buffer_reference()
            if block and buffer:
                inside = region.start + region.nbytes <= start + block.nbytes
                # Spilling moves a buffer to an aligned address, which must not misalign a view.
                if not inside or (start % 16 and start != region.start):
                    return None
                rewritten = buffer not in unchanged
                if pin := self.runtime.memory.pin_block(buffer, tier, block, rewritten=rewritten):
                    return buffer, pin
            del entries[start]  # its block was freed, or its buffer has moved on
        return None
