"""Accounts for a Parquet page, an IPC batch or a row of text that exceeds a thread's share.

All readers of a process share a quarter of the host budget for these. What does not fit there lies
outside the budget, and is added to the peak in the statistics.
"""

import contextlib
import threading
from collections.abc import Iterator

import pyarrow as pa

from spanmem.device import forks
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Reservation
from spanmem.runtime.runtime import Runtime


class _OversizedTotals:
    """The bytes that threads have been admitted with, have reserved, and hold beyond the budget."""

    def __init__(self) -> None:
        self.reset()
        forks.in_child(self, _OversizedTotals.reset)

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.admitted = self.reserved = self.excess = 0


_totals = _OversizedTotals()


def _limit(runtime: Runtime) -> int:
    return runtime.working_bytes(Tier.HOST) // 4


@contextlib.contextmanager
def admitted(runtime: Runtime, nbytes: int) -> Iterator[None]:
    """Wait until ``nbytes`` fit beside other threads' admissions, and then hold them `counted`.

    What is larger than the quarter goes in alone. Do not wait for a consumer inside, since that may
    be waiting for another thread's turn.
    """
    limit = _limit(runtime)
    wanted = min(nbytes, limit)
    with _totals.changed:
        _totals.changed.wait_for(lambda: _totals.admitted + wanted <= limit)
        _totals.admitted += wanted
    try:
        with counted(runtime, nbytes):
            yield
    finally:
        with _totals.changed:
            _totals.admitted -= wanted
            _totals.changed.notify_all()


@contextlib.contextmanager
def counted(runtime: Runtime, nbytes: int) -> Iterator[None]:
    """Reserve as much of ``nbytes`` as the quarter has left, and record the rest."""
    pool = runtime.memory.pools[Tier.HOST]
    excess = 0
    with _totals.changed:
        wanted = max(min(nbytes, _limit(runtime) - _totals.reserved), 0)
        _totals.reserved += wanted
    reservation = None
    try:
        with contextlib.suppress(OutOfMemory):
            reservation = Reservation(runtime.memory, Tier.HOST, wanted) if wanted else None
        with _totals.changed:
            excess = nbytes - (wanted if reservation else 0)
            _totals.excess += excess
        yield
    finally:
        with _totals.changed:
            if excess:
                pool.peak = max(pool.peak, pool.used_bytes + _totals.excess)
            _totals.reserved -= wanted
            _totals.excess -= excess
        if reservation:
            reservation.close()
        if excess:
            pa.default_memory_pool().release_unused()
