"""Lets a task that is short of memory wait for the worker's other tasks to end."""

import threading
import time
from collections.abc import Callable, Collection, Generator, Hashable

from distributed.worker import thread_state

MAX_WAIT_SECONDS = 30.0  # there is a limit, since the other tasks may be waiting for this one
_POLL_SECONDS = 0.1  # nothing announces that a task has seceded


class AdmissionControl:
    """Counts the tasks and transfers under way, whose ends may free memory.

    Make it on the event loop's thread, which it never blocks.
    """

    def __init__(self) -> None:
        self.waiting = 0
        """How many threads are waiting for memory. While any is, no task should start."""
        self.seceded_keys: Callable[[], Collection[Hashable]] = tuple
        """Returns the tasks that have left the thread pool. Nobody should wait for those."""
        self._changed = threading.Condition()
        self._loop_thread = threading.get_ident()
        self._begun = 0
        self._ended = 0
        self._last_end_time = time.monotonic()
        self._seceded_waiting = 0
        self._blocked: set[int] = set()
        """The waiting threads that have tried since the last end. Any other may yet get memory."""

    @property
    def running(self) -> int:
        """The tasks and transfers under way. A seceded task counts only while it waits here."""
        return self._begun - self._ended - len(self.seceded_keys()) + self._seceded_waiting

    @property
    def idle_seconds(self) -> float:
        return 0 if self._begun > self._ended else time.monotonic() - self._last_end_time

    def begin(self) -> None:
        with self._changed:
            self._begun += 1

    def end(self) -> None:
        with self._changed:
            self._ended += 1
            self._last_end_time = time.monotonic()
            self._blocked.clear()
            self._changed.notify_all()

    def wait_for_retries(self) -> Generator[None]:
        """Yield each time that another task ends, and stop once all the rest are waiting too."""
        if threading.get_ident() == self._loop_thread:
            return
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        is_seceded = getattr(thread_state, "key", None) in self.seceded_keys()
        with self._changed:
            self._count_waiter(1, is_seceded)
            ends_seen = self._ended - 1  # one may have ended since the caller's attempt
        is_counted = True
        try:
            while True:
                with self._changed:
                    if not self._wait_for_an_end(ends_seen, deadline):
                        # Leave under the same lock, so that the others go on waiting for our end.
                        self._count_waiter(-1, is_seceded)
                        is_counted = False
                        return
                    ends_seen = self._ended
                yield
        finally:
            if is_counted:
                with self._changed:
                    self._count_waiter(-1, is_seceded)

    # The rest runs under the lock.

    def _wait_for_an_end(self, ends_seen: int, deadline: float) -> bool:
        """Return True once another task has ended, or False if none will in time."""
        thread = threading.get_ident()
        while ends_seen == self._ended:
            self._blocked.add(thread)
            if time.monotonic() > deadline or self.running <= len(self._blocked):
                self._blocked.remove(thread)
                return False
            self._changed.wait(_POLL_SECONDS)
        return True

    def _count_waiter(self, change: int, is_seceded: bool) -> None:
        self.waiting += change
        if is_seceded:
            self._seceded_waiting += change
