"""Tracks which job a thread works for, in a process that does other work too: a Dask worker.

Python does not record who started a thread or gave a pool its work. So from the first job on,
`Thread.start` and `ThreadPoolExecutor.submit` are wrapped to pass the caller's scope on.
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

from spanmem.comm.control.thread_roles import is_dask_thread


@dataclass(eq=False)
class _JobScope:
    """One `working_for` block."""

    context: Any
    has_ended: bool = False


_NO_JOB = _JobScope(None)
_UNKNOWN = _JobScope(None, has_ended=True)
_lock = threading.Lock()
_open_scopes: list[_JobScope] = []
_current: ContextVar[_JobScope | None] = ContextVar("spanmem job scope", default=None)
_inherited_by_thread = weakref.WeakKeyDictionary[threading.Thread, _JobScope]()


@contextlib.contextmanager
def working_for(context: object) -> Iterator[None]:
    """Tie this thread, the threads that it starts and the work that it submits to a job's context.

    If the block raises they stay tied to it, so that stragglers cannot speak for a later job.
    """
    with _lock:
        _wrap_thread_starts()
    scope = _JobScope(context)
    token = _current.set(scope)
    _open_scopes.append(scope)
    try:
        yield
        scope.context, scope.has_ended = None, True
    finally:
        _open_scopes.remove(scope)
        _current.reset(token)


def current_job_context() -> Any:
    """Return the context of the job that this thread is known to work for, or None."""
    scope = _known_scope()
    return scope.context if scope else None


def possible_job_contexts() -> list[Any]:
    """Return the contexts of the jobs that this thread may be working for.

    A thread that outlived its job, or whose origin is unknown, may work for any that is running.
    """
    known = _known_scope()
    scopes = [known] if known else list(_open_scopes)
    contexts = [scope.context for scope in scopes]
    return [context for context in contexts if context]


def _known_scope() -> _JobScope | None:
    thread = threading.current_thread()
    belongs_to_worker = is_dask_thread(thread) or thread is threading.main_thread()
    scope = _current.get()
    if scope is None:
        scope = _UNKNOWN if belongs_to_worker else _inherited_by_thread.get(thread, _UNKNOWN)
    if scope.has_ended:
        return _NO_JOB if belongs_to_worker else None
    return scope


@functools.cache
def _wrap_thread_starts() -> None:
    plain_start = threading.Thread.start
    plain_submit = ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if scope := _known_scope():
            _inherited_by_thread[thread] = scope
        plain_start(thread)

    def submit(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        scope = _known_scope() or _UNKNOWN
        return plain_submit(pool, _run_in_scope, scope, functools.partial(work, *args, **kwargs))

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _run_in_scope(scope: _JobScope, work: Callable[[], Any]) -> Any:
    token = _current.set(scope)
    try:
        return work()
    finally:
        _current.reset(token)
