"""The device tier's memory from one of RMM's resources, in place of spanmem's own slabs."""

import contextlib
import itertools
from typing import Any

from spanmem.device.gpu import Gpu
from spanmem.memory.block import Block
from spanmem.memory.ledger import Ledger


class _Allocation:
    __slots__ = ("_nbytes", "_resource", "address")

    def __init__(self, resource: Any, nbytes: int) -> None:
        self._resource, self._nbytes = resource, nbytes
        self.address: int = resource.allocate(nbytes)

    def __del__(self) -> None:
        if hasattr(self, "address"):
            self._resource.deallocate(self.address, self._nbytes)


class RmmPool(Ledger):
    """Allocates from ``resource``. ``meter`` is a ``LimitingResourceAdaptor`` below that, which
    holds RMM's other users to the budget too. No other process can map this memory.
    """

    def __init__(self, budget: int, gpu: Gpu, resource: Any, meter: Any) -> None:
        super().__init__(budget, gpu)
        self._resource, self._meter = resource, meter

    @property
    def taken(self) -> int:
        return self.busy_bytes() + self.charged

    def busy_bytes(self) -> int:
        return int(self._meter.get_allocated_bytes())

    def owns(self, address: int) -> bool:
        """RMM cannot be asked, and counting its memory twice would halve the budget."""
        return True

    def try_allocate(self, nbytes: int) -> Block | None:
        while True:
            self.collect()
            if self.taken + nbytes <= self.budget:
                with contextlib.suppress(MemoryError):
                    allocation = _Allocation(self._resource, max(nbytes, 1))
                    self.peak = max(self.peak, self.taken)
                    return self.borrowed(allocation.address, nbytes, allocation, 0)
            if not self._await_fenced():
                return None

    def split(self, block: Block, cuts: list[int]) -> list[Block | None]:
        """The memory goes back to RMM with the last of the parts."""
        parts: list[Block | None] = []
        for start, end in itertools.pairwise(cuts):
            part = None
            if end > start:
                part = self.borrowed(block.address + start, end - start, block, 0)
                part.ready = block.ready
            parts.append(part)
        return parts
