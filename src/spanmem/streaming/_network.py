"""Runs actors together, and ends them all, on every rank, when one fails."""

import asyncio
import contextvars
import gc
import inspect
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.comm.groups.progress import CallSteps
from spanmem.context import Context, actor_context, resolve
from spanmem.errors import RankFailed
from spanmem.memory.reservation import refuse_pickling
from spanmem.streaming._channel import ChannelClosed, ChannelEnd
from spanmem.streaming._scheduler import ActorScheduler

_NAME = "Network.run()"


@dataclass(frozen=True)
class _Actor:
    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ends: list[ChannelEnd]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__qualname__", self.function))


class Network:
    """Actors that run at once on each rank. All ranks build one and `run` it together."""

    def __init__(self, ctx: Context | None = None) -> None:
        self._ctx = resolve(ctx)
        self._actors: list[_Actor] = []
        self._given: list[ChannelEnd] = []
        self._has_run = False
        self.span_kind = "actors"
        """Internal: the kind of span under which a profile shows the run."""
        self._lock = threading.Lock()
        self._stopped = False
        self._interrupt: Callable[[], object] = lambda: None

    def add(self, actor: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> None:
        """``actor(ctx, *args, **kwargs)`` will be awaited.

        Its ``ctx`` joins it to the actor that was added in the same place on each other rank, so
        its collective calls need keep no order with other actors'. The ends of channels among the
        arguments, and in lists or dicts, close when it returns.
        """
        if self._has_run:
            raise ValueError("this Network has run; make a new one")
        if inspect.iscoroutine(actor) or not callable(actor):
            raise TypeError(f"an actor is an async function that takes a context, not {actor!r}")
        ends: list[ChannelEnd] = []
        named = {name: self._own(value, ends) for name, value in kwargs.items()}
        self._actors.append(_Actor(actor, tuple(self._own(a, ends) for a in args), named, ends))

    def run(self) -> list[Any]:
        """Gives each actor's result, once all have ended on all ranks.

        If one raises, all are cancelled and their messages freed. This then raises that error, or
        on other ranks `RankFailed`, and with several ranks the job has failed.
        """
        if not _has_a_loop():
            return self._begin()()
        outcome = self.start_in_thread()  # as in a notebook, where a loop has this thread already
        try:
            with self._ctx.runtime.recorder.span("idle", "all actors"):
                return outcome.result()
        finally:
            self.cancel()
            outcome.exception()

    async def run_async(self) -> list[Any]:
        """`run`, on a thread of its own. Cancelling this cancels the network."""
        outcome = asyncio.wrap_future(self.start_in_thread())
        try:
            return await asyncio.shield(outcome)
        finally:
            self.cancel()
            await asyncio.gather(outcome, return_exceptions=True)

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _own(self, value: Any, ends: list[ChannelEnd]) -> Any:
        if not _has_ends(value):
            return value
        if isinstance(value, dict):
            return {key: self._own(item, ends) for key, item in value.items()}
        if not isinstance(value, ChannelEnd):
            return type(value)(self._own(item, ends) for item in value)
        self._given.append(value)
        ends.append(type(value)(value._open_queue()))
        return ends[-1]

    def start_in_thread(self) -> Future[list[Any]]:
        """Internal: start the run on a thread of its own, and return its future."""
        run, outcome = self._begin(), Future[list[Any]]()

        def work() -> None:
            try:
                outcome.set_result(run())
            except BaseException as error:
                outcome.set_exception(error)

        scope = contextvars.copy_context()
        threading.Thread(target=scope.run, args=(work,), name="network", daemon=True).start()
        return outcome

    def cancel(self) -> None:
        """Internal: cancel all actors, without waiting. Any thread may call this."""
        with self._lock:
            self._stopped = True
            self._interrupt()

    _start = start_in_thread
    _stop = cancel

    @property
    def _span(self) -> str:
        return self.span_kind

    @_span.setter
    def _span(self, kind: str) -> None:
        self.span_kind = kind

    def _begin(self) -> Callable[[], list[Any]]:
        """The part that keeps its place among the caller's collective calls."""
        if self._has_run:
            raise ValueError("this Network has run; make a new one")
        ctx, self._has_run = self._ctx, True
        ctx.runtime.activate()
        key = (
            ctx.process_group.start_all_gather(_NAME, None)
            if ctx.size > 1
            else ctx.process_group.next_call_key()
        )
        stage, actors, self._actors = ActorScheduler(ctx), self._actors, []
        while self._given:
            self._given.pop().close()

        def run() -> list[Any]:
            ctx.runtime.activate()
            ended = False
            try:
                runner = asyncio.Runner(loop_factory=stage.make_loop)
                span = ctx.runtime.recorder.span(self.span_kind)
                with span, stage.threads, stage.streams(), runner:
                    results = runner.run(self._direct(stage, key, actors))
                ended = True
                return results
            except BaseException as error:
                _let_go(error)
                raise
            finally:
                stage.staff.clear()  # which has the results, and is in a cycle with the loop
                while actors:
                    for end in actors.pop().ends:
                        end._queue.clear()
                if not ended:
                    gc.collect()  # cancelled tasks are in cycles with their errors
                ctx.runtime.memory.collect()

        return run

    async def _direct(
        self, stage: ActorScheduler, key: Hashable, actors: list[_Actor]
    ) -> list[Any]:
        stage.enter()
        ctx, loop, director = self._ctx, asyncio.get_running_loop(), asyncio.current_task()
        assert director is not None
        teams = [ctx.process_group.duplicate((key, place)) for place in range(len(actors))]
        tasks = [
            loop.create_task(_act(actor, ctx.with_group(team), ctx.state), name=actor.name)
            for actor, team in zip(actors, teams, strict=True)
        ]
        watches: list[asyncio.Future[Any]] = []
        try:
            with self._lock:
                self._interrupt = lambda: loop.call_soon_threadsafe(director.cancel)
                if self._stopped:
                    raise asyncio.CancelledError
            if ctx.size > 1:
                steps = _others(ctx.process_group, key, teams)
                watches.append(asyncio.ensure_future(ctx.comm_runtime.progress.start(steps)))
                stage.staff.add(watches[0])
            await _until_done(tasks, watches)
            if watches:
                ctx.process_group.post_to_all(
                    (key, "end"), lambda rank: [team.call_count for team in teams]
                )
                await watches[0]
            return [task.result() for task in tasks]
        except BaseException as error:
            if ctx.size > 1 and not ctx.communicator.failure():
                stopped = RankFailed(ctx.communicator.rank, "cancelled a Network")
                ctx.communicator.fail(
                    stopped if isinstance(error, asyncio.CancelledError) else error
                )
            for task in (*tasks, *watches):
                task.cancel()
            await asyncio.gather(*tasks, *watches, return_exceptions=True)
            raise
        finally:
            with self._lock:
                self._interrupt = lambda: None


def _has_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _has_ends(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_has_ends, value.values() if type(value) is dict else value))
    return isinstance(value, ChannelEnd)


