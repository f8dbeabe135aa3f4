"""Lets a task that is short of memory wait for the worker's other tasks to end."""

import threading
import time
from collections.abc import Callable, Collection, Generator, Hashable

from distributed.worker import thread_state

PATIENCE_SECONDS = 30.0  # the others may be waiting for this one
_POLL_SECONDS = 0.1  # nobody says when a task secedes


class AdmissionControl:
    """Counts the tasks and transfers under way. Make it on the event loop's thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loop_thread = threading.get_ident()
        self._begun = self._ended = 0
        self._last_end = time.monotonic()
        self._seceded_waiting = 0
        self._blocked: set[int] = set()
        """The waiting threads that have tried since the last end. Any other may yet get memory."""
        self.seceded: Callable[[], Collection[Hashable]] = tuple
        """The keys of tasks that have left the thread pool. Nobody should wait for those."""
        self.waiting = 0
        """While any is, no task should start."""

    @property
    def running(self) -> int:
        return self._begun - self._ended - len(self.seceded()) + self._seceded_waiting

    @property
    def idle_seconds(self) -> float:
        return 0 if self._begun > self._ended else time.monotonic() - self._last_end

    def begin(self) -> None:
        with self._changed:
            self._begun += 1

    def end(self) -> None:
        with self._changed:
            self._ended += 1
            self._last_end = time.monotonic()
            self._blocked.clear()
            self._changed.notify_all()

    def wait_for_retries(self) -> Generator[None]:
        """Yields each time that another ends, and stops once the rest are all waiting too."""
        if threading.get_ident() == self._loop_thread:
            return
        deadline = time.monotonic() + PATIENCE_SECONDS
        seceded, counted = getattr(thread_state, "key", None) in self.seceded(), True
        with self._changed:
            self._count(1, seceded)
            seen = self._ended - 1  # one may have ended since the caller's attempt
        try:
            while True:
                with self._changed:
                    while seen == self._ended:
                        self._blocked.add(threading.get_ident())
                        if time.monotonic() > deadline or self.running <= len(self._blocked):
                            # In this same step, so that the others go on waiting for our end.
                            self._blocked.remove(threading.get_ident())
                            self._count(-1, seceded)
                            counted = False
                            return
                        self._changed.wait(_POLL_SECONDS)
                    seen = self._ended
                yield
        finally:
            with self._changed:
                self._count(-counted, seceded)

    def _count(self, change: int, seceded: bool) -> None:
        self.waiting += change
        self._seceded_waiting += change * seceded
