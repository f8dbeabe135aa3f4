"""A running network's event loop and threads, and what its actors are waiting for."""

import asyncio
import contextlib
import contextvars
import selectors
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from spanmem.context import Context
from spanmem.errors import SpanmemError
from spanmem.stats import Recorder, name_of

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")
_MOST_THREADS = 1024  # they are started as needed, and some only wait

_current = contextvars.ContextVar["ActorScheduler"]("spanmem network")
compute_span = contextvars.ContextVar[tuple[str, str]]("spanmem span")
"""The span for what an actor computes, where that is no function of a user's."""


class Deadlock(SpanmemError, RuntimeError):
    """Every actor of a network is waiting for another. The message says for what."""


class _IdleSelector(selectors.DefaultSelector):
    """A loop asks to wait with no timeout only when no task can run and no timer is set."""

    on_idle: Callable[[], float | None]
    recorder: Recorder

    def select(self, timeout: float | None = None) -> Any:
        if (timeout := self.on_idle() if timeout is None else timeout) == 0:
            return super().select(0)
        with self.recorder.span("idle", "all actors"):
            return super().select(timeout)


class ActorScheduler:
    """``parked`` has what each task waits for, where only another actor can provide that."""

    def __init__(self, ctx: Context) -> None:
        gpu = ctx.runtime.gpu
        self.ctx = ctx
        self.streams = gpu.callers_streams() if gpu else contextlib.nullcontext
        self.threads = ThreadPoolExecutor(_MOST_THREADS, "spanmem-actor")
        self.computing = 0
        self.parked: dict[asyncio.Task[Any], tuple[str, asyncio.Future[None]]] = {}
        self.staff: set[asyncio.Future[Any] | None] = set()
        """The network's own tasks."""
        self.on_idle: Callable[[bool], float | None] = lambda stuck: None
        """Told whether all are parked. It gives the seconds after which to call it again."""

    def make_loop(self) -> asyncio.AbstractEventLoop:
        selector = _IdleSelector()
        selector.on_idle, selector.recorder = self._idle, self.ctx.runtime.recorder
        return asyncio.SelectorEventLoop(selector)

    def enter(self) -> None:
        """From the task that starts the actors."""
        _current.set(self)
        self.staff.add(asyncio.current_task())

    def _idle(self) -> float | None:
        if self.computing or not self.parked:
            return None
        stuck = asyncio.all_tasks() - self.staff <= self.parked.keys()
        if (again := self.on_idle(stuck)) is not None or not stuck:
            return again
        waits = "; ".join(f"{task.get_name()} {what}" for task, (what, _) in self.parked.items())
        _, first = next(iter(self.parked.values()))
        first.set_exception(Deadlock(f"no actor can go on: {waits}"))
        return 0


def current() -> ActorScheduler:
    if (stage := _current.get(None)) is None:
        raise RuntimeError("this can be awaited only in an actor of a running Network")
    return stage


async def park(waiters: list[asyncio.Future[None]], what: str) -> None:
    """Wait until `wake` is called on ``waiters``."""
    stage, task = current(), asyncio.current_task()
    assert task is not None
    waiters.append(future := task.get_loop().create_future())
    stage.parked[task] = what, future
    try:
        await future
    finally:
        del stage.parked[task]
        waiters.remove(future)


def wake(waiters: list[asyncio.Future[None]]) -> None:
    for future in waiters:
        if not future.done():
            future.set_result(None)


async def compute(
    function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call a function that blocks or computes on another thread, so that other actors go on.

    It has the actor's context, reservations and CUDA stream. If the actor is cancelled, this
    first waits for the call to return.
    """
    stage = current()
    span = compute_span.get(None) or ("function", name_of(function))

    def call() -> _Result:
        stage.ctx.runtime.activate()
        try:
            with stage.streams(), stage.ctx.runtime.recorder.span(*span):
                return function(*args, **kwargs)
        except StopIteration as error:  # which no future can carry
            raise RuntimeError("the function raised StopIteration") from error

    future = asyncio.wrap_future(stage.threads.submit(contextvars.copy_context().run, call))
    stage.computing += 1
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()
        raise
    finally:
        stage.computing -= 1
