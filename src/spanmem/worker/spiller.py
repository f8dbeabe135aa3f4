"""Moves a worker's results down and up. Nothing here runs on the event loop but `note`."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from spanmem.config import format_size
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import Manager
from spanmem.worker import neighbours
from spanmem.worker.outlook import Cached, Outlook
from spanmem.worker.result import Result
from spanmem.worker.turns import Turns

DEVICE, HOST = Tier.DEVICE, Tier.HOST
logger = logging.getLogger("distributed.worker.spill")  # so that clients can fetch its lines
logger.setLevel(logging.INFO)
_TASKS_AHEAD = 16
_REST_SECONDS = 1.0  # after a failed spill


class Spiller:
    """The manager's tenant. Results beyond ``limit`` bytes leave the device."""

    def __init__(self, memory: Manager, results: dict[Hashable, Result], limit: int | None) -> None:
        self._memory, self._results = memory, results
        self.limit = limit
        self.logs = False
        self.outlook, self.turns = Outlook(), Turns()
        self.clock = 0
        self.moved: set[Hashable] = set()
        """The keys that may be away from home."""
        self._present: dict[Tier, set[Hashable]] = {tier: set() for tier in memory.pools}
        self._opaque: set[Hashable] = set()  # live, and perhaps far larger than they say
        self._order = {tier: Cached(partial(self._sort, tier)) for tier in memory.pools}
        self._bus = threading.Lock()  # one thread at a time makes room and fills it
        self._last_spill: Any = None
        self._rest_until = 0.0
        self._last_failure = ""
        memory.tenant = self
        memory.caches.append(partial(neighbours.empty_torch_cache, memory))

    def note(self, key: Hashable, result: Result) -> None:
        """A result has come, or has changed tiers."""
        for tier, keys in self._present.items():
            if result.bytes_in(tier):
                keys.add(key)
        if not result.live:
            self.moved.add(key)
        elif result.opaque:
            self._opaque.add(key)

    def forget(self, key: Hashable) -> None:
        for keys in (self.moved, self._opaque, *self._present.values()):
            keys.discard(key)

    def can_relieve(self) -> bool:
        host = self._memory.pools[HOST]
        return bool(self._present[HOST] or self._opaque) or host.taken > host.charged

    def is_over(self) -> bool:
        """Whether `shed` has work to do."""
        over = self._over_limit(0) or any(p.taken > p.budget for p in self._memory.pools.values())
        return over and time.monotonic() >= self._rest_until

    def shed(self) -> None:
        """Evict until the limit and the budgets are kept, or all that is left is in use."""
        if self.is_over():
            with self._bus:
                self._shed(0)

    def is_ready(self, inputs: Iterable[Result]) -> bool:
        """Whether a task can start without `admit`."""
        busy = self.is_over() or neighbours.crowds_torch(self._memory)
        return not busy and all(result.live and not result.lock.locked() for result in inputs)

    def admit(self, inputs: dict[Hashable, Result], pin: object) -> None:
        """Make a task's pinned inputs live. Raises if they cannot all be."""
        self._memory.activate()
        with contextlib.closing(self.more_chances()) as chances:
            while not self._try_fetching(inputs, pin):
                if next(chances, False) is False:
                    _pin(inputs.values(), pin)
                    self._fetch(inputs)
                    break
                _pin(inputs.values(), pin)
        for key, result in inputs.items():
            self.thaw(key, result)
        if neighbours.crowds_torch(self._memory):
            neighbours.give_back(self._memory)

    def thaw(self, key: Hashable, result: Result) -> Any:
        self._memory.activate()
        with result.lock, self._logging(key, result, "Unspilled"):
            value = result.thaw()
        self.note(key, result)
        return value

    def prefetch(self) -> bool:
        """Start fetching the next input that is away, if that displaces nothing needed sooner."""
        window, wanted = self._window()
        if not wanted or time.monotonic() < self._rest_until:
            return False
        (key, result), working, pin = wanted, self._memory.working, object()
        with self._bus, working.first_try(), working:
            _pin(window, pin)
            try:
                coming = result.bytes_away(DEVICE)
                self._shed(coming)
                if coming and self._over_limit(coming):
                    return False
                with result.lock, self._logging(key, result, "Unspilled"):
                    result.fetch(tables_too=True)
            except Exception:  # the task will meet the same, and raise it
                return False
            finally:
                self.note(key, result)
                _unpin(window, pin)
        return not result.bytes_away(DEVICE) + result.bytes_away(HOST)

    def relieve(self, excess: Any) -> None:
        """Give host memory back to the system while ``excess()`` is true."""
        host = self._memory.pools[HOST]
        with self._surviving():
            host.trim()
            while excess() and time.monotonic() >= self._rest_until:
                if not (self._memory.evict_one(HOST) or self._freeze_an_opaque()):
                    break
                host.trim()

    # As the manager's tenant.

    def evict_one(self, tier: Tier) -> bool:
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

    def dig(self) -> None:
        for key, result in list(self._results.items()):
            if not result.searched_whole:
                with self._claim(result) as claimed:
                    if claimed and self._let_go(key, result):
                        self.note(key, result)
        neighbours.empty_torch_cache(self._memory, sys.maxsize)

    def more_chances(self) -> Generator[None]:
        return self.turns.more_chances()

    # The rest is private.

    def _over_limit(self, coming: int) -> bool:
        if self.limit is None or not self._memory.gpu:
            return False
        return self._memory.spillable_bytes(DEVICE) + coming > self.limit

    def _shed(self, coming: int) -> None:
        memory, gpu = self._memory, self._memory.gpu
        if time.monotonic() < self._rest_until:
            return
        with self._surviving():
            while gpu and self._over_limit(coming) and self.evict_one(DEVICE):
                # One copy runs and one waits. More would let results outgrow the limit unseen.
                earlier, self._last_spill = self._last_spill, gpu.record(gpu.down)
                if earlier:
                    earlier.synchronize()
            for tier, pool in reversed(memory.pools.items()):
                while pool.taken > pool.budget and not pool.try_charge(0):
                    if not memory.evict_one(tier):
                        break

    def _try_fetching(self, inputs: dict[Hashable, Result], pin: object) -> bool:
        """On failure the inputs are unpinned, so that running tasks can have their room."""
        if all(result.fetched for result in inputs.values()):
            self.shed()
            return True
        working = self._memory.working
        with self._bus, working.first_try(), working:
            try:
                self._fetch(inputs)
            except OutOfMemory:
                _unpin(inputs.values(), pin)
                return False
        return True

    def _fetch(self, inputs: dict[Hashable, Result]) -> None:
        for key, result in inputs.items():
            if not result.fetched:
                coming = result.bytes_away(DEVICE)
                self._shed(coming)
                neighbours.empty_torch_cache(self._memory, coming)
                try:
                    with result.lock, self._logging(key, result, "Unspilled"):
                        result.fetch()
                finally:
                    self.note(key, result)

    def _window(self) -> tuple[list[Result], tuple[Hashable, Result] | None]:
        """The next inputs, up to the first that is away, if all fit in a third of their tiers."""
        room = {tier: pool.budget // 3 for tier, pool in self._memory.pools.items()}
        if self._memory.gpu and self.limit is not None:
            room[DEVICE] = min(room[DEVICE], self.limit // 3)
        window = []
        for key in self.outlook.next_keys(_TASKS_AHEAD) if self.moved else ():
            if result := self._results.get(key):
                window.append(result)
                for buffer, home in result.homes.items():
                    room[home] -= buffer.nbytes
                if min(room.values()) < 0:
                    break
                if result.bytes_away(DEVICE) + result.bytes_away(HOST) and not result.pins:
                    return window, (key, result)
        return window, None

    def _sort(self, tier: Tier) -> list[Hashable]:
        present = {}
        for key in list(self._present[tier]):
            self._present[tier].discard(key)
            if (result := self._results.get(key)) and result.bytes_in(tier):
                self._present[tier].add(key)
                present[key] = result
        return self.outlook.keeping_order(present, tier, self.clock)

    def _freeze_an_opaque(self) -> bool:
        """Its pickle shows its real size."""
        for key in list(self._opaque):
            if result := self._results.get(key):
                with self._claim(result) as claimed:
                    if claimed and self._let_go(key, result):
                        self._opaque.discard(key)
                        self.note(key, result)
                        return True
            if not (result and result.live and result.can_freeze):
                self._opaque.discard(key)
        return False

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
            with self._logging(key, result, "Spilled"):
                return any(self._memory.evict(buffer, tier) for buffer in result.homes) or changed
        finally:
            self.note(key, result)

    @contextlib.contextmanager
    def _claim(self, result: Result) -> Iterator[bool]:
        if not result.can_freeze or not result.lock.acquire(blocking=False):
            yield False
            return
        try:
            with self._memory.working:
                yield not result.pins
        finally:
            result.lock.release()

    def _let_go(self, key: Hashable, result: Result) -> bool:
        try:
            return result.let_go()
        except MemoryError:  # its serialiser copies; others may make room for that
            return False
        except Exception as error:
            result.can_freeze = False
            logger.warning("%r stays in memory, because it does not pickle: %r", key, error)
            return False

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """A spill that nobody waits for may fail. The result then stays where it is."""
        try:
            yield
        except (OSError, MemoryError) as error:
            self._rest_until = time.monotonic() + _REST_SECONDS
            if str(error) != self._last_failure:
                self._last_failure = str(error)
                logger.warning("Results stay in memory, because spilling failed: %s", error)

    @contextlib.contextmanager
    def _logging(self, key: Hashable, result: Result, verb: str) -> Iterator[None]:
        if not self.logs:
            yield
            return
        before = {buffer: highest(buffer.blocks) for buffer in result.homes}
        yield
        for buffer, source in before.items():
            if (target := highest(buffer.blocks)) != source:
                size = format_size(buffer.nbytes)
                logger.info("%s %s of %r from %s to %s", verb, size, key, source, target)


def highest(tiers: Sequence[Tier] | dict[Tier, Any]) -> str:
    return "device" if DEVICE in tiers else "host" if HOST in tiers else "disk"


def _pin(results: Iterable[Result], pin: object) -> None:
    for result in results:
        result.pins.add(pin)


def _unpin(results: Iterable[Result], pin: object) -> None:
    for result in results:
        result.pins.discard(pin)
