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
from spanmem.threads import start_thread

_CALL_NAME = "Network.run()"


@dataclass(frozen=True)
class _Actor:
    function: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ends: list[ChannelEnd]
    """The ends of channels among its arguments, which close when it returns."""

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__qualname__", self.function))


class Network:
    """A set of actors that run at once on each rank. All ranks build one and `run` it together."""

    def __init__(self, ctx: Context | None = None) -> None:
        self.span_kind = "actors"
        """Internal: the kind of span under which a profile shows the run."""
        self._ctx = resolve(ctx)
        self._actors: list[_Actor] = []
        self._callers_ends: list[ChannelEnd] = []  # closed at the start, as actors have their own
        self._has_run = False
        self._cancel_lock = threading.Lock()  # guards the next two
        self._is_cancelled = False
        self._cancel_supervisor: Callable[[], object] = lambda: None

    def add(self, actor: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> None:
        """Add an actor: `run` will await ``actor(ctx, *args, **kwargs)``.

        Its ``ctx`` joins it to the actor that was added in the same place on each other rank, so
        its collective calls need keep no order with other actors'. The ends of channels among the
        arguments, and in lists or dicts, close when it returns.
        """
        self._check_not_run()
        if inspect.iscoroutine(actor) or not callable(actor):
            raise TypeError(f"an actor is an async function that takes a context, not {actor!r}")
        ends: list[ChannelEnd] = []
        own_kwargs = {name: self._duplicate_ends(value, ends) for name, value in kwargs.items()}
        own_args = tuple(self._duplicate_ends(value, ends) for value in args)
        self._actors.append(_Actor(function=actor, args=own_args, kwargs=own_kwargs, ends=ends))

    def run(self) -> list[Any]:
        """Run the actors, and return each one's result once all have ended on all ranks.

        If one raises, all are cancelled and their messages freed. This then raises that error, or
        on other ranks `RankFailed`, and with several ranks the job has failed.
        """
        if not _thread_has_a_loop():
            return self._run_loop(*self._announce())
        outcome = self.start_in_thread()  # as in a notebook, where a loop has this thread already
        try:
            with self._ctx.runtime.recorder.span("idle", "all actors"):
                return outcome.result()
        finally:
            self.cancel()
            outcome.exception()  # waits for the network's thread

    async def run_async(self) -> list[Any]:
        """Call `run` on a thread of its own. Cancelling this cancels the network."""
        outcome = asyncio.wrap_future(self.start_in_thread())
        try:
            return await asyncio.shield(outcome)
        finally:
            self.cancel()
            await asyncio.gather(outcome, return_exceptions=True)

    def start_in_thread(self) -> Future[list[Any]]:
        """Internal: start the run on a thread of its own, and return its future."""
        scheduler, key = self._announce()
        outcome = Future[list[Any]]()

        def run() -> None:
            try:
                outcome.set_result(self._run_loop(scheduler, key))
            except BaseException as error:
                outcome.set_exception(error)

        start_thread("network", contextvars.copy_context().run, run, runs_user_code=True)
        return outcome

    def cancel(self) -> None:
        """Internal: cancel all actors, without waiting. Any thread may call this."""
        with self._cancel_lock:
            self._is_cancelled = True
            self._cancel_supervisor()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _check_not_run(self) -> None:
        if self._has_run:
            raise ValueError("this Network has run; make a new one")

    def _duplicate_ends(self, value: Any, duplicates: list[ChannelEnd]) -> Any:
        """Return an argument with a duplicate for each end of a channel in it, and list those."""
        if not _contains_ends(value):
            return value
        if isinstance(value, dict):
            return {key: self._duplicate_ends(item, duplicates) for key, item in value.items()}
        if not isinstance(value, ChannelEnd):
            return type(value)(self._duplicate_ends(item, duplicates) for item in value)
        self._callers_ends.append(value)
        duplicates.append(value.duplicate())
        return duplicates[-1]

    def _announce(self) -> tuple[ActorScheduler, Hashable]:
        """Start the run as a collective call, and return its scheduler and the call's key.

        This is done on the caller's thread, to keep its place among the caller's collective calls
        and to take the caller's CUDA streams.
        """
        self._check_not_run()
        self._has_run = True
        ctx = self._ctx
        ctx.runtime.activate()
        if ctx.size > 1:
            key = ctx.process_group.start_all_gather(_CALL_NAME, None)
        else:
            key = ctx.process_group.next_call_key()
        scheduler = ActorScheduler(ctx)
        while self._callers_ends:
            self._callers_ends.pop().close()
        return scheduler, key

    def _run_loop(self, scheduler: ActorScheduler, key: Hashable) -> list[Any]:
        """Run the actors in a new event loop on this thread, and then free what they left."""
        runtime = self._ctx.runtime
        runtime.activate()
        succeeded = False
        try:
            runner = asyncio.Runner(loop_factory=scheduler.make_loop)
            span = runtime.recorder.span(self.span_kind)
            with span, scheduler.threads, scheduler.callers_streams(), runner:
                results = runner.run(self._supervise(scheduler, key))
            succeeded = True
            return results
        except BaseException as error:
            _replace_traceback_by_note(error)
            raise
        finally:
            scheduler.service_tasks.clear()  # they have the results, in a cycle with the loop
            while self._actors:
                for end in self._actors.pop().ends:
                    end.queue.clear()
            if not succeeded:
                gc.collect()  # cancelled tasks are in cycles with their errors
            runtime.memory.collect()

    async def _supervise(self, scheduler: ActorScheduler, key: Hashable) -> list[Any]:
        """Start the actors and wait for them on all ranks. At the first error, cancel them all."""
        scheduler.make_current()
        ctx = self._ctx
        loop = asyncio.get_running_loop()
        supervisor = asyncio.current_task()
        assert supervisor is not None
        groups = [ctx.process_group.duplicate((key, index)) for index in range(len(self._actors))]
        tasks = [
            loop.create_task(_run_actor(actor, ctx.with_group(group), ctx.state), name=actor.name)
            for actor, group in zip(self._actors, groups, strict=True)
        ]
        futures: list[asyncio.Future[Any]] = [*tasks]
        try:
            with self._cancel_lock:
                self._cancel_supervisor = lambda: loop.call_soon_threadsafe(supervisor.cancel)
                if self._is_cancelled:
                    raise asyncio.CancelledError
            if ctx.size == 1:
                await _wait_for_some(futures, len(tasks))
            else:
                steps = _wait_for_all_ranks(ctx.process_group, key, groups)
                all_ranks = asyncio.ensure_future(ctx.comm_runtime.progress.start(steps))
                futures.append(all_ranks)
                scheduler.service_tasks.add(all_ranks)
                # Until this rank has posted its end, all_ranks can end only with an error.
                await _wait_for_some(futures, len(tasks))
                ctx.process_group.post_to_all(
                    (key, "end"), lambda rank: [group.call_count for group in groups]
                )
                await all_ranks
            return [task.result() for task in tasks]
        except BaseException as error:
            _fail_job(ctx, error)
            for future in futures:
                future.cancel()
            await asyncio.gather(*futures, return_exceptions=True)
            raise
        finally:
            with self._cancel_lock:
                self._cancel_supervisor = lambda: None


def _thread_has_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _contains_ends(value: Any) -> bool:
    """Return whether a value is an end of a channel, or a plain list, tuple or dict with one."""
    if type(value) in (list, tuple, dict):
        return any(map(_contains_ends, value.values() if type(value) is dict else value))
    return isinstance(value, ChannelEnd)


def _fail_job(ctx: Context, error: BaseException) -> None:
    """Tell the other ranks that this rank's network has failed, unless the job has already."""
    if ctx.size > 1 and not ctx.communicator.failure():
        if isinstance(error, asyncio.CancelledError):
            error = RankFailed(ctx.communicator.rank, "cancelled a Network")
        ctx.communicator.fail(error)


def _replace_traceback_by_note(error: BaseException | None) -> None:
    """Keep an error's and its causes' tracebacks as text, as frames would keep actors' tables."""
    while error and error.__traceback__:
        frames = traceback.extract_tb(error.__traceback__)
        outside_asyncio = [
            frame for frame in frames if f"{os.sep}asyncio{os.sep}" not in frame.filename
        ]
        text = "".join(traceback.format_list(outside_asyncio)).rstrip()
        error.add_note(f"Raised in a network, at:\n{text}")
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


async def _run_actor(actor: _Actor, ctx: Context, state: dict[Any, Any]) -> Any:
    """Await an actor in its own context, which shares the network's ``state``."""
    ctx.state = state
    actor_context.set(ctx)
    running = actor.function(ctx, *actor.args, **actor.kwargs)
    if not inspect.isawaitable(running):
        raise TypeError(f"the actor {actor.name} is not an async function")
    try:
        result = await running
    except ChannelClosed as closed:
        closed.__traceback__ = None  # it may be in a cycle, with the actor's tables
        result = None
    # Ends stay open after an error, or the others would take what they have for the whole.
    for end in actor.ends:
        end.close()
    return result


async def _wait_for_some(futures: list[asyncio.Future[Any]], count: int) -> None:
    """Wait until ``count`` of the futures have ended, and raise the first error as it happens."""
    ended = asyncio.Queue[asyncio.Future[Any]]()
    for future in futures:
        future.add_done_callback(ended.put_nowait)
    for _ in range(count):
        (await ended.get()).result()


def _wait_for_all_ranks(
    group: ProcessGroup, key: Hashable, actor_groups: list[ProcessGroup]
) -> CallSteps[None]:
    """Wait until every rank has posted how many collective calls each of its actors made.

    This raises once any rank fails, or has ended without a call that an actor here is waiting in.
    """
    yield group.values_posted(key, _CALL_NAME)
    group.finish_all_gather(key)
    end_key = key, "end"
    calls_by_rank = group.eager_queue.box(end_key)
    all_ended = group.values_posted(end_key, _CALL_NAME)

    def find_missing_call() -> tuple[int, int] | None:
        """Return a rank that has ended, and an actor that made fewer calls there than here."""
        for rank, call_counts in calls_by_rank.items():
            for actor, actor_group in enumerate(actor_groups):
                their_calls = call_counts[actor] if actor < len(call_counts) else 0
                if actor_group.call_count > their_calls:
                    return rank, actor
        return None

    yield replace(all_ended, done=lambda: all_ended.done() or find_missing_call())
    with group.comm.changed:
        if missing := find_missing_call():
            rank, actor = missing
            raise ValueError(
                f"actor {actor} made a collective call on rank {group.comm.rank} that it never "
                f"made on rank {rank}; add actors in the same order on all ranks"
            )
    group.eager_queue.discard(end_key)
