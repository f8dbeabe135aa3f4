"""spanmem's own allocator for a tier, under a hard budget.

A pool reserves far more addresses than its budget, and puts slabs of real memory behind those in
use. When the free bytes are scattered, it moves idle slabs to fresh addresses, so that only the
unused parts of busy slabs can stand between a request and the budget.
"""

import weakref
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from spanmem.device.gpu import Gpu
from spanmem.memory.block import ALIGNMENT, BlockRecord, MemoryBlock
from spanmem.memory.pools.accounting import TierAccounting
from spanmem.memory.pools.ranges import FreeRanges, round_up


class Slabs(Protocol):
    """Provides real memory for ``count`` slots of ``size`` bytes each, from address ``base``."""

    base: int
    size: int
    count: int

    def back(self, slot: int) -> bool:
        """Put memory behind a slot, usable after `wait`. Return False if there is none."""

    def wait(self, first: int, last: int) -> None:
        """Wait until the slots from ``first`` to ``last`` are usable."""

    def release(self, slot: int) -> None:
        """Give back whatever is behind a slot, even after a call that failed halfway."""

    def move(self, source: int, target: int) -> bool:
        """`release` and then `back`, more cheaply where that can be done."""


def plan_slabs(budget: int, smallest: int) -> tuple[int, int]:
    """Return the size of a slab, and the number of slots, for a budget."""
    size = min(max(1 << (budget // 64).bit_length() - 1, smallest), 64 << 20)
    return size, 4 * (budget // size)


class SlabPool(TierAccounting):
    """Allocates blocks from a range of addresses, whose slots it backs with slabs on demand."""

    def __init__(self, budget: int, slabs: Slabs, gpu: Gpu | None) -> None:
        super().__init__(budget, gpu)
        self.slabs = slabs
        self._free = FreeRanges()
        self._backed = np.zeros(slabs.count, bool)
        """Set before a slot gets memory, and cleared only after it has lost it."""
        self._backed_bytes = 0
        self._blocks_in_slot = np.zeros(slabs.count, np.int64)

    @property
    def used_bytes(self) -> int:
        return self._backed_bytes + self.charged_bytes

    def busy_bytes(self) -> int:
        return int(np.count_nonzero(self._blocks_in_slot)) * self.slabs.size

    def owns(self, address: int) -> bool:
        return 0 <= address - self.slabs.base < self.slabs.size * self.slabs.count

    def spans(self, address: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """Yield a range as (offset in it, length) parts that each lie in one slab."""
        done = 0
        while done < nbytes:
            room = self.slabs.size - (address + done - self.slabs.base) % self.slabs.size
            length = min(room, nbytes - done)
            yield done, length
            done += length

    def try_allocate(self, nbytes: int) -> MemoryBlock | None:
        size = round_up(max(nbytes, 1), ALIGNMENT)
        while True:
            with self._lock:
                self._begin_change()
                start = self._free.take(size)
                if start is None:
                    start = self._grow(size, may_move=not self._fenced)
                if start is not None:
                    first, last = self._use(start, size, +1)
                    block = MemoryBlock(nbytes, BlockRecord(self.slabs.base + start, size, {}))
                    self._outstanding[self._watch(block)] = block.record
                    self._torn = False
                    break
                self._torn = False
            if not self._await_fenced():
                return None
        try:
            self.slabs.wait(first, last)
        except Exception:
            del block
            with self._lock:
                self._begin_change()  # left unfinished, so that the unpinned slab is given back
            raise
        return block

    def split(self, block: MemoryBlock, cuts: list[int]) -> list[MemoryBlock | None]:
        whole = block.record
        assert whole.owner is None
        parts: list[MemoryBlock | None] = []
        for start, end in zip(cuts, [*cuts[1:], whole.nbytes], strict=True):
            part = None
            if end > start:
                record = BlockRecord(block.address + start, end - start, dict(whole.fences))
                part = MemoryBlock(end - start, record)
                part.ready = block.ready
            parts.append(part)
        successors = {self._watch(part): part.record for part in parts if part}
        offset = block.address - self.slabs.base
        with self._lock:
            self._begin_change()
            for cut in {*cuts}:
                if 0 < cut < whole.nbytes and (offset + cut) % self.slabs.size:
                    self._blocks_in_slot[(offset + cut) // self.slabs.size] += 1
            del self._outstanding[weakref.ref(block)]
            self._outstanding |= successors
            self._torn = False
        return parts[:-1]

    def grow_ahead(self, nbytes: int) -> None:
        """Start backing slabs until ``nbytes`` of them lie idle, as far as the budget allows."""
        with self._lock:
            self._begin_change()
            wanted = min(
                -(-nbytes // self.slabs.size) - len(self._idle()), self._affordable_slabs()
            )
            for slot in np.flatnonzero(~self._backed)[: max(wanted, 0)].tolist():
                self._back(slot)
            self._torn = False

    def trim(self) -> None:
        super().trim()
        with self._lock:
            self._begin_change()
            self._give_back(len(self._idle()) * self.slabs.size)
            self._torn = False

    def _has_room(self, nbytes: int) -> bool:
        return self.charged_bytes + nbytes + self.slabs.size <= self.budget

    # The rest runs under the lock.

    def _slots(self, start: int, size: int) -> tuple[int, int]:
        return start // self.slabs.size, (start + size - 1) // self.slabs.size

    def _use(self, start: int, size: int, change: int) -> tuple[int, int]:
        """Add to the count of blocks in each slot under a range. Return the first and last slot."""
        first, last = self._slots(start, size)
        if first == last:  # Indexing is far quicker than slicing.
            self._blocks_in_slot[first] += change
        else:
            self._blocks_in_slot[first : last + 1] += change
        return first, last

    def _affordable_slabs(self) -> int:
        """Return how many more slabs the budget allows."""
        return max(self.budget - self.used_bytes, 0) // self.slabs.size

    def _idle(self) -> list[int]:
        """Return the slots that have a slab but no block."""
        idle: list[int] = np.flatnonzero(self._backed & (self._blocks_in_slot == 0)).tolist()
        return idle

    def _take_back(self, record: BlockRecord) -> None:
        start = record.address - self.slabs.base
        self._use(start, record.nbytes, -1)
        self._free.add(start, start + record.nbytes)

    def _grow(self, size: int, may_move: bool) -> int | None:
        """Back the run of unused slots that needs the fewest new slabs, and allocate from it."""
        if not self._affordable_slabs() and not may_move:
            return None
        slab, length = self.slabs.size, -(-size // self.slabs.size)
        if length > self.slabs.count:
            return None
        # A slot costs 1 if it needs a slab, and more than any run may if it is in use.
        costs = np.where(self._blocks_in_slot > 0, self.slabs.count + 1, ~self._backed)
        sums = np.concatenate(([0], costs.cumsum()))
        runs = sums[length:] - sums[:-length]
        best = int(runs.argmin())
        if runs[best] > length:
            return None
        start = self._free.start_of_run(best * slab)
        first, last = self._slots(start, size)
        missing = (first + np.flatnonzero(~self._backed[first : last + 1])).tolist()
        spare = [p for p in self._idle() if not first <= p <= last] if may_move else []
        if len(missing) > self._affordable_slabs() + len(spare):
            return None
        for slot in missing:
            if self._affordable_slabs() and self._back(slot):
                continue
            if not spare or not self._move(spare.pop(), slot):
                return None
        self._free.remove(start, start + size)
        return start

    def _give_back(self, nbytes: int) -> bool:
        idle, count = self._idle(), -(-nbytes // self.slabs.size)
        if len(idle) < count:
            return False
        for slot in idle[len(idle) - count :]:
            self.slabs.release(slot)
            self._mark_released(slot)
        return True

    def _rebuild(self) -> None:
        """Recount the slots, and release the idle slabs, which may be half made."""
        super()._rebuild()
        ranges = [
            (record.address - self.slabs.base, record.nbytes)
            for record in list(self._outstanding.values())
            if record.owner is None
        ]
        self._blocks_in_slot[:] = 0
        for start, size in ranges:
            self._use(start, size, +1)
        for slot in self._idle():
            self.slabs.release(slot)
            self._backed[slot] = False
        slots = np.flatnonzero(self._backed).tolist()
        self._backed_bytes = len(slots) * self.slabs.size
        self._free = FreeRanges()
        for slot in slots:
            self._free.add(slot * self.slabs.size, (slot + 1) * self.slabs.size)
        for start, size in ranges:
            self._free.remove(start, start + size)

    def _back(self, slot: int) -> bool:
        self._backed[slot] = True
        backed = self.slabs.back(slot)
        self._backed[slot] = backed
        if backed:
            self._count_backed(slot)
        return backed

    def _move(self, source: int, target: int) -> bool:
        self._backed[target] = True
        backed = self.slabs.move(source, target)
        self._backed[target] = backed
        self._mark_released(source)
        if backed:
            self._count_backed(target)
        return backed

    def _count_backed(self, slot: int) -> None:
        self._backed_bytes += self.slabs.size
        self.peak = max(self.peak, self.used_bytes)
        self._free.add(slot * self.slabs.size, (slot + 1) * self.slabs.size)

    def _mark_released(self, slot: int) -> None:
        self._backed[slot] = False
        self._backed_bytes -= self.slabs.size
        self._free.remove(slot * self.slabs.size, (slot + 1) * self.slabs.size)
