"""Drives calls that wait for other ranks: on the caller's thread, or in the background.

Such a call is written once, as a generator that yields each `Wait`. That serves both the blocking
form of a collective and its ``_async`` form.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Generator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Generic, NoReturn, TypeVar

from spanmem.comm.control import communicator
from spanmem.comm.control.communicator import Communicator
from spanmem.comm.control.wait import Wait
from spanmem.comm.control.watchdog import CallSite, WatchedWait
from spanmem.device import forks
from spanmem.memory.reservation import refuse_pickling
from spanmem.runtime.runtime import Runtime
from spanmem.threads import start_thread

_Result = TypeVar("_Result")

CallSteps = Generator[Wait, None, _Result]
"""A collective call as a generator, which yields each `Wait` and returns the call's result.

It announces the call to the other ranks before it yields its first wait.
"""


class _BackgroundCall(Generic[_Result]):
    """The state of a call that the progress thread drives."""

    def __init__(
        self,
        comm: Communicator,
        steps: CallSteps[_Result],
        on_callers_streams: Callable[[], AbstractContextManager[object]],
        *,
        is_optional: bool,
    ) -> None:
        self.future = Future[_Result]()
        self.future.set_running_or_notify_cancel()
        self.wait = Wait(lambda: True)
        """What the call is waiting for now."""
        self.is_optional = is_optional
        self.is_dropped = False
        """Whether the job has ended, so that the call should no longer wait for others' code."""
        self.watch: WatchedWait | None = None
        """The watchdog's state, while a coroutine awaits the call."""
        self._comm = comm
        self._steps = steps
        self._on_callers_streams = on_callers_streams

    def advance(self, error: BaseException | None) -> None:
        """Run the call up to its next wait or its end, with ``error`` raised in it if given."""
        try:
            with self._on_callers_streams():
                self.wait = self._steps.throw(error) if error else next(self._steps)
        except StopIteration as end:
            self.future.set_result(end.value)
        except BaseException as failure:
            self.future.set_exception(failure)

    def join(self) -> None:
        """Block until the call has ended, in a wait that the deadlock detector can look into."""

        def done() -> bool:
            return self.future.done()

        def absent() -> Collection[int]:
            return () if done() else self.wait.absent()

        with contextlib.suppress(Exception):  # the call meets the same failure
            self._comm.wait(replace(self.wait, done=done, absent=absent))
        self.future.exception()

    def stop_watching(self, awaited: object) -> None:
        self.watch = None


class Pending(Generic[_Result]):
    """The handle of a call that runs in the background, whether or not anything waits for it.

    ``await`` it, or call `result`. Cancelling an ``await`` leaves the call in flight. Until it is
    done, do not write to the arrays that it was given.
    """

    def __init__(self, _call: _BackgroundCall[_Result]) -> None:
        self._call = _call

    def done(self) -> bool:
        """Return whether the call has ended, with a result or an error. This never waits."""
        return self._call.future.done()

    def result(self) -> _Result:
        """Wait for the call to end, and return its result or raise its error."""
        self._call.join()
        return self._call.future.result()

    def __await__(self) -> Generator[Any, None, _Result]:
        future = asyncio.wrap_future(self._call.future)
        if not self.done():
            # The progress thread checks this. A timer here would hide an actor network's deadlocks.
            self._call.watch = WatchedWait(CallSite.of_this_thread(skip=1), time.monotonic())
            future.add_done_callback(self._call.stop_watching)
        return future.__await__()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


class ProgressEngine:
    """Runs a rank's calls. While any is in the background, one thread advances whichever can."""

    def __init__(self, comm: Communicator, runtime: Runtime) -> None:
        self._comm = comm
        self._runtime = runtime
        self._calls: dict[_BackgroundCall[Any], None] = {}  # a set, oldest first
        self._has_thread = False
        forks.in_child(self, ProgressEngine._reset_after_fork)

    def run(self, steps: CallSteps[_Result]) -> _Result:
        """Run a call to its end on this thread."""
        with self._runtime.recorder.span("collective"):
            self._runtime.activate()
            try:
                wait = next(steps)
                while True:
                    try:
                        self._comm.wait(wait)
                    except BaseException as error:
                        wait = steps.throw(error)
                    else:
                        wait = next(steps)
            except StopIteration as end:
                result: _Result = end.value
                return result

    def start(self, steps: CallSteps[_Result], *, optional: bool = False) -> Pending[_Result]:
        """Run a call up to its first wait, which may raise, and leave the rest to the background.

        No other rank depends on an ``optional`` call, so it is dropped when the job ends.
        """
        self._runtime.activate()
        gpu = self._runtime.gpu
        on_callers_streams = gpu.callers_streams() if gpu else contextlib.nullcontext
        call = _BackgroundCall(self._comm, steps, on_callers_streams, is_optional=optional)
        try:
            call.wait = next(steps)
        except StopIteration as end:
            call.future.set_result(end.value)
            return Pending(call)
        with self._comm.changed:
            self._calls[call] = None
            self._comm.changed.notify_all()
            if not self._has_thread:
                start_thread("progress", self._run_in_background)
                self._has_thread = True
        return Pending(call)

    def drain(self) -> None:
        """Let the calls in flight end, since other ranks may need their later steps."""
        for task in list(self._comm.deadlock_detector.prefetch_tasks):
            task.wait()
        with self._comm.changed:
            calls = list(self._calls)
        for call in calls:
            if not call.is_optional:
                call.join()
        with self._comm.changed:
            for call in calls:
                call.is_dropped = True
            self._comm.changed.notify_all()
        for call in calls:
            call.future.exception()

    def _reset_after_fork(self) -> None:
        for call in self._calls:
            call.future = Future()  # the old one's lock may have been held
            call.future.set_exception(RuntimeError(forks.LEFT_BEHIND))
        self._calls = {}
        self._has_thread = False

    # The rest runs on the progress thread.

    def _run_in_background(self) -> None:
        self._runtime.activate()
        while self._advance_ready_calls():
            pass

    def _advance_ready_calls(self) -> bool:
        """Wait until some calls can go on, and advance them. Return False if none is left."""
        with self._comm.changed:
            ready = self._ready_calls()
            while not ready:
                if not self._calls:
                    self._has_thread = False
                    return False
                self._check_awaited_calls()
                self._comm.changed.wait(communicator.CHECK_SECONDS)
                ready = self._ready_calls()
        for call, error in ready:
            call.advance(error)
        with self._comm.changed:
            for call, _ in ready:
                if call.future.done():
                    del self._calls[call]
            self._comm.changed.notify_all()
        return True

    def _ready_calls(self) -> list[tuple[_BackgroundCall[Any], BaseException | None]]:
        """Return the calls whose waits have ended, each with the error that ended it, if any."""
        ready: list[tuple[_BackgroundCall[Any], BaseException | None]] = []
        for call in self._calls:
            try:
                if self._comm.is_over(call.wait, optional=call.is_optional):
                    ready.append((call, None))
                elif call.is_dropped and call.wait.absent():
                    raise ValueError("the job ended while this call was still waiting")
            except BaseException as error:
                ready.append((call, error))
        return ready

    def _check_awaited_calls(self) -> None:
        for call in self._calls:
            if watch := call.watch:
                self._comm.watchdog.check(watch, call.wait)
