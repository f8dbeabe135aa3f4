"""The ranks that run an engine's queries: in this process and its job, or in a session."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import polars as pl

from spanmem.collectives.consistency import check_consistent, on_first_rank
from spanmem.collectives.ranks import same_ranks
from spanmem.collectives.values import broadcast
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.launch.session import Session
from spanmem.polars._execution.progress import ProgressCallback
from spanmem.polars._sources.frames import FrameRows
from spanmem.query.logical.nodes import InMemory
from spanmem.query.logical.plan import LogicalPlan, bottom_up, transform_up
from spanmem.query.warm_up import warm_up

_Result = TypeVar("_Result")
_CLOSING_SECONDS = 5
"""How long closing waits for a query on another thread, before it stops the ranks."""
_tokens = itertools.count()

Held = dict[int, Any]
"""What a rank holds for an engine between jobs, such as kept rows, each under a token."""


def held_in_session(ctx: Context) -> Held:
    """Return what a session's rank holds."""
    held: Held = ctx.state.setdefault("spanmem.polars", {})
    return held


@dataclass(frozen=True)
class Rank:
    """What a job is given. ``root`` is the rank whose result the caller gets, or None for each."""

    ctx: Context
    held: Held
    root: int | None
    on_progress: ProgressCallback | None


class Ranks(Protocol):
    """The caller's way to some ranks. Inside a job, all ranks make the same calls."""

    size: int
    held: Held | None
    """What the rank in this process holds, or None if the ranks are elsewhere."""
    on_progress: ProgressCallback | None

    def run(self, job: Callable[..., _Result], plan: LogicalPlan, *args: Any) -> _Result:
        """Call ``job(rank, plan, *args)`` on every rank."""

    def ask(self, rank: int, job: Callable[..., _Result], *args: Any) -> _Result:
        """Call ``job(rank, *args)`` on one rank."""

    def once(self, step: Callable[[], _Result]) -> _Result:
        """Call a function in one caller, and give every caller its result or its error."""

    def agreed(self, step: Callable[[], _Result], describe: Callable[[_Result], str]) -> _Result:
        """Call a function in every caller. Raise in all if they describe its result differently."""

    def have_ended(self) -> bool:
        """Say whether ranks that the engine started were interrupted, or have lost one."""

    def shares_rows_with(self, other: "Ranks") -> bool:
        """Say whether the other ranks' plans can read the rows that these keep."""

    def new_token(self) -> int:
        """Return a token under which a job may hold something."""

    def release(self, token: int) -> None:
        """Free what is held under a token. This does not block, so a finalizer may call it."""

    def close(self) -> None:
        """Free all that is held, and stop the ranks if they were started for the engine."""


class ProcessRanks:
    """The rank that this process is, with the other ranks of its job if it has any."""

    def __init__(self, ctx: Context, is_own: bool = False) -> None:
        self.ctx = ctx
        self.size = ctx.size
        self.held: Held | None = {}
        self.on_progress: ProgressCallback | None = None
        self._is_own = is_own
        warm_up(ctx)

    def _rank(self) -> Rank:
        assert self.held is not None
        self.ctx.runtime.activate()
        return Rank(self.ctx, self.held, None, self.on_progress)

    def run(self, job: Callable[..., _Result], plan: LogicalPlan, *args: Any) -> _Result:
        return job(self._rank(), plan, *args)

    def ask(self, rank: int, job: Callable[..., _Result], *args: Any) -> _Result:
        if self.size == 1:
            return job(self._rank(), *args)
        own = job(self._rank(), *args) if rank == self.ctx.rank else None
        result: _Result = broadcast(own, rank, self.ctx)
        return result

    def once(self, step: Callable[[], _Result]) -> _Result:
        return step() if self.size == 1 else on_first_rank(self.ctx, step)

    def agreed(self, step: Callable[[], _Result], describe: Callable[[_Result], str]) -> _Result:
        return check_consistent(self.ctx, step, describe)

    def have_ended(self) -> bool:
        return False

    def shares_rows_with(self, other: Ranks) -> bool:
        return isinstance(other, ProcessRanks) and same_ranks(self.ctx, other.ctx)

    def new_token(self) -> int:
        return next(_tokens)

    def release(self, token: int) -> None:
        assert self.held is not None
        self.held.pop(token, None)

    def close(self) -> None:
        assert self.held is not None
        self.held.clear()
        self.ctx.runtime.memory.collect()
        if self._is_own:
            self.ctx.close()


