"""Collects all ranks' updates in one process, and keeps the trace file up to date."""

import logging
import os
import threading
import time
from dataclasses import dataclass, field

from spanmem.profiling import trace
from spanmem.profiling.downsampling import downsample
from spanmem.profiling.output_file import ProfileOutputFile
from spanmem.profiling.records import MemorySample, ProfileUpdate, Trace, TraceSpan, printable

_PAUSE_SECONDS = 1.0
_PAUSE_FOR_A_SECOND = 50  # of writing, which thus takes little from the job
_LEVELS = 50_000  # of all ranks together
_LEVELS_A_RANK = 200, 4000
_MOST_FAILURES = 20


def trace_file(path: str) -> ProfileOutputFile:
    """Raises now if no trace can be written there."""
    return ProfileOutputFile(path, "trace", trace.MARK)


@dataclass
class _RankHistory:
    latest: ProfileUpdate
    spans: list[TraceSpan] = field(default_factory=list)
    levels: list[MemorySample] = field(default_factory=list)


class TraceWriter:
    """Any thread may call it, and only `write` and `close` wait for the disk.

    A thread writes what has come every so often, because this process may be killed too. A write
    that fails is a warning, so that the job keeps its results.
    """

    def __init__(self, target: ProfileOutputFile, size: int) -> None:
        self._target, self._size, self._owner = target, size, os.getpid()
        self._most_levels = min(max(_LEVELS // size, _LEVELS_A_RANK[0]), _LEVELS_A_RANK[1])
        self._changed, self._writing = threading.Condition(), threading.Lock()
        self._ranks: dict[int, _RankHistory] = {}
        self._failures: list[str] = []
        self._is_behind = self._closed = self._warned = False
        self._due = time.monotonic() + _PAUSE_SECONDS
        self._thread = threading.Thread(target=self._run, name="spanmem-trace", daemon=True)
        self._thread.start()

    def add(self, update: ProfileUpdate) -> None:
        number, shortest = update.summary.rank, update.summary.shortest
        with self._changed:
            first = number not in self._ranks
            rank = self._ranks.setdefault(number, _RankHistory(update))
            if shortest > rank.latest.summary.shortest:
                rank.spans = [span for span in rank.spans if span.length >= shortest]
            rank.spans += update.spans
            rank.levels += update.levels
            if len(rank.levels) > self._most_levels:
                rank.levels = downsample(rank.levels, self._most_levels // 2)
            has_failed = update.failure != rank.latest.failure
            rank.latest = update
            self._fall_behind(hurry=has_failed or (first and len(self._ranks) == self._size))

    def fail(self, failure: str) -> None:
        failure = printable(failure)
        with self._changed:
            if failure not in self._failures and len(self._failures) < _MOST_FAILURES:
                self._failures.append(failure)
                self._fall_behind(hurry=True)

    def running(self) -> list[int]:
        """The ranks that are in a job, as far as is known."""
        with self._changed:
            idle = {n for n, rank in self._ranks.items() if not rank.latest.summary.running}
        return sorted(set(range(self._size)) - idle)

    def write(self) -> None:
        with self._writing:
            with self._changed:
                behind, self._is_behind = self._is_behind, False
                if not (behind and self._ranks):
                    return
                ranks = dict(sorted(self._ranks.items()))
                summaries = [rank.latest.summary for rank in ranks.values()]
                levels = {n: list(rank.levels) for n, rank in ranks.items()}
                spans = {n: r.spans + r.latest.unfinished[::-1] for n, r in ranks.items()}
                whole = Trace(self._size, list(self._failures), summaries, levels)
                self._due = time.monotonic() + _PAUSE_SECONDS
            start = time.thread_time()
            try:
                self._target.write(trace.encode(whole, spans))
            except OSError as error:
                self._is_behind = True
                if not self._warned:
                    self._warned = True
                    logging.getLogger("spanmem").warning("spanmem: %s", error)
            with self._changed:
                if self._due:
                    self._due += _PAUSE_FOR_A_SECOND * (time.thread_time() - start)

    def close(self) -> None:
        if os.getpid() == self._owner:
            with self._changed:
                self._closed = True
                self._changed.notify()
            self._thread.join()
            self.write()

    def _fall_behind(self, *, hurry: bool) -> None:
        if hurry:
            self._due = 0.0
        if hurry or not self._is_behind:
            self._is_behind = True
            self._changed.notify()

    def _run(self) -> None:
        while self._await_a_turn():
            self.write()

    def _await_a_turn(self) -> bool:
        with self._changed:
            while not self._closed:
                left = self._due - time.monotonic()
                if self._is_behind and left <= 0:
                    return True
                self._changed.wait(left if self._is_behind else None)
            return False
