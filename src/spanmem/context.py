"""A rank's `Context`, and how a call with ``ctx=None`` finds the right one."""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn, Self

from spanmem.comm import job_scope
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.comm.groups.runtime import CommRuntime
from spanmem.comm.launcher_variables import find_variables
from spanmem.config import whole_number
from spanmem.device import forks
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Memory, refuse_pickling
from spanmem.profiling import nvtx
from spanmem.runtime import current
from spanmem.runtime.runtime import Runtime
from spanmem.stats import Stats

_lock = threading.Lock()
forks.renew(sys.modules[__name__])
_single_rank_numbers = itertools.count()
_installed: "Context | None" = None
_default: "Context | None" = None
actor_context: ContextVar["Context | None"] = ContextVar("spanmem actor", default=None)
"""The context of the streaming actor that is running."""


class Context:
    """One rank of a job: what a job gets as its first argument, and what `init` returns.

    Whatever takes ``ctx=None`` uses the running job's. A context cannot be pickled. As a context
    manager it closes on leaving, and an exception then fails the job on the other ranks.
    """

    def __init__(self, _runtime: Runtime, _comm_runtime: CommRuntime) -> None:
        self.memory = Memory(_runtime.memory)
        """The rank's budgets, and ``reserve``, which makes room within them."""
        self.state: dict[Any, Any] = {}
        """A dictionary for the job's own use. It lasts between the calls of a `Session`."""

        self.runtime = _runtime
        """Internal: the rank's memory, GPU, cores, recorder and batch sizes."""
        self.comm_runtime = _comm_runtime
        """Internal: the rank's transfers and progress engine, which split contexts share."""
        self.communicator = _comm_runtime.comm
        """Internal: carries control messages and failures between all the job's ranks."""
        self.process_group = _comm_runtime.world
        """Internal: the ranks that this context's collective calls involve."""
        self.report_progress: Callable[[object], None] = lambda progress: None
        """Internal: sends a value to whoever started the job."""
        self.before_close: list[Callable[[], object]] = []
        """Internal: hooks that run, last first, while the other ranks can still be reached."""
        self.after_close: list[Callable[[], object]] = []
        """Internal: hooks that run, last first, once the rank has left the job."""
        self.is_closed = False
        """Internal: whether the context has begun to close."""

        self._stats_at_start = _runtime.recorder.snapshot()
        if _runtime.gpu:
            nvtx.enable_under_nsight(_runtime.recorder)

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to ``size - 1``."""
        return self.process_group.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.process_group.size

    @property
    def device(self) -> str:
        """Either "cuda" or "cpu"."""
        return "cuda" if self.runtime.gpu else "cpu"

    def stats(self) -> Stats:
        """Return this rank's totals so far. This needs no other rank, but may wait for the GPU."""
        for store in list(self.runtime.stores):
            store.report()
        group = self.process_group
        lane_to = self.comm_runtime.transfers.lane_to
        transport = self.communicator.transport
        return replace(
            self.totals_so_far(),
            transport=transport.name if transport else None,
            lanes={rank: lane_to(group.members[rank]) for rank in sorted(group.peers())},
        )

    def totals_so_far(self) -> Stats:
        """Internal: return the part of `stats` that never waits."""
        pools = self.runtime.memory.pools
        return replace(
            self.runtime.recorder.snapshot(self._stats_at_start),
            peak_device_bytes=pools[Tier.DEVICE].peak if Tier.DEVICE in pools else 0,
            peak_host_bytes=pools[Tier.HOST].peak,
        )

    def split(self, color: Hashable, key: int = 0) -> "Context | None":
        """Return a context of the ranks that give an equal ``color``, to pass on as ``ctx``.

        All ranks call this. Those that give None get None. The new ranks are in order of ``key``,
        and then of the old ones. They share this context's memory, statistics and failures.
        """
        try:
            hash(color)
        except TypeError:
            raise TypeError(
                f"a color is a number, text or a tuple of them, not {color!r}"
            ) from None
        group = self.process_group.split(color, whole_number("key", key, -(1 << 63)))
        return self.with_group(group) if group else None

    def single_rank(self) -> "Context":
        """Internal: return a context of this rank alone. No other rank need call this."""
        name = "alone", next(_single_rank_numbers)
        return self.with_group(self.process_group.duplicate(name, alone=True))

    def with_group(self, group: ProcessGroup) -> "Context":
        """Internal: return a context that shares this one's resources, over other ranks."""
        other = object.__new__(Context)
        vars(other).update(vars(self))
        other.process_group = group
        other.after_close = []
        other.state = {}
        return other

    def close(self) -> None:
        """Leave the job, once the calls in flight have ended, and give back all idle memory.

        Tables that are still alive stay valid. Closing a split context leaves only that one.
        """
        if self.process_group is not self.comm_runtime.world:
            self.process_group.prefetch.wait()
            self.is_closed = self.process_group.closed = True
            self.state.clear()
            return
        try:
            self.comm_runtime.progress.drain()
        finally:
            self.leave_job()
        self.runtime.memory.trim()

    def leave_job(self) -> None:
        """Internal: run the hooks and disconnect, without waiting for the calls in flight."""
        with _lock:
            if self.is_closed:
                return
            self.is_closed = True
        try:
            while self.before_close:
                self.before_close.pop()()
        finally:
            self.state.clear()
            self.comm_runtime.close()
            while self.after_close:
                self.after_close.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        leaves_the_job = self.process_group is self.comm_runtime.world and not self.is_closed
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error and leaves_the_job and not is_clean_exit:
            self.communicator.fail(error)
        self.close()

    def __repr__(self) -> str:
        return f"<spanmem.Context, rank {self.rank} of {self.size} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


