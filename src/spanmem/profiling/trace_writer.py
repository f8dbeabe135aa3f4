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
from spanmem.threads import start_thread

_PAUSE_SECONDS = 1.0
_PAUSE_PER_SECOND_OF_WRITING = 50  # Writing thus takes little time from the job.
_MAX_SAMPLES = 50_000  # of all ranks together
_MIN_SAMPLES_PER_RANK = 200
_MAX_SAMPLES_PER_RANK = 4000
_MAX_FAILURES = 20


def trace_file(path: str) -> ProfileOutputFile:
    """Return the file for a trace. Raises now if none can be written there."""
    return ProfileOutputFile(path, "trace", trace.MARK)


@dataclass
class _RankHistory:
    """A rank's latest update, and what has been kept of all its updates."""

    latest: ProfileUpdate
    spans: list[TraceSpan] = field(default_factory=list)
    memory_samples: list[MemorySample] = field(default_factory=list)


class TraceWriter:
    """Keeps the trace of a job of ``size`` ranks up to date in ``target``.

    Any thread may call it, and only `write` and `close` wait for the disk. A thread writes what has
    come every so often, because this process may be killed too. A write that fails is a warning, so
    that the job keeps its results.
    """

    def __init__(self, target: ProfileOutputFile, size: int) -> None:
        self._target = target
        self._size = size
        self._owner_pid = os.getpid()
        even_share = _MAX_SAMPLES // size
        self._max_samples = min(max(even_share, _MIN_SAMPLES_PER_RANK), _MAX_SAMPLES_PER_RANK)
        self._writing = threading.Lock()
        self._has_warned = False

        self._changed = threading.Condition()  # This guards the attributes below.
        self._ranks: dict[int, _RankHistory] = {}
        self._failures: list[str] = []
        self._is_stale = False
        self._closed = False
        self._next_write = time.monotonic() + _PAUSE_SECONDS
        self._thread = start_thread("trace", self._run)

    def add(self, update: ProfileUpdate) -> None:
        """Take a rank's update. Spans and samples beyond their limits are thinned out."""
        rank = update.summary.rank
        shortest = update.summary.shortest
        with self._changed:
            is_new = rank not in self._ranks
            history = self._ranks.setdefault(rank, _RankHistory(update))
            if shortest > history.latest.summary.shortest:
                history.spans = [span for span in history.spans if span.length >= shortest]
            history.spans += update.spans
            history.memory_samples += update.memory_samples
            if len(history.memory_samples) > self._max_samples:
                history.memory_samples = downsample(history.memory_samples, self._max_samples // 2)
            has_failed = update.failure != history.latest.failure
            is_last_to_appear = is_new and len(self._ranks) == self._size
            history.latest = update
            self._mark_stale(hurry=has_failed or is_last_to_appear)

    def fail(self, failure: str) -> None:
        """Record a failure of the job, and have the file written at once."""
        failure = printable(failure)
        with self._changed:
            if failure not in self._failures and len(self._failures) < _MAX_FAILURES:
                self._failures.append(failure)
                self._mark_stale(hurry=True)

    def running(self) -> list[int]:
        """Return the ranks that are in a job, or have not been heard from."""
        with self._changed:
            summaries = [history.latest.summary for history in self._ranks.values()]
        idle = {summary.rank for summary in summaries if not summary.running}
        return sorted(set(range(self._size)) - idle)

    def write(self) -> None:
        """Write the file now, if anything has come since the last time."""
        with self._writing:
            with self._changed:
                was_stale = self._is_stale
                self._is_stale = False
                if not (was_stale and self._ranks):
                    return
                snapshot, spans = self._snapshot()
                self._next_write = time.monotonic() + _PAUSE_SECONDS
            start = time.thread_time()
            try:
                self._target.write(trace.encode(snapshot, spans))
            except OSError as error:
                self._is_stale = True
                if not self._has_warned:
                    self._has_warned = True
                    logging.getLogger("spanmem").warning("spanmem: %s", error)
            with self._changed:
                if self._next_write:  # It is 0 if something urgent has come meanwhile.
                    self._next_write += _PAUSE_PER_SECOND_OF_WRITING * (time.thread_time() - start)

    def _snapshot(self) -> tuple[Trace, dict[int, list[TraceSpan]]]:
        """Return copies of the trace and of each rank's spans. The caller holds the lock."""
        summaries = []
        memory_samples = {}
        spans = {}
        for rank, history in sorted(self._ranks.items()):
            summaries.append(history.latest.summary)
            memory_samples[rank] = list(history.memory_samples)
            # Spans are listed in the order in which they end, so the inner ones come first.
            spans[rank] = history.spans + history.latest.unfinished[::-1]
        failures = list(self._failures)
        snapshot = Trace(
            size=self._size, failures=failures, summaries=summaries, memory_samples=memory_samples
        )
        return snapshot, spans

    def close(self) -> None:
        """Stop the thread, and write the file a last time. In a forked child this does nothing."""
        if os.getpid() == self._owner_pid:
            with self._changed:
                self._closed = True
                self._changed.notify()
            self._thread.join()
            self.write()

    def _mark_stale(self, *, hurry: bool) -> None:
        """Note that the file lacks something. The caller holds the lock."""
        if hurry:
            self._next_write = 0.0
        if hurry or not self._is_stale:
            self._is_stale = True
            self._changed.notify()

    def _run(self) -> None:
        while self._wait_until_due():
            self.write()

    def _wait_until_due(self) -> bool:
        """Wait until the file is stale and its pause is over. Returns False once this is closed."""
        with self._changed:
            while not self._closed:
                left = self._next_write - time.monotonic()
                if self._is_stale and left <= 0:
                    return True
                self._changed.wait(left if self._is_stale else None)
            return False
