"""Runs functions on ranks that this process starts."""

import atexit
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import cloudpickle

from spanmem.comm.local import STARTUP_SECONDS
from spanmem.comm.secret import new_secret
from spanmem.config import Settings
from spanmem.errors import RankFailed
from spanmem.launch.outcome import Outcome, blame
from spanmem.launch.placement import place
from spanmem.launch.processes import Loss, Processes, import_path
from spanmem.memory.reservation import refuse_pickling

_Result = TypeVar("_Result")
_GRACE_SECONDS = (
    5.0  # for the other ranks to meet `RankFailed` and clean up, before they are killed
)


class Session:
    """Ranks on this host that stay between calls of `run`.

    ``ranks`` defaults to one a GPU, or one on a CPU. ``device`` is "auto", "cuda" or "cpu".
    ``device_memory`` and ``host_memory`` are each rank's budgets: "8GiB", bytes, or a share such as
    0.8. docs/settings.md lists the rest. Bad settings raise before any process starts.
    """

    def __init__(
        self,
        *,
        ranks: int | None = None,
        device: str | None = None,
        device_memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        resolved = Settings.resolve(
            ranks=ranks,
            device=device,
            device_memory=device_memory,
            host_memory=host_memory,
            spill_dir=spill_dir,
            **settings,
        )
        placements, secret = place(resolved, resolved.ranks), new_secret()
        self._size = len(placements)
        self._device = "cuda" if placements[0].card else "cpu"
        self._jobs = self._epoch = 0
        self._lock = threading.Lock()
        self._on_news: Callable[[object], None] = lambda news: None
        self._ended: str | None = None
        self._ranks = Processes(placements)
        atexit.register(self.close)
        try:
            for placement in placements:
                self._ranks.tell(placement.rank, (placement, secret))
            self._gather(grace=0, deadline=time.monotonic() + STARTUP_SECONDS)
        except BaseException:
            self._end("failed to start")
            raise
        self._ranks.watch()

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> str:
        return self._device

    def run(
        self, job: Callable[..., _Result], *args: Any, kwargs: Mapping[str, Any] | None = None
    ) -> list[_Result]:
        """Call ``job(ctx, *args, **kwargs)`` on every rank, and give the results in rank order.

        If a rank raises, this waits for the others and raises a `RankFailed` that is also an
        instance of that exception's class; the session lives on. A rank that dies or freezes, or
        Ctrl-C, ends the session.
        """
        return self._run(_pickle_call(job, args, kwargs), grace=None)

    def close(self) -> None:
        """Stop the ranks. If another thread is in `run`, that raises."""
        self._end("is closed", gently=not self._lock.locked())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _run(self, call: bytes, grace: float | None) -> list[Any]:
        with self._lock:
            if self._ended:
                raise RuntimeError(f"this session {self._ended}; start a new one")
            self._jobs += 1
            try:
                for rank in range(self._size):
                    self._ranks.tell(rank, (self._jobs, self._epoch, import_path(), call))
                results = self._gather(grace)
            except RankFailed:
                self._epoch += 1
                raise
            except BaseException:
                self._end("was interrupted")
                raise
        return [pickle.loads(result) for result in results]

    def _gather(self, grace: float | None, deadline: float | None = None) -> list[bytes]:
        """Every rank's result. After a failure the others get ``grace``; None is for ever."""
        outcomes: dict[int, Outcome] = {}
        lost = False
        while len(outcomes) < self._size:
            try:
                timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
                rank, news = self._ranks.news.get(timeout=timeout)
            except queue.Empty:
                late = min({*range(self._size)} - outcomes.keys())
                outcomes[late] = Outcome(None, RankFailed(late, "did not start in time"))
                lost = True
                break
            if isinstance(news, Loss):
                lost, grace = True, _GRACE_SECONDS if grace is None else grace
                news = Outcome(None, RankFailed(rank, self._ranks.explain(rank, news)))
            if not isinstance(news, Outcome):
                self._on_news(news)
                continue
            outcomes[rank] = news
            if news.failure and grace is not None:
                end = time.monotonic() + grace
                deadline = min(deadline or end, end)
        if failure := blame(outcomes):
            if lost:
                self._end(f"ended when rank {failure.rank} {failure.reason}")
            raise failure
        return [outcomes[rank].pickled or b"" for rank in range(self._size)]

    def _end(self, why: str, *, gently: bool = False) -> None:
        if self._ended is None:
            self._ended = why
            atexit.unregister(self.close)
            self._ranks.stop(gently=gently)
            for rank in range(self._size):
                self._ranks.news.put((rank, Loss("was stopped")))


def _pickle_call(job: object, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> bytes:
    if not callable(job):
        raise TypeError(f"a job is a function that takes a context, not {job!r}")
    return bytes(cloudpickle.dumps((job, args, dict(kwargs or {}))))


def run(
    job: Callable[..., _Result],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[_Result]:
    """Call ``job(ctx, *args, **kwargs)`` on fresh ranks, and give the results in rank order.

    Takes the settings of `Session`. It works in a notebook, and needs no ``__main__`` guard. Once a
    rank has failed, the others have five seconds to end.
    """
    call = _pickle_call(job, args, kwargs)
    with Session(**settings) as session:
        return session._run(call, _GRACE_SECONDS)


def run_watched(
    on_news: Callable[[object], None], job: Callable[..., _Result], *args: Any, **settings: Any
) -> list[_Result]:
    """`run`, calling ``on_news`` here with whatever the ranks report."""
    with Session(**settings) as session:
        session._on_news = on_news
        return session._run(_pickle_call(job, args, None), _GRACE_SECONDS)
