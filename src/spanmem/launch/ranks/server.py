"""The main loop of a session's rank: it joins the other ranks, and then runs each job."""

import contextlib
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spanmem import context
from spanmem.comm import job_scope, pickling
from spanmem.comm.control.thread_roles import dask_internal_threads
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo
from spanmem.errors import RankFailed
from spanmem.launch.ranks.messages import RankReady, RendezvousValue, RunJob, StartRank
from spanmem.launch.ranks.outcome import JobOutcome
from spanmem.launch.rendezvous.bootstrap import EngineResources, join_job
from spanmem.memory.budgets import Budgets
from spanmem.memory.cupy_allocator import allocator
from spanmem.profiling.profiler import Profiler
from spanmem.runtime.current import make_runtime
from spanmem.runtime.runtime import Runtime
from spanmem.stats import name_of

SWITCH_SECONDS = 0.0002
"""Python's thread switch interval in a process that is only a rank.

Transfers are a few short steps of Python each, and by default each step could wait 5 ms.
"""


def make_dedicated_runtime(
    settings: Settings, device: DeviceInfo | None, budgets: Budgets
) -> Runtime:
    """Make the runtime of a process that is only a rank, and tune the whole process for it."""
    import pyarrow as pa

    sys.setswitchinterval(SWITCH_SECONDS)
    pa.set_cpu_count(budgets.cores)
    runtime = make_runtime(settings, device, budgets)
    if runtime.gpu:
        runtime.gpu.cupy.cuda.set_allocator(allocator(runtime.memory))
    return runtime


class RankServer:
    """Carries out a session's messages (see `messages.py`) as one of its ranks.

    Pickled messages arrive in ``inbox``, and leave through ``send``. The server is also the rank's
    `Rendezvous`, with the session relaying the values. With ``shares_process``, as in a Dask
    worker, the rank leaves the process's default context alone, and returns its memory at the end.
    """

    def __init__(
        self,
        send: Callable[[bytes], None],
        engine: EngineResources,
        *,
        shares_process: bool = False,
    ) -> None:
        self.inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.rank = 0
        self.size = 1
        self.secret = b""
        self._send_bytes = send
        self._engine = engine
        self._shares_process = shares_process
        self._ctx: context.Context | None = None
        self._profiler: Profiler | None = None
        self._stopped = False

    def serve(self) -> None:
        """Run on the calling thread until the session stops the rank."""
        try:
            if self._start():
                while True:
                    job = self._receive()
                    if not isinstance(job, RunJob):
                        break
                    self._send(self._run_job(job))
                    del job  # its arguments may be large
        except BaseException as error:
            self._send(replace(JobOutcome.of_error(self.rank, error), lost=True))
            self._receive()
        finally:
            self._leave()

    def stop(self) -> None:
        """End the rank from another thread. A running job raises in its next call to spanmem."""
        self._stopped = True
        self.inbox.put(pickle.dumps(None))
        self._leave()

    def gather(self, value: Any) -> list[Any]:
        """Implement `Rendezvous.gather` through the session."""
        self._send(RendezvousValue(value))
        values = self._receive()
        if not isinstance(values, list):
            raise RankFailed(self.rank, "was stopped")
        return values

    def _receive(self) -> object:
        return None if self._stopped else pickle.loads(self.inbox.get())

    def _send(self, message: object) -> None:
        self._send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _start(self) -> bool:
        """Join the other ranks, tell the session how that went, and return whether it worked."""
        start = self._receive()
        if not isinstance(start, StartRank):
            return False
        self.rank, self.size, self.secret = start.rank, start.size, start.secret
        try:
            # The session writes the trace, and alone says whether there is one.
            settings = replace(Settings.resolve(**start.settings), profile=None)
            ctx = join_job(self, settings, self._engine, start.placement)
            self._ctx = ctx
            if start.settings.get("profile"):
                self._profiler = Profiler(
                    ctx.comm_runtime, ctx.runtime, ctx.totals_so_far, self._send
                )
                ctx.before_close.append(self._profiler.close)
        except Exception as error:
            self._send(JobOutcome.of_error(self.rank, error))
            self._receive()  # wait to be stopped, or the session would report a death instead
            return False

        ctx.report_progress = self._send
        if self._shares_process:
            other_threads = dask_internal_threads()
        else:
            context.install_context(ctx)
            other_threads = set(threading.enumerate())
        # These threads are older than any job, so they will make none of its collective calls.
        other_threads.discard(threading.current_thread())
        ctx.communicator.deadlock_detector.ignored_threads = other_threads

        ready = RankReady(ctx.device, settings.heartbeat_timeout)
        self._send(JobOutcome(pickle.dumps(ready)))
        return True

    def _run_job(self, job: RunJob) -> JobOutcome:
        ctx = self._ctx
        assert ctx is not None
        communicator = ctx.communicator
        communicator.begin_job(job.number, job.epoch)
        if job.import_path:
            sys.path[:] = dict.fromkeys(job.import_path + sys.path)
        try:
            with job_scope.working_for(ctx) if self._shares_process else contextlib.nullcontext():
                function, args, kwargs = pickle.loads(job.call)
                if self._profiler:
                    self._profiler.begin_job(name_of(function))
                outcome = JobOutcome(pickling.dumps(function(ctx, *args, **kwargs)))
                ctx.comm_runtime.progress.drain()
                communicator.check()
        except BaseException as error:
            outcome = JobOutcome.of_error(ctx.rank, error)
            assert outcome.failure is not None
            communicator.fail(outcome.failure)
            ctx.comm_runtime.progress.drain()
        communicator.end_job()
        if self._profiler:
            self._profiler.end_job()
        ctx.runtime.memory.collect()
        _flush_output()
        return replace(outcome, lost=communicator.lost is not None and outcome.failure is not None)

    def _leave(self) -> None:
        ctx = self._ctx
        if not ctx:
            return
        ctx.leave_job()
        if not self._shares_process:
            return  # the process ends, which returns its memory faster than this would
        if self._engine.runtime:
            ctx.runtime.memory.collect()  # the worker goes on using the pools
        else:
            ctx.runtime.memory.trim()


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # broken, closed or None
            stream.flush()
