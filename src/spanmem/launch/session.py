"""Runs functions on ranks that this process starts, here or on a cluster."""

import atexit
import logging
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

from spanmem.comm import pickling
from spanmem.config import Settings, whole_number
from spanmem.errors import RankFailed, in_short
from spanmem.launch.launchers.interface import Launcher, RankLoss
from spanmem.launch.launchers.local import LocalLauncher
from spanmem.launch.ranks.messages import RankReady, RendezvousValue, RunJob
from spanmem.launch.ranks.outcome import JobOutcome, root_cause
from spanmem.memory.reservation import refuse_pickling
from spanmem.profiling.records import ProfileUpdate
from spanmem.profiling.trace_writer import TraceWriter, trace_file

_Result = TypeVar("_Result")
_GRACE_SECONDS = 5.0
"""For the other ranks to meet `RankFailed` and clean up, before they are killed."""

LauncherFactory = Callable[[dict[str, Any]], Launcher]
"""Starts ranks, from the settings that were chosen."""


class Session:
    """Ranks that stay between calls of `run`: on this host, or on a Dask ``client``'s workers.

    ``ranks`` defaults to one a GPU, one on a CPU, or one a worker. ``device`` is "auto", "cuda" or
    "cpu". ``device_memory`` and ``host_memory`` are each rank's budgets: "8GiB", bytes, or a share
    such as 0.8. ``profile`` names a file for a trace of all its jobs, which is complete once the
    session has ended. docs/settings.md lists the rest. Bad settings raise before any process
    starts, and this returns once all ranks are ready. As a context manager it closes on leaving.
    """

    def __init__(
        self,
        *,
        ranks: int | None = None,
        device: str | None = None,
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        client: Any = None,
        profile: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        settings |= {"ranks": ranks, "device": device, "spill_dir": spill_dir, "profile": profile}
        settings |= {"device_memory": device_memory, "host_memory": host_memory}
        self._open(_crews(client, settings), settings)

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return self._crew.size

    @property
    def device(self) -> str:
        """Either "cuda" or "cpu"."""
        return self._device

    def run(
        self, job: Callable[..., _Result], *args: Any, kwargs: Mapping[str, Any] | None = None
    ) -> list[_Result]:
        """Call ``job(ctx, *args, **kwargs)`` on every rank, and give the results in rank order.

        If a rank raises, this waits for the others and raises a `RankFailed` that is also an
        instance of that exception's class; the session lives on. A rank that dies, freezes or is
        cut off, or Ctrl-C, ends the session.
        """
        return self._run(pickle_call(job, args, kwargs), grace=None)

    def close(self) -> None:
        """Stop the ranks. If another thread is in `run`, that raises."""
        self._end("is closed", gently=not self._lock.locked())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _open(self, crews: LauncherFactory, settings: dict[str, Any]) -> None:
        self._jobs = self._epoch = 0
        self._lock = threading.Lock()
        self._on_news: Callable[[object], None] = lambda news: None
        self._ended: str | None = None
        self._lost_a_rank = False
        chosen = Settings.chosen(**settings)
        target = trace_file(chosen["profile"]) if "profile" in chosen else None
        self._crew = crews(chosen)
        self._scribe: TraceWriter | None = None
        atexit.register(self.close)
        try:
            self._scribe = TraceWriter(target, self.size) if target else None
            deadline = time.monotonic() + Settings(**chosen).startup_timeout
            ranks: list[RankReady] = list(
                map(pickle.loads, self._gather(grace=0, deadline=deadline))
            )
        except BaseException:
            self._end("failed to start")
            raise
        self._device = ranks[0].device
        self._crew.watch(max(rank.heartbeat_timeout for rank in ranks))

    def _run(self, call: bytes, grace: float | None) -> list[Any]:
        with self._lock:
            if self._ended:
                raise RuntimeError(f"this session {self._ended}; start a new one")
            self._jobs += 1
            try:
                job = RunJob(self._jobs, self._epoch, self._crew.import_path(), call)
                for rank in range(self.size):
                    self._crew.tell(rank, job)
                results = self._gather(grace)
            except RankFailed:
                self._epoch += 1
                raise
            except BaseException:
                if self._scribe:
                    self._scribe.fail("the job was interrupted")
                self._end("was interrupted")
                raise
        return [pickle.loads(result) for result in results]

    def _gather(self, grace: float | None, deadline: float | None = None) -> list[bytes]:
        """Every rank's result. After a failure the others get ``grace``; None is for ever."""
        outcomes: dict[int, JobOutcome] = {}
        words: dict[int, object] = {}
        while len(outcomes) < self.size:
            try:
                timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
                rank, news = self._crew.news.get(timeout=timeout)
            except queue.Empty:
                if not root_cause(outcomes):
                    missing = [rank for rank in range(self.size) if rank not in outcomes]
                    late = min(missing, key=lambda rank: rank in words)
                    self._crew.news.put((late, RankLoss("did not start in time")))
                    continue
                break
            if isinstance(news, RankLoss):
                news = JobOutcome(None, RankFailed(rank, self._crew.explain(rank, news)), lost=True)
            if isinstance(news, RendezvousValue):
                self._pass_on(words, rank, news)
            elif isinstance(news, ProfileUpdate) and self._scribe:
                self._scribe.add(news)
            elif not isinstance(news, JobOutcome):
                self._on_news(news)
            else:
                outcomes[rank] = news
                if news.lost:
                    self._lost_a_rank, grace = True, _GRACE_SECONDS if grace is None else grace
                if news.failure and grace is not None:
                    end = time.monotonic() + grace
                    deadline = min(deadline or end, end)
        if failure := root_cause(outcomes):
            if self._scribe:
                self._scribe.fail(in_short(failure))
                self._scribe.write()
            if self._lost_a_rank or len(outcomes) < self.size:
                self._end(f"ended when {in_short(failure)}")
            raise failure
        return [outcomes[rank].pickled or b"" for rank in range(self.size)]

    def _pass_on(self, words: dict[int, object], rank: int, word: RendezvousValue) -> None:
        words[rank] = word.value
        if len(words) == self.size:
            values = [words.pop(each) for each in range(self.size)]
            for each in range(self.size):
                self._crew.tell(each, values)

    def _end(self, why: str, *, gently: bool = False) -> None:
        if self._ended is None:
            self._ended = why
            atexit.unregister(self.close)
            self._crew.stop(gently=gently)
            for rank in range(self.size):
                self._crew.news.put((rank, RankLoss("was stopped")))
            if self._scribe:
                self._scribe.close()


def _crews(client: Any, settings: dict[str, Any]) -> LauncherFactory:
    if client is None:
        return lambda chosen: LocalLauncher(chosen).start()
    from spanmem.launch.launchers.dask import DaskLauncherFactory

    return DaskLauncherFactory(client, settings)


def pickle_call(job: object, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> bytes:
    if not callable(job):
        raise TypeError(f"a job is a function that takes a context, not {job!r}")
    return pickling.dumps((job, args, dict(kwargs or {})))


def run(
    job: Callable[..., _Result],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    client: Any = None,
    **settings: Any,
) -> list[_Result]:
    """Call ``job(ctx, *args, **kwargs)`` on fresh ranks, and give the results in rank order.

    Takes the settings of `Session`. It works in a notebook, and needs no ``__main__`` guard. Once a
    rank has failed, the others have five seconds to end. If it died, froze or was cut off, the job
    is run again from its start, up to ``retries`` times. Otherwise this raises as `Session.run`
    does. With ``profile``, it leaves a trace of the last attempt in that file, failed or not.
    """
    return run_with_retries(
        _crews(client, settings), pickle_call(job, args, kwargs), settings, retries
    )


def run_watched(
    on_news: Callable[[object], None],
    job: Callable[..., _Result],
    *args: Any,
    client: Any = None,
    waiting: LocalLauncher | None = None,
    **settings: Any,
) -> list[_Result]:
    """`run`, calling ``on_news`` here with whatever the ranks report.

    Processes that are ``waiting`` already, with these settings, become the ranks.
    """
    crews = (lambda chosen: waiting.start()) if waiting else _crews(client, settings)
    return run_with_retries(crews, pickle_call(job, args, None), settings, 0, on_news)


def run_with_retries(
    crews: LauncherFactory,
    call: bytes,
    settings: dict[str, Any],
    retries: int,
    on_news: Callable[[object], None] = lambda news: None,
) -> list[Any]:
    left = whole_number("retries", retries, 0)
    while True:
        session = Session.__new__(Session)
        try:
            session._open(crews, settings)
            with session:
                session._on_news = on_news
                return session._run(call, _GRACE_SECONDS)
        except RankFailed as error:
            if not (left and session._lost_a_rank):
                raise
            logging.getLogger("spanmem").warning(
                "spanmem: %s; running the job again", in_short(error)
            )
        left -= 1
