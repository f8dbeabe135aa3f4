"""The caller's side of a session: it sends jobs to the ranks, and gathers their outcomes."""

import atexit
import logging
import pickle
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spanmem.comm import pickling
from spanmem.config import Settings, whole_number
from spanmem.errors import RankFailed, failure_summary
from spanmem.launch.launchers.interface import Launcher, LauncherFactory, RankLoss
from spanmem.launch.ranks.messages import RankReady, RendezvousValue, RunJob
from spanmem.launch.ranks.outcome import JobOutcome, root_cause
from spanmem.profiling.records import ProfileUpdate
from spanmem.profiling.trace_writer import TraceWriter, trace_file

GRACE_SECONDS = 5.0
"""How long the other ranks have after a failure, to meet `RankFailed` and clean up."""
_IDLE_SECONDS = 0.5
"""The longest wait. Once Polars is imported, Ctrl-C no longer ends one that has no timeout."""

ProgressCallback = Callable[[object], None]
"""Takes, in the caller, each value that a rank gives to ``ctx.report_progress``."""


def pickle_call(job: object, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> bytes:
    """Return a job and its arguments as the ``call`` of a `RunJob`."""
    if not callable(job):
        raise TypeError(f"a job is a function that takes a context, not {job!r}")
    return pickling.dumps((job, args, dict(kwargs or {})))


class SessionDriver:
    """Drives one set of ranks from `start` to `close`, through any `Launcher`."""

    launcher: Launcher
    device: str

    def __init__(self) -> None:
        self.lost_a_rank = False
        """Whether a rank died, froze or was cut off, even during `start`."""
        self._on_progress: ProgressCallback | None = None
        self._job_lock = threading.Lock()
        self._job_number = 0
        self._epoch = 0
        self._end_reason: str | None = None
        self._trace_writer: TraceWriter | None = None

    def start(self, make_launcher: LauncherFactory, settings: dict[str, Any]) -> None:
        """Start the ranks, and wait until all are connected. On failure, none is left."""
        chosen = Settings.explicit(**settings)
        trace = trace_file(chosen["profile"]) if "profile" in chosen else None
        self.launcher = make_launcher(chosen)
        atexit.register(self.close)
        try:
            if trace:
                self._trace_writer = TraceWriter(trace, self.launcher.size)
            deadline = time.monotonic() + Settings(**chosen).startup_timeout
            replies = self._gather_results(grace=0, deadline=deadline)
            ranks: list[RankReady] = [pickle.loads(reply) for reply in replies]
        except BaseException:
            self._end("failed to start")
            raise
        self.device = ranks[0].device
        self.launcher.watch_heartbeats(max(rank.heartbeat_timeout for rank in ranks))

    def run(
        self,
        call: bytes | Sequence[bytes],
        grace: float | None,
        on_progress: ProgressCallback | None = None,
    ) -> list[Any]:
        """Run a pickled call, or one each, on every rank, and return the results in rank order.

        Once a rank has raised, the others have ``grace`` seconds to end. None means no limit.
        """
        with self._job_lock:
            if self._end_reason:
                raise RuntimeError(f"this session {self._end_reason}; start a new one")
            self._job_number += 1
            self._on_progress = on_progress
            try:
                calls = [call] * self.launcher.size if isinstance(call, bytes) else call
                path = self.launcher.import_path()
                for rank, own in enumerate(calls):
                    self.launcher.send(rank, RunJob(self._job_number, self._epoch, path, own))
                results = self._gather_results(grace)
            except RankFailed:
                self._epoch += 1
                raise
            except BaseException:
                if self._trace_writer:
                    self._trace_writer.fail("the job was interrupted")
                self._end("was interrupted")
                raise
        return [pickle.loads(result) for result in results]

    def close(self) -> None:
        """Stop the ranks. If another thread is in `run`, they are killed, and that call raises."""
        self._end("is closed", gently=not self._job_lock.locked())

    def _send_to_all(self, message: object) -> None:
        for rank in range(self.launcher.size):
            self.launcher.send(rank, message)

    def _gather_results(self, grace: float | None, deadline: float | None = None) -> list[bytes]:
        """Return every rank's pickled result, or raise the root cause of the first failure."""
        size = self.launcher.size
        outcomes = self._gather_outcomes(grace, deadline)
        if failure := root_cause(outcomes):
            if self._trace_writer:
                self._trace_writer.fail(failure_summary(failure))
                self._trace_writer.write()
            if self.lost_a_rank or len(outcomes) < size:
                self._end(f"ended when {failure_summary(failure)}")
            raise failure
        return [outcomes[rank].pickled or b"" for rank in range(size)]

    def _gather_outcomes(
        self, grace: float | None, deadline: float | None
    ) -> dict[int, JobOutcome]:
        """Handle the ranks' messages until each has given an outcome, or the time is up."""
        launcher = self.launcher
        outcomes: dict[int, JobOutcome] = {}
        rendezvous_values: dict[int, object] = {}
        while len(outcomes) < launcher.size:
            try:
                timeout = _IDLE_SECONDS if deadline is None else max(deadline - time.monotonic(), 0)
                rank, event = launcher.events.get(timeout=timeout)
            except queue.Empty:
                if deadline is None:
                    continue
                if any(outcome.failure for outcome in outcomes.values()):
                    break
                # Starting took too long. Blame a rank that the others are waiting for.
                missing = [rank for rank in range(launcher.size) if rank not in outcomes]
                silent = [rank for rank in missing if rank not in rendezvous_values]
                launcher.events.put(((silent or missing)[0], RankLoss("did not start in time")))
                continue

            if isinstance(event, RankLoss):
                failure = RankFailed(rank, launcher.describe_loss(rank, event))
                event = JobOutcome(None, failure, lost=True)

            if isinstance(event, JobOutcome):
                outcomes[rank] = event
                if event.lost:
                    self.lost_a_rank = True
                    if grace is None:
                        grace = GRACE_SECONDS
                if event.failure and grace is not None:
                    end_of_grace = time.monotonic() + grace
                    deadline = min(deadline or end_of_grace, end_of_grace)
            elif isinstance(event, RendezvousValue):
                rendezvous_values[rank] = event.value
                if len(rendezvous_values) == launcher.size:
                    self._send_to_all([rendezvous_values[each] for each in range(launcher.size)])
                    rendezvous_values.clear()
            elif isinstance(event, ProfileUpdate) and self._trace_writer:
                self._trace_writer.add(event)
            elif self._on_progress:
                self._on_progress(event)
        return outcomes

    def _end(self, reason: str, *, gently: bool = False) -> None:
        """Stop the ranks, once. ``reason`` completes "this session ..." in later errors."""
        if self._end_reason is not None:
            return
        self._end_reason = reason
        atexit.unregister(self.close)
        self.launcher.stop(gently=gently)
        for rank in range(self.launcher.size):  # wakes another thread that is in `run`
            self.launcher.events.put((rank, RankLoss("was stopped")))
        if self._trace_writer:
            self._trace_writer.close()


def run_with_retries(
    make_launcher: LauncherFactory,
    call: bytes,
    settings: dict[str, Any],
    retries: int,
    on_progress: ProgressCallback | None = None,
) -> list[Any]:
    """Run a pickled call on fresh ranks, and again, up to ``retries`` times, if a rank is lost."""
    retries_left = whole_number("retries", retries, 0)
    while True:
        driver = SessionDriver()
        try:
            driver.start(make_launcher, settings)
            try:
                return driver.run(call, GRACE_SECONDS, on_progress)
            finally:
                driver.close()
        except RankFailed as error:
            if not (retries_left and driver.lost_a_rank):
                raise
            logging.getLogger("spanmem").warning(
                "spanmem: %s; running the job again", failure_summary(error)
            )
        retries_left -= 1
