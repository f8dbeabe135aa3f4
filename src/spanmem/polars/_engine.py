"""`Engine`, which Polars calls to run a lazy query."""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any, NoReturn, Self

import polars as pl

from spanmem import context
from spanmem.config import Settings, whole_number
from spanmem.errors import Unsupported
from spanmem.io.scan.source import FileSource
from spanmem.launch.session import Session
from spanmem.polars._execution import agreement, jobs, kept, sinks
from spanmem.polars._execution.batches import FrameIterator, in_chunks, stream_frames
from spanmem.polars._execution.file_tables import lazy_frame_of
from spanmem.polars._execution.plan_frames import translate_for
from spanmem.polars._execution.progress import ProgressCallback
from spanmem.polars._execution.ranks import ProcessRanks, Ranks, SessionRanks
from spanmem.polars._execution.starting import check_fit_for_job, start_ranks
from spanmem.polars._private_api import is_eager_call
from spanmem.polars._sources.frames import to_frame
from spanmem.polars._translation.plans import Query

_POLARS = pl.StreamingEngine()


class Engine(pl.Engine):
    """Runs Polars' lazy queries on spanmem, as in ``lf.collect(engine=sm.polars.Engine())``.

    It takes the settings of `Session`, and ``client`` too. One rank runs in the calling process.
    Inside a job or `init` it uses those ranks, and all of them must run the same queries. With a
    ``session``, such as one on Ray, it uses that and leaves it open.

    A query that cannot be translated runs on Polars' streaming engine, with a warning, or with
    ``fallback=False`` raises `Unsupported`. Ranks start with the first query or the ``with`` block,
    and stop when the engine is closed or is no longer referred to. If Ctrl-C or the loss of one
    ends them, the next query starts new ones.
    """

    def __init__(
        self,
        ranks: int | None = None,
        fallback: bool = True,
        *,
        client: Any = None,
        session: Session | None = None,
        **settings: Any,
    ) -> None:
        settings["ranks"] = ranks
        Settings.explicit(**settings)
        self._settings = {name: value for name, value in settings.items() if value is not None}
        if not isinstance(fallback, bool):
            raise TypeError(f"fallback must be True or False, not {fallback!r}")
        if not isinstance(session, Session | None):
            raise TypeError(f"session must be a spanmem.Session, not {session!r}")
        if session and (self._settings or client is not None):
            raise ValueError("a session has its ranks already; give the settings to it instead")
        self._fallback = fallback
        self._client = client
        self._session = session
        self._lock = threading.Lock()
        self._own_ranks: Ranks | None = None
        self._job_ranks: ProcessRanks | None = None
        self._accounts: dict[int, str] = {}
        """The account of the last run of each lazy frame that is alive, by its id."""
        self._cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, _clean_up, self._cleanup, os.getpid())

    @property
    def name(self) -> str:
        """Internal: the name that Polars shows."""
        return "spanmem"

    @property
    def plan_engine(self) -> str:
        """Internal: the engine whose plan ``LazyFrame.explain`` shows."""
        return "in-memory"

    def explain(self, lf: pl.LazyFrame) -> str:
        """Describe the operators that run a query, one a line. Raises `Unsupported` if none can.

        Once this lazy frame has been run, each has its rows and its time on the first rank.
        """
        if id(lf) in self._accounts:
            return self._accounts[id(lf)]
        ranks = self._ranks()
        return ranks.run(jobs.explain, translate_for(ranks, lf, pl.QueryOptFlags()).plan)

    def close(self) -> None:
        """Free the results that are kept, and stop the ranks that the engine started."""
        self._finalizer()

    def __enter__(self) -> Self:
        self._ranks()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an engine cannot be sent to a rank; make one there with Engine()")

    def __repr__(self) -> str:
        given = {"fallback": self._fallback} | self._settings
        shown = (f"{name}={value!r}" for name, value in given.items() if name != "secret")
        return f"spanmem.polars.Engine({', '.join(shown)})"

    def collect(self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags, **options: Any) -> Any:
        """Internal: run ``LazyFrame.collect``."""
        by_polars = partial(_POLARS.collect, lf, optimizations=optimizations, **options)
        if is_eager_call(optimizations):
            return pl.InMemoryEngine().collect(lf, optimizations=optimizations, **options)
        ranks = self._ranks()
        if chosen := [name for name, value in options.items() if value]:
            return self._fall_back(ranks, lf, Unsupported(f"collect with {chosen[0]}"), by_polars)
        query = _translated(ranks, lf, optimizations)
        if isinstance(query, Unsupported):
            return self._fall_back(ranks, lf, query, by_polars)
        return self._collect(ranks, lf, query)

    def collect_all(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags
    ) -> list[pl.DataFrame]:
        """Internal: run ``pl.collect_all``, one query after another."""
        ranks = self._ranks()
        queries = [(lf, _translated(ranks, lf, optimizations)) for lf in lfs]
        for lf, query in queries:
            if isinstance(query, Unsupported):
                self._announce_fallback(ranks, [lf], query)
        frames = []
        for lf, query in queries:
            if isinstance(query, Unsupported):
                frames.append(ranks.once(partial(_POLARS.collect, lf, optimizations=optimizations)))
            else:
                frames.append(self._collect(ranks, lf, query))
        return frames

    def collect_batches(
        self,
        lf: pl.LazyFrame,
        *,
        optimizations: pl.QueryOptFlags,
        maintain_order: bool = True,
        chunk_size: int | None = None,
        lazy: bool = False,
    ) -> Any:
        """Internal: run ``LazyFrame.collect_batches``. The rows are always in order."""
        ranks = self._ranks()
        query = _translated(ranks, lf, optimizations)
        frames: Iterator[pl.DataFrame]
        if isinstance(query, Unsupported):
            self._announce_fallback(ranks, [lf], query)
            # This starts nothing until it is read, which only one rank does.
            own = _POLARS.collect_batches(
                lf, optimizations=optimizations, maintain_order=maintain_order, lazy=True
            )
            frames = _until_none(partial(ranks.once, partial(next, own, None)))
            schema = lf.collect_schema()
        else:
            frames = stream_frames(ranks, query, partial(self._note_run, lf))
            schema = query.schema
        if chunk_size is not None:
            frames = in_chunks(frames, whole_number("chunk_size", chunk_size, 1))
        if not lazy:
            frames = chain(list(islice(frames, 1)), frames)
        return FrameIterator(frames, schema)

    def execute(self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags) -> Any:
        """Internal: run ``LazyFrame.execute``, which gives a `KeptResult`."""
        ranks = self._ranks()
        query = _translated(ranks, lf, optimizations)
        if isinstance(query, Unsupported):
            by_polars = partial(_POLARS.execute, lf, optimizations=optimizations)
            return self._fall_back(ranks, lf, query, by_polars)
        return kept.keep(self, ranks, query, partial(self._note_run, lf))

    def sink_parquet(self, lf: pl.LazyFrame, path: Any, **options: Any) -> None:
        """Internal: run ``LazyFrame.sink_parquet``."""
        self._sink(_POLARS.sink_parquet, lf, path, options)

    def sink_csv(self, lf: pl.LazyFrame, path: Any, **options: Any) -> None:
        """Internal: run ``LazyFrame.sink_csv``."""
        self._sink(_POLARS.sink_csv, lf, path, options)

    def sink_ipc(self, lf: pl.LazyFrame, path: Any, **options: Any) -> None:
        """Internal: run ``LazyFrame.sink_ipc``."""
        self._sink(_POLARS.sink_ipc, lf, path, options)

    def sink_ndjson(self, lf: pl.LazyFrame, path: Any, **options: Any) -> None:
        """Internal: run ``LazyFrame.sink_ndjson``."""
        self._sink(_POLARS.sink_ndjson, lf, path, options)

    def sink_batches(self, lf: pl.LazyFrame, function: Any, **options: Any) -> None:
        """Internal: fall back."""
        by_polars = partial(_POLARS.sink_batches, lf, function, **options)
        self._fall_back(self._ranks(), lf, Unsupported("sink_batches"), by_polars)

    def collect_async(self, lf: pl.LazyFrame, **options: Any) -> Any:
        """Internal: fall back."""
        by_polars = partial(_POLARS.collect_async, lf, **options)
        return self._fall_back(self._ranks(), lf, Unsupported("collect_async"), by_polars)

    def collect_all_async(self, lfs: Iterable[pl.LazyFrame], **options: Any) -> Any:
        """Internal: fall back."""
        ranks, lfs = self._ranks(), list(lfs)
        self._announce_fallback(ranks, lfs, Unsupported("collect_all_async"))
        return ranks.once(partial(_POLARS.collect_all_async, lfs, **options))

    def scan(self, source: FileSource) -> pl.LazyFrame:
        """Internal: return a lazy frame of files that are read by spanmem's own rules."""
        return lazy_frame_of(self, self._ranks(), source)

    def watch_progress(self, on_progress: ProgressCallback) -> None:
        """Internal: have each rank report how far the scans of a running query have come."""
        self._ranks().on_progress = on_progress

    def _ranks(self) -> Ranks:
        """Return the running job's ranks, or else the engine's own, which this may start."""
        with self._lock:
            if not self._finalizer.alive:
                raise RuntimeError("this engine is closed; make a new one")
            job = context.running()
            has_chosen = self._session or self._client is not None
            if job and not has_chosen and not (self._own_ranks and self._settings):
                if not (self._job_ranks and self._job_ranks.ctx is job):
                    check_fit_for_job(job, self._settings)
                    self._job_ranks = ProcessRanks(job)
                    self._cleanup.callback(self._job_ranks.close)
                return self._job_ranks
            if self._own_ranks is None or self._own_ranks.have_ended():
                if self._session:
                    self._own_ranks = SessionRanks(self._session, is_own=False)
                else:
                    self._own_ranks = start_ranks(self._client, self._settings)
                self._cleanup.callback(self._own_ranks.close)
            return self._own_ranks

    def _collect(self, ranks: Ranks, lf: pl.LazyFrame, query: Query) -> pl.DataFrame:
        table, account = ranks.run(jobs.collect, query.plan)
        self._note_run(lf, account)
        return to_frame(table, query.schema)

    def _sink(
        self, method: Callable[..., None], lf: pl.LazyFrame, path: Any, options: dict[str, Any]
    ) -> None:
        ranks, sink = self._ranks(), partial(method, **options)
        ranks.agreed(lambda: path, agreement.describe_sink)
        if refusal := sinks.refusal_of(path, options):
            self._fall_back(ranks, lf, refusal, partial(sink, lf, path))
            return
        query = _translated(ranks, lf, options["optimizations"])
        if isinstance(query, Unsupported):
            by_polars = partial(sinks.write_whole, path, options["mkdir"], partial(sink, lf))
            self._fall_back(ranks, lf, query, by_polars)
        else:
            frames = stream_frames(ranks, query, partial(self._note_run, lf))
            sinks.write_frames(ranks, frames, query.schema, sink, path, options["mkdir"])

    def _note_run(self, lf: pl.LazyFrame, account: str) -> None:
        if id(lf) not in self._accounts:
            weakref.finalize(lf, self._accounts.pop, id(lf))
        self._accounts[id(lf)] = account

    def _fall_back(
        self, ranks: Ranks, lf: pl.LazyFrame, reason: Unsupported, by_polars: Callable[[], Any]
    ) -> Any:
        self._announce_fallback(ranks, [lf], reason)
        return ranks.once(by_polars)

    def _announce_fallback(
        self, ranks: Ranks, lfs: list[pl.LazyFrame], reason: Unsupported
    ) -> None:
        """Warn, on one rank, that Polars will run a query. Raise if it may not."""
        if not self._fallback:
            raise Unsupported(
                f"spanmem cannot run {reason}; with fallback=True, Polars would run this query"
            ) from None
        ranks.agreed(lambda: lfs, lambda own: ", ".join(map(agreement.describe_inputs, own)))
        message = (
            f"spanmem cannot run {reason}, so Polars' streaming engine runs this query, and the "
            "memory budgets do not hold for it"
        )
        ranks.once(partial(_warn, message))


def _translated(ranks: Ranks, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> Query | Unsupported:
    """Translate a query, or say why it cannot be. Raises if a job's ranks have different ones."""

    def translate() -> Query | Unsupported:
        try:
            return translate_for(ranks, lf, flags)
        except Unsupported as unsupported:
            return Unsupported(*unsupported.args)  # Its traceback would keep the rows alive.

    return ranks.agreed(translate, agreement.describe_values)


def _until_none(next_frame: Callable[[], pl.DataFrame | None]) -> Iterator[pl.DataFrame]:
    while (frame := next_frame()) is not None:
        yield frame


def _warn(message: str) -> None:
    """Warn at the first line that is neither ours nor Polars'."""
    frame: Any = sys._getframe()  # noqa: SLF001
    level = 1
    while frame.f_back and frame.f_globals["__name__"].startswith(("spanmem.", "polars.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, pl.exceptions.PerformanceWarning, stacklevel=level)


def _clean_up(cleanup: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # The ranks are not a forked child's to stop.
        cleanup.close()
