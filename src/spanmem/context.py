"""One rank's device, memory, communicator and statistics."""

import itertools
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn, Self

from spanmem.comm import visits
from spanmem.comm.group import Group
from spanmem.comm.launcher_variables import find_variables
from spanmem.comm.team import Team
from spanmem.config import whole_number
from spanmem.device import forks
from spanmem.memory import process
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import Manager
from spanmem.memory.reservation import Memory, refuse_pickling
from spanmem.profiling import nvtx
from spanmem.stats import Stats

_lock = threading.Lock()
forks.renew(sys.modules[__name__])
_numbers = itertools.count()
_running: "Context | None" = None
_default: "Context | None" = None
acting: ContextVar["Context | None"] = ContextVar("spanmem actor", default=None)
"""The context of the streaming actor that is running."""


class Context:
    """One rank of a job: what a job gets as its first argument, and what `init` returns.

    Whatever takes ``ctx=None`` uses the running job's. A context cannot be pickled. As a context
    manager it closes on leaving, and an exception then fails the job on the other ranks.
    """

    def __init__(self, _manager: Manager, _group: Group, _team: Team | None = None) -> None:
        self._manager, self._group = _manager, _group
        self._comm, self._team = _group.comm, _team or _group.world
        self._report: Callable[[object], None] = lambda news: None
        self._before_close: list[Callable[[], object]] = []
        self._on_close: list[Callable[[], object]] = []
        self._earlier = _manager.recorder.snapshot()
        self._closed = False
        self.memory = Memory(_manager)
        """The rank's budgets, and ``reserve``, which makes room within them."""
        self.state: dict[Any, Any] = {}
        """For the job's own use. It lasts between the calls of a `Session`."""
        if _manager.gpu:
            nvtx.offer(_manager.recorder)

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to ``size - 1``."""
        return self._team.rank

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return self._team.size

    @property
    def device(self) -> str:
        """Either "cuda" or "cpu"."""
        return "cuda" if self._manager.gpu else "cpu"

    def stats(self) -> Stats:
        """This rank's totals so far. It needs no other rank, but may wait for the GPU."""
        transport, team = self._comm.transport, self._team
        for store in list(self._manager.stores):
            store.report()
        lane_to = self._group.courier.lane_to
        return replace(
            self._totals(),
            transport=transport.name if transport else None,
            lanes={rank: lane_to(team.members[rank]) for rank in sorted(team.in_turn())},
        )

    def _totals(self) -> Stats:
        """The part of `stats` that never waits."""
        pools = self._manager.pools
        return replace(
            self._manager.recorder.snapshot(self._earlier),
            peak_device_bytes=pools[Tier.DEVICE].peak if Tier.DEVICE in pools else 0,
            peak_host_bytes=pools[Tier.HOST].peak,
        )

    def split(self, color: Hashable, key: int = 0) -> "Context | None":
        """A context of the ranks that give an equal ``color``, to pass to other calls as ``ctx``.

        All ranks call this. Those that give None get None. The new ranks are in order of ``key``,
        and then of the old ones. They share this context's memory, statistics and failures.
        """
        try:
            hash(color)
        except TypeError:
            raise TypeError(
                f"a color is a number, text or a tuple of them, not {color!r}"
            ) from None
        team = self._team.split(color, whole_number("key", key, -(1 << 63)))
        return self._for(team) if team else None

    def _alone(self) -> "Context":
        """This rank by itself, with no other rank's knowledge."""
        return self._for(self._team.branch(("alone", next(_numbers)), alone=True))

    def _for(self, team: Team) -> "Context":
        part = object.__new__(Context)
        vars(part).update(vars(self), _team=team, _on_close=[], state={})
        return part

    def close(self) -> None:
        """Leave the job, once the calls in flight have ended, and give back all idle memory.

        Tables that are still alive stay valid. Closing a split context leaves only that one.
        """
        if self._team is not self._group.world:
            self._team.errands.wait()
            self._closed = self._team.closed = True
            self.state.clear()
            return
        try:
            self._group.progress.drain()
        finally:
            self._leave()
        self._manager.trim()

    def _leave(self) -> None:
        with _lock:
            if self._closed:
                return
            self._closed = True
        try:
            while self._before_close:
                self._before_close.pop()()
        finally:
            self.state.clear()
            self._group.close()
            while self._on_close:
                self._on_close.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        leaving = self._team is self._group.world and not self._closed
        if error and leaving and not (isinstance(error, SystemExit) and not error.code):
            self._comm.fail(error)
        self.close()

    def __repr__(self) -> str:
        return f"<spanmem.Context, rank {self.rank} of {self.size} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


def running() -> Context | None:
    return visits.own_guest() or _running


def occupy(ctx: Context) -> Context:
    """Make ``ctx=None`` mean this one on every thread, until it is closed."""
    global _running
    before = process.installed()

    def vacate() -> None:
        global _running
        _running = None
        process.install(before)

    _running = ctx
    process.install(ctx._manager)
    ctx._on_close.append(vacate)
    return ctx


def _guests_manager() -> Manager | None:
    found = acting.get() or next(iter(visits.possible_guests()), None)
    return found._manager if found else None


process.finders.append(_guests_manager)


def is_default(ctx: Context) -> bool:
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
    """``ctx``, else the running actor's or job's, else a one-rank default."""
    global _default
    if ctx is not None:
        if not isinstance(ctx, Context):
            raise TypeError(f"ctx must be a spanmem.Context or None, not {ctx!r}")
        return ctx
    if actors := acting.get():
        return actors
    guests: list[Context] = visits.possible_guests()
    if len(guests) > 1:
        raise ValueError(
            "several jobs are running in this Dask worker, so pass ctx= on this thread"
        )
    if found := next(iter(guests), _running):
        return found
    with _lock:
        if _default is None or _default._comm.failure():
            manager = process.current_manager()
            _default = Context(manager, Group.alone(manager))
        return _default
