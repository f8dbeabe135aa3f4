"""Keeps a worker's results to their limit, and brings them back for its tasks."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from spanmem.cluster.worker.results.result import StoredResult
from spanmem.cluster.worker.spilling import idle_memory
from spanmem.cluster.worker.spilling.evictor import ResultEvictor, logger
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime

DEVICE, HOST = Tier.DEVICE, Tier.HOST
_TASKS_AHEAD = 16
_REST_SECONDS = 1.0  # after a failed spill


class ResultSpiller:
    """Results beyond ``limit`` bytes leave the device. Only the ``is_`` methods never block."""

    def __init__(
        self,
        runtime: Runtime,
        results: dict[Hashable, StoredResult],
        evictor: ResultEvictor,
        limit: int | None,
    ) -> None:
        self._runtime, self._results, self._evictor = runtime, results, evictor
        self.limit = limit
        self._bus = threading.Lock()  # one thread at a time makes room and fills it
        self._last_spill: Any = None
        self._rest_until = 0.0
        self._last_failure = ""

    def is_over(self) -> bool:
        """Whether `shed` has work to do."""
        over = self._over_limit(0) or any(
            p.used_bytes > p.budget for p in self._runtime.memory.pools.values()
        )
        return over and time.monotonic() >= self._rest_until

    def shed(self) -> None:
        """Evict until the limit and the budgets are kept, or all that is left is in use."""
        if self.is_over():
            with self._bus:
                self._shed(0)

    def is_ready(self, inputs: Iterable[StoredResult]) -> bool:
        """Whether a task can start without `admit`."""
        busy = self.is_over() or idle_memory.crowds_torch(self._runtime)
        return not busy and all(result.live and not result.lock.locked() for result in inputs)

    def admit(self, inputs: dict[Hashable, StoredResult], pin: object) -> None:
        """Make a task's pinned inputs live. Raises if they cannot all be."""
        self._runtime.activate()
        with contextlib.closing(self._evictor.wait_for_retries()) as chances:
            while not self._try_fetching(inputs, pin):
                if next(chances, False) is False:
                    _pin(inputs.values(), pin)
                    self._fetch(inputs)
                    break
                _pin(inputs.values(), pin)
        for key, result in inputs.items():
            self.thaw(key, result)
        if idle_memory.crowds_torch(self._runtime):
            idle_memory.give_back(self._runtime)

    def thaw(self, key: Hashable, result: StoredResult) -> Any:
        self._runtime.activate()
        with result.lock, self._evictor.logging(key, result, "Unspilled"):
            value = result.thaw()
        self._evictor.note(key, result)
        return value

    def prefetch(self) -> bool:
        """Start fetching the next input that is away, if that displaces nothing needed sooner."""
        window, wanted = self._window()
        if not wanted or time.monotonic() < self._rest_until:
            return False
        (key, result), working, pin = wanted, self._runtime.memory.operations, object()
        with self._bus, working.first_try(), working:
            _pin(window, pin)
            try:
                coming = result.bytes_away(DEVICE)
                self._shed(coming)
                if coming and self._over_limit(coming):
                    return False
                with working.locking(result.lock), self._evictor.logging(key, result, "Unspilled"):
                    result.fetch(tables_too=True)
            except Exception:  # the task will meet the same, and raise it
                return False
            finally:
                self._evictor.note(key, result)
                _unpin(window, pin)
        return not result.bytes_away(DEVICE) + result.bytes_away(HOST)

    def relieve(self, excess: Callable[[], bool]) -> None:
        """Give host memory back to the system while ``excess()`` is true."""
        host = self._runtime.memory.pools[HOST]
        with self._surviving():
            host.trim()
            while excess() and time.monotonic() >= self._rest_until:
                if not (self._runtime.memory.evict_one(HOST) or self._evictor.freeze_an_opaque()):
                    break
                host.trim()

    def _over_limit(self, coming: int) -> bool:
        if self.limit is None or not self._runtime.gpu:
            return False
        coming += self._evictor.backlog.device_bytes
        return self._runtime.memory.spillable_bytes(DEVICE) + coming > self.limit

    def _shed(self, coming: int) -> None:
        runtime, gpu = self._runtime, self._runtime.gpu
        if time.monotonic() < self._rest_until:
            return
        with self._surviving():
            while gpu and self._over_limit(coming) and self._evictor.evict_one(DEVICE):
                # One copy runs and one waits. More would let results outgrow the limit unseen.
                earlier, self._last_spill = self._last_spill, gpu.record(gpu.d2h_stream)
                if earlier:
                    earlier.synchronize()
            for tier, pool in reversed(runtime.memory.pools.items()):
                while pool.used_bytes > pool.budget and not pool.try_charge(0):
                    if not runtime.memory.evict_one(tier):
                        break

    def _try_fetching(self, inputs: dict[Hashable, StoredResult], pin: object) -> bool:
        """On failure the inputs are unpinned, so that running tasks can have their room."""
        if all(result.fetched for result in inputs.values()):
            self.shed()
            return True
        working = self._runtime.memory.operations
        with self._bus, working.first_try(), working:
            try:
                self._fetch(inputs)
            except OutOfMemory:
                _unpin(inputs.values(), pin)
                return False
        return True

    def _fetch(self, inputs: dict[Hashable, StoredResult]) -> None:
        for key, result in inputs.items():
            if not result.fetched:
                coming = result.bytes_away(DEVICE)
                self._shed(coming)
                idle_memory.empty_torch_cache(self._runtime, coming)
                try:
                    with (
                        self._runtime.memory.operations.locking(result.lock),
                        self._evictor.logging(key, result, "Unspilled"),
                    ):
                        result.fetch()
                finally:
                    self._evictor.note(key, result)

    def _window(self) -> tuple[list[StoredResult], tuple[Hashable, StoredResult] | None]:
        """The next inputs, up to the first that is away, if all fit in a third of their tiers."""
        room = {tier: pool.budget // 3 for tier, pool in self._runtime.memory.pools.items()}
        if self._runtime.gpu and self.limit is not None:
            room[DEVICE] = min(room[DEVICE], self.limit // 3)
        window = []
        for key in self._evictor.outlook.next_keys(_TASKS_AHEAD) if self._evictor.moved else ():
            if result := self._results.get(key):
                window.append(result)
                for buffer, home in result.homes.items():
                    room[home] -= buffer.nbytes
                if min(room.values()) < 0:
                    break
                if result.bytes_away(DEVICE) + result.bytes_away(HOST) and not result.pins:
                    return window, (key, result)
        return window, None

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


def _pin(results: Iterable[StoredResult], pin: object) -> None:
    for result in results:
        result.pins.add(pin)


def _unpin(results: Iterable[StoredResult], pin: object) -> None:
    for result in results:
        result.pins.discard(pin)