def running() -> Context | None:
    """Return the context of the job that this thread or process is running, if there is one."""
    return job_scope.current_job_context() or _installed


def install_context(ctx: Context) -> Context:
    """Make ``ctx=None`` mean this context on every thread, until it is closed."""
    global _installed
    previous_runtime = current.installed()

    def uninstall() -> None:
        global _installed
        _installed = None
        current.install(previous_runtime)

    _installed = ctx
    current.install(ctx.runtime)
    ctx.after_close.append(uninstall)
    return ctx


def _runtime_of_this_thread() -> Runtime | None:
    """Return the runtime of the actor, or the job in a Dask worker, that this thread works for."""
    ctx = actor_context.get() or next(iter(job_scope.possible_job_contexts()), None)
    return ctx.runtime if ctx else None


current.finders.append(_runtime_of_this_thread)


def is_default(ctx: Context) -> bool:
    """Return whether this is the one-rank context that calls use outside any job."""
    return ctx is _default


def resolve_joined(ctx: Context | None) -> Context:
    """`resolve` for a collective call, which must not pass over ranks that a launcher started."""
    found = resolve(ctx)
    if ctx is None:
        check_joined(found)
    return found


def check_joined(ctx: Context) -> None:
    """Raise if this is the one-rank default, in one of several processes of a launcher."""
    launcher = find_variables() if is_default(ctx) else None
    if launcher and os.environ[launcher.size] != "1":
        raise RuntimeError(
            f"this process is one of {os.environ[launcher.size]} ({launcher.size}), but has not "
            "joined the others, so the call would involve it alone; make it inside "
            "`with sm.init():`"
        )


def resolve(ctx: Context | None) -> Context:
    """Return ``ctx``, or else the running actor's or job's context, or else a one-rank default."""
    global _default
    if ctx is not None:
        if not isinstance(ctx, Context):
            raise TypeError(f"ctx must be a spanmem.Context or None, not {ctx!r}")
        return ctx
    if of_actor := actor_context.get():
        return of_actor
    in_dask_worker: list[Context] = job_scope.possible_job_contexts()
    if len(in_dask_worker) > 1:
        raise ValueError(
            "several jobs are running in this Dask worker, so pass ctx= on this thread"
        )
    if in_dask_worker:
        return in_dask_worker[0]
    if _installed:
        return _installed
    with _lock:
        if _default is None or _default.communicator.failure():
            runtime = current.current_runtime()
            _default = Context(runtime, CommRuntime.single_rank(runtime))
        return _default
