"""Lets a task that is short of memory wait for the worker's other tasks to end."""

import threading
import time
from collections.abc import Generator

_PATIENCE_SECONDS = 30.0  # the others may be waiting for this one


class Turns:
    """Counts the tasks and transfers under way. Make it on the event loop's thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loop_thread = threading.get_ident()
        self._running = self._ended = 0
        self.waiting = 0
        """While any is, no task should start."""

    def begin(self) -> None:
        with self._changed:
            self._running += 1

    def end(self) -> None:
        with self._changed:
            self._running -= 1
            self._ended += 1
            self._changed.notify_all()

    def more_chances(self) -> Generator[None]:
        """Yields each time that another ends, and stops once the rest are all waiting too."""
        if threading.get_ident() == self._loop_thread:
            return
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            self.waiting += 1
            seen, counted = self._ended - 1, True  # one may have ended since the caller's attempt
        try:
            while True:
                with self._changed:
                    while seen == self._ended:
                        left = deadline - time.monotonic()
                        if left <= 0 or self._running <= self.waiting:
                            # In this same step, so that the others go on waiting for our end.
                            self.waiting, counted = self.waiting - 1, False
                            return
                        self._changed.wait(left)
                    seen = self._ended
                yield
        finally:
            with self._changed:
                self.waiting -= counted
