"""Runs calls that take several steps: on the caller's thread, or in the background."""

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Generic, NoReturn, TypeVar

from spanmem.comm.control import communicator
from spanmem.comm.control.communicator import Communicator
from spanmem.comm.control.deadlock import Wait
from spanmem.comm.control.watchdog import CallSite, WatchedWait
from spanmem.device import forks
from spanmem.memory.reservation import refuse_pickling
from spanmem.runtime.runtime import Runtime

_Result = TypeVar("_Result")

CallSteps = Generator[Wait, None, _Result]
"""A call, which yields what it must wait for. It tells the others of itself before the first."""


class Pending(Generic[_Result]):
    """A call that is in flight, and gets on whether or not anything waits for it.

    ``await`` it, or call `result`. Cancelling an ``await`` leaves the call in flight. Until it is
    done, do not write to the arrays that it was given.
    """

    def __init__(self, _comm: Communicator, _steps: CallSteps[_Result], _optional: bool) -> None:
        self._comm, self._steps, self._optional = _comm, _steps, _optional
        self._future = Future[_Result]()
        self._future.set_running_or_notify_cancel()
        self._wait = Wait(lambda: True)
        self._dropped = False
        self._watch: WatchedWait | None = None
        self._resume: Callable[[], contextlib.AbstractContextManager[object]]

    def done(self) -> bool:
        """Whether the call has ended, with a result or an error. It never waits."""
        return self._future.done()

    def result(self) -> _Result:
        """Wait for the call to end, and give its result or raise its error."""
        self._join()
        return self._future.result()

    def __await__(self) -> Generator[Any, None, _Result]:
        future = asyncio.wrap_future(self._future)
        if not self.done():
            # The progress thread checks it. A timer here would hide a network's deadlocks.
            self._watch = WatchedWait(CallSite.of(sys._getframe(1)), time.monotonic())
            future.add_done_callback(self._unwatch)
        return future.__await__()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _unwatch(self, _: object) -> None:
        self._watch = None

    def _join(self) -> None:
        def absent() -> Any:
            return () if self.done() else self._wait.absent()

        with contextlib.suppress(Exception):  # the call meets the same failure
            self._comm.wait(replace(self._wait, done=self.done, absent=absent))
        self._future.exception()

    def _advance(self, error: BaseException | None = None) -> None:
        try:
            with self._resume():
                self._wait = self._steps.throw(error) if error else next(self._steps)
        except StopIteration as end:
            self._future.set_result(end.value)
        except BaseException as failure:
            self._future.set_exception(failure)


class ProgressEngine:
    """One thread takes the next step of whichever call can go on, while there are any."""

    def __init__(self, comm: Communicator, runtime: Runtime) -> None:
        self._comm, self._runtime = comm, runtime
        self._pending: dict[Pending[Any], None] = {}
        self._running = False
        forks.in_child(self, ProgressEngine._disown)

    def run(self, steps: CallSteps[_Result]) -> _Result:
        with self._runtime.recorder.span("collective"):
            return self._drive(steps)

    def _drive(self, steps: CallSteps[_Result]) -> _Result:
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
        """The first step is taken, and raises, here. No rank depends on an ``optional`` call."""
        self._runtime.activate()
        pending = Pending(self._comm, steps, optional)
        gpu = self._runtime.gpu
        pending._resume = gpu.callers_streams() if gpu else contextlib.nullcontext
        try:
            pending._wait = next(steps)
        except StopIteration as end:
            pending._future.set_result(end.value)
            return pending
        with self._comm.changed:
            self._pending[pending] = None
            self._comm.changed.notify_all()
            if not self._running:
                threading.Thread(target=self._run, name="spanmem-progress", daemon=True).start()
                self._running = True
        return pending

    def drain(self) -> None:
        """Let the calls in flight end, since other ranks may need their later steps."""
        for errand in list(self._comm.deadlock_detector.prefetch_tasks):
            errand.wait()
        with self._comm.changed:
            left = list(self._pending)
        for pending in left:
            if not pending._optional:
                pending._join()
        with self._comm.changed:
            for pending in left:
                pending._dropped = True
            self._comm.changed.notify_all()
        for pending in left:
            pending._future.exception()

    def _disown(self) -> None:
        for pending in self._pending:
            pending._future = Future()  # the old one's lock may have been held
            pending._future.set_exception(RuntimeError(forks.LEFT_BEHIND))
        self._pending, self._running = {}, False

    def _run(self) -> None:
        self._runtime.activate()
        while self._take_steps():
            pass

    def _take_steps(self) -> bool:
        with self._comm.changed:
            while not (able := self._able()):
                if not self._pending:
                    self._running = False
                    return False
                self._check_awaited_calls()
                self._comm.changed.wait(communicator.CHECK_SECONDS)
        for pending, error in able:
            pending._advance(error)
        with self._comm.changed:
            for pending, _ in able:
                if pending.done():
                    del self._pending[pending]
            self._comm.changed.notify_all()
        return True

    def _check_awaited_calls(self) -> None:
        for pending in self._pending:
            if watch := pending._watch:
                self._comm.watchdog.check(watch, pending._wait)

    def _able(self) -> list[tuple[Pending[Any], BaseException | None]]:
        able: list[tuple[Pending[Any], BaseException | None]] = []
        for pending in self._pending:
            try:
                if self._comm.is_over(pending._wait, optional=pending._optional):
                    able.append((pending, None))
                elif pending._dropped and pending._wait.absent():
                    raise ValueError("the job ended while this call was still waiting")
            except BaseException as error:
                able.append((pending, error))
        return able
