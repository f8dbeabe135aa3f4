"""Reads from a worker's queue of tasks which results to evict, and which to prefetch."""

import heapq
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

from spanmem.cluster.worker.results.array_layout import SMALL_BYTES
from spanmem.cluster.worker.results.result import StoredResult
from spanmem.memory.buffer import Tier

_Value = TypeVar("_Value")
_PENDING_STATES = frozenset({"waiting", "ready", "constrained", "executing"})
_QUEUED_STATES = ("ready", "constrained")
_TASKS_AHEAD = 256
_STILL_NEW = 2
"""An unread result counts as new until so many more have been stored."""


class ThrottledValue(Generic[_Value]):
    """Caches a value that is slow to compute, so that computing takes at most 5% of the time.

    It is reused for twenty times the CPU time that it cost. One that cost a millisecond or less is
    computed again on every read.
    """

    def __init__(self, compute: Callable[[], _Value]) -> None:
        self._compute = compute
        self._good_until = 0.0

    def get(self, fresh: bool = False) -> _Value:
        start = time.monotonic()
        if fresh or start >= self._good_until:
            cpu_time_before = time.thread_time()
            self._value = self._compute()
            cost = time.thread_time() - cpu_time_before
            self._good_until = start + 20 * cost if cost > 0.001 else 0.0
        return self._value


class EvictionPolicy:
    """Ranks results by how soon the worker's tasks will need them.

    It reads Dask's ``WorkerState`` from any thread, by copying each of its sets in one step. A
    stale answer costs time, and is never wrong.
    """

    def __init__(self) -> None:
        self.state: Any = None
        """Dask's ``WorkerState``. While it is None, no task is queued."""
        self._next_tasks = ThrottledValue(self._sort_tasks)

    def next_inputs(self, task_count: int) -> list[Hashable]:
        """Return the keys of the inputs of the tasks that will start next, soonest first."""
        queued = [task for task in self._next_tasks.get() if task.state in _QUEUED_STATES]
        keys: list[Hashable] = []
        for task in queued[:task_count]:
            keys += [dependency.key for dependency in tuple(task.dependencies)]
        return list(dict.fromkeys(keys))

    def order_to_keep(
        self, results: Mapping[Hashable, StoredResult], tier: Tier, clock: int
    ) -> list[Hashable]:
        """Return the keys from most to least worth keeping. The next eviction victim comes last.

        Small results come first, then new ones, then those that tasks need, by priority. The rest
        follow, with the least recently used last.
        """
        small, new, needed, idle = [], [], [], []
        for key, result in sorted(results.items(), key=lambda item: -item[1].last_use):
            if result.bytes_in(tier) < SMALL_BYTES:
                small.append(key)
            elif priority := self._first_use_priority(key):
                needed.append((priority, key))
            elif result.is_new and clock - result.last_use < _STILL_NEW:
                new.append(key)  # the scheduler has yet to send the task that takes it
            else:
                idle.append(key)
        needed.sort(key=lambda item: item[0])
        return [*small, *new, *(key for _, key in needed), *idle]

    def _first_use_priority(self, key: Hashable) -> tuple[float, ...] | None:
        """Return the priority of the first task that takes a result. Lower is sooner."""
        task = self.state.tasks.get(key) if self.state else None
        if not task:
            return None
        pending = (user for user in tuple(task.dependents) if user.state in _PENDING_STATES)
        return min(filter(None, (user.priority for user in pending)), default=None)

    def _sort_tasks(self) -> list[Any]:
        if not self.state:
            return []
        try:
            queued = [*self.state.ready, *self.state.constrained]
        except RuntimeError:  # a set changed between making its iterator and draining it
            return []
        return heapq.nsmallest(_TASKS_AHEAD, queued, key=lambda task: task.priority or ())
