"""What a rank of a `Session` does, in whatever process: it joins, and then runs jobs."""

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
from spanmem.comm.control import deadlock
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
"""Transfers are a few short steps of Python each, and by default each step could wait 5 ms."""


def make_dedicated_runtime(
    settings: Settings, card: DeviceInfo | None, budgets: Budgets
) -> Runtime:
    """A `EngineResources`'s ``furnish``, for a process that does nothing else."""
    import pyarrow as pa

    sys.setswitchinterval(SWITCH_SECONDS)
    pa.set_cpu_count(budgets.cores)
    runtime = make_runtime(settings, card, budgets)
    if runtime.gpu:
        runtime.gpu.cupy.cuda.set_allocator(allocator(runtime.memory))
    return runtime


class RankServer:
    """Orders and news are pickled. A ``guest`` shares its process with other work."""

    def __init__(
        self, send: Callable[[bytes], None], site: EngineResources, *, guest: bool = False
    ) -> None:
        self.orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._send, self._site, self._guest = send, site, guest
        self._ctx: context.Context | None = None
        self._profiler: Profiler | None = None
        self._stopped = False
        self.rank, self.size, self.secret = 0, 1, b""

    def serve(self) -> None:
        try:
            if self._start():
                while isinstance(job := self._next_order(), RunJob):
                    self._tell(self._run(job))
                    del job
        except BaseException as error:
            self._tell(replace(JobOutcome.of_error(self.rank, error), lost=True))
            self._next_order()
        finally:
            self._leave()

    def stop(self) -> None:
        """From another thread. A job that is running raises in its next call."""
        self._stopped = True
        self.orders.put(pickle.dumps(None))
        self._leave()

    def gather(self, value: Any) -> list[Any]:
        self._tell(RendezvousValue(value))
        if not isinstance(values := self._next_order(), list):
            raise RankFailed(self.rank, "was stopped")
        return values

    def _next_order(self) -> object:
        return None if self._stopped else pickle.loads(self.orders.get())

    def _tell(self, news: object) -> None:
        self._send(pickle.dumps(news, pickle.HIGHEST_PROTOCOL))

    def _start(self) -> bool:
        if not isinstance(start := self._next_order(), StartRank):
            return False
        self.rank, self.size, self.secret = start.rank, start.size, start.secret
        try:
            # The caller writes the trace, and alone says whether there is one.
            settings = replace(Settings.resolve(**start.settings), profile=None)
            ctx = self._ctx = join_job(self, settings, self._site, start.budgets)
            if start.settings.get("profile"):
                self._profiler = Profiler(
                    ctx.comm_runtime, ctx.runtime, ctx.totals_so_far, self._tell
                )
                ctx.before_close.append(self._profiler.close)
        except Exception as error:
            self._tell(JobOutcome.of_error(self.rank, error))
            self._next_order()
            return False
        self._ctx.report_progress = self._tell
        if not self._guest:
            context.install_context(self._ctx)
        idle = deadlock.dask_internal_threads() if self._guest else set(threading.enumerate())
        self._ctx.communicator.deadlock_detector.ignored_threads = idle - {
            threading.current_thread()
        }
        self._tell(
            JobOutcome(pickle.dumps(RankReady(self._ctx.device, settings.heartbeat_timeout)))
        )
        return True

    def _run(self, job: RunJob) -> JobOutcome:
        ctx = self._ctx
        assert ctx is not None
        comm = ctx.communicator
        comm.begin_job(job.number, job.epoch)
        if job.path:
            sys.path[:] = dict.fromkeys(job.path + sys.path)
        try:
            with job_scope.working_for(ctx) if self._guest else contextlib.nullcontext():
                function, args, kwargs = pickle.loads(job.call)
                if self._profiler:
                    self._profiler.begin_job(name_of(function))
                outcome = JobOutcome(pickling.dumps(function(ctx, *args, **kwargs)))
                ctx.comm_runtime.progress.drain()
                comm.check()
        except BaseException as error:
            outcome = JobOutcome.of_error(ctx.rank, error)
            assert outcome.failure is not None
            comm.fail(outcome.failure)
            ctx.comm_runtime.progress.drain()
        comm.end_job()
        if self._profiler:
            self._profiler.end_job()
        ctx.runtime.memory.collect()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # broken, closed or None
                stream.flush()
        return replace(outcome, lost=comm.lost is not None and outcome.failure is not None)

    def _leave(self) -> None:
        if ctx := self._ctx:
            ctx.leave_job()
            # A process of our own takes its memory with it, faster than this would return it.
            if self._guest:
                (ctx.runtime.memory.collect if self._site.runtime else ctx.runtime.memory.trim)()
