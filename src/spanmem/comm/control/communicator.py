"""Dispatches a rank's control messages, and tracks which of the other ranks have failed or left."""

import pickle
import threading
import time
import traceback
from collections.abc import Callable

from spanmem.comm.control.deadlock import DeadlockDetector
from spanmem.comm.control.wait import Wait
from spanmem.comm.control.watchdog import CallSite, Watchdog, WatchedWait
from spanmem.comm.transports.protocol import MAX_MESSAGE_BYTES, Transport
from spanmem.config import format_size
from spanmem.device import forks
from spanmem.errors import RankFailed
from spanmem.stats import Recorder

CHECK_SECONDS = 0.5
"""How often the deadlock detector and the watchdog look into a wait."""

_MAX_REPORT_CHARACTERS = 100_000
_ALL_JOBS = float("inf")  # the job that a rank says it has left when it closes


def as_rank_failed(rank: int, error: BaseException) -> RankFailed:
    """Return what the other ranks should raise when ``error`` ends the work of ``rank``."""
    if isinstance(error, RankFailed):
        return RankFailed(error.rank, error.reason, error.traceback)
    what = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    trace = "".join(traceback.format_exception(error)).rstrip()
    reason = f"raised {what[:_MAX_REPORT_CHARACTERS]}"
    return RankFailed(rank, reason, trace[:_MAX_REPORT_CHARACTERS])


