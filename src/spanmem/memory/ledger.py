"""What every allocator of a tier keeps: its budget, its charges, and blocks on their way back."""

import threading
from abc import ABC, abstractmethod
from collections import deque

from spanmem.config import format_size
from spanmem.device import forks
from spanmem.device.gpu import Gpu, Stream
from spanmem.errors import OutOfMemory
from spanmem.memory.block import Block, Remains


class Ledger(ABC):
    """Never spills: where a request does not fit it says so, and the manager makes room.

    Device memory is ordered on the GPU's home stream: another stream must wait for that one before
    it uses a new block. Host memory can be written at once.
    """

    def __init__(self, budget: int, gpu: Gpu | None) -> None:
        self.budget = budget
        self.peak = 0
        self.charged = 0
        """Bytes counted here that lie elsewhere: borrowed memory and reservations."""
        self._gpu = gpu
        self._lock = threading.Lock()
        self._charging = threading.Lock()  # unlike the other, never held across a driver call
        self._retired: deque[Remains] = deque()
        self._fenced: list[Remains] = []
        forks.guard(self, forks.BOOKKEEPING)
        forks.renew(self, "_charging")

    @property
    @abstractmethod
    def taken(self) -> int:
        """What counts against the budget."""

    @abstractmethod
    def busy_bytes(self) -> int:
        """The part of `taken`, charges aside, that cannot be given back now."""

    @abstractmethod
    def owns(self, address: int) -> bool:
        """Whether the memory at an address counts already."""

    @abstractmethod
    def try_allocate(self, nbytes: int) -> Block | None:
        """May wait for the GPU to finish with memory that is already freed."""

    @abstractmethod
    def split(self, block: Block, cuts: list[int]) -> list[Block | None]:
        """See `Block.split`."""

    def try_charge(self, nbytes: int) -> bool:
        """Count memory that lies elsewhere, giving idle memory back to make room."""
        while True:
            with self._lock:
                self._collect()
                excess = self.taken + nbytes - self.budget
                if excess <= 0 or self._give_back(excess):
                    self.overdraw(nbytes)
                    self.peak = max(self.peak, self.taken)
                    return True
            if not self._await_fenced():
                return False

    def overdraw(self, nbytes: int) -> None:
        """Count memory that is taken already, room or no room. Never waits."""
        with self._charging:
            self.charged += nbytes

    def discharge(self, nbytes: int) -> None:
        """Undo a charge. Safe in a finalizer."""
        self._retired.append(Remains(0, nbytes, {}, owner=self))

    def keep_until_done(self, owner: object, stream: Stream) -> None:
        """Keep ``owner`` alive until the work now on ``stream`` has run. Safe in a finalizer."""
        self._retired.append(Remains(0, 0, {}, stream, owner))

    def borrowed(self, address: int, nbytes: int, owner: object, charge: int) -> Block:
        """A block over ``owner``'s memory, which undoes ``charge`` when it is freed."""
        return Block(nbytes, Remains(address, charge, {}, owner=owner), self._retired)

    def collect(self, patience: float = 0.1) -> None:
        """Take freed blocks back, and let go of the owners of borrowed ones."""
        # The collector may close a table on a thread that has the lock. Its holder collects anyway.
        if (self._retired or self._fenced) and self._lock.acquire(timeout=patience):
            try:
                self._collect()
            finally:
                self._lock.release()

    def trim(self) -> None:
        """Give all idle memory back."""
        self.collect()
        while self._await_fenced():
            self.collect()

    def shortage(self, tier: str, nbytes: int, held: int) -> OutOfMemory:
        """The error for a request that failed while buffers of ``held`` bytes were in use."""
        busy = self.busy_bytes()
        message = (
            f"cannot get {format_size(nbytes)} of {tier} memory from a budget of "
            f"{format_size(self.budget)}: reservations and borrowed inputs hold "
            f"{format_size(self.charged)}, tables and results in use {format_size(held)}, and "
            f"arrays and working space {format_size(max(busy - held, 0))}"
        )
        if tier == "device" and self._has_room(busy + nbytes):
            return OutOfMemory(f"{message}. Something else has filled the GPU; stop it")
        return OutOfMemory(f"{message}. Raise {tier}_memory, or hold less at once")

    def _has_room(self, nbytes: int) -> bool:
        """Whether the budget certainly allows that much beside the charges."""
        return False

    def _await_fenced(self) -> bool:
        """Wait until the oldest freed block is reusable; False if no block is on its way."""
        for remains in self._fenced[:1]:
            for event in list(remains.fences.values()):
                event.synchronize()
            return True
        return bool(self._retired)

    # The rest runs under the lock.

    def _give_back(self, nbytes: int) -> bool:
        """Return at least that much idle memory to the system, or else none."""
        return False

    def _take_back(self, remains: Remains) -> None:
        """Reuse a block that is not borrowed. A ledger that only borrows never gets one."""
        raise NotImplementedError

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
        if remains.owner is None:
            self._take_back(remains)
        else:
            self.overdraw(-remains.nbytes)
            remains.owner = None
        return True
