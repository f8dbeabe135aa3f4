"""What a worker's queue will need, and so what to evict and what to fetch."""

import heapq
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from spanmem.cluster.worker.results.array_layout import SMALL_BYTES
from spanmem.cluster.worker.results.result import StoredResult
from spanmem.memory.buffer import Tier

_Value = TypeVar("_Value")
_PENDING = frozenset({"waiting", "ready", "constrained", "executing"})
_TASKS_AHEAD = 256
_STILL_NEW = 2  # results that have come since


class ThrottledValue(Generic[_Value]):
    """A value that is computed again each time, unless that would take a twentieth of the time."""

    def __init__(self, compute: Callable[[], _Value]) -> None:
        self._compute = compute
        self._good_until = 0.0

    def get(self, fresh: bool = False) -> _Value:
        start = time.monotonic()
        if fresh or start >= self._good_until:
            work = time.thread_time()
            self._value = self._compute()
            work = time.thread_time() - work
            self._good_until = start + 20 * work if work > 0.001 else 0.0
        return self._value


class EvictionPolicy:
    """Reads Dask's ``WorkerState`` from any thread, by copying each set in one step.

    A stale answer costs time, and is never wrong. With no ``state``, nothing is queued.
    """

    def __init__(self) -> None:
        self.state: Any = None
        self._next_tasks = ThrottledValue(self._sort_tasks)

    def next_keys(self, tasks: int) -> list[Hashable]:
        """The inputs of the tasks that will start next, soonest first."""
        queued = [t for t in self._next_tasks.get() if t.state in ("ready", "constrained")]
        inputs = (given.key for task in queued[:tasks] for given in tuple(task.dependencies))
        return list(dict.fromkeys(inputs))

    def keeping_order(
        self, results: Mapping[Hashable, StoredResult], tier: Tier, now: int
    ) -> list[Any]:
        """The keys, with the first to evict at the end."""
        small, new, needed, idle = [], [], [], []
        for key, result in sorted(results.items(), key=lambda item: -item[1].last_use):
            if result.bytes_in(tier) < SMALL_BYTES:
                small.append(key)
            elif priority := self._need(key):
                needed.append((priority, key))
            elif result.is_new and now - result.last_use < _STILL_NEW:
                new.append(key)  # the scheduler has yet to send the task that takes it
            else:
                idle.append(key)
        needed.sort(key=lambda item: item[0])
        return [*small, *new, *(key for _, key in needed), *idle]

    def _need(self, key: Hashable) -> tuple[float, ...] | None:
        """The priority of the first task that takes a result. Lower is sooner."""
        if not self.state or not (task := self.state.tasks.get(key)):
            return None
        takers = (t.priority for t in tuple(task.dependents) if t.state in _PENDING)
        return min(filter(None, takers), default=None)

    def _sort_tasks(self) -> list[Any]:
        if not self.state:
            return []
        try:
            queued = [*self.state.ready, *self.state.constrained]
        except RuntimeError:  # changed between making the iterator and draining it
            return []
        return heapq.nsmallest(_TASKS_AHEAD, queued, key=lambda task: task.priority or ())
