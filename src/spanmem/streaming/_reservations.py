"""Memory reservations that wait for other actors to end theirs."""

import contextlib
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from spanmem.config import format_size
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import MemoryManager
from spanmem.memory.reservation import Reservation
from spanmem.streaming._scheduler import ActorScheduler, Waiters, current_scheduler, park, wake

_POLL_SECONDS = 0.05
PATIENCE_SECONDS = 30.0
"""How long requests wait with no progress while some actor waits for something else."""


@dataclass(eq=False)
class _ReservationRequest:
    tier: Tier
    nbytes: int
    growth: int
    granted: Reservation | None = None
    refused: OutOfMemory | None = None
    waiters: Waiters = field(default_factory=list)


class _ReservationQueue:
    """One network's requests. It serves them when one is made or ends, and when the loop idles."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory = memory
        self._waiting: list[_ReservationRequest] = []
        self._granted: list[_ReservationRequest] = []
        self._last_change = time.monotonic()

    def add(self, request: _ReservationRequest) -> None:
        """Queue a request, and grant it now if it fits. `remove` it even if this raises."""
        self._waiting.append(request)
        self._last_change = time.monotonic()
        self._grant_what_fits()

    def remove(self, request: _ReservationRequest) -> None:
        """End a request, whether or not it was granted, and serve the others."""
        if request.granted:
            request.granted.close()
        for requests in self._waiting, self._granted:
            if request in requests:
                requests.remove(request)
        self._last_change = time.monotonic()
        self._grant_what_fits()

    def on_idle(self, all_parked: bool) -> float | None:
        """Serve as `ActorScheduler.on_idle`. If waiting cannot help, force or refuse a request."""
        if not self._waiting:
            return None
        if self._grant_what_fits():
            return 0
        # An actor that waits for another rank may be what that rank's requests wait for. That
        # cannot be seen from here, so patience has a limit.
        if not all_parked and time.monotonic() < self._last_change + PATIENCE_SECONDS:
            return _POLL_SECONDS
        request = min(self._waiting, key=lambda request: request.growth)
        try:
            self._grant(request)
        except OutOfMemory as error:
            holders = ", ".join(format_size(other.nbytes) for other in self._granted) or "nothing"
            request.refused = OutOfMemory(
                f"{error}. Actors that are waiting too reserved {holders}"
            )
            self._waiting.remove(request)
            wake(request.waiters)
        return 0

    def _grant_what_fits(self) -> bool:
        """Grant requests in order of their growth, and return whether any was granted."""
        granted_before = len(self._granted)
        for request in sorted(self._waiting, key=lambda request: request.growth):
            reserved = sum(other.nbytes for other in self._granted if other.tier is request.tier)
            if reserved + request.nbytes <= self._memory.pools[request.tier].budget:
                with contextlib.suppress(OutOfMemory), self._memory.operations.first_try():
                    self._grant(request)
        return len(self._granted) > granted_before

    def _grant(self, request: _ReservationRequest) -> None:
        request.granted = Reservation(self._memory, request.tier, request.nbytes, True)
        self._waiting.remove(request)
        self._granted.append(request)
        wake(request.waiters)


_queues = weakref.WeakKeyDictionary[ActorScheduler, _ReservationQueue]()


def _queue_of(scheduler: ActorScheduler) -> _ReservationQueue:
    """Return a network's queue, which is made when its first actor reserves."""
    if scheduler not in _queues:
        _queues[scheduler] = _ReservationQueue(scheduler.ctx.runtime.memory)
        scheduler.on_idle = _queues[scheduler].on_idle
    return _queues[scheduler]


@contextlib.asynccontextmanager
async def reserve(
    size: int | float | str, tier: str | None = None, *, growth: int = 0
) -> AsyncIterator[None]:
    """Reserve memory for a block, and wait for other actors if spilling does not free enough.

    Tables and CuPy arrays that are made inside the block use it up. ``growth`` is how many more
    bytes will be in use afterwards; the least is served first, so work that frees memory is.
    Where waiting could never end, this raises `OutOfMemory`.
    """
    scheduler = current_scheduler()
    ctx = scheduler.ctx
    parsed_tier, nbytes = ctx.memory.parse_request(size, tier)
    if nbytes > ctx.runtime.memory.pools[parsed_tier].budget:
        ctx.memory.reserve(size, tier)  # raises, with the usual account of the memory
    request = _ReservationRequest(tier=parsed_tier, nbytes=nbytes, growth=growth)
    queue = _queue_of(scheduler)
    try:
        queue.add(request)
        while not (request.granted or request.refused):
            await park(request.waiters, f"waits to reserve {format_size(nbytes)}")
        if request.refused:
            raise request.refused
        assert request.granted is not None
        with request.granted:
            yield
    finally:
        queue.remove(request)
