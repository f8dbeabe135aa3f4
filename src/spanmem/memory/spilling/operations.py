"""Decides whether a thread that is short of memory should wait, retry, or give up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from spanmem.device import forks
from spanmem.errors import OutOfMemory

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.02  # the collector frees memory without telling anyone


class ActiveOperations:
    """The threads that are inside an operation, and so hold memory that they will soon release.

    ``with operations:`` marks the calling thread as one, and nests. A thread that is short of
    memory waits only while another can still get on. When all are stuck, waiting would be a
    deadlock.
    """

    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock
        # An interrupt in ``with condition:`` can leave it locked, so it is used only for waiting.
        self._condition = threading.Condition(lock)
        self._depths: dict[int, int] = {}
        self._stuck_at: dict[int, int] = {}
        self._first_tries: set[int] = set()
        self._retries: set[object] = set()
        self._retry_turn = threading.Lock()
        self.changes = 0
        """Counts the events that may have freed memory. Read it before trying to get some."""
        forks.guard(self, forks.BOOKKEEPING)
        forks.renew(self, "_retry_turn")
        forks.in_child(self, ActiveOperations._forget_others)

    def _forget_others(self) -> None:
        me = threading.get_ident()
        self._depths = {thread: depth for thread, depth in self._depths.items() if thread == me}
        self._first_tries &= {me}
        self._stuck_at, self._retries = {}, set()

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

    def run(self, operation: Callable[[], _Result]) -> _Result:
        """Call a function inside ``with operations:``, in a way that is safe from interrupts."""

        def marked() -> _Result:
            with self:
                return operation()

        return self.run_and_leave(marked)

    def run_and_leave(self, operation: Callable[[], _Result]) -> _Result:
        """Call a function, and end any operation whose ``__exit__`` an interrupt skipped there.

        Otherwise other threads would wait for ever for the memory that this one seems to hold.
        """
        me = threading.get_ident()
        if me in self._depths:
            return operation()
        try:
            return operation()
        finally:
            if me in self._depths:
                with self._lock:
                    del self._depths[me]
                    self.changes += 1

    def retrying(self, operation: Callable[[], _Result]) -> _Result:
        """Run an operation that has no effect if it fails. Call this from outside any other.

        Operations that each hold part of what they need can fill a tier between them. Then they
        give up, and run again one at a time.
        """
        me = threading.get_ident()
        try:
            self._begin_first_try(me)
            return operation()
        except OutOfMemory:
            pass  # leaving this block frees what its traceback holds
        finally:
            self._first_tries.discard(me)
            self._wake_retries()
        retry = object()
        try:
            with self._lock:
                self._retries.add(retry)
                self.changed()
                while self._first_tries:
                    self._condition.wait(_POLL_SECONDS)
            with self._retry_turn:
                return operation()
        finally:
            self._retries.discard(retry)
            with self._lock:
                self._condition.notify_all()

    @contextmanager
    def first_try(self) -> Iterator[None]:
        """Mark work that can be tried again or left undone, and so is the first to give up."""
        me = threading.get_ident()
        try:
            self._begin_first_try(me)
            yield
        finally:
            self._first_tries.discard(me)
            self._wake_retries()

    def _begin_first_try(self, thread: int) -> None:
        with self._lock:
            while self._retries:
                self._condition.wait(_POLL_SECONDS)
            self._first_tries.add(thread)

    def _wake_retries(self) -> None:
        with self._lock:
            if self._retries or self._stuck_at:
                self._condition.notify_all()

    @contextmanager
    def locking(self, lock: threading.Lock) -> Iterator[None]:
        """Take a lock whose holder may be waiting for memory.

        That holder waits for every first try to end or give up. So a first try raises
        `OutOfMemory` here, rather than wait for the holder in turn.
        """
        while not lock.acquire(timeout=_POLL_SECONDS):
            if self.will_retry() and self._stuck_at:
                raise OutOfMemory("another thread is waiting for memory, and holds what is needed")
        try:
            yield
        finally:
            lock.release()

    def will_retry(self) -> bool:
        """Return whether the calling thread is in a first try."""
        return threading.get_ident() in self._first_tries

    def inside(self) -> bool:
        """Return whether the calling thread is in an operation."""
        return threading.get_ident() in self._depths

    def changed(self) -> None:
        """Wake the threads that wait for memory. The caller holds the lock."""
        self.changes += 1
        if self._stuck_at:
            self._condition.notify_all()

    def wait(self, seen: int, *, give_up: bool) -> bool:
        """Wait a while for a change after number ``seen``. The caller holds the lock.

        With ``give_up``, return False at once if no other thread can make a change.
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
            self._condition.wait(_POLL_SECONDS)
        finally:
            del self._stuck_at[me]
        return True
