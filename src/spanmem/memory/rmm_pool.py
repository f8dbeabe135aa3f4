"""Shares one budget with RMM: either our device tier draws on RMM, or RMM draws on the tier."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from spanmem.device.gpu import Gpu
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.accounting import TierAccounting


class _Allocation:
    __slots__ = ("_nbytes", "_resource", "address")

    def __init__(self, resource: Any, nbytes: int) -> None:
        self._resource, self._nbytes = resource, nbytes
        self.address: int = resource.allocate(nbytes)

    def __del__(self) -> None:
        if hasattr(self, "address"):
            self._resource.deallocate(self.address, self._nbytes)


class RmmPool(TierAccounting):
    """A device pool that allocates from an RMM ``resource``. No other process can map it.

    ``meter`` is a ``LimitingResourceAdaptor`` below that resource, which holds RMM's other users to
    the budget too.
    """

    def __init__(self, budget: int, gpu: Gpu, resource: Any, meter: Any) -> None:
        super().__init__(budget, gpu)
        self._resource, self._meter = resource, meter

    @property
    def used_bytes(self) -> int:
        return self.busy_bytes() + self.charged_bytes

    def busy_bytes(self) -> int:
        return int(self._meter.get_allocated_bytes())

    def owns(self, address: int) -> bool:
        """Return True, since RMM cannot be asked, and counting twice would halve the budget."""
        return True

    def try_allocate(self, nbytes: int) -> MemoryBlock | None:
        while True:
            self.collect()
            if self.used_bytes + nbytes <= self.budget:
                with contextlib.suppress(MemoryError):
                    allocation = _Allocation(self._resource, max(nbytes, 1))
                    self.peak = max(self.peak, self.used_bytes)
                    return self.borrowed_block(allocation.address, nbytes, allocation, 0)
            if not self._await_fenced():
                return None

    def split(self, block: MemoryBlock, cuts: list[int]) -> list[MemoryBlock | None]:
        """Split a block, whose memory goes back to RMM with the last of the parts."""
        parts: list[MemoryBlock | None] = []
        for start, end in itertools.pairwise(cuts):
            part = None
            if end > start:
                part = self.borrowed_block(block.address + start, end - start, block, 0)
                part.ready = block.ready
            parts.append(part)
        return parts


def resource_over(gpu: Gpu, allocate: Callable[[Tier, int], MemoryBlock]) -> Any:
    """Return an RMM resource whose allocations come from spanmem, and so cause spills."""
    import rmm

    runtime = gpu.cupy.cuda.runtime
    blocks: dict[int, MemoryBlock] = {}

    def take(nbytes: int, stream: Any) -> int:
        block = allocate(Tier.DEVICE, nbytes)
        if handle := _side_stream(stream):
            after = gpu.record(gpu.default_stream)
            runtime.streamWaitEvent(handle, after.ptr)
        blocks[block.address] = block
        return block.address

    def give_back(address: int, nbytes: int, stream: Any) -> None:
        # The event is recorded now, because the stream may be gone when the pool next looks.
        if (block := blocks.pop(address, None)) and (handle := _side_stream(stream)):
            event = block.record.fences[handle] = gpu.cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, handle)

    return rmm.mr.CallbackMemoryResource(take, give_back)


def _side_stream(stream: Any) -> int:
    """Return a stream's handle, or 0 for CUDA's default streams, which need no ordering."""
    handle: int = stream.__cuda_stream__()[1]
    return handle if handle > 2 else 0
