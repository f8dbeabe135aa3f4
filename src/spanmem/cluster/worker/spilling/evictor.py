"""Frees memory on demand, by freezing a worker's results and evicting their buffers."""

import contextlib
import logging
import sys
from collections.abc import Container, Generator, Hashable, Iterator
from functools import partial

from spanmem.cluster.worker.results.result import StoredResult
from spanmem.cluster.worker.spilling import idle_memory
from spanmem.cluster.worker.spilling.admission import AdmissionControl
from spanmem.cluster.worker.spilling.backlog import ResultBacklog
from spanmem.cluster.worker.spilling.eviction_policy import EvictionPolicy, ThrottledValue
from spanmem.config import format_size
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime

DEVICE, HOST = Tier.DEVICE, Tier.HOST
logger = logging.getLogger("distributed.worker.spill")  # so that clients can fetch its lines
logger.setLevel(logging.INFO)


class ResultEvictor:
    """The memory manager's `Reclaimer`, which any thread calls when it is short of memory.

    Only `track`, `forget` and `can_free_host_memory` never block, and so suit the event loop.
    """

    def __init__(self, runtime: Runtime, results: dict[Hashable, StoredResult]) -> None:
        self._runtime = runtime
        self._results = results
        self.policy = EvictionPolicy()
        self.admission = AdmissionControl()
        self.backlog = ResultBacklog(self.track)
        self.log_spilling = False
        self.clock = 0
        """Counts the results that have been stored. It is the time in ``last_use``."""

        # These sets may have keys that no longer belong, but never lack one that does.
        self.maybe_spilled: set[Hashable] = set()
        """The results that have been frozen, so that a buffer may be out of its home tier."""
        tiers = runtime.memory.pools
        self._keys_in_tier: dict[Tier, set[Hashable]] = {tier: set() for tier in tiers}
        self._opaque: set[Hashable] = set()  # live, and perhaps far larger than they say

        self._order = {tier: ThrottledValue(partial(self._order_to_keep, tier)) for tier in tiers}
        runtime.memory.reclaimer = self
        runtime.memory.caches.append(partial(idle_memory.empty_torch_cache, runtime))

    def track(self, key: Hashable, result: StoredResult) -> None:
        """Record where a result lies. Call this when it is stored, and whenever it has moved."""
        if result.unregistered:
            return
        for tier, keys in self._keys_in_tier.items():
            if result.bytes_in(tier):
                keys.add(key)
        if not result.live:
            self.maybe_spilled.add(key)
        elif result.opaque:
            self._opaque.add(key)
        if key not in self._results:  # it was released while a thread was moving it
            self._untrack(key)
            if newer := self._results.get(key):  # and the key may have been stored again since
                self.track(key, newer)

    def forget(self, key: Hashable) -> None:
        """Drop the key of a result that has been released."""
        self.backlog.discard(key)
        self._untrack(key)

    def can_free_host_memory(self) -> bool:
        if self._keys_in_tier[HOST] or self._opaque or self.backlog:
            return True
        pool = self._runtime.memory.pools[HOST]
        return pool.used_bytes > pool.charged_bytes

    def evict_one(self, tier: Tier) -> bool:
        """Move the result that is needed last out of a tier, and return whether any could go."""
        if self.backlog.register_all():
            return True  # views now count once, which may be room enough
        for fresh in (False, True):
            # Other threads shorten the same list, so it is only ever sliced.
            order = self._order[tier].get(fresh)
            while last := order[-1:]:
                try:
                    if self._evict(last[0], tier):
                        return True
                except OSError:
                    # Those that have a lower copy already can go without the disk.
                    clean = (key for key in order[::-1] if self._has_lower_copies(key))
                    if any(self._evict(key, tier) for key in clean):
                        return True
                    raise
                del order[-1:]
        return False

    def reclaim(self) -> None:
        """Freeze the results that may hide arrays, which exposes those, and empty torch's cache."""
        for key, result in list(self._results.items()):
            if not result.fully_searched:
                self._try_to_freeze(key, result)
        idle_memory.empty_torch_cache(self._runtime, sys.maxsize)

    def wait_for_retries(self) -> Generator[None]:
        return self.admission.wait_for_retries()

    def freeze_one_opaque(self) -> bool:
        """Freeze an opaque result, to learn its real size. Return False if none can be frozen."""
        in_use = []
        try:
            while True:
                key = self._opaque.pop()
                result = self._results.get(key)
                if not result:
                    continue
                if self._try_to_freeze(key, result):
                    return True
                if result.live and result.can_freeze:
                    in_use.append(key)
        except KeyError:  # the set is empty
            return False
        finally:
            self._opaque.update(in_use)

    @contextlib.contextmanager
    def logging_moves(self, key: Hashable, result: StoredResult, verb: str) -> Iterator[None]:
        """With ``log_spilling``, log each buffer of a result that changes tiers in the block."""
        if not self.log_spilling:
            yield
            return
        before = {buffer: highest_tier_name(buffer.blocks) for buffer in result.homes}
        yield
        for buffer, source in before.items():
            target = highest_tier_name(buffer.blocks)
            if target != source:
                size = format_size(buffer.nbytes)
                logger.info("%s %s of %r from %s to %s", verb, size, key, source, target)

    def _untrack(self, key: Hashable) -> None:
        for keys in (self.maybe_spilled, self._opaque, *self._keys_in_tier.values()):
            keys.discard(key)

    def _order_to_keep(self, tier: Tier) -> list[Hashable]:
        keys = self._keys_in_tier[tier]
        present = {}
        for key in list(keys):
            keys.discard(key)  # before looking, so that a `track` on another thread is not undone
            result = self._results.get(key)
            if result and result.bytes_in(tier):
                keys.add(key)
                present[key] = result
        return self.policy.order_to_keep(present, tier, self.clock)

    def _has_lower_copies(self, key: Hashable) -> bool:
        result = self._results.get(key)
        if not result:
            return False
        return all(buffer.extent or len(buffer.blocks) > 1 for buffer in result.homes)

    def _evict(self, key: Hashable, tier: Tier) -> bool:
        """Freeze a result and evict one of its buffers, and return whether anything changed."""
        result = self._results.get(key)
        if not result or not result.bytes_in(tier):
            return False
        with self._claim(result) as claimed:
            if not claimed:
                return False
            released = self._release_memory(key, result)
        try:
            with self.logging_moves(key, result, "Spilled"):
                evicted = any(self._runtime.memory.evict(buffer, tier) for buffer in result.homes)
                return evicted or released
        finally:
            self.track(key, result)

    def _try_to_freeze(self, key: Hashable, result: StoredResult) -> bool:
        with self._claim(result) as claimed:
            if claimed and self._release_memory(key, result):
                self.track(key, result)
                return True
        return False

    @contextlib.contextmanager
    def _claim(self, result: StoredResult) -> Iterator[bool]:
        """Lock a result without waiting, and yield whether it may be frozen now."""
        if result.unregistered or not result.can_freeze or not result.lock.acquire(blocking=False):
            yield False
            return
        try:
            with self._runtime.memory.operations:
                yield not result.users
        finally:
            result.lock.release()

    def _release_memory(self, key: Hashable, result: StoredResult) -> bool:
        try:
            return result.release_memory()
        except MemoryError:  # its serialiser copies; others may make room for that
            return False
        except Exception as error:
            result.can_freeze = False
            logger.warning("%r stays in memory, because it does not pickle: %r", key, error)
            return False


def highest_tier_name(tiers: Container[Tier]) -> str:
    """Name the highest tier that has a copy of a buffer, given the buffer's ``blocks``."""
    if DEVICE in tiers:
        return "device"
    return "host" if HOST in tiers else "disk"
