"""The two ways in which spanmem runs Python code on another thread: a pool, and a lone thread.

Threads that mostly wait can also take turns at running it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MAX_TURN_SECONDS = 0.02
_per_thread = threading.local()


def start_thread(
    name: str, target: Callable[..., object], *arguments: object, runs_user_code: bool = False
) -> threading.Thread:
    """Start a daemon thread, for a loop or a wait that may never end.

    It is called ``spanmem-NAME``, which tells the deadlock detector that it makes no calls to other
    ranks. One that ``runs_user_code`` may make them, and so is called just ``NAME``.
    """
    name = name if runs_user_code else f"spanmem-{name}"
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


class ThreadPool(ThreadPoolExecutor):
    """Up to ``count`` threads called ``spanmem-NAME``, for tasks that end by themselves.

    The threads are gone once the main thread has ended, and in a forked process. `submit` then
    runs the task on the calling thread, so that tables still work in ``atexit`` hooks and in a
    ``DataLoader``'s workers.
    """

    def __init__(self, name: str, count: int) -> None:
        super().__init__(count, f"spanmem-{name}")
        self.count = count
        self._owner_pid = os.getpid()

    def submit(
        self,
        task: Callable[_Arguments, _Result],
        /,
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> Future[_Result]:
        if os.getpid() == self._owner_pid:
            try:
                return super().submit(task, *arguments, **keywords)
            except RuntimeError as error:
                if "interpreter shutdown" not in str(error):
                    raise
        future = Future[_Result]()
        try:
            future.set_result(task(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


class Turn:
    """Lets one thread of several run its Python at a time, until it waits in `giving_way`.

    NumPy lets go of the interpreter's lock in most calls. Threads that run many short ones side by
    side spend more time in handing that lock on than in working.

    A turn protects no data. A thread goes on without it after a while, since the holder may be
    waiting for something else, such as memory.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        _per_thread.turn = self
        _per_thread.holds_turn = self._lock.acquire(timeout=_MAX_TURN_SECONDS)

    def __exit__(self, *error: object) -> None:
        _per_thread.turn = None
        if _per_thread.holds_turn:
            self._lock.release()


def has_turn() -> bool:
    """Say whether the calling thread is inside a `Turn`."""
    return getattr(_per_thread, "turn", None) is not None


@contextmanager
def giving_way() -> Iterator[None]:
    """Leave the calling thread's `Turn`, if it has one, to others for a block that waits."""
    if not has_turn():
        yield
        return
    turn = _per_thread.turn
    turn.__exit__()
    try:
        yield
    finally:
        turn.__enter__()