class SessionRanks:
    """The ranks of a session. Each is sent only its share of a frame."""

    held: Held | None = None
    on_progress: ProgressCallback | None = None

    def __init__(self, session: Session, is_own: bool) -> None:
        self.size = session.size
        self._session = session
        self._is_own = is_own
        self._has_failed = False
        """Whether a job has failed since the session was last known to be alive."""
        self._has_ended = False
        self._in_use: set[int] = set()
        self._released = queue.SimpleQueue[int | None]()
        session.run(warm_up)
        self._releaser = threading.Thread(target=self._release_in_turn, name="spanmem-release")
        self._releaser.daemon = True
        self._releaser.start()

    def run(self, job: Callable[..., _Result], plan: LogicalPlan, *args: Any) -> _Result:
        plans = [bottom_up(_share_of(plan, rank, self.size)) for rank in range(self.size)]
        result: _Result = self._call(0, [(_on_last_node, job, nodes, *args) for nodes in plans])
        return result

    def ask(self, rank: int, job: Callable[..., _Result], *args: Any) -> _Result:
        calls = [(job, *args) if each == rank else (None,) for each in range(self.size)]
        result: _Result = self._call(rank, calls)
        return result

    def _call(self, root: int, calls: list[tuple[Any, ...]]) -> Any:
        """Give each rank a job, or None, and its arguments. Polars' errors are raised as such."""
        if self.have_ended():
            raise RuntimeError("the ranks that held these rows have stopped; compute them again")
        arguments = [(root, self.on_progress is not None, *call) for call in calls]
        try:
            return self._session.run_each(_run_job, arguments, self.on_progress)[root]
        except BaseException as error:
            self._has_failed = True
            cause = error.__cause__
            if isinstance(error, RankFailed) and isinstance(cause, pl.exceptions.PolarsError):
                raise cause from None
            raise

    def once(self, step: Callable[[], _Result]) -> _Result:
        return step()

    def agreed(self, step: Callable[[], _Result], describe: Callable[[_Result], str]) -> _Result:
        return step()

    def have_ended(self) -> bool:
        if self._is_own and self._has_failed:
            try:
                self._session.run(_do_nothing)
            except (RankFailed, RuntimeError):
                self._has_ended = True
            self._has_failed = False
        return self._has_ended

    def shares_rows_with(self, other: Ranks) -> bool:
        return other is self

    def new_token(self) -> int:
        token = next(_tokens)
        self._in_use.add(token)
        return token

    def release(self, token: int) -> None:
        self._in_use.discard(token)
        self._released.put(token)

    def _release_in_turn(self) -> None:
        with contextlib.suppress(RankFailed, RuntimeError):  # An ended session holds nothing.
            while (token := self._released.get()) is not None:
                self._session.run(_release, token)

    def close(self) -> None:
        for token in list(self._in_use):
            self.release(token)
        self._released.put(None)
        if self._releaser is not threading.current_thread():
            self._releaser.join(_CLOSING_SECONDS if self._is_own else None)
        if self._is_own:
            self._session.close()


def _share_of(plan: LogicalPlan, rank: int, size: int) -> LogicalPlan:
    def with_share(node: LogicalPlan) -> LogicalPlan:
        if isinstance(node, InMemory) and isinstance(node.rows, FrameRows):
            return InMemory(node.rows.share(rank, size))
        return node

    return transform_up(plan, with_share)


def _run_job(
    ctx: Context, root: int, reports: bool, job: Callable[..., Any] | None, *args: Any
) -> Any:
    rank = Rank(ctx, held_in_session(ctx), root, ctx.report_progress if reports else None)
    return job(rank, *args) if job else None


def _on_last_node(rank: Rank, job: Callable[..., Any], nodes: list[LogicalPlan], *args: Any) -> Any:
    """Run a job on a plan that came as a list of its nodes, which pickles however deep it is."""
    return job(rank, nodes[-1], *args)


def _do_nothing(ctx: Context) -> None:
    pass


def _release(ctx: Context, token: int) -> None:
    held_in_session(ctx).pop(token, None)
