"""Watches one rank, and sends on what it sees as it goes, in case the rank is lost."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from spanmem.comm.control.communicator import as_rank_failed
from spanmem.comm.groups.runtime import CommRuntime
from spanmem.device import forks
from spanmem.errors import failure_summary
from spanmem.memory.buffer import Tier
from spanmem.profiling import numba_spans
from spanmem.profiling.clock import align
from spanmem.profiling.records import MemorySample, ProfileUpdate, RankSummary, SentBytes, printable
from spanmem.profiling.timeline import Timeline
from spanmem.runtime.runtime import Runtime
from spanmem.stats import Stats
from spanmem.threads import start_thread

_SAMPLE_SECONDS = 0.01
_UPDATE_SECONDS = 0.5
_MAX_UPDATES_PER_SECOND = 128  # from all ranks together
_MAX_SPANS = 250_000  # of all ranks together
_MIN_SPANS_PER_RANK = 1000


class Profiler:
    """Records one rank's spans and memory use during its jobs. All ranks make one together.

    ``totals`` returns the rank's statistics, and ``deliver`` takes each update, on any thread.
    Neither may block.
    """

    def __init__(
        self,
        comm_runtime: CommRuntime,
        runtime: Runtime,
        totals: Callable[[], Stats],
        deliver: Callable[[ProfileUpdate], None],
    ) -> None:
        self._comm_runtime = comm_runtime
        self._runtime = runtime
        self._totals = totals
        self._deliver = deliver
        self._clock = align(comm_runtime.world)
        max_spans = max(_MAX_SPANS // comm_runtime.comm.size, _MIN_SPANS_PER_RANK)
        self._timeline = Timeline(self._clock, max_spans)

        self._changed = threading.Condition()  # This guards the attributes below.
        self._running = False
        self._closed = False
        self._samples: list[MemorySample] = []
        self._last_sample: MemorySample | None = None
        self._reported_failure: BaseException | None = None
        self._next_update = 0.0
        self._stop_numba_spans: Callable[[], object] | None = None
        self._thread = start_thread("profile", self._run)
        forks.in_child(self, Profiler._disable_after_fork)

    def begin_job(self, name: str) -> None:
        """Start recording. Call this on the thread that runs the job."""
        with self._changed:
            self._timeline.begin_job(name)
            self._runtime.recorder.watch(self._timeline.begin)
            self._running = True
            self._send_update()
            self._changed.notify()

    def end_job(self) -> None:
        """Stop recording, and send the job's last update."""
        with self._changed:
            if not self._running:
                return
            self._running = False
            self._timeline.end_job()
            if not self._comm_runtime.comm.failure():
                for store in list(self._runtime.stores):
                    with contextlib.suppress(Exception):  # The job has its outcome already.
                        store.report()
            self._runtime.recorder.unwatch(self._timeline.begin)
            self._send_update()

    def close(self) -> None:
        """End any job, and stop the sampling thread."""
        if not self._closed:
            self.end_job()
            with self._changed:
                self._closed = True
                self._changed.notify()
            self._thread.join()
            if self._stop_numba_spans:
                self._stop_numba_spans()

    def _run(self) -> None:
        """Sample memory during jobs, and send an update when one is due or the job has failed."""
        with self._changed:
            while not self._closed:
                if self._running:
                    self._sample_memory()
                    has_failed = self._comm_runtime.comm.failure() is not self._reported_failure
                    if has_failed or time.monotonic() >= self._next_update:
                        self._send_update()
                self._changed.wait(_SAMPLE_SECONDS if self._running else None)

    def _sample_memory(self) -> None:
        """Record the tiers' bytes if they have changed. The caller holds the lock."""
        if not self._stop_numba_spans:  # The job may import Numba at any time.
            self._stop_numba_spans = numba_spans.listen(self._runtime.recorder)
        device, device_taken = self._pool_bytes(Tier.DEVICE)
        host, host_taken = self._pool_bytes(Tier.HOST)
        sample = MemorySample(
            time=0,
            device=device,
            device_taken=device_taken,
            host=host,
            host_taken=host_taken,
            disk=self._runtime.memory.disk.used_bytes,
        )
        if sample != self._last_sample:
            self._last_sample = sample
            self._samples.append(sample._replace(time=self._clock() // 1000))

    def _pool_bytes(self, tier: Tier) -> tuple[int, int]:
        """Return a tier's bytes in use, and all that it has taken of its budget."""
        pool = self._runtime.memory.pools.get(tier)
        if not pool:
            return 0, 0
        return pool.busy_bytes() + pool.charged_bytes, pool.used_bytes

    def _send_update(self) -> None:
        """Deliver what is new since the last update. The caller holds the lock."""
        self._sample_memory()
        runtime = self._runtime
        comm = self._comm_runtime.comm
        self._next_update = time.monotonic() + max(
            _UPDATE_SECONDS, comm.size / _MAX_UPDATES_PER_SECOND
        )
        snapshot = self._timeline.take()
        counts = {name: n for name, n in vars(self._totals()).items() if isinstance(n, int)}
        bytes_sent = self._comm_runtime.transfers.sent()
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
            counts=counts,
            sent=[SentBytes(peer, lane, nbytes) for (peer, lane), nbytes in bytes_sent.items()],
            threads=snapshot.threads,
            totals=snapshot.totals,
        )
        self._reported_failure = comm.failure()
        failure = None
        if self._reported_failure:
            failure = failure_summary(as_rank_failed(comm.rank, self._reported_failure))
        update = ProfileUpdate(
            summary=summary,
            spans=snapshot.ended,
            unfinished=snapshot.unfinished,
            memory_samples=self._samples,
            failure=failure,
        )
        self._samples = []
        self._deliver(update)

    def _disable_after_fork(self) -> None:
        """Stop recording in a forked child, which has no thread to send anything on."""
        self._closed = True
        self._running = False
        self._changed = threading.Condition()
        self._runtime.recorder.watchers = ()
        self._timeline.reset_lock()
