"""What a rank has done so far."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One rank's totals since it started.

    Peaks count what a budget counts. ``seconds`` is wall time by phase, summed over threads, so
    phases that overlap can add up to more than the job took. ``transport`` carries control
    messages, and is None for a rank alone. ``lanes`` names the fastest lane to each other rank.
    What was compressed had ``compressed_from_bytes`` before, and ``compressed_to_bytes`` after.
    """

    peak_device_bytes: int = 0
    peak_host_bytes: int = 0
    spilled_to_host_bytes: int = 0
    spilled_to_disk_bytes: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)
    transport: str | None = None
    lanes: Mapping[int, str] = field(default_factory=dict)
    sent_bytes_by_lane: Mapping[str, int] = field(default_factory=dict)
    cache_hits: int = 0
    cache_misses: int = 0
    compressed_from_bytes: int = 0
    compressed_to_bytes: int = 0

    @property
    def cache_hit_rate(self) -> float:
        """The share of rows that this rank's caches had, of those that they were asked for."""
        return self.cache_hits / max(self.cache_hits + self.cache_misses, 1)


class Recorder:
    """Totals that any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes: Counter[str] = Counter()
        self._by_lane: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}

    def add(self, name: str, nbytes: int) -> None:
        """``name`` is a field of `Stats`."""
        with self._lock:
            self._bytes[name] += nbytes

    def add_sent(self, lane: str, nbytes: int) -> None:
        with self._lock:
            self._bytes["sent_bytes"] += nbytes
            self._by_lane[lane] += nbytes

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start

    def snapshot(self, since: Stats | None = None) -> Stats:
        """The totals, less an earlier snapshot's."""
        since = since or Stats()
        with self._lock:
            totals = {name: total - getattr(since, name) for name, total in self._bytes.items()}
            return Stats(
                seconds={p: total - since.seconds.get(p, 0) for p, total in self._seconds.items()},
                sent_bytes_by_lane=dict(self._by_lane - Counter(since.sent_bytes_by_lane)),
                **totals,
            )
