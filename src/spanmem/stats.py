"""A rank's statistics, and the recorder that takes them and a profile's spans."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

Watcher = Callable[[str, str], Callable[[], object]]
"""A function of the name and detail of a span that begins. Calling its result ends the span."""

_UNWATCHED = nullcontext()


def name_of(function: object) -> str:
    """Return what a user's function is called in plans and spans."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One rank's totals since it started, as `Context.stats` gives them."""

    peak_device_bytes: int = 0
    """The most that has counted against the device budget. It is 0 on a CPU."""
    peak_host_bytes: int = 0
    """The most that has counted against the host budget."""
    spilled_to_host_bytes: int = 0
    """The bytes copied from the device to host memory, to make room."""
    spilled_to_disk_bytes: int = 0
    """The bytes written to ``spill_dir``."""
    sent_bytes: int = 0
    """The bytes of payloads to other ranks. Small values, in control messages, do not count."""
    received_bytes: int = 0
    """The bytes of payloads from other ranks."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """Wall time by phase, summed over threads. Phases overlap, so the sum can exceed the job's."""
    transport: str | None = None
    """What carries control messages. It is None for a rank alone."""
    lanes: Mapping[int, str] = field(default_factory=dict)
    """The fastest lane to each other rank."""
    sent_bytes_by_lane: Mapping[str, int] = field(default_factory=dict)
    """`sent_bytes`, by the lane that they took."""
    cache_hits: int = 0
    """Rows that a store's cache was asked for, and had."""
    cache_misses: int = 0
    """Rows that a store's cache was asked for, and had to fetch."""
    compressed_from_bytes: int = 0
    """The size of all that was compressed, before compression."""
    compressed_to_bytes: int = 0
    """The size of all that was compressed, after compression."""

    @property
    def cache_hit_rate(self) -> float:
        """The share of rows that this rank's caches had, of those that they were asked for."""
        return self.cache_hits / max(self.cache_hits + self.cache_misses, 1)


class _WatchedSpan:
    """Tells a recorder's watchers when a block begins and ends."""

    __slots__ = ("_detail", "_ends", "_name", "_recorder", "_start")

    def __init__(self, recorder: "Recorder", name: str, detail: str) -> None:
        self._recorder, self._name, self._detail = recorder, name, detail

    def __enter__(self) -> None:
        self._ends = [watcher(self._name, self._detail) for watcher in self._recorder.watchers]

    def __exit__(self, *error: object) -> None:
        while self._ends:
            self._ends.pop()()


class _TimedSpan(_WatchedSpan):
    """A span whose time is also added to `Stats.seconds`."""

    __slots__ = ()

    def __enter__(self) -> None:
        super().__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self._recorder.add_seconds(self._name, time.perf_counter() - self._start)
        super().__exit__()


class Recorder:
    """Keeps totals that any thread may add to, and passes spans on to a profiler or NVTX."""

    def __init__(self) -> None:
        self.watchers: tuple[Watcher, ...] = ()
        self._lock = threading.Lock()
        self._bytes: Counter[str] = Counter()
        self._by_lane: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}

    def add(self, name: str, nbytes: int) -> None:
        """Add to the field ``name`` of `Stats`."""
        with self._lock:
            self._bytes[name] += nbytes

    def add_sent(self, lane: str, nbytes: int) -> None:
        with self._lock:
            self._bytes["sent_bytes"] += nbytes
            self._by_lane[lane] += nbytes

    def add_seconds(self, phase: str, seconds: float) -> None:
        with self._lock:
            self._seconds[phase] = self._seconds.get(phase, 0.0) + seconds

    def span(self, name: str, detail: str = "") -> AbstractContextManager[None]:
        """Return a context that shows a block to the watchers, and does nothing without any.

        A thread's spans must nest, so the block may not yield or await. ``name`` is one of those in
        `spanmem.profiling.categories`, and ``detail`` is any text.
        """
        return _WatchedSpan(self, name, detail) if self.watchers else _UNWATCHED

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Return a `span` that counts in `Stats.seconds` too."""
        return _TimedSpan(self, name, "")

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            self.watchers = tuple(dict.fromkeys((*self.watchers, watcher)))

    def unwatch(self, watcher: Watcher) -> None:
        """Remove a watcher. It is still told of the ends of the spans that it saw begin."""
        with self._lock:
            self.watchers = tuple(other for other in self.watchers if other != watcher)

    def snapshot(self, since: Stats | None = None) -> Stats:
        """Return the totals, less those of an earlier snapshot."""
        since = since or Stats()
        with self._lock:
            totals = {name: total - getattr(since, name) for name, total in self._bytes.items()}
            return Stats(
                seconds={p: total - since.seconds.get(p, 0) for p, total in self._seconds.items()},
                sent_bytes_by_lane=dict(self._by_lane - Counter(since.sent_bytes_by_lane)),
                **totals,
            )
