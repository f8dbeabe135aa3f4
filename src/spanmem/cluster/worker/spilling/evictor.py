"""Chooses which of a worker's results leaves a tier, and lets it go."""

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
    """The manager's `Tenant`. Only `note`, `forget` and `can_relieve` suit the event loop."""

    def __init__(self, runtime: Runtime, results: dict[Hashable, StoredResult]) -> None:
        self._runtime, self._results = runtime, results
        self.logs = False
        self.outlook, self.turns = EvictionPolicy(), AdmissionControl()
        self.clock = 0
        self.moved: set[Hashable] = set()
        """The keys that may be away from home."""
        self._present: dict[Tier, set[Hashable]] = {tier: set() for tier in runtime.memory.pools}
        self._opaque: set[Hashable] = set()  # live, and perhaps far larger than they say
        self.backlog = ResultBacklog(self.note)
        self._order = {
            tier: ThrottledValue(partial(self._sort, tier)) for tier in runtime.memory.pools
        }
        runtime.memory.reclaimer = self
        runtime.memory.caches.append(partial(idle_memory.empty_torch_cache, runtime))

    def note(self, key: Hashable, result: StoredResult) -> None:
        """A result has come, or has changed tiers."""
        if result.unsettled:
            return
        for tier, keys in self._present.items():
            if result.bytes_in(tier):
                keys.add(key)
        if not result.live:
            self.moved.add(key)
        elif result.opaque:
            self._opaque.add(key)
        if key not in self._results:  # released while a thread was moving it
            self._strike(key)
            if newer := self._results.get(key):
                self.note(key, newer)

    def forget(self, key: Hashable) -> None:
        self.backlog.discard(key)
        self._strike(key)

    def _strike(self, key: Hashable) -> None:
        for keys in (self.moved, self._opaque, *self._present.values()):
            keys.discard(key)

    def can_relieve(self) -> bool:
        host = self._runtime.memory.pools[HOST]
        return (
            bool(self._present[HOST] or self._opaque or self.backlog)
            or host.used_bytes > host.charged_bytes
        )

    def evict_one(self, tier: Tier) -> bool:
        if self.backlog.settle_all():
            return True  # views now count once, which may be room enough
        for fresh in (False, True):
            order = self._order[tier].get(fresh)
            while last := order[-1:]:
                try:
                    if self._evict(last[0], tier):
                        return True
                except OSError:
                    # Those that have a lower copy already can go without the disk.
                    clean = (key for key in order[::-1] if self._is_clean(key))
                    if any(self._evict(key, tier) for key in clean):
                        return True
                    raise
                del order[-1:]
        return False

    def reclaim(self) -> None:
        for key, result in list(self._results.items()):
            if not result.searched_whole:
                with self._claim(result) as claimed:
                    if claimed and self._let_go(key, result):
                        self.note(key, result)
        idle_memory.empty_torch_cache(self._runtime, sys.maxsize)

    def wait_for_retries(self) -> Generator[None]:
        return self.turns.wait_for_retries()

    def freeze_an_opaque(self) -> bool:
        """Its pickle shows its real size. False if none can be frozen."""
        in_use = []
        try:
            while True:
                key = self._opaque.pop()
                if not (result := self._results.get(key)):
                    continue
                with self._claim(result) as claimed:
                    if claimed and self._let_go(key, result):
                        self.note(key, result)
                        return True
                if result.live and result.can_freeze:
                    in_use.append(key)
        except KeyError:
            return False
        finally:
            self._opaque.update(in_use)

    @contextlib.contextmanager
    def logging(self, key: Hashable, result: StoredResult, verb: str) -> Iterator[None]:
        if not self.logs:
            yield
            return
        before = {buffer: highest(buffer.blocks) for buffer in result.homes}
        yield
        for buffer, source in before.items():
            if (target := highest(buffer.blocks)) != source:
                size = format_size(buffer.nbytes)
                logger.info("%s %s of %r from %s to %s", verb, size, key, source, target)

    def _sort(self, tier: Tier) -> list[Hashable]:
        present = {}
        for key in list(self._present[tier]):
            self._present[tier].discard(key)
            if (result := self._results.get(key)) and result.bytes_in(tier):
                self._present[tier].add(key)
                present[key] = result
        return self.outlook.keeping_order(present, tier, self.clock)

    def _is_clean(self, key: Hashable) -> bool:
        result = self._results.get(key)
        return bool(result and all(b.extent or len(b.blocks) > 1 for b in result.homes))

    def _evict(self, key: Hashable, tier: Tier) -> bool:
        """Let go of a result, and evict one of its buffers. False if that changed nothing."""
        if not (result := self._results.get(key)) or not result.bytes_in(tier):
            return False
        with self._claim(result) as claimed:
            if not claimed:
                return False
            changed = self._let_go(key, result)
        try:
            with self.logging(key, result, "Spilled"):
                return (
                    any(self._runtime.memory.evict(buffer, tier) for buffer in result.homes)
                    or changed
                )
        finally:
            self.note(key, result)

    @contextlib.contextmanager
    def _claim(self, result: StoredResult) -> Iterator[bool]:
        if result.unsettled or not result.can_freeze or not result.lock.acquire(blocking=False):
            yield False
            return
        try:
            with self._runtime.memory.operations:
                yield not result.pins
        finally:
            result.lock.release()

    def _let_go(self, key: Hashable, result: StoredResult) -> bool:
        try:
            return result.let_go()
        except MemoryError:  # its serialiser copies; others may make room for that
            return False
        except Exception as error:
            result.can_freeze = False
            logger.warning("%r stays in memory, because it does not pickle: %r", key, error)
            return False


def highest(tiers: Container[Tier]) -> str:
    return "device" if DEVICE in tiers else "host" if HOST in tiers else "disk"
