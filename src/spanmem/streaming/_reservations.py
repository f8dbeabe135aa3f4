"""Reservations that wait their turn."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from spanmem.config import format_size
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Reservation
from spanmem.streaming._scheduler import ActorScheduler, current, park, wake

_POLL_SECONDS = 0.05
PATIENCE_SECONDS = 30.0


@dataclass(eq=False)
class _ReservationRequest:
    tier: Tier
    nbytes: int
    growth: int
    granted: Reservation | None = None
    refused: OutOfMemory | None = None
    waiters: list[asyncio.Future[None]] = field(default_factory=list)


class _ReservationQueue:
    """Serves a network's requests whenever one is made or ends, and whenever the network idles."""

    def __init__(self, stage: ActorScheduler) -> None:
        self._runtime = stage.ctx.runtime
        self.waiting: list[_ReservationRequest] = []
        self.holding: list[_ReservationRequest] = []
        self._since = time.monotonic()
        stage.on_idle = self._on_idle

    def serve(self) -> bool:
        self._since = time.monotonic()
        return self._grant_what_fits()

    def _grant_what_fits(self) -> bool:
        runtime, before = self._runtime, len(self.holding)
        for request in sorted(self.waiting, key=lambda request: request.growth):
            held = sum(other.nbytes for other in self.holding if other.tier is request.tier)
            if held + request.nbytes <= runtime.memory.pools[request.tier].budget:
                with contextlib.suppress(OutOfMemory), runtime.memory.operations.first_try():
                    self._grant(request)
        return len(self.holding) > before

    def _grant(self, request: _ReservationRequest) -> None:
        request.granted = Reservation(self._runtime.memory, request.tier, request.nbytes, True)
        self.waiting.remove(request)
        self.holding.append(request)
        wake(request.waiters)

    def _on_idle(self, stuck: bool) -> float | None:
        if not self.waiting:
            return None
        if self._grant_what_fits():
            return 0
        # An actor that waits for another rank may be what that rank's requests wait for.
        if not stuck and time.monotonic() < self._since + PATIENCE_SECONDS:
            return _POLL_SECONDS
        request = min(self.waiting, key=lambda request: request.growth)
        try:
            self._grant(request)
        except OutOfMemory as error:
            holders = ", ".join(format_size(other.nbytes) for other in self.holding) or "nothing"
            request.refused = OutOfMemory(
                f"{error}. Actors that are waiting too reserved {holders}"
            )
            self.waiting.remove(request)
            wake(request.waiters)
        return 0


_desks = weakref.WeakKeyDictionary[ActorScheduler, _ReservationQueue]()


@contextlib.asynccontextmanager
async def reserve(
    size: int | float | str, tier: str | None = None, *, growth: int = 0
) -> AsyncIterator[None]:
    """`Context.memory.reserve`, waiting for other actors to end theirs if spilling is not enough.

    Tables and CuPy arrays that are made inside the block use it up. ``growth`` is how many more
    bytes will be in use afterwards; the least is served first, so work that frees memory is.
    Where waiting could never end, this raises `OutOfMemory`.
    """
    stage = current()
    request = _ReservationRequest(*stage.ctx.memory.parse_request(size, tier), growth)
    if request.nbytes > stage.ctx.runtime.memory.pools[request.tier].budget:
        stage.ctx.memory.reserve(size, tier)  # raises, with the usual account
    if stage not in _desks:
        _desks[stage] = _ReservationQueue(stage)
    desk = _desks[stage]
    desk.waiting.append(request)
    try:
        desk.serve()
        while not (request.granted or request.refused):
            await park(request.waiters, f"waits to reserve {format_size(request.nbytes)}")
        if request.refused:
            raise request.refused
        assert request.granted is not None
        with request.granted:
            yield
    finally:
        if request.granted:
            request.granted.close()
        for requests in (desk.waiting, desk.holding):
            with contextlib.suppress(ValueError):
                requests.remove(request)
        desk.serve()
