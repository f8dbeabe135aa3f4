"""The mapping from keys to results that replaces a Dask worker's ``data``."""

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
from spanmem.cluster.worker.spilling.evictor import ResultEvictor, highest_tier_name
from spanmem.cluster.worker.spilling.spiller import ResultSpiller
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime.runtime import Runtime
from spanmem.threads import start_thread

sending: ContextVar[bool] = ContextVar("sending", default=False)
"""Set while Dask reads results in order to send them.

The store then returns the `StoredResult` itself for one that takes work to send, and does not move
it. The worker later passes that to `ResultStore.prepare_to_send` on another thread.
"""

_TIDY_SECONDS = 0.5
_IDLE_SECONDS = 10.0  # with no task, after which free device memory goes back to the driver


class ResultStore(MutableMapping[Hashable, Any]):
    """A Dask worker's results, which spill from the GPU to host memory and then to disk.

    Only reading a spilled result blocks, and `SpillingWorker` has done that beforehand on another
    thread. A thread of the store's own spills and prefetches, until `close`.
    """

    def __init__(self, runtime: Runtime, limit: int | None) -> None:
        self.runtime = runtime
        self._allocations = AllocationIndex(runtime)
        self._results: dict[Hashable, StoredResult] = {}
        self.evictor = ResultEvictor(runtime, self._results)
        self.spiller = ResultSpiller(runtime, self._results, self.evictor, limit)
        self.host_is_short: Callable[[], bool] = lambda: False
        """Says whether the process is over Dask's target, so that `evict` should go on."""
        self._spilled_total = ThrottledValue(self._add_up_spilled)
        self._eviction_requested = False
        self._closed = False
        self._wake = threading.Event()
        runtime.memory.copier.time_bus_copies = True
        start_thread("spill", self._run_background_thread)

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __contains__(self, key: object) -> bool:
        return key in self._results

    def __setitem__(self, key: Hashable, value: object) -> None:
        if key in self._results:
            del self[key]
        evictor = self.evictor
        result = StoredResult(self._allocations, value, lazily=not evictor.maybe_spilled)
        evictor.clock += 1
        result.last_use = evictor.clock
        self._results[key] = result
        if unregistered := result.unregistered:
            evictor.backlog.add(key, result, *unregistered)
        evictor.track(key, result)
        if self.spiller.needs_spilling():
            self.wake()

    def __getitem__(self, key: Hashable) -> Any:
        result = self._results[key]
        result.last_use = self.evictor.clock
        result.is_new = False
        value = result.value  # read once, since another thread may freeze the result
        if sending.get():
            if result.unregistered:
                self.evictor.backlog.register(key, result)
            if value is FROZEN or result.needs_frames:
                return result
        return self._thaw(key, result) if value is FROZEN else value

    def __delitem__(self, key: Hashable) -> None:
        del self._results[key]
        self.evictor.forget(key)
        for pool in self.runtime.memory.pools.values():
            pool.collect(timeout=0)

    def clear(self) -> None:
        """Release every result. The inherited method would read each one back first."""
        for key in list(self._results):
            del self[key]

    def mark_in_use(self, keys: Iterable[Hashable], user: object) -> dict[Hashable, StoredResult]:
        """Return the results that are here, and keep them until ``user`` leaves their ``users``."""
        results = self._results_among(keys)
        for result in results.values():
            result.users.add(user)
        return results

    def would_crowd(self, keys: Iterable[Hashable], in_use: Iterable[StoredResult]) -> bool:
        """Return whether a task with these inputs had better wait for the running ones.

        It had, if they would add much to those ``in_use``, and leave under half of a budget to work
        in. Once a task has started, it cannot give back what it has.
        """
        used = _allocation_sizes(in_use)
        wanted = _allocation_sizes(self._results_among(keys).values())
        added = [size for allocation, size in wanted.items() if allocation not in used]
        for tier, pool in self.runtime.memory.pools.items():
            used_bytes = sum(nbytes for home, nbytes in used.values() if home is tier)
            added_bytes = sum(nbytes for home, nbytes in added if home is tier)
            both_matter = min(used_bytes, added_bytes) > pool.budget // 16
            if both_matter and used_bytes + added_bytes > pool.budget // 2:
                return True
        return False

    def prepare_to_send(
        self, key: Hashable, result: StoredResult, for_a_worker: bool, from_device: bool
    ) -> Any:
        """Return what Dask should serialise in a result's place. This blocks."""
        self.runtime.activate()
        if result.needs_frames:
            return result.to_frames(for_a_worker, from_device)
        return self._thaw(key, result)

    def wake(self) -> None:
        """Have the background thread look now for something to spill or to prefetch."""
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self.runtime.memory.reclaimer = None
        self.wake()

    # Dask's memory monitor and metrics, and dask-cuda's users, expect the names that follow.

    @property
    def fast(self) -> bool:
        """Whether `evict` has anything to try."""
        return self.evictor.can_free_host_memory()

    def evict(self) -> int:
        """Start freeing host memory. None is free yet on return, which -1 stands for."""
        self._eviction_requested = True
        self.wake()
        return -1

    @property
    def spilled_total(self) -> SpilledSize:
        """The bytes that are out of the tier that they are used in, and those on the disk."""
        return self._spilled_total.get()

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

    def _keys_in(self, tier_name: str) -> set[Hashable]:
        self.evictor.backlog.register_all()
        results = list(self._results.items())
        return {key for key, result in results if _tier_name(result) == tier_name}

    def _results_among(self, keys: Iterable[Hashable]) -> dict[Hashable, StoredResult]:
        results = {}
        for key in keys:
            if result := self._results.get(key):
                results[key] = result
        return results

    def _add_up_spilled(self) -> SpilledSize:
        spilled: set[Buffer] = set()
        for result in self._results_among(list(self.evictor.maybe_spilled)).values():
            spilled.update(
                buffer for buffer, home in result.homes.items() if home not in buffer.blocks
            )
        on_disk = sum(buffer.nbytes for buffer in spilled if not buffer.blocks)
        return SpilledSize(sum(buffer.nbytes for buffer in spilled), on_disk)

    def _thaw(self, key: Hashable, result: StoredResult) -> Any:
        value = self.spiller.thaw(key, result)
        self.wake()
        return value

    def _run_background_thread(self) -> None:
        while not self._closed:
            self._wake.wait(_TIDY_SECONDS)
            self._wake.clear()
            try:
                self._spill_and_prefetch()
            except Exception:
                logging.getLogger("distributed.worker").exception("Spilling failed")

    def _spill_and_prefetch(self) -> None:
        self.runtime.memory.collect()
        self.spiller.spill_excess()
        if self.evictor.admission.idle_seconds > _IDLE_SECONDS:
            idle_memory.release_to_driver(self.runtime)
            idle_memory.empty_torch_cache(self.runtime, sys.maxsize)
        if self._eviction_requested:
            self.spiller.free_host_memory(self.host_is_short)
            self._eviction_requested = False
        while not (self._closed or self.host_is_short()):
            if not self.spiller.prefetch():
                break


def _tier_name(result: StoredResult) -> str:
    """Name a result's tier: the device if any part is there, and else that of its lowest part."""
    names = {highest_tier_name(buffer.blocks) for buffer in result.homes}
    if "device" in names:
        return "device"
    return "disk" if "disk" in names else "host"


def _allocation_sizes(results: Iterable[StoredResult]) -> dict[object, tuple[Tier, int]]:
    """Return the home tier and the bytes of each distinct allocation under some results."""
    sizes: dict[object, tuple[Tier, int]] = {}
    for result in results:
        if unregistered := result.unregistered:
            sizes[result] = unregistered
        else:
            sizes |= {buffer: (home, buffer.nbytes) for buffer, home in result.homes.items()}
    return sizes
