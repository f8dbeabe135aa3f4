"""Finds ranks that wait for each other in different calls."""

import itertools
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

_WARNING_SECONDS = 10.0
_MACHINERY = {"distributed", "multiprocessing", "spanmem", "tornado", "ucxx"}


def is_dask_thread(thread: threading.Thread) -> bool:
    return "Dask-" in thread.name


def dask_internal_threads() -> set[threading.Thread]:
    """Those of a Dask worker that cannot be given a job's work, as a module's pool can."""
    frames, own = sys._current_frames(), {threading.main_thread()}
    for thread in threading.enumerate():
        stack = traceback.walk_stack(frame) if (frame := frames.get(thread.ident or 0)) else ()
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in stack]
        outermost = next((name for name in reversed(modules) if name != "threading"), "")
        runs_machinery = outermost.partition(".")[0] in _MACHINERY and ".pool" not in outermost
        if runs_machinery or thread.name.startswith("asyncio_"):
            own.add(thread)
    return own


@dataclass(frozen=True, eq=False)
class Wait:
    """Something to wait for, in the call that ``what`` names.

    ``absent`` gives the ranks whose own code has yet to make a call that this needs: the same, or
    else ``counterpart``. It needs them all, unless ``any_will_do``. A wait that can be left for
    later has ``give_way``, which makes it done.
    """

    done: Callable[[], object]
    what: str = ""
    absent: Callable[[], Collection[int]] = tuple
    counterpart: str = ""
    any_will_do: bool = False
    give_way: Callable[[], None] | None = None

    @property
    def wanted(self) -> str:
        return self.counterpart or self.what


def mismatch(*calls: tuple[int, str]) -> ValueError:
    first, *others = (f"rank {rank} called {what}" for rank, what in calls)
    return ValueError(
        f"{first} where {' and '.join(others)}; "
        "all ranks must make the same collective calls in the same order"
    )


class _Errand(Protocol):
    thread: threading.Thread
    waiters: set[threading.Thread]

    def wait(self) -> None: ...


@dataclass(frozen=True)
class _ProbeHop:
    rank: int
    case: int
    what: str
    alone: bool


@dataclass(frozen=True)
class _StuckWait:
    number: int
    wait: Wait
    thread: threading.Thread
    since: float


class DeadlockDetector:
    """A rank that has waited a while sends a probe to a rank that it lacks, and so on.

    A probe that comes home has found a cycle, unless what some rank lacks is on its way. So the
    cycle is walked again backwards, behind any such message. It is an error if none of its ranks
    has another thread that might yet make the call, and else worth a warning. Threads in
    ``bystanders`` are taken never to call, nor are those that wait for the stuck one's errand.
    """

    def __init__(
        self,
        rank: int,
        post: Callable[..., None],
        fail: Callable[[BaseException], None],
        lock: threading.Condition,
    ) -> None:
        self.ignored_threads: Collection[threading.Thread] = ()
        self.prefetch_tasks: set[_Errand] = set()
        """Those of all teams that have not ended."""
        self._rank, self._post, self._fail, self._lock = rank, post, fail, lock
        self._cases = itertools.count()
        self._stuck: _StuckWait | None = None
        self._warned = -1

    def investigate(self, wait: Wait) -> None:
        """From the waiting thread, under the lock."""
        if wait.absent():
            if not self._stuck:
                me = threading.current_thread()
                self._stuck = _StuckWait(next(self._cases), wait, me, time.monotonic())
            self.on_probe(self._rank, [])

    def dismiss(self, wait: Wait) -> None:
        if self._stuck and self._stuck.wait is wait:
            self._stuck = None

    def is_unawaited_errand(self) -> bool:
        """Whether this thread works ahead of need, and so holds up nothing yet."""
        own = [
            each for each in list(self.prefetch_tasks) if each.thread is threading.current_thread()
        ]
        return bool(own) and not any(errand.waiters for errand in own)

    def on_probe(self, peer: int, path: list[_ProbeHop]) -> None:
        with self._lock:
            if not ((case := self._stuck) and (absent := case.wait.absent())):
                return
            if case.wait.any_will_do and len(absent) > 1:
                return
            if path and path[0].rank == self._rank:
                self._post(path[-1].rank, "cycle", path, len(path) - 1)
            elif all(step.rank != self._rank for step in path):
                step = _ProbeHop(
                    self._rank, case.number, case.wait.what, self._is_alone(case.thread)
                )
                self._post(min(absent), "probe", [*path, step])

    def on_cycle(self, peer: int, path: list[_ProbeHop], place: int) -> None:
        with self._lock:
            if not ((case := self._stuck) and case.number == path[place].case):
                return
            if case.wait.done() or peer not in case.wait.absent():
                return
            if case.wait.give_way:
                case.wait.give_way()
                self._lock.notify_all()
            elif place:
                self._post(path[place - 1].rank, "cycle", path, place - 1)
            else:
                self._conclude(case, path)

    def _conclude(self, case: _StuckWait, path: list[_ProbeHop]) -> None:
        error = ValueError(f"rank {self._rank} called {case.wait.what}, and so waits for itself")
        if len(path) > 1:
            error = mismatch(*sorted((step.rank, step.what) for step in path))
        if all(step.alone for step in path):
            self._fail(error)
        elif self._warned != case.number and time.monotonic() > case.since + _WARNING_SECONDS:
            self._warned = case.number
            logging.getLogger("spanmem").warning(
                "spanmem: this will wait for ever, unless another thread makes a call: %s", error
            )

    def _is_alone(self, waiter: threading.Thread) -> bool:
        others = set(threading.enumerate()) - {waiter, *self.ignored_threads}
        for errand in list(self.prefetch_tasks):
            if errand.thread is not waiter:
                return False
            others -= errand.waiters
        return not is_dask_thread(waiter) and all(map(_never_calls, others))


def _never_calls(thread: threading.Thread) -> bool:
    progress_bars = type(thread).__module__.startswith("tqdm.")
    return thread.name.startswith("spanmem-") or is_dask_thread(thread) or progress_bars
