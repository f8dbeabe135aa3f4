"""Finds ranks that wait for each other in different calls."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from spanmem.comm.control.thread_roles import is_dask_thread, never_makes_calls
from spanmem.comm.control.wait import Wait, call_mismatch

_WARNING_SECONDS = 10.0


class _BackgroundTask(Protocol):
    """What the detector needs of a `PrefetchTask`."""

    thread: threading.Thread
    waiters: set[threading.Thread]

    def wait(self) -> None: ...


@dataclass(frozen=True)
class _StuckWait:
    """A wait of this rank's that has lasted long enough to be probed."""

    number: int
    wait: Wait
    thread: threading.Thread
    since: float


@dataclass(frozen=True)
class _ProbeHop:
    """One stuck rank on the path of a probe."""

    rank: int
    wait_number: int
    what: str
    is_only_caller: bool
    """Whether the rank has no other thread that might yet make a call."""


class DeadlockDetector:
    """Finds cycles of waits by chasing edges: a stuck rank probes one that it lacks, and so on.

    A probe that comes home has found a cycle, unless what some rank lacks is on its way. So the
    cycle is walked again backwards, behind any such message. It is an error if none of its ranks
    has another thread that might yet make the call, and otherwise worth a warning.
    """

    def __init__(
        self,
        rank: int,
        post: Callable[..., None],
        fail: Callable[[BaseException], None],
        lock: threading.Condition,
    ) -> None:
        """``post``, ``fail`` and ``lock`` are the communicator's."""
        self.ignored_threads: Collection[threading.Thread] = ()
        """Threads that are taken never to make a call."""
        self.prefetch_tasks: set[_BackgroundTask] = set()
        """The tasks, of all process groups, that have not ended."""
        self._rank = rank
        self._post = post
        self._fail = fail
        self._lock = lock
        self._wait_numbers = itertools.count()
        self._stuck: _StuckWait | None = None
        self._last_warned_of = -1

    def probe(self, wait: Wait) -> None:
        """Look for a cycle through a long wait. The waiting thread calls this, under the lock."""
        if not wait.absent():
            return
        if not self._stuck:
            self._stuck = _StuckWait(
                number=next(self._wait_numbers),
                wait=wait,
                thread=threading.current_thread(),
                since=time.monotonic(),
            )
        self.on_probe(self._rank, [])

    def forget(self, wait: Wait) -> None:
        """Note that a wait has ended."""
        if self._stuck and self._stuck.wait is wait:
            self._stuck = None

    def is_prefetching_unawaited(self) -> bool:
        """Return whether this thread works ahead of need, and so holds up nothing yet."""
        thread = threading.current_thread()
        own_tasks = [task for task in list(self.prefetch_tasks) if task.thread is thread]
        return bool(own_tasks) and not any(task.waiters for task in own_tasks)

    def on_probe(self, peer: int, path: list[_ProbeHop]) -> None:
        """Pass a probe on if this rank is stuck too, or start the walk back if it has come home."""
        with self._lock:
            stuck = self._stuck
            if not stuck:
                return
            absent = stuck.wait.absent()
            if not absent or (stuck.wait.any_will_do and len(absent) > 1):
                return
            if path and path[0].rank == self._rank:
                self._post(path[-1].rank, "cycle", path, len(path) - 1)
            elif all(hop.rank != self._rank for hop in path):
                hop = _ProbeHop(
                    rank=self._rank,
                    wait_number=stuck.number,
                    what=stuck.wait.what,
                    is_only_caller=self._is_only_caller(stuck.thread),
                )
                self._post(min(absent), "probe", [*path, hop])

    def on_cycle(self, peer: int, path: list[_ProbeHop], position: int) -> None:
        """Confirm that this rank, at ``position`` in a cycle, is still waiting for ``peer``."""
        with self._lock:
            stuck = self._stuck
            if not stuck or stuck.number != path[position].wait_number:
                return
            if stuck.wait.done() or peer not in stuck.wait.absent():
                return
            if stuck.wait.end_early:
                stuck.wait.end_early()
                self._lock.notify_all()
            elif position > 0:
                self._post(path[position - 1].rank, "cycle", path, position - 1)
            else:
                self._report(stuck, path)

    def _report(self, stuck: _StuckWait, cycle: list[_ProbeHop]) -> None:
        if len(cycle) > 1:
            error = call_mismatch(*sorted((hop.rank, hop.what) for hop in cycle))
        else:
            error = ValueError(
                f"rank {self._rank} called {stuck.wait.what}, and so waits for itself"
            )
        if all(hop.is_only_caller for hop in cycle):
            self._fail(error)
            return
        has_lasted = time.monotonic() > stuck.since + _WARNING_SECONDS
        if has_lasted and self._last_warned_of != stuck.number:
            self._last_warned_of = stuck.number
            logging.getLogger("spanmem").warning(
                "spanmem: this will wait for ever, unless another thread makes a call: %s", error
            )

    def _is_only_caller(self, stuck_thread: threading.Thread) -> bool:
        others = set(threading.enumerate()) - {stuck_thread, *self.ignored_threads}
        for task in list(self.prefetch_tasks):
            if task.thread is not stuck_thread:
                return False
            others -= task.waiters  # they wait for the stuck thread, so they cannot call
        return not is_dask_thread(stuck_thread) and all(map(never_makes_calls, others))
