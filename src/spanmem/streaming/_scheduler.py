"""A running network's event loop and threads, and the detection of deadlocks among its actors."""

import asyncio
import contextlib
import contextvars
import selectors
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from spanmem.context import Context
from spanmem.errors import SpanmemError
from spanmem.stats import Recorder, name_of
from spanmem.threads import ThreadPool

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

_MAX_THREADS = 1024  # they are started as needed, and some only wait

Waiters = list[asyncio.Future[None]]
"""The tasks that are parked until some event, as the futures that `wake` completes."""

_current_scheduler = contextvars.ContextVar["ActorScheduler"]("spanmem network")
compute_span = contextvars.ContextVar[tuple[str, str]]("spanmem span")
"""The kind and detail of the span that `compute` records. If unset, it names the function."""


class Deadlock(SpanmemError, RuntimeError):
    """Every actor of a network is waiting for another. The message says for what."""


class _ParkedTask(NamedTuple):
    reason: str
    future: asyncio.Future[None]


class _IdleSelector(selectors.DefaultSelector):
    """A selector that tells when its event loop is idle, and records the time that it waits.

    A loop asks to wait with no timeout only when no task can run and no timer is set. ``on_idle``
    then gives the timeout.
    """

    def __init__(self, on_idle: Callable[[], float | None], recorder: Recorder) -> None:
        super().__init__()
        self._on_idle = on_idle
        self._recorder = recorder

    def select(self, timeout: float | None = None) -> Any:
        if timeout is None:
            timeout = self._on_idle()
        if timeout == 0:
            return super().select(0)
        with self._recorder.span("idle", "all actors"):
            return super().select(timeout)


class ActorScheduler:
    """The state that a running network's actors share. Only the loop's thread may change it."""

    def __init__(self, ctx: Context) -> None:
        gpu = ctx.runtime.gpu
        self.ctx = ctx
        self.callers_streams = gpu.callers_streams() if gpu else contextlib.nullcontext
        """Makes a context in which another thread uses the streams of the network's caller."""
        self.threads = ThreadPool("actor", _MAX_THREADS)
        self.running_computations = 0
        self.parked: dict[asyncio.Task[Any], _ParkedTask] = {}
        """The tasks that wait for something that only another actor can provide."""
        self.service_tasks: set[asyncio.Future[Any] | None] = set()
        """The network's own tasks, which cannot end a deadlock."""
        self.on_idle: Callable[[bool], float | None] = lambda all_parked: None
        """A hook for when some task is parked and none can run. It is told whether all are parked,
        and returns the seconds after which to call it again, or None if it has nothing to do."""

    def make_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop(_IdleSelector(self._idle, self.ctx.runtime.recorder))

    def make_current(self) -> None:
        """Become the scheduler of the calling task, and of the actors that it then starts."""
        _current_scheduler.set(self)
        self.service_tasks.add(asyncio.current_task())

    def _idle(self) -> float | None:
        """Return how long the idle loop may sleep. In a deadlock, fail the first parked task."""
        if self.running_computations or not self.parked:
            return None
        all_parked = asyncio.all_tasks() - self.service_tasks <= self.parked.keys()
        timeout = self.on_idle(all_parked)
        if timeout is not None or not all_parked:
            return timeout
        waits = [f"{task.get_name()} {parked.reason}" for task, parked in self.parked.items()]
        first = next(iter(self.parked.values()))
        first.future.set_exception(Deadlock(f"no actor can go on: {'; '.join(waits)}"))
        return 0


def current_scheduler() -> ActorScheduler:
    scheduler = _current_scheduler.get(None)
    if scheduler is None:
        raise RuntimeError("this can be awaited only in an actor of a running Network")
    return scheduler


async def park(waiters: Waiters, reason: str) -> None:
    """Wait until `wake` is called on ``waiters``. A `Deadlock`'s message quotes the ``reason``."""
    scheduler = current_scheduler()
    task = asyncio.current_task()
    assert task is not None
    future = task.get_loop().create_future()
    waiters.append(future)
    scheduler.parked[task] = _ParkedTask(reason, future)
    try:
        await future
    finally:
        del scheduler.parked[task]
        waiters.remove(future)


def wake(waiters: Waiters) -> None:
    """Let every task that is parked on ``waiters`` go on."""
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
    scheduler = current_scheduler()
    runtime = scheduler.ctx.runtime
    span = compute_span.get(None) or ("function", name_of(function))

    def call() -> _Result:
        runtime.activate()
        try:
            with scheduler.callers_streams(), runtime.recorder.span(*span):
                return function(*args, **kwargs)
        except StopIteration as error:  # which no future can carry
            raise RuntimeError("the function raised StopIteration") from error

    future = asyncio.wrap_future(scheduler.threads.submit(contextvars.copy_context().run, call))
    scheduler.running_computations += 1
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # so that asyncio does not log it as never retrieved
        raise
    finally:
        scheduler.running_computations -= 1
