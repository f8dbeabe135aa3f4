"""Watches one rank, and passes on what it sees as it goes, in case the rank is lost."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from spanmem.comm.control.communicator import as_rank_failed
from spanmem.comm.groups.runtime import CommRuntime
from spanmem.device import forks
from spanmem.errors import in_short
from spanmem.memory.buffer import Tier
from spanmem.profiling import numba_spans
from spanmem.profiling.clock import align
from spanmem.profiling.records import MemorySample, ProfileUpdate, RankSummary, SentBytes, printable
from spanmem.profiling.timeline import Timeline
from spanmem.runtime.runtime import Runtime
from spanmem.stats import Stats

_SAMPLE_SECONDS = 0.01
_UPDATE_SECONDS = 0.5
_UPDATES_A_SECOND = 128  # from all ranks together
_SPANS = 250_000  # of all ranks together
_LEAST_SPANS = 1000


class Profiler:
    """All ranks make one together. It watches only during a job.

    ``totals`` gives the rank's statistics, and ``deliver`` takes each update, on any thread.
    Neither may wait.
    """

    def __init__(
        self,
        group: CommRuntime,
        runtime: Runtime,
        totals: Callable[[], Stats],
        deliver: Callable[[ProfileUpdate], None],
    ) -> None:
        self._group, self._runtime, self._totals, self._deliver = group, runtime, totals, deliver
        self._clock = align(group.world)
        self._timeline = Timeline(self._clock, max(_SPANS // group.comm.size, _LEAST_SPANS))
        self._changed = threading.Condition()
        self._running = self._closed = False
        self._levels: list[MemorySample] = []
        self._latest: tuple[int, ...] = ()
        self._told: BaseException | None = None
        self._due = 0.0
        self._stop_listening: Callable[[], object] | None = None
        self._thread = threading.Thread(target=self._run, name="spanmem-profile", daemon=True)
        self._thread.start()
        forks.in_child(self, Profiler._disown)

    def begin_job(self, name: str) -> None:
        """From the job's own thread."""
        with self._changed:
            self._timeline.begin_job(name)
            self._runtime.recorder.watch(self._timeline.begin)
            self._running = True
            self._update()
            self._changed.notify()

    def end_job(self) -> None:
        with self._changed:
            if self._running:
                self._running = False
                self._timeline.end_job()
                for store in () if self._group.comm.failure() else list(self._runtime.stores):
                    with contextlib.suppress(Exception):  # the job has its outcome already
                        store.report()
                self._runtime.recorder.unwatch(self._timeline.begin)
                self._update()

    def close(self) -> None:
        if not self._closed:
            self.end_job()
            with self._changed:
                self._closed = True
                self._changed.notify()
            self._thread.join()
            if self._stop_listening:
                self._stop_listening()

    def _run(self) -> None:
        with self._changed:
            while not self._closed:
                if self._running:
                    self._sample()
                    has_failed = self._group.comm.failure() is not self._told
                    if has_failed or time.monotonic() >= self._due:
                        self._update()
                self._changed.wait(_SAMPLE_SECONDS if self._running else None)

    def _sample(self) -> None:
        self._stop_listening = self._stop_listening or numba_spans.listen(self._runtime.recorder)
        found: list[int] = []
        for pool in map(self._runtime.memory.pools.get, (Tier.DEVICE, Tier.HOST)):
            found += (pool.busy_bytes() + pool.charged_bytes, pool.used_bytes) if pool else (0, 0)
        if (latest := (*found, self._runtime.memory.disk.used_bytes)) != self._latest:
            self._latest = latest
            self._levels.append(MemorySample(self._clock() // 1000, *latest))

    def _update(self) -> None:
        self._sample()
        runtime, comm = self._runtime, self._group.comm
        self._due = time.monotonic() + max(_UPDATE_SECONDS, comm.size / _UPDATES_A_SECOND)
        spans, unfinished, totals, threads = self._timeline.take()
        summary = RankSummary(
            rank=comm.rank,
            host=printable(socket.gethostname()),
            gpu=runtime.gpu.info.name if runtime.gpu else "",
            spill_dir=printable(runtime.memory.disk.folder.path),
            device_budget=runtime.memory.pools[Tier.DEVICE].budget if runtime.gpu else 0,
            host_budget=runtime.memory.pools[Tier.HOST].budget,
            clock_error=self._clock.error // 1000,
            until=self._clock() // 1000,
            running=self._running,
            shortest=self._timeline.shortest,
            counts={name: n for name, n in vars(self._totals()).items() if isinstance(n, int)},
            sent=[SentBytes(*way, n) for way, n in self._group.transfers.sent().items()],
            threads=threads,
            totals=totals,
        )
        self._told = comm.failure()
        failure = in_short(as_rank_failed(comm.rank, self._told)) if self._told else None
        levels, self._levels = self._levels, []
        self._deliver(ProfileUpdate(summary, spans, unfinished, levels, failure))

    def _disown(self) -> None:
        """A forked child, such as a DataLoader's worker, has no thread to pass anything on."""
        self._closed, self._running, self._changed = True, False, threading.Condition()
        self._runtime.recorder.watchers = ()
        self._timeline.forget_the_lock()
