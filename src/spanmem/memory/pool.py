"""The allocator of one tier, under a hard budget.

A pool reserves far more addresses than its budget, and puts slabs of real memory behind those in
use. When the free bytes are scattered, it moves idle slabs to fresh addresses, so that only the
unused parts of busy slabs can stand between a request and the budget.
"""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from spanmem.device.gpu import Gpu, Stream
from spanmem.memory.block import ALIGNMENT, Block, Remains
from spanmem.memory.ranges import FreeRanges, round_up


class Slabs(Protocol):
    """Real memory for ``count`` places of ``size`` bytes each, from address ``base``."""

    base: int
    size: int
    count: int

    def back(self, place: int) -> bool:
        """Put memory behind a place; False if there is none. It may be usable only after `wait`."""

    def wait(self, first: int, last: int) -> None: ...

    def release(self, place: int) -> None: ...

    def move(self, source: int, target: int) -> bool:
        """`release` and then `back`, more cheaply where that can be done."""


def plan_slabs(budget: int, smallest: int) -> tuple[int, int]:
    """The size of a slab and the number of places for a budget."""
    size = min(max(1 << (budget // 64).bit_length() - 1, smallest), 64 << 20)
    return size, 4 * (budget // size)


class Pool:
    """Never spills: where a request does not fit it says so, and the manager makes room.

    Device memory is ordered on the GPU's home stream: another stream must wait for that one before
    it uses a new block. Host memory can be written at once.
    """

    def __init__(self, budget: int, slabs: Slabs, gpu: Gpu | None) -> None:
        self.budget = budget
        self.slabs = slabs
        self.peak = 0
        self.charged = 0
        """Bytes counted here that lie elsewhere: borrowed memory and reservations."""
        self._gpu = gpu
        self._lock = threading.Lock()
        self._free = FreeRanges()
        self._backed = np.zeros(slabs.count, bool)
        self._backed_bytes = 0
        self._users = np.zeros(slabs.count, np.int64)
        self._retired: deque[Remains] = deque()
        self._fenced: list[Remains] = []

    @property
    def taken(self) -> int:
        """What counts against the budget."""
        return self._backed_bytes + self.charged

    def busy_bytes(self) -> int:
        """The size of the slabs that have something in them."""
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
        """May wait for the GPU to finish with memory that is already freed."""
        size = round_up(max(nbytes, 1), ALIGNMENT)
        while True:
            with self._lock:
                self._collect()
                start = self._free.take(size)
                if start is None:
                    start = self._grow(size, may_move=not self._fenced)
                if start is not None:
                    first, last = self._places(start, size)
                    self._users[first : last + 1] += 1
                    break
            if not self._await_fenced():
                return None
        block = Block(nbytes, Remains(self.slabs.base + start, size, {}), self._retired)
        self.slabs.wait(first, last)
        return block

    def split(self, block: Block, cuts: list[int]) -> list[Block | None]:
        """See `Block.split`."""
        start, size = block.address - self.slabs.base, block.remains.nbytes
        with self._lock:
            for cut in {*cuts}:
                if 0 < cut < size and (start + cut) % self.slabs.size:
                    self._users[(start + cut) // self.slabs.size] += 1
        return block.split(cuts)

    def try_charge(self, nbytes: int) -> bool:
        """Count memory that lies elsewhere, giving idle slabs back to make room."""
        while True:
            with self._lock:
                self._collect()
                excess = -(-(self.taken + nbytes - self.budget) // self.slabs.size)
                if excess <= 0 or self._release_idle(excess):
                    self.charged += nbytes
                    self.peak = max(self.peak, self.taken)
                    return True
            if not self._await_fenced():
                return False

    def discharge(self, nbytes: int) -> None:
        """Undo a charge. Safe in a finalizer."""
        self._retired.append(Remains(0, nbytes, {}, owner=self))

    def keep_until_done(self, owner: object, stream: Stream) -> None:
        """Keep ``owner`` alive until the work now on ``stream`` has run. Safe in a finalizer."""
        self._retired.append(Remains(0, 0, {}, stream, owner))

    def borrowed(self, address: int, nbytes: int, owner: object, charge: int) -> Block:
        """A block over ``owner``'s memory, which undoes ``charge`` when it is freed."""
        return Block(nbytes, Remains(address, charge, {}, owner=owner), self._retired)

    def grow_ahead(self, nbytes: int) -> None:
        """Start backing slabs until ``nbytes`` of them lie idle, as far as the budget allows."""
        with self._lock:
            wanted = min(-(-nbytes // self.slabs.size) - len(self._idle()), self._room())
            for place in np.flatnonzero(~self._backed)[: max(wanted, 0)].tolist():
                if self.slabs.back(place):
                    self._mark_backed(place)

    def collect(self) -> None:
        """Take freed blocks back, and let go of the owners of borrowed ones."""
        # The collector may close a table on a thread that has the lock. Its holder collects anyway.
        if self._lock.acquire(timeout=0.1):
            try:
                self._collect()
            finally:
                self._lock.release()

    def trim(self) -> None:
        """Give every idle slab back."""
        self.collect()
        while self._await_fenced():
            self.collect()
        with self._lock:
            self._release_idle(len(self._idle()))

    def _await_fenced(self) -> bool:
        """Wait until the oldest freed block is reusable; False if no block is on its way."""
        for remains in self._fenced[:1]:
            for event in remains.fences.values():
                event.synchronize()
            return True
        return bool(self._retired)

    # The rest runs under the lock.

    def _places(self, start: int, size: int) -> tuple[int, int]:
        return start // self.slabs.size, (start + size - 1) // self.slabs.size

    def _room(self) -> int:
        return (self.budget - self.taken) // self.slabs.size

    def _idle(self) -> list[int]:
        idle: list[int] = np.flatnonzero(self._backed & (self._users == 0)).tolist()
        return idle

    def _collect(self) -> None:
        if self._fenced:
            self._fenced = [remains for remains in self._fenced if not self._reclaim(remains)]
        while self._retired:
            remains = self._retired.popleft()
            if remains.stream is not None and self._gpu:
                remains.fences[remains.stream.ptr] = self._gpu.record(remains.stream)
            if not self._reclaim(remains):
                self._fenced.append(remains)
            del remains  # a borrowed block's owner may hold a block of ours

    def _reclaim(self, remains: Remains) -> bool:
        if remains.fences and not all(event.done for event in remains.fences.values()):
            return False
        if remains.owner is not None:
            self.charged -= remains.nbytes
            remains.owner = None
        else:
            start = remains.address - self.slabs.base
            first, last = self._places(start, remains.nbytes)
            self._users[first : last + 1] -= 1
            self._free.add(start, start + remains.nbytes)
        return True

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
            if not (self._room() and self.slabs.back(place)):
                if not spare:
                    return None
                self._mark_released(spare[-1])
                if not self.slabs.move(spare.pop(), place):
                    return None
            self._mark_backed(place)
        self._free.remove(start, start + size)
        return start

    def _release_idle(self, count: int) -> bool:
        idle = self._idle()
        if len(idle) < count:
            return False
        for place in idle[len(idle) - count :]:
            self._mark_released(place)
            self.slabs.release(place)
        return True

    def _mark_backed(self, place: int) -> None:
        self._backed[place] = True
        self._backed_bytes += self.slabs.size
        self.peak = max(self.peak, self.taken)
        self._free.add(place * self.slabs.size, (place + 1) * self.slabs.size)

    def _mark_released(self, place: int) -> None:
        self._backed[place] = False
        self._backed_bytes -= self.slabs.size
        self._free.remove(place * self.slabs.size, (place + 1) * self.slabs.size)