def _let_go(error: BaseException | None) -> None:
    """Keep a traceback as text, since its frames would keep the actors' tables."""
    while error and error.__traceback__:
        frames = traceback.extract_tb(error.__traceback__)
        lines = traceback.format_list(
            [f for f in frames if f"{os.sep}asyncio{os.sep}" not in f.filename]
        )
        error.add_note("Raised in a network, at:\n" + "".join(lines).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


async def _act(actor: _Actor, ctx: Context, state: dict[Any, Any]) -> Any:
    ctx.state = state
    actor_context.set(ctx)
    if not inspect.isawaitable(running := actor.function(ctx, *actor.args, **actor.kwargs)):
        raise TypeError(f"the actor {actor.name} is not an async function")
    try:
        result = await running
    except ChannelClosed as closed:
        result = closed.__traceback__ = None  # it may be in a cycle, with the actor's tables
    # Not after an error, or the others would take what they have received for the whole.
    for end in actor.ends:
        end.close()
    return result


async def _until_done(tasks: list[asyncio.Task[Any]], watches: list[asyncio.Future[Any]]) -> None:
    """Raises the first error."""
    ended = asyncio.Queue[asyncio.Future[Any]]()
    for future in (*tasks, *watches):
        future.add_done_callback(ended.put_nowait)
    for _ in tasks:
        (await ended.get()).result()


def _others(team: ProcessGroup, key: Hashable, branches: list[ProcessGroup]) -> CallSteps[None]:
    """Until every rank's actors have ended. Raises once any rank fails."""
    yield team.values_posted(key, _NAME)
    team.finish_all_gather(key)
    ends, everyone = team.eager_queue.box((key, "end")), team.values_posted((key, "end"), _NAME)

    def deserter() -> tuple[int, int] | None:
        for rank, calls in ends.items():
            for place, branch in enumerate(branches):
                if branch.call_count > sum(calls[place : place + 1]):
                    return rank, place
        return None

    yield replace(everyone, done=lambda: everyone.done() or deserter())
    with team.comm.changed:
        if found := deserter():
            raise ValueError(
                f"actor {found[1]} made a collective call on rank {team.comm.rank} that it never "
                f"made on rank {found[0]}; add actors in the same order on all ranks"
            )
    team.eager_queue.discard((key, "end"))
