"""One buffer for each allocation that results lie in, however many views of it there are."""

import threading
import weakref
from collections import deque
from collections.abc import Container

from sortedcontainers import SortedDict

from spanmem.cluster.worker.results.array_layout import ArrayRegion
from spanmem.device import arrays
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.runtime.runtime import Runtime


class AllocationIndex:
    """Finds buffers by address, so that it sees through DLPack too. Never waits or spills."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.Lock()
        self._by_start: dict[Tier, SortedDict] = {
            tier: SortedDict() for tier in runtime.memory.pools
        }
        self._freed: deque[tuple[Tier, int]] = deque()

    def adopt(self, region: ArrayRegion, unchanged: Container[Buffer]) -> tuple[Buffer, Pin[Block]]:
        """The buffer that a region lies in, held.

        A task may write into its input and return that. So a buffer that exists already loses its
        lower copies, unless it is known to be ``unchanged``.
        """
        tier = Tier.DEVICE if region.layout.on_device else Tier.HOST
        with self._lock:
            found = self._find(tier, region, unchanged)
            if not found:
                found = self.wrap(tier, region.start, region.nbytes, region.owner)
                self._enter(*found)
        buffer, hold = found
        if (gpu := self.runtime.gpu) and tier is Tier.DEVICE and buffer not in unchanged:
            hold.copy.ready = gpu.record(gpu.default_stream)
        return found

    def enter(self, buffer: Buffer, hold: Pin[Block]) -> None:
        """Note where a buffer lies now, before arrays are built on it."""
        with self._lock:
            self._enter(buffer, hold)

    def wrap(
        self, tier: Tier, address: int, nbytes: int, owner: object
    ) -> tuple[Buffer, Pin[Block]]:
        """A new buffer over memory that is taken already, and so counts even with no room."""
        pool = self.runtime.memory.pools[tier]
        charge = 0 if pool.owns(address) else nbytes
        hold = Pin(pool.borrowed(address, nbytes, owner, charge), tier)
        return self.runtime.memory.make_spillable(tier, hold.copy), hold

    def wrap_bytes(self, data: arrays.Array) -> Buffer:
        """The same for a contiguous array that is whole already."""
        tier = Tier.DEVICE if arrays.on_device(data) else Tier.HOST
        return self.wrap(tier, arrays.address_of(data), data.nbytes, data)[0]

    # The rest runs under the lock.

    def _enter(self, buffer: Buffer, hold: Pin[Block]) -> None:
        while self._freed:
            tier, start = self._freed.popleft()
            if (entry := self._by_start[tier].get(start)) and entry[0]() is None:
                del self._by_start[tier][start]
        assert hold.tier is not None
        freed, place = self._freed, (hold.tier, hold.copy.address)
        block = weakref.ref(hold.copy, lambda _: freed.append(place))
        self._by_start[hold.tier][hold.copy.address] = (block, weakref.ref(buffer))

    def _find(
        self, tier: Tier, region: ArrayRegion, unchanged: Container[Buffer]
    ) -> tuple[Buffer, Pin[Block]] | None:
        entries = self._by_start[tier]
        while index := entries.bisect_right(region.start):
            start, references = entries.peekitem(index - 1)
            block, buffer = (reference() for reference in references)
            if block and buffer:
                inside = region.start + region.nbytes <= start + block.nbytes
                # Spilling moves a buffer to an aligned address, which must not misalign a view.
                if not inside or (start % 16 and start != region.start):
                    return None
                rewritten = buffer not in unchanged
                if hold := self.runtime.memory.pin_block(buffer, tier, block, rewritten=rewritten):
                    return buffer, hold
            del entries[start]
        return None
