"""A Dask worker's ``data``."""

import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

from distributed.spill import SpilledSize

from spanmem.cluster.worker.results.allocations import AllocationIndex
from spanmem.cluster.worker.results.result import FROZEN, StoredResult
from spanmem.cluster.worker.spilling import idle_memory
from spanmem.cluster.worker.spilling.eviction_policy import ThrottledValue
from spanmem.cluster.worker.spilling.evictor import ResultEvictor, highest
from spanmem.cluster.worker.spilling.spiller import ResultSpiller
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime.runtime import Runtime

sending: ContextVar[bool] = ContextVar("sending", default=False)
"""While set, a result that takes work to send is given as its `StoredResult`, and stays where it is."""

_TIDY_SECONDS = 0.5
_KEEP_SECONDS = 10.0  # of having no task, after which free device memory goes to the driver


class ResultStore(MutableMapping[Hashable, Any]):
    """Only reading a spilled result blocks, and a worker has done that beforehand on a thread.

    A thread of its own spills and prefetches, until `close`. ``host_is_short`` tells it whether
    to go on with what `evict` asked for.
    """

    def __init__(self, runtime: Runtime, limit: int | None) -> None:
        self.runtime = runtime
        self._allocations = AllocationIndex(runtime)
        self._results: dict[Hashable, StoredResult] = {}
        self.evictor = ResultEvictor(runtime, self._results)
        self.spiller = ResultSpiller(runtime, self._results, self.evictor, limit)
        self.host_is_short: Callable[[], bool] = lambda: False
        self._spilled = ThrottledValue(self._add_up_spilled)
        self._asked_to_evict = self._closed = False
        self._wake = threading.Event()
        runtime.memory.copier.times_the_bus = True
        self._thread = threading.Thread(target=self._work, name="spanmem-spill", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __contains__(self, key: object) -> bool:
        return key in self._results

    def __setitem__(self, key: Hashable, value: object) -> None:
        if key in self._results:
            del self[key]
        result = StoredResult(self._allocations, value, lazily=not self.evictor.moved)
        result.last_use = self.evictor.clock = self.evictor.clock + 1
        self._results[key] = result
        if result.unsettled:
            self.evictor.backlog.add(key, result, *result.unsettled)
        self.evictor.note(key, result)
        if self.spiller.is_over():
            self.wake()

    def __getitem__(self, key: Hashable) -> Any:
        result = self._results[key]
        result.last_use, result.is_new = self.evictor.clock, False
        value = result.value
        if sending.get():
            if result.unsettled:
                self.evictor.backlog.settle(key, result)
            if value is FROZEN or result.needs_shipping:
                return result
        return self._thaw(key, result) if value is FROZEN else value

    def __delitem__(self, key: Hashable) -> None:
        del self._results[key]
        self.evictor.forget(key)
        for pool in self.runtime.memory.pools.values():
            pool.collect(patience=0)

    def clear(self) -> None:
        for key in list(self._results):
            del self[key]

    def pin(self, keys: Iterable[Hashable], pin: object) -> dict[Hashable, StoredResult]:
        """Keep the results that are here from spilling, until ``pin`` leaves their ``pins``."""
        found = {key: result for key in keys if (result := self._results.get(key))}
        for result in found.values():
            result.pins.add(pin)
        return found

    def would_crowd(self, keys: Iterable[Hashable], in_use: Iterable[StoredResult]) -> bool:
        """Whether these inputs would add much to those in use, and so leave tasks under half of a
        budget to work in. A task cannot give back what it has, so it is better not to start it.
        """
        used = _sizes(in_use)
        wanted = _sizes(result for key in keys if (result := self._results.get(key)))
        for tier, pool in self.runtime.memory.pools.items():
            before = sum(nbytes for home, nbytes in used.values() if home is tier)
            more = sum(n for part, (home, n) in wanted.items() if home is tier and part not in used)
            if min(before, more) > pool.budget // 16 and before + more > pool.budget // 2:
                return True
        return False

    def outgoing(
        self, key: Hashable, result: StoredResult, for_a_worker: bool, from_device: bool
    ) -> Any:
        """What to serialise in a result's place. Blocks."""
        self.runtime.activate()
        if result.needs_shipping:
            return result.ship(for_a_worker, from_device)
        return self._thaw(key, result)

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        self._closed, self.runtime.memory.reclaimer = True, None
        self.wake()

    # What Dask's memory monitor and metrics ask for.

    @property
    def fast(self) -> bool:
        """Whether `evict` has anything to try."""
        return self.evictor.can_relieve()

    def evict(self) -> int:
        """Start freeing host memory. None is free yet on return, which -1 stands for."""
        self._asked_to_evict = True
        self.wake()
        return -1

    @property
    def spilled_total(self) -> SpilledSize:
        """The bytes that are away from the tier that they are used in, and those on the disk."""
        return self._spilled.get()

    @property
    def cumulative_metrics(self) -> dict[tuple[str, str], float]:
        return self.runtime.memory.copier.totals()

    @property
    def device(self) -> set[Hashable]:
        return self._keys_in("device")

    @property
    def host(self) -> set[Hashable]:
        return self._keys_in("host")

    @property
    def disk(self) -> set[Hashable]:
        return self._keys_in("disk")

    slow = disk

    def _keys_in(self, tier: str) -> set[Hashable]:
        """A result is on the device if any part is, and else where its lowest part is."""
        self.evictor.backlog.settle_all()
        found = set()
        for key, result in list(self._results.items()):
            places = {highest(buffer.blocks) for buffer in result.homes}
            if tier == next((t for t in ("device", "disk") if t in places), "host"):
                found.add(key)
        return found

    def _add_up_spilled(self) -> SpilledSize:
        away: dict[Buffer, Tier] = {}
        for key in list(self.evictor.moved):
            if result := self._results.get(key):
                away |= {b: home for b, home in result.homes.items() if home not in b.blocks}
        on_disk = sum(buffer.nbytes for buffer in away if not buffer.blocks)
        return SpilledSize(sum(buffer.nbytes for buffer in away), on_disk)

    def _thaw(self, key: Hashable, result: StoredResult) -> Any:
        value = self.spiller.thaw(key, result)
        self.wake()
        return value

    def _work(self) -> None:
        while not self._closed:
            self._wake.wait(_TIDY_SECONDS)
            self._wake.clear()
            try:
                self.runtime.memory.collect()
                self.spiller.shed()
                if self.evictor.turns.idle_seconds > _KEEP_SECONDS:
                    idle_memory.give_back(self.runtime)
                    idle_memory.empty_torch_cache(self.runtime, sys.maxsize)
                if self._asked_to_evict:
                    self.spiller.relieve(self.host_is_short)
                    self._asked_to_evict = False
                while not (self._closed or self.host_is_short()) and self.spiller.prefetch():
                    pass
            except Exception:
                logging.getLogger("distributed.worker").exception("Spilling failed")


def _sizes(results: Iterable[StoredResult]) -> dict[object, tuple[Tier, int]]:
    """The home and the bytes of each allocation."""
    sizes: dict[object, tuple[Tier, int]] = {}
    for result in results:
        if unsettled := result.unsettled:
            sizes[result] = unsettled
        else:
            sizes |= {buffer: (home, buffer.nbytes) for buffer, home in result.homes.items()}
    return sizes
