"""Which job a thread works for, in a process that does other work too: a Dask worker.

Python does not record who started a thread or gave a pool its work. So from the first visit on,
`Thread.start` and `ThreadPoolExecutor.submit` are wrapped to pass that on.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from spanmem.comm.control.deadlock import is_dask_thread


@dataclass(eq=False)
class _Visit:
    guest: Any
    returned: bool = False


_NOBODYS, _UNKNOWN = _Visit(None), _Visit(None, returned=True)
_lock = threading.Lock()
_visits: list[_Visit] = []
_given: ContextVar[_Visit | None] = ContextVar("spanmem visit", default=None)
_inherited = weakref.WeakKeyDictionary[threading.Thread, _Visit]()


@contextlib.contextmanager
def working_for(guest: object) -> Iterator[None]:
    """This thread works for ``guest``, as do those that it starts and the work that it submits.

    If the block raises they always will, so that stragglers cannot speak for a later job.
    """
    with _lock:
        _pass_visits_on()
    token = _given.set(visit := _Visit(guest))
    _visits.append(visit)
    try:
        yield
        visit.guest, visit.returned = None, True
    finally:
        _visits.remove(visit)
        _given.reset(token)


def current_job_context() -> Any:
    """The guest that this thread is known to work for, or None."""
    return visit.guest if (visit := _known()) else None


def possible_job_contexts() -> list[Any]:
    """The same, but a thread that outlived its job, or came from nowhere, may work for any."""
    visits = [visit] if (visit := _known()) else list(_visits)
    return [guest for visit in visits if (guest := visit.guest)]


def _known() -> _Visit | None:
    thread = threading.current_thread()
    workers = is_dask_thread(thread) or thread is threading.main_thread()
    visit = _given.get() or (_UNKNOWN if workers else _inherited.get(thread, _UNKNOWN))
    if visit.returned:
        return _NOBODYS if workers else None
    return visit


@functools.cache
def _pass_visits_on() -> None:
    plain_start, plain_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if visit := _known():
            _inherited[thread] = visit
        plain_start(thread)

    def submit(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        visit = _known() or _UNKNOWN
        return plain_submit(pool, _work_for, visit, functools.partial(work, *args, **kwargs))

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _work_for(visit: _Visit, work: Callable[[], Any]) -> Any:
    token = _given.set(visit)
    try:
        return work()
    finally:
        _given.reset(token)
