"""Work that a rank does ahead of need, on a thread, with its collective calls kept in order."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from spanmem.comm.control.communicator import Communicator
from spanmem.device import forks
from spanmem.stats import Recorder

_Result = TypeVar("_Result")
_IDLE_SECONDS = 1.0
_solitary: "set[PrefetchTask[Any]]" = set()


class PrefetchTask(Generic[_Result]):
    """It runs to its end whether or not anything waits for it, since other ranks may need it."""

    def __init__(
        self, work: Callable[[], _Result], together: bool, thread: threading.Thread, spans: Recorder
    ) -> None:
        self.together, self.thread, self._spans = together, thread, spans
        self.waiters: set[threading.Thread] = set()
        self.done = threading.Event()
        self._work = work
        self._outcome: list[_Result] = []
        self._errors: list[BaseException] = []

    def wait(self) -> None:
        """This ends when a rank fails, because the errand's own waits do."""
        if self.done.is_set() or (waiter := threading.current_thread()) is self.thread:
            return
        if not (self.thread.is_alive() or self.done.is_set()):
            raise RuntimeError(forks.LEFT_BEHIND)
        self.waiters.add(waiter)
        try:
            with self._spans.span("idle", "reading ahead"):
                self.done.wait()
        finally:
            self.waiters.discard(waiter)

    def take(self) -> _Result:
        """Wait, and give its result or raise its error. Once only."""
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._outcome.pop()

    def run(self, comm: Communicator) -> None:
        try:
            self._outcome.append(self._work())
        except BaseException as error:
            self._errors.append(error)
            # Calls raise a ValueError on all ranks. After any other, the rest may wait in vain.
            if self.together and not (isinstance(error, ValueError) or comm.failure()):
                comm.fail(error)
        del self._work


class PrefetchQueue:
    """A team's errands, which one thread runs in the order in which they were started.

    All ranks start an errand that makes collective calls at the same point of their program. Any
    other thread lets it finish before making a call of its own, so all see one order of calls.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._begin()
        forks.in_child(self, PrefetchQueue._begin)

    def _begin(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[PrefetchTask[Any]] = deque()
        self._thread: threading.Thread | None = None
        self._last: PrefetchTask[Any] | None = None
        self._last_together: PrefetchTask[Any] | None = None

    def start(self, work: Callable[[], _Result], *, together: bool) -> PrefetchTask[_Result]:
        """Unless ``together``, the work must need no other rank."""
        with self._changed:
            if not self._thread:
                thread = threading.Thread(target=self._run, name="spanmem-errands", daemon=True)
                thread.start()
                self._thread = thread
            errand = self._last = PrefetchTask(work, together, self._thread, self._comm.recorder)
            self._comm.deadlock_detector.prefetch_tasks.add(errand)
            if together:
                self._last_together = errand
            else:
                _solitary.add(errand)
            self._queue.append(errand)
            self._changed.notify()
        return errand

    def wait_for_collective_tasks(self) -> None:
        """Before a collective call takes its number, or any lock that an errand may need."""
        if errand := self._last_together:
            errand.wait()

    def wait(self) -> None:
        """For all that have been started."""
        if errand := self._last:
            errand.wait()

    def _run(self) -> None:
        while errand := self._next():
            errand.run(self._comm)
            with self._changed:  # so that a result which nobody takes is freed
                self._last = None if self._last is errand else self._last
                self._last_together = None if self._last_together is errand else self._last_together
                self._comm.deadlock_detector.prefetch_tasks.discard(errand)
                _solitary.discard(errand)
            errand.done.set()
            del errand

    def _next(self) -> PrefetchTask[Any] | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                return self._queue.popleft()
            self._thread = None
            return None


@atexit.register
def _finish() -> None:
    """Nothing closes the default context, and torch aborts if the exit stops a thread within it."""
    for errand in list(_solitary):
        errand.wait()


os.register_at_fork(after_in_child=_solitary.clear)