class Communicator:
    """One rank's control messages to and from all the ranks of the job.

    Every `wait` ends when the rank that it waits for fails, leaves, or is waiting for this one.

    A session runs numbered *jobs*. After one that failed, the ranks may disagree about how many
    collective calls they made, so a new *epoch* begins, and what is left of the old one is dropped.
    """

    def __init__(self, rank: int, size: int, transport: Transport | None) -> None:
        self.rank = rank
        self.size = size
        self.peers = [(rank + step) % size for step in range(1, size)]
        self.transport = transport
        self.recorder = Recorder()
        """Takes the spans of waits. The `CommRuntime` replaces it with the rank's own."""

        self.changed = threading.Condition()
        """Guards whatever a `Wait` looks at, and wakes the threads that are waiting."""
        self.epoch = 0
        self.lost: RankFailed | None = None
        """The first rank to have died, frozen or been cut off. No later epoch clears it."""
        self.forked = False
        """Whether this is a forked process's copy, which must leave the other ranks alone."""
        self.on_loss: list[Callable[[int], None]] = []
        """Hooks that get each peer that disconnects, whether it failed or closed."""
        self.on_epoch: list[Callable[[int], None]] = []
        """Hooks that get each new epoch, under `changed`."""

        self._job = 0
        self._failure_by_epoch: dict[int, BaseException] = {}
        self._last_job_left_by: dict[int, float] = {}
        self._last_job_left_by_any = -1.0
        self._closed = False

        self.deadlock_detector = DeadlockDetector(rank, self.post, self.fail, self.changed)
        self.watchdog = Watchdog(rank, self.post, self.changed)
        self._handlers: dict[str, Callable[..., object]] = {
            "failed": self._on_failed,
            "left": self._on_left,
            "lost": self._on_lost,
            "probe": self.deadlock_detector.on_probe,
            "cycle": self.deadlock_detector.on_cycle,
            "busy?": self.watchdog.on_question,
            "busy": self.watchdog.on_busy,
        }
        forks.in_child(self, Communicator._reset_after_fork)

    # Messages

    def handle(self, kind: str, handler: Callable[..., None]) -> None:
        """Have ``handler(peer, *fields)`` called for each message of a kind.

        It runs on the transport's thread, and must not block.
        """
        self._handlers[kind] = handler

    def start(self) -> None:
        if self.transport:
            self.transport.start(self._on_message, self._on_disconnect)

    def post(self, peer: int, kind: str, *fields: object) -> None:
        """Send a message without blocking. One to this rank itself is handled at once."""
        if peer == self.rank:
            self._handlers[kind](peer, *fields)
            return
        if self.forked:  # as when it closes its copy of a context; the parent is still there
            return
        message = pickle.dumps((kind, fields), pickle.HIGHEST_PROTOCOL)
        if len(message) > MAX_MESSAGE_BYTES:
            raise ValueError(
                f"a control message may have {format_size(MAX_MESSAGE_BYTES)}, and this one has "
                f"{format_size(len(message))}; keep schemas, tags and colors small"
            )
        assert self.transport is not None
        self.transport.send(peer, message)

    def close(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()
        if self.transport and not self.forked:
            self._post_to_peers("left", _ALL_JOBS)
            self.transport.close()

    # Jobs and failures

    def begin_job(self, job: int, epoch: int) -> None:
        with self.changed:
            self._job = job
            if epoch == self.epoch:
                return
            self.epoch = epoch
            failures = self._failure_by_epoch.items()
            self._failure_by_epoch = {when: error for when, error in failures if when >= epoch}
            for hook in self.on_epoch:
                hook(epoch)
            self.changed.notify_all()

    def end_job(self) -> None:
        """Tell the other ranks that this one will make no more calls in the current job."""
        self._post_to_peers("left", self._job)

    def fail(self, error: BaseException, epoch: int | None = None) -> None:
        """End an epoch: this rank's calls raise ``error``, and the others' raise `RankFailed`.

        If it has ended already, the earlier failure stands, and is what the others are told.
        """
        epoch = self.epoch if epoch is None else epoch
        first = self._on_failed(self.rank, epoch, error)
        self._post_to_peers("failed", epoch, as_rank_failed(self.rank, first))

    def declare_lost(self, peer: int, reason: str) -> None:
        """Count a rank as lost, and tell the others, who may still be hearing from it."""
        with self.changed:
            is_news = not (self.lost or self._closed)
            self._on_lost(self.rank, peer, reason)
        if is_news:
            for other in self.peers:
                if other != peer:
                    self.post(other, "lost", peer, reason)

    def failure(self) -> BaseException | None:
        """Return what has ended the current epoch, if anything has."""
        return self._failure_by_epoch.get(self.epoch) or self.lost

    def check(self) -> None:
        """Raise if the epoch has failed, or the communicator is closed."""
        failure = self.failure()
        if isinstance(failure, RankFailed):
            raise as_rank_failed(self.rank, failure)  # afresh, with no traceback from earlier calls
        if failure:
            raise failure
        if self._closed:
            raise ValueError("this context is closed")

    def check_not_forked(self) -> None:
        """Raise in a forked process. Call this before anything that involves another rank."""
        if self.forked:
            raise RuntimeError(
                "a forked process, such as a DataLoader's worker, cannot reach other ranks; "
                "make this call in the rank's own process"
            )

    # Waiting

    def notify(self) -> None:
        """Wake the waiting threads. Call this after changing something that a `Wait` looks at."""
        with self.changed:
            self.changed.notify_all()

    def is_over(self, wait: Wait, *, optional: bool = False) -> bool:
        """Return whether a wait is done, or raise if it never will be. Call this under `changed`.

        If a rank that it needs has left, that fails the job too, unless the wait is ``optional``.
        """
        if wait.done():
            return True
        self.check()
        if self._last_job_left_by_any < self._job:
            return False
        for rank in wait.absent():
            if self._last_job_left_by.get(rank, -1) >= self._job:
                reason = f"ended its job without calling {wait.needed_call}"
                if not optional:
                    self.fail(RankFailed(rank, reason))
                raise RankFailed(rank, reason)
        return False

    def wait(self, wait: Wait) -> None:
        """Block until a wait is done, or raise if it never will be."""
        with self.recorder.span("wait", wait.what or "transfers"), self.changed:
            since = time.monotonic()
            next_check = since + CHECK_SECONDS
            watch = None
            try:
                while not self.is_over(wait):
                    now = time.monotonic()
                    if now < next_check:
                        self.changed.wait(next_check - now)
                        continue
                    next_check = now + CHECK_SECONDS
                    self.deadlock_detector.probe(wait)
                    if not self.deadlock_detector.is_prefetching_unawaited():
                        watch = watch or WatchedWait(CallSite.of_this_thread(), since)
                        self.watchdog.check(watch, wait)
            finally:
                self.deadlock_detector.forget(wait)

    def _reset_after_fork(self) -> None:
        self.forked = True
        self.changed = threading.Condition()  # a thread that the child lacks may hold the old one
        self.deadlock_detector = DeadlockDetector(self.rank, self.post, self.fail, self.changed)
        self._handlers["probe"] = self.deadlock_detector.on_probe
        self._handlers["cycle"] = self.deadlock_detector.on_cycle

    def _post_to_peers(self, kind: str, *fields: object) -> None:
        for peer in self.peers:
            self.post(peer, kind, *fields)

    def _on_message(self, peer: int, message: bytes) -> None:
        try:
            kind, fields = pickle.loads(message)
            self._handlers[kind](peer, *fields)
        except Exception as error:
            self.fail(error)

    def _on_disconnect(self, peer: int, reason: str) -> None:
        has_closed = self._last_job_left_by.get(peer) == _ALL_JOBS
        if not has_closed:
            self.declare_lost(peer, reason)
        for hook in self.on_loss:
            hook(peer)

    def _on_failed(self, peer: int, epoch: int, error: BaseException) -> BaseException:
        """Record a failure, and return the epoch's first."""
        with self.changed:
            self.changed.notify_all()
            return self._failure_by_epoch.setdefault(epoch, error)

    def _on_left(self, peer: int, job: float) -> None:
        with self.changed:
            self._last_job_left_by[peer] = job
            self._last_job_left_by_any = max(self._last_job_left_by_any, job)
            self.changed.notify_all()

    def _on_lost(self, witness: int, rank: int, reason: str) -> None:
        with self.changed:
            if not self._closed:
                self.lost = self.lost or RankFailed(rank, reason)
            self.changed.notify_all()
