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
from spanmem.memory.block import ALIGNMENT, Block, BlockRecord
from spanmem.memory.pools.accounting import TierAccounting
from spanmem.memory.pools.ranges import FreeRanges, round_up


class Slabs(Protocol):
    """Real memory for ``count`` places of ``size`` bytes each, from address ``base``."""

    base: int
    size: int
    count: int

    def back(self, place: int) -> bool:
        """Put memory behind a place; False if there is none. It may be usable only after `wait`."""

    def wait(self, first: int, last: int) -> None: ...

    def release(self, place: int) -> None:
        """Give back whatever is behind a place, even after a call that failed halfway."""

    def move(self, source: int, target: int) -> bool:
        """`release` and then `back`, more cheaply where that can be done."""


def plan_slabs(budget: int, smallest: int) -> tuple[int, int]:
    """The size of a slab and the number of places for a budget."""
    size = min(max(1 << (budget // 64).bit_length() - 1, smallest), 64 << 20)
    return size, 4 * (budget // size)


class SlabPool(TierAccounting):
    def __init__(self, budget: int, slabs: Slabs, gpu: Gpu | None) -> None:
        super().__init__(budget, gpu)
        self.slabs = slabs
        self._free = FreeRanges()
        self._backed = np.zeros(slabs.count, bool)
        """Set before a place gets memory, and cleared only after it has lost it."""
        self._backed_bytes = 0
        self._users = np.zeros(slabs.count, np.int64)

    @property
    def used_bytes(self) -> int:
        return self._backed_bytes + self.charged_bytes

    def busy_bytes(self) -> int:
        return int(np.count_nonzero(self._users)) * self.slabs.size

    def owns(self, address: int) -> bool:
        return 0 <= address - self.slabs.base < self.slabs.size * self.slabs.count

    def spans(self, address: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """A range as (offset in it, length) parts that each lie in one slab."""
        done = 0
        while done < nbytes:
            room = self.slabs.size - (address + done - self.slabs.base) % self.slabs.size
            length = min(room, nbytes - done)
            yield done, length
            done += length

    def try_allocate(self, nbytes: int) -> Block | None:
        size = round_up(max(nbytes, 1), ALIGNMENT)
        while True:
            with self._lock:
                self._begin_change()
                start = self._free.take(size)
                if start is None:
                    start = self._grow(size, may_move=not self._fenced)
                if start is not None:
                    first, last = self._use(start, size, +1)
                    block = Block(nbytes, BlockRecord(self.slabs.base + start, size, {}))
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

    def split(self, block: Block, cuts: list[int]) -> list[Block | None]:
        whole = block.record
        assert whole.owner is None
        parts: list[Block | None] = []
        for start, end in zip(cuts, [*cuts[1:], whole.nbytes], strict=True):
            part = None
            if end > start:
                remains = BlockRecord(block.address + start, end - start, dict(whole.fences))
                part = Block(end - start, remains)
                part.ready = block.ready
            parts.append(part)
        successors = {self._watch(part): part.record for part in parts if part}
        offset = block.address - self.slabs.base
        with self._lock:
            self._begin_change()
            for cut in {*cuts}:
                if 0 < cut < whole.nbytes and (offset + cut) % self.slabs.size:
                    self._users[(offset + cut) // self.slabs.size] += 1
            del self._outstanding[weakref.ref(block)]
            self._outstanding |= successors
            self._torn = False
        return parts[:-1]

    def grow_ahead(self, nbytes: int) -> None:
        """Start backing slabs until ``nbytes`` of them lie idle, as far as the budget allows."""
        with self._lock:
            self._begin_change()
            wanted = min(-(-nbytes // self.slabs.size) - len(self._idle()), self._room())
            for place in np.flatnonzero(~self._backed)[: max(wanted, 0)].tolist():
                self._back(place)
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

    def _places(self, start: int, size: int) -> tuple[int, int]:
        return start // self.slabs.size, (start + size - 1) // self.slabs.size

    def _use(self, start: int, size: int, change: int) -> tuple[int, int]:
        first, last = self._places(start, size)
        self._users[first if first == last else slice(first, last + 1)] += change  # far quicker
        return first, last

    def _room(self) -> int:
        return max(self.budget - self.used_bytes, 0) // self.slabs.size

    def _idle(self) -> list[int]:
        idle: list[int] = np.flatnonzero(self._backed & (self._users == 0)).tolist()
        return idle

    def _take_back(self, remains: BlockRecord) -> None:
        start = remains.address - self.slabs.base
        self._use(start, remains.nbytes, -1)
        self._free.add(start, start + remains.nbytes)

    def _grow(self, size: int, may_move: bool) -> int | None:
        """Back the run of unused places that needs the fewest new slabs, and take from it."""
        if not self._room() and not may_move:
            return None
        slab, length = self.slabs.size, -(-size // self.slabs.size)
        if length > self.slabs.count:
            return None
        costs = np.where(self._users > 0, self.slabs.count + 1, ~self._backed)
        sums = np.concatenate(([0], costs.cumsum()))
        runs = sums[length:] - sums[:-length]
        best = int(runs.argmin())
        if runs[best] > length:
            return None
        start = self._free.start_of_run(best * slab)
        first, last = self._places(start, size)
        missing = (first + np.flatnonzero(~self._backed[first : last + 1])).tolist()
        spare = [p for p in self._idle() if not first <= p <= last] if may_move else []
        if len(missing) > self._room() + len(spare):
            return None
        for place in missing:
            if self._room() and self._back(place):
                continue
            if not spare or not self._move(spare.pop(), place):
                return None
        self._free.remove(start, start + size)
        return start

    def _give_back(self, nbytes: int) -> bool:
        idle, count = self._idle(), -(-nbytes // self.slabs.size)
        if len(idle) < count:
            return False
        for place in idle[len(idle) - count :]:
            self.slabs.release(place)
            self._mark_released(place)
        return True

    def _rebuild(self) -> None:
        """An idle slab may be half made or half released, so all idle slabs are given back."""
        super()._rebuild()
        ranges = [
            (remains.address - self.slabs.base, remains.nbytes)
            for remains in list(self._outstanding.values())
            if remains.owner is None
        ]
        self._users[:] = 0
        for start, size in ranges:
            self._use(start, size, +1)
        for place in self._idle():
            self.slabs.release(place)
            self._backed[place] = False
        places = np.flatnonzero(self._backed).tolist()
        self._backed_bytes = len(places) * self.slabs.size
        self._free = FreeRanges()
        for place in places:
            self._free.add(place * self.slabs.size, (place + 1) * self.slabs.size)
        for start, size in ranges:
            self._free.remove(start, start + size)

    def _back(self, place: int) -> bool:
        self._backed[place] = True
        backed = self.slabs.back(place)
        self._backed[place] = backed
        if backed:
            self._count_backed(place)
        return backed

    def _move(self, source: int, target: int) -> bool:
        self._backed[target] = True
        backed = self.slabs.move(source, target)
        self._backed[target] = backed
        self._mark_released(source)
        if backed:
            self._count_backed(target)
        return backed

    def _count_backed(self, place: int) -> None:
        self._backed_bytes += self.slabs.size
        self.peak = max(self.peak, self.used_bytes)
        self._free.add(place * self.slabs.size, (place + 1) * self.slabs.size)

    def _mark_released(self, place: int) -> None:
        self._backed[place] = False
        self._backed_bytes -= self.slabs.size
        self._free.remove(place * self.slabs.size, (place + 1) * self.slabs.size)
