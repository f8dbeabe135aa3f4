"""Collects a rank's spans, and divides its wall time among them."""

import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from spanmem.profiling.categories import JOB, PASSIVE
from spanmem.profiling.records import SpanTotal, TraceSpan, printable

MAX_DETAILS = 500
MAX_THREAD_NAMES = 200
_OVERFLOW_NAME = "others"


@dataclass(slots=True, eq=False)
class _RunningTotal:
    """The `SpanTotal` of one name and detail so far, in nanoseconds."""

    index: int
    name: str
    detail: str
    is_active: bool
    calls: int = 0
    nanoseconds: int = 0
    share: float = 0.0


@dataclass(slots=True, eq=False)
class _ThreadTrack:
    """A row of the trace, with the stack of spans that are open on it.

    A thread has one while it is in any span. The next thread of that name takes it over.
    """

    index: int
    name: str
    owner: int = 0
    stack: list["_OpenSpan"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _OpenSpan:
    """A span that began at ``start`` nanoseconds, and has not ended."""

    total: _RunningTotal
    track: _ThreadTrack
    start: int

    def span(self, end: int) -> TraceSpan:
        start = self.start // 1000  # Both ends round alike, so spans still nest.
        return TraceSpan(self.track.index, self.total.index, start, end // 1000 - start)


class TimelineSnapshot(NamedTuple):
    """The spans that have lately ended, those still open, all totals, and the threads' names."""

    ended: list[TraceSpan]
    unfinished: list[TraceSpan]
    totals: list[SpanTotal]
    threads: list[str]


class Timeline:
    """The spans of all of a rank's threads. Any thread may call it. ``clock`` gives nanoseconds.

    Each moment of a job goes in equal parts to the innermost spans that are at work, or if there is
    none, to the innermost on the job's own thread. Of all spans that ever end, only the longest
    ``max_spans`` are to be kept: those that reach ``shortest`` microseconds.
    """

    def __init__(self, clock: Callable[[], int], max_spans: int) -> None:
        self._clock = clock
        self._max_spans = max_spans
        self._lock = threading.RLock()  # A finalizer may begin a span anywhere.
        self._totals: dict[tuple[str, str], _RunningTotal] = {}
        self._tracks: list[_ThreadTrack] = []
        self._tracks_by_name: dict[str, list[_ThreadTrack]] = {}
        self._tracks_by_thread: dict[int, _ThreadTrack] = {}
        self._job: _OpenSpan | None = None
        self._last_advance = clock()
        self._ended: list[TraceSpan] = []
        self._lengths = array("q")
        self.shortest = 0

    def begin(self, name: str, detail: str) -> Callable[[], None]:
        """Open a span on this thread, and return the function that ends it, as a `Watcher` does."""
        with self._lock:
            return partial(self._end, self._open(name, detail))

    def begin_job(self, name: str) -> None:
        with self._lock:
            self._job = self._open(JOB, name)

    def end_job(self) -> None:
        with self._lock:
            self._advance()
            job, self._job = self._job, None
            if job:
                self._end(job, self._last_advance)

    def take(self) -> TimelineSnapshot:
        """Return the present state. Each span that has ended is returned only once."""
        with self._lock:
            now = self._advance()
            ended, self._ended = self._ended, []
            # The dicts are copied, since a finalizer may add to them during a loop.
            tracks = list(self._tracks_by_thread.values())
            open_spans = [opened for track in tracks for opened in track.stack]
            lengths = {total: total.nanoseconds for total in list(self._totals.values())}
            for opened in open_spans:
                lengths[opened.total] += now - opened.start
            totals = [
                SpanTotal(total.name, total.detail, total.calls, length / 1e9, total.share / 1e9)
                for total, length in lengths.items()
            ]
            return TimelineSnapshot(
                ended=ended,
                unfinished=[opened.span(now) for opened in open_spans],
                totals=totals,
                threads=[track.name for track in self._tracks],
            )

    def reset_lock(self) -> None:
        """Replace the lock in a forked child, where the thread that held it is gone."""
        self._lock = threading.RLock()

    # The methods below run under the lock.

    def _open(self, name: str, detail: str) -> _OpenSpan:
        now = self._advance()
        total = self._totals.get((name, detail)) or self._new_total(name, detail)
        track = self._tracks_by_thread.get(threading.get_ident()) or self._unused_track()
        total.calls += 1
        opened = _OpenSpan(total, track, now)
        track.stack.append(opened)
        track.owner = threading.get_ident()
        self._tracks_by_thread[track.owner] = track
        return opened

    def _end(self, opened: _OpenSpan, at: int | None = None) -> None:
        with self._lock:
            now = self._advance() if at is None else at
            track = opened.track
            track.stack.remove(opened)
            if not track.stack:
                self._tracks_by_thread.pop(track.owner, None)
            opened.total.nanoseconds += now - opened.start
            span = opened.span(now)
            if span.length >= self.shortest:
                self._ended.append(span)
                self._lengths.append(span.length)
                if len(self._lengths) > self._max_spans:
                    self._drop_short_spans()

    def _advance(self) -> int:
        """Share the time since the last call among the open spans, and return the time now."""
        now = self._clock()
        passed = now - self._last_advance
        self._last_advance = now
        if self._job:
            tracks = list(self._tracks_by_thread.values())
            innermost = [track.stack[-1].total for track in tracks if track.stack]
            active = [total for total in innermost if total.is_active]
            receivers = active or [self._job.track.stack[-1].total]
            for total in receivers:
                total.share += passed / len(receivers)
        return now

    def _drop_short_spans(self) -> None:
        """Raise ``shortest`` to leave out the shorter half of the spans.

        A span is no longer than those around it, so none loses its parent.
        """
        self.shortest = sorted(self._lengths)[len(self._lengths) // 2] + 1
        self._lengths = array("q", [n for n in self._lengths if n >= self.shortest])
        self._ended = [span for span in self._ended if span.length >= self.shortest]

    def _new_total(self, name: str, detail: str) -> _RunningTotal:
        if len(self._totals) >= MAX_DETAILS:
            detail = _OVERFLOW_NAME
        fresh = _RunningTotal(
            len(self._totals), name, printable(detail), is_active=name not in PASSIVE
        )
        return self._totals.setdefault((name, detail), fresh)

    def _unused_track(self) -> _ThreadTrack:
        """Return a track with this thread's name on which no span is open."""
        name = threading.current_thread().name
        if name not in self._tracks_by_name and len(self._tracks_by_name) >= MAX_THREAD_NAMES:
            name = _OVERFLOW_NAME
        namesakes = self._tracks_by_name.setdefault(name, [])
        for track in namesakes:
            if not track.stack:
                return track
        track = _ThreadTrack(len(self._tracks), printable(name))
        namesakes.append(track)
        self._tracks.append(track)
        return track
