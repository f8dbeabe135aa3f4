"""Tells waiting for memory that will come from waiting for memory that never will."""

import threading

_POLL_SECONDS = 0.02  # the collector frees memory without telling anyone


class Workers:
    """The threads that are inside an operation, and so hold memory that they will soon release.

    ``with workers:`` marks the calling thread as one, and nests. A thread that is short of memory
    waits only while another can still get on. When all are stuck, waiting would be a deadlock.
    """

    def __init__(self, lock: threading.Condition) -> None:
        self._lock = lock
        self._depths: dict[int, int] = {}
        self._stuck_at: dict[int, int] = {}
        self.changes = 0
        """Counts the events that may have freed memory. Read it before trying to get some."""

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._lock:
            self._depths[me] = self._depths.get(me, 0) + 1

    def __exit__(self, *error: object) -> None:
        me = threading.get_ident()
        with self._lock:
            self._depths[me] -= 1
            if not self._depths[me]:
                del self._depths[me]
                self.changed()

    def changed(self) -> None:
        """Needs the lock."""
        self.changes += 1
        if self._stuck_at:
            self._lock.notify_all()

    def wait(self, seen: int, *, give_up: bool) -> bool:
        """Wait a while for a change after number ``seen``. Needs the lock.

        With ``give_up``, returns False at once if no other thread can make one.
        """
        if seen != self.changes:
            return True
        me = threading.get_ident()
        if give_up and all(self._stuck_at.get(t) == seen for t in self._depths if t != me):
            return False
        self._stuck_at[me] = seen
        try:
            self._lock.wait(_POLL_SECONDS)
        finally:
            del self._stuck_at[me]
        return True
