"""The accounting that every allocator of a tier shares: its budget, charges and freed blocks."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque

from spanmem.config import format_size
from spanmem.device import forks
from spanmem.device.gpu import Gpu, Stream
from spanmem.errors import OutOfMemory
from spanmem.memory.block import BlockRecord, MemoryBlock

_NO_OWNER = object()  # stands in for the owner of a charge that covers no memory


class TierAccounting(ABC):
    """The base of a tier's allocator. It never spills, but says when a request does not fit.

    Device memory is ordered on the GPU's default stream: another stream must wait for that one
    before it uses a new block. Host memory can be written at once.
    """

    def __init__(self, budget: int, gpu: Gpu | None) -> None:
        self.budget = budget
        self.peak = 0
        self.charged_bytes = 0
        """Bytes counted here that lie elsewhere: borrowed memory and reservations."""
        self._gpu = gpu
        self._lock = threading.Lock()
        self._charging = threading.Lock()  # unlike the other, never held across a driver call
        self._outstanding: dict[weakref.ref[MemoryBlock], BlockRecord] = {}
        """Blocks not yet taken back. This keeps their events and owners from the collector."""
        self._retired: deque[weakref.ref[MemoryBlock]] = deque()
        """The blocks that have died. That may happen on any thread, and under any lock."""
        self._fenced: dict[weakref.ref[MemoryBlock], BlockRecord] = {}
        """The blocks that have died, but that a stream may still be using."""
        self._torn = False
        """Set during each change under the lock, and so left set by one that was cut short."""
        forks.guard(self, forks.BOOKKEEPING)
        forks.renew(self, "_charging")

    @property
    @abstractmethod
    def used_bytes(self) -> int:
        """The bytes that count against the budget."""

    @abstractmethod
    def busy_bytes(self) -> int:
        """Return the part of `used_bytes`, charges aside, that cannot be given back now."""

    @abstractmethod
    def owns(self, address: int) -> bool:
        """Return whether the memory at an address counts against the budget already."""

    @abstractmethod
    def try_allocate(self, nbytes: int) -> MemoryBlock | None:
        """Return a block, or None if it does not fit. This may wait for the GPU to free memory."""

    @abstractmethod
    def split(self, block: MemoryBlock, cuts: list[int]) -> list[MemoryBlock | None]:
        """Hand the ranges between aligned ``cuts`` to new blocks that are freed one by one.

        The first cut is 0. What lies after the last is freed, and an empty range gives None.
        """

    def try_charge(self, nbytes: int) -> MemoryBlock | None:
        """Count memory that lies elsewhere, giving idle memory back to make room.

        The charge lasts as long as the block that this returns.
        """
        while True:
            with self._lock:
                self._begin_change()
                excess = self.used_bytes + nbytes - self.budget
                fits = excess <= 0 or self._give_back(excess)
                self._torn = False
                if fits:
                    charge = self.overdraw(nbytes)
                    self.peak = max(self.peak, self.used_bytes)
                    return charge
            if not self._await_fenced():
                return None

    def overdraw(self, nbytes: int) -> MemoryBlock:
        """Charge for memory that is taken already, even beyond the budget. This never waits."""
        return self.borrowed_block(0, nbytes, _NO_OWNER, nbytes)

    def discharge(self, charge: MemoryBlock, nbytes: int) -> int:
        """Lower a charge by up to ``nbytes``, and return by how much."""
        with self._charging:
            nbytes = min(nbytes, charge.record.nbytes)
            charge.record.nbytes -= nbytes
            self.charged_bytes -= nbytes
        return nbytes

    def keep_until_done(self, owner: object, stream: Stream) -> MemoryBlock:
        """Keep ``owner`` alive until the returned block is dropped and ``stream`` has caught up."""
        block = self.borrowed_block(0, 0, owner, 0)
        block.record.stream = stream
        return block

    def borrowed_block(self, address: int, nbytes: int, owner: object, charge: int) -> MemoryBlock:
        """Make a block over ``owner``'s memory, which counts for ``charge`` until it is freed."""
        block = MemoryBlock(nbytes, BlockRecord(address, charge, {}, owner=owner))
        key = self._watch(block)
        with self._charging:
            self._outstanding[key] = block.record
            self.charged_bytes += charge
        return block

    def collect(self, timeout: float = 0.1) -> None:
        """Take freed blocks back, and let go of the owners of borrowed ones."""
        if not (self._retired or self._fenced or self._torn):
            return
        # The collector may close a table on a thread that has the lock. Its holder collects anyway.
        locked: list[bool] = []
        try:
            # Unlike an assignment, this cannot be interrupted between locking and noting it.
            locked.extend(map(self._lock.acquire, [True], [timeout]))
            if locked == [True]:
                self._begin_change()
                self._torn = False
        finally:
            if locked == [True]:
                self._lock.release()

    def find_dead(self) -> None:
        """Queue every dead block. One that dies at the recursion limit cannot queue itself."""
        self._retired.extend([key for key in list(self._outstanding) if key() is None])

    def trim(self) -> None:
        """Give all idle memory back."""
        self.collect()
        while self._await_fenced():
            self.collect()

    def out_of_memory_error(self, tier: str, nbytes: int, pinned: int) -> OutOfMemory:
        """Return the error for a request that failed while ``pinned`` bytes were pinned."""
        busy = self.busy_bytes()
        message = (
            f"cannot get {format_size(nbytes)} of {tier} memory from a budget of "
            f"{format_size(self.budget)}: reservations and borrowed inputs hold "
            f"{format_size(self.charged_bytes)}, tables and results in use {format_size(pinned)}, "
            f"and arrays and working space {format_size(max(busy - pinned, 0))}"
        )
        if tier == "device" and self._has_room(busy + nbytes):
            return OutOfMemory(f"{message}. Something else has filled the GPU; stop it")
        return OutOfMemory(f"{message}. Raise {tier}_memory, or hold less at once")

    def _has_room(self, nbytes: int) -> bool:
        """Return whether the budget certainly allows that much beside the charges."""
        return False

    def _await_fenced(self) -> bool:
        """Wait until the oldest freed block is reusable. Return False if there is none."""
        fenced = list(self._fenced.values())
        if not fenced:
            return bool(self._retired)
        for event in list(fenced[0].fences.values()):
            event.synchronize()
        return True

    def _watch(self, block: MemoryBlock) -> weakref.ref[MemoryBlock]:
        """Make the block's key in ``_outstanding``, which queues itself when the block dies."""
        return weakref.ref(block, self._retired.append)

    # The rest runs under the lock.

    def _give_back(self, nbytes: int) -> bool:
        """Return at least that much idle memory to the system, or else none."""
        return False

    def _take_back(self, record: BlockRecord) -> None:
        """Reuse a block that is not borrowed. A pool that only borrows never gets one."""
        raise NotImplementedError

    def _rebuild(self) -> None:
        """Work out anew whatever follows from the outstanding blocks."""
        self._fenced.clear()
        self.find_dead()

    def _begin_change(self) -> None:
        """Repair what an error left, and take freed blocks back. The caller clears ``_torn``."""
        if self._torn:
            self._rebuild()
        self._torn = True
        for key in list(self._fenced) if self._fenced else ():
            if self._reclaim(key, self._fenced[key]):
                del self._fenced[key]
        while self._retired:
            key = self._retired.popleft()
            record = self._outstanding.get(key)
            if record is None or key in self._fenced:
                continue
            if record.stream is not None and self._gpu:
                record.fences[record.stream.ptr] = self._gpu.record(record.stream)
            if not self._reclaim(key, record):
                self._fenced[key] = record

    def _reclaim(self, key: weakref.ref[MemoryBlock], record: BlockRecord) -> bool:
        """Take a freed block back, unless a stream still uses it. Return whether that was done."""
        if record.fences and not all(event.done for event in record.fences.values()):
            return False
        if record.owner is None:
            del self._outstanding[key]
            self._take_back(record)
        else:
            with self._charging:
                del self._outstanding[key]
                self.charged_bytes -= record.nbytes
            record.owner = None  # it may hold a block of ours, which then joins the queue
        return True
