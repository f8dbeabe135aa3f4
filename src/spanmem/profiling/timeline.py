"""A rank's spans, and the division of its wall time among them."""

import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from spanmem.profiling.categories import JOB, PASSIVE
from spanmem.profiling.records import SpanTotal, TraceSpan, printable

MOST_DETAILS = 500
MOST_THREAD_NAMES = 200
_REST = "others"


@dataclass(slots=True, eq=False)
class _RunningTotal:
    place: int
    name: str
    detail: str
    works: bool
    calls: int = 0
    nanoseconds: int = 0
    share: float = 0.0


@dataclass(slots=True, eq=False)
class _ThreadTrack:
    """A thread has one while it is in any span. The next thread of that name takes it over."""

    place: int
    name: str
    owner: int = 0
    stack: list["_OpenSpan"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _OpenSpan:
    tally: _RunningTotal
    track: _ThreadTrack
    start: int

    def span(self, end: int) -> TraceSpan:
        start = self.start // 1000  # both ends round alike, so spans still nest
        return TraceSpan(self.track.place, self.tally.place, start, end // 1000 - start)


class Timeline:
    """Any thread may call it. ``clock`` gives nanoseconds.

    Each moment of a job goes in equal parts to the innermost spans that are at work, or if there
    is none, to the innermost on the job's own thread. Of all spans that ever end, only the longest
    ``most_spans`` are to be kept: those that reach ``shortest`` microseconds.
    """

    def __init__(self, clock: Callable[[], int], most_spans: int) -> None:
        self._clock, self._most_spans = clock, most_spans
        self._lock = threading.RLock()  # a finalizer may begin a span anywhere
        self._tallies: dict[tuple[str, str], _RunningTotal] = {}
        self._tracks: list[_ThreadTrack] = []
        self._named: dict[str, list[_ThreadTrack]] = {}
        self._busy: dict[int, _ThreadTrack] = {}
        self._job: _OpenSpan | None = None
        self._last = clock()
        self._ended: list[TraceSpan] = []
        self._lengths = array("q")
        self.shortest = 0

    def begin(self, name: str, detail: str) -> Callable[[], None]:
        """A `Watcher`."""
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
                self._end(job, self._last)

    def take(self) -> tuple[list[TraceSpan], list[TraceSpan], list[SpanTotal], list[str]]:
        """The spans that have ended since the last call, those that have not, the totals of all,
        and the threads' names.
        """
        with self._lock:
            now = self._advance()
            ended, self._ended = self._ended, []
            going = [each for track in list(self._busy.values()) for each in track.stack]
            lengths = {tally: tally.nanoseconds for tally in list(self._tallies.values())}
            for each in going:
                lengths[each.tally] += now - each.start
            totals = [
                SpanTotal(tally.name, tally.detail, tally.calls, length / 1e9, tally.share / 1e9)
                for tally, length in lengths.items()
            ]
            names = [track.name for track in self._tracks]
            return ended, [each.span(now) for each in going], totals, names

    def forget_the_lock(self) -> None:
        """In a forked child, where its holder is no more."""
        self._lock = threading.RLock()

    # The rest runs under the lock.

    def _open(self, name: str, detail: str) -> _OpenSpan:
        now = self._advance()
        tally = self._tallies.get((name, detail)) or self._new_tally(name, detail)
        track = self._busy.get(threading.get_ident()) or self._free_track()
        tally.calls += 1
        track.stack.append(opened := _OpenSpan(tally, track, now))
        track.owner = threading.get_ident()
        self._busy[track.owner] = track
        return opened

    def _end(self, opened: _OpenSpan, at: int | None = None) -> None:
        with self._lock:
            now, track = self._advance() if at is None else at, opened.track
            track.stack.remove(opened)
            if not track.stack:
                self._busy.pop(track.owner, None)
            opened.tally.nanoseconds += now - opened.start
            if (span := opened.span(now)).length >= self.shortest:
                self._ended.append(span)
                self._lengths.append(span.length)
                if len(self._lengths) > self._most_spans:
                    self._thin()

    def _advance(self) -> int:
        now = self._clock()
        passed, self._last = now - self._last, now
        if self._job:
            inmost = [track.stack[-1].tally for track in list(self._busy.values()) if track.stack]
            takers = [t for t in inmost if t.works] or [self._job.track.stack[-1].tally]
            for tally in takers:
                tally.share += passed / len(takers)
        return now

    def _thin(self) -> None:
        """A span is no longer than those around it, so none loses its parent."""
        self.shortest = sorted(self._lengths)[len(self._lengths) // 2] + 1
        self._lengths = array("q", [n for n in self._lengths if n >= self.shortest])
        self._ended = [span for span in self._ended if span.length >= self.shortest]

    def _new_tally(self, name: str, detail: str) -> _RunningTotal:
        if len(self._tallies) >= MOST_DETAILS:
            detail = _REST
        fresh = _RunningTotal(len(self._tallies), name, printable(detail), name not in PASSIVE)
        return self._tallies.setdefault((name, detail), fresh)

    def _free_track(self) -> _ThreadTrack:
        name = threading.current_thread().name
        if name not in self._named and len(self._named) >= MOST_THREAD_NAMES:
            name = _REST
        for track in (tracks := self._named.setdefault(name, [])):
            if not track.stack:
                return track
        tracks.append(track := _ThreadTrack(len(self._tracks), printable(name)))
        self._tracks.append(track)
        return track
