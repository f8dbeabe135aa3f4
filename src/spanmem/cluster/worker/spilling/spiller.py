"""Keeps a worker's results within their limit, and brings them back for its tasks."""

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
_PREFETCH_TASKS = 16
_BACKOFF_SECONDS = 1.0  # after a failed spill


class ResultSpiller:
    """Spills results ahead of need, and fetches tasks' inputs.

    Only `needs_spilling` and `can_start_at_once` never block, and so suit the event loop.
    """

    def __init__(
        self,
        runtime: Runtime,
        results: dict[Hashable, StoredResult],
        evictor: ResultEvictor,
        limit: int | None,
    ) -> None:
        self.limit = limit
        """The bytes of results beyond which they leave the GPU. None is no limit."""
        self._runtime = runtime
        self._results = results
        self._evictor = evictor
        self._transfer_lock = threading.Lock()  # one thread at a time makes room and fills it
        self._last_spill_event: Any = None
        self._backoff_until = 0.0
        self._last_failure = ""

    def needs_spilling(self) -> bool:
        """Return whether `spill_excess` has work to do."""
        pools = self._runtime.memory.pools.values()
        is_over = self._is_over_limit(0) or any(pool.used_bytes > pool.budget for pool in pools)
        return is_over and not self._is_backing_off()

    def spill_excess(self) -> None:
        """Evict until the limit and the budgets are kept, or all that is left is in use."""
        if self.needs_spilling():
            with self._transfer_lock:
                self._make_room(0)

    def can_start_at_once(self, inputs: Iterable[StoredResult]) -> bool:
        """Return whether a task can start without `admit`."""
        if self.needs_spilling() or idle_memory.pool_crowds_out_torch(self._runtime):
            return False
        return all(result.live and not result.lock.locked() for result in inputs)

    def admit(self, inputs: dict[Hashable, StoredResult], user: object) -> None:
        """Make a task's inputs live, or raise. ``user`` stands for the task in their ``users``.

        If they do not fit, this tries again each time that another task ends.
        """
        self._runtime.activate()
        with contextlib.closing(self._evictor.wait_for_retries()) as retries:
            while not self._try_to_fetch(inputs, user):
                another_task_ended = next(retries, False) is not False
                _add_user(inputs.values(), user)
                if not another_task_ended:
                    self._fetch(inputs)  # the last try, whose error is the task's
                    break
        for key, result in inputs.items():
            self.thaw(key, result)
        if idle_memory.pool_crowds_out_torch(self._runtime):
            idle_memory.release_to_driver(self._runtime)

    def thaw(self, key: Hashable, result: StoredResult) -> Any:
        """Make a result live, and return its value."""
        self._runtime.activate()
        with result.lock, self._evictor.logging_moves(key, result, "Unspilled"):
            value = result.thaw()
        self._evictor.track(key, result)
        return value

    def prefetch(self) -> bool:
        """Start fetching the next spilled input, unless that would displace one needed sooner.

        Returns whether it did, so that another call is worthwhile.
        """
        upcoming, first_spilled = self._upcoming_inputs()
        if not first_spilled or self._is_backing_off():
            return False
        key, result = first_spilled
        operations = self._runtime.memory.operations
        user = object()
        with self._transfer_lock, operations.first_try(), operations:
            _add_user(upcoming, user)
            try:
                incoming_bytes = result.bytes_to_fetch(DEVICE)
                self._make_room(incoming_bytes)
                if incoming_bytes and self._is_over_limit(incoming_bytes):
                    return False
                self._fetch_one(key, result, tables_too=True)
            except Exception:  # the task will meet the same error, and raise it
                return False
            finally:
                self._evictor.track(key, result)
                _remove_user(upcoming, user)
        return not _is_spilled(result)

    def free_host_memory(self, is_short: Callable[[], bool]) -> None:
        """Give host memory back to the system for as long as ``is_short()`` is true."""
        memory = self._runtime.memory
        pool = memory.pools[HOST]
        with self._backing_off_on_failure():
            pool.trim()
            while is_short() and not self._is_backing_off():
                if not (memory.evict_one(HOST) or self._evictor.freeze_one_opaque()):
                    break
                pool.trim()

    def _is_backing_off(self) -> bool:
        return time.monotonic() < self._backoff_until

    def _is_over_limit(self, incoming_bytes: int) -> bool:
        if self.limit is None or not self._runtime.gpu:
            return False
        unregistered_bytes = self._evictor.backlog.device_bytes
        registered_bytes = self._runtime.memory.spillable_bytes(DEVICE)
        return unregistered_bytes + registered_bytes + incoming_bytes > self.limit

    def _make_room(self, incoming_bytes: int) -> None:
        """Evict until ``incoming_bytes`` more would keep the limit, and each budget is kept."""
        if self._is_backing_off():
            return
        memory, gpu = self._runtime.memory, self._runtime.gpu
        with self._backing_off_on_failure():
            while gpu and self._is_over_limit(incoming_bytes) and self._evictor.evict_one(DEVICE):
                # One copy runs and one waits. More would let results outgrow the limit unseen.
                earlier = self._last_spill_event
                self._last_spill_event = gpu.record(gpu.d2h_stream)
                if earlier:
                    earlier.synchronize()
            for tier, pool in reversed(memory.pools.items()):
                while pool.used_bytes > pool.budget and not pool.try_charge(0):
                    if not memory.evict_one(tier):
                        break

    def _try_to_fetch(self, inputs: dict[Hashable, StoredResult], user: object) -> bool:
        """Fetch a task's inputs if they fit. If not, give them up, to leave running tasks room."""
        if all(result.fetched for result in inputs.values()):
            self.spill_excess()
            return True
        operations = self._runtime.memory.operations
        with self._transfer_lock, operations.first_try(), operations:
            try:
                self._fetch(inputs)
            except OutOfMemory:
                _remove_user(inputs.values(), user)
                return False
        return True

    def _fetch(self, inputs: dict[Hashable, StoredResult]) -> None:
        for key, result in inputs.items():
            if not result.fetched:
                incoming_bytes = result.bytes_to_fetch(DEVICE)
                self._make_room(incoming_bytes)
                idle_memory.empty_torch_cache(self._runtime, incoming_bytes)
                try:
                    self._fetch_one(key, result, tables_too=False)
                finally:
                    self._evictor.track(key, result)

    def _fetch_one(self, key: Hashable, result: StoredResult, *, tables_too: bool) -> None:
        with (
            self._runtime.memory.operations.locking(result.lock),
            self._evictor.logging_moves(key, result, "Unspilled"),
        ):
            result.fetch(tables_too)

    def _upcoming_inputs(self) -> tuple[list[StoredResult], tuple[Hashable, StoredResult] | None]:
        """Return the next tasks' inputs up to the first that is spilled, and that one with its key.

        The second item is None unless all those inputs fit in a third of their tiers.
        """
        if not self._evictor.maybe_spilled:
            return [], None
        bytes_left = {tier: pool.budget // 3 for tier, pool in self._runtime.memory.pools.items()}
        if self._runtime.gpu and self.limit is not None:
            bytes_left[DEVICE] = min(bytes_left[DEVICE], self.limit // 3)
        upcoming = []
        for key in self._evictor.policy.next_inputs(_PREFETCH_TASKS):
            if result := self._results.get(key):
                upcoming.append(result)
                for buffer, home in result.homes.items():
                    bytes_left[home] -= buffer.nbytes
                if min(bytes_left.values()) < 0:
                    break
                if _is_spilled(result) and not result.users:
                    return upcoming, (key, result)
        return upcoming, None

    @contextlib.contextmanager
    def _backing_off_on_failure(self) -> Iterator[None]:
        """Let a spill that nobody waits for fail. The results then stay where they are a while."""
        try:
            yield
        except (OSError, MemoryError) as error:
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
            if str(error) != self._last_failure:
                self._last_failure = str(error)
                logger.warning("Results stay in memory, because spilling failed: %s", error)


def _is_spilled(result: StoredResult) -> bool:
    return result.bytes_to_fetch(DEVICE) + result.bytes_to_fetch(HOST) > 0


def _add_user(results: Iterable[StoredResult], user: object) -> None:
    for result in results:
        result.users.add(user)


def _remove_user(results: Iterable[StoredResult], user: object) -> None:
    for result in results:
        result.users.discard(user)
