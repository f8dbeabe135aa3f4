"""Tells waiting for memory that will come from waiting for memory that never will."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from spanmem.device import forks
from spanmem.errors import OutOfMemory

_Result = TypeVar("_Result")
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
        self._first_tries: set[int] = set()
        self._retries_waiting = 0
        self._retry_turn = threading.Lock()
        self.changes = 0
        """Counts the events that may have freed memory. Read it before trying to get some."""
        forks.guard(self, forks.BOOKKEEPING)
        forks.renew(self, "_retry_turn")
        forks.in_child(self, Workers._forget_others)

    def _forget_others(self) -> None:
        me = threading.get_ident()
        self._depths = {thread: depth for thread, depth in self._depths.items() if thread == me}
        self._first_tries &= {me}
        self._stuck_at, self._retries_waiting = {}, 0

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

    def retrying(self, operation: Callable[[], _Result]) -> _Result:
        """Run an operation that has no effect if it fails. Call this from outside any other.

        Operations that each hold part of what they need can fill a tier between them. Then they
        give up, and run again one at a time.
        """
        try:
            with self.first_try():
                return operation()
        except OutOfMemory:
            pass  # leaving this block frees what its traceback holds
        try:
            with self._lock:
                self._retries_waiting += 1
                self.changed()
                self._lock.wait_for(lambda: not self._first_tries)
            with self._retry_turn:
                return operation()
        finally:
            with self._lock:
                self._retries_waiting -= 1
                self._lock.notify_all()

    @contextmanager
    def first_try(self) -> Iterator[None]:
        """For work that can be tried again or left undone: it is the first to give up."""
        me = threading.get_ident()
        try:
            with self._lock:
                self._lock.wait_for(lambda: not self._retries_waiting)
                self._first_tries.add(me)
            yield
        finally:
            with self._lock:
                self._first_tries.discard(me)
                self._lock.notify_all()

    def will_retry(self) -> bool:
        return threading.get_ident() in self._first_tries

    def inside(self) -> bool:
        """Whether the calling thread is in an operation."""
        return threading.get_ident() in self._depths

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
        all_stuck = all(self._stuck_at.get(t) == seen for t in self._depths if t != me)
        # Those that can try again give up first.
        if give_up and all_stuck and (me in self._first_tries or not self._first_tries):
            return False
        self._stuck_at[me] = seen
        try:
            self._lock.wait(_POLL_SECONDS)
        finally:
            del self._stuck_at[me]
        return True
