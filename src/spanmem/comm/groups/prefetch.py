"""Runs work ahead of need on a background thread, with its collective calls kept in order."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from spanmem.comm.control.communicator import Communicator
from spanmem.device import forks
from spanmem.threads import start_thread

_Result = TypeVar("_Result")
_IDLE_SECONDS = 1.0
_unfinished_local_tasks: "set[PrefetchTask[Any]]" = set()


class PrefetchTask(Generic[_Result]):
    """Work that runs ahead on a background thread.

    It always finishes, whether or not anything waits for it, because other ranks may be waiting
    for its collective calls.
    """

    def __init__(
        self,
        comm: Communicator,
        work: Callable[[], _Result],
        thread: threading.Thread,
        *,
        is_collective: bool,
    ) -> None:
        self.thread = thread
        self.waiters: set[threading.Thread] = set()
        self.done = threading.Event()
        self._comm = comm
        self._work = work
        self._is_collective = is_collective
        # Each holds one item at most, which `take` removes, so that the task does not keep it.
        self._results: list[_Result] = []
        self._errors: list[BaseException] = []

    def wait(self) -> None:
        """Wait for the task to end, which it also does when a rank fails."""
        waiter = threading.current_thread()
        if self.done.is_set() or waiter is self.thread:
            return
        if not (self.thread.is_alive() or self.done.is_set()):
            raise RuntimeError(forks.LEFT_BEHIND)
        self.waiters.add(waiter)
        try:
            with self._comm.recorder.span("idle", "reading ahead"):
                self.done.wait()
        finally:
            self.waiters.discard(waiter)

    def take(self) -> _Result:
        """Wait for the task, and return its result or raise its error. Call this only once."""
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def run(self) -> None:
        try:
            self._results.append(self._work())
        except BaseException as error:
            self._errors.append(error)
            # Calls raise a ValueError on all ranks. After any other error, the rest wait in vain.
            all_ranks_know = isinstance(error, ValueError) or self._comm.failure()
            if self._is_collective and not all_ranks_know:
                self._comm.fail(error)
        del self._work


class PrefetchQueue:
    """A process group's prefetch tasks, which one thread runs in the order they were started.

    All ranks start a task that makes collective calls at the same point of their program. Any other
    thread lets it finish before making a call of its own, so all ranks see one order of calls.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._reset()
        forks.in_child(self, PrefetchQueue._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[PrefetchTask[Any]] = deque()
        self._thread: threading.Thread | None = None
        self._last: PrefetchTask[Any] | None = None
        self._last_collective: PrefetchTask[Any] | None = None

    def start(self, work: Callable[[], _Result], *, together: bool) -> PrefetchTask[_Result]:
        """Queue a task. It may make collective calls only if all ranks start it ``together``."""
        with self._changed:
            if not self._thread:
                self._thread = start_thread("prefetch", self._run)
            task = PrefetchTask(self._comm, work, self._thread, is_collective=together)
            self._last = task
            self._comm.deadlock_detector.prefetch_tasks.add(task)
            if together:
                self._last_collective = task
            else:
                _unfinished_local_tasks.add(task)
            self._queue.append(task)
            self._changed.notify()
        return task

    def wait_for_collective_tasks(self) -> None:
        """Wait for the tasks that make collective calls.

        Do this before a collective call takes its key, or any lock that such a task may need.
        """
        if task := self._last_collective:
            task.wait()

    def wait(self) -> None:
        """Wait for all the tasks that have been started."""
        if task := self._last:
            task.wait()

    def _run(self) -> None:
        while task := self._next_task():
            task.run()
            self._forget(task)
            task.done.set()
            del task

    def _next_task(self) -> PrefetchTask[Any] | None:
        """Return the next task, or None to end the thread once it has been idle for a while."""
        with self._changed:
            if self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                return self._queue.popleft()
            self._thread = None
            return None

    def _forget(self, task: PrefetchTask[Any]) -> None:
        """Drop our references to a finished task, so that a result which nobody takes is freed."""
        with self._changed:
            if self._last is task:
                self._last = None
            if self._last_collective is task:
                self._last_collective = None
            self._comm.deadlock_detector.prefetch_tasks.discard(task)
            _unfinished_local_tasks.discard(task)


@atexit.register
def _wait_for_local_tasks() -> None:
    """Let tasks end before the interpreter does, since torch aborts if a thread stops within it.

    Closing a context waits for its tasks, but nothing closes the default context.
    """
    for task in list(_unfinished_local_tasks):
        task.wait()


os.register_at_fork(after_in_child=_unfinished_local_tasks.clear)
