"""A rank's control messages, and what it knows of the others' health."""

import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable

from spanmem.comm.control.deadlock import DeadlockDetector, Wait
from spanmem.comm.control.watchdog import CallSite, Watchdog, WatchedWait
from spanmem.comm.transports.protocol import MAX_MESSAGE_BYTES, Transport
from spanmem.config import format_size
from spanmem.device import forks
from spanmem.errors import RankFailed
from spanmem.stats import Recorder

CHECK_SECONDS = 0.5
"""How often a wait is looked into, for a deadlock and for its length."""

_MOST_REPORT_CHARACTERS = 100_000
_FOR_GOOD = float("inf")


def as_rank_failed(rank: int, error: BaseException) -> RankFailed:
    """What the other ranks should raise when ``error`` ends this one's work."""
    if isinstance(error, RankFailed):
        return RankFailed(error.rank, error.reason, error.traceback)
    what = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    trace = "".join(traceback.format_exception(error)).rstrip()
    most = _MOST_REPORT_CHARACTERS
    return RankFailed(rank, f"raised {what[:most]}", trace[:most])


class Communicator:
    """Every wait here ends when the rank that it waits for fails, leaves, or waits for us.

    A session runs numbered *jobs*. After one that failed, the ranks may disagree about how many
    collective calls they made, so a new *epoch* begins, and what is left of the old one is dropped.
    ``changed`` guards whatever a `Wait` looks at.
    """

    def __init__(self, rank: int, size: int, transport: Transport | None) -> None:
        self.rank, self.size = rank, size
        self.peers = [(rank + step) % size for step in range(1, size)]
        self.epoch = 0
        self.lost: RankFailed | None = None
        """Set for good once any rank has died, frozen or been cut off."""
        self.on_loss: list[Callable[[int], None]] = []
        self.on_epoch: list[Callable[[int], None]] = []
        self.changed = threading.Condition()
        self.deadlock_detector = DeadlockDetector(rank, self.post, self.fail, self.changed)
        self.watchdog = Watchdog(rank, self.post, self.changed)
        self.transport = transport
        self.recorder = Recorder()
        """A `Group` puts its manager's here."""
        self._handlers: dict[str, Callable[..., object]] = {
            "failed": self._on_failed,
            "left": self._on_left,
            "lost": self._on_lost,
            "probe": self.deadlock_detector.on_probe,
            "cycle": self.deadlock_detector.on_cycle,
            "busy?": self.watchdog.on_question,
            "busy": self.watchdog.on_busy,
        }
        self._job = 0
        self._failures: dict[int, BaseException] = {}
        self._left: dict[int, float] = {}
        self._latest_left = -1.0
        self._closed = False
        self.forked = False
        """Whether this is a forked process's copy, which must leave the other ranks alone."""
        forks.in_child(self, Communicator._disown)

    def handle(self, kind: str, handler: Callable[..., None]) -> None:
        """``handler(peer, *fields)`` runs on the transport's thread, and must not block."""
        self._handlers[kind] = handler

    def start(self) -> None:
        if self.transport:
            self.transport.start(self._on_message, self._on_loss)

    def post(self, peer: int, kind: str, *fields: object) -> None:
        """A message to this rank itself is handled at once."""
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

    def begin_job(self, job: int, epoch: int) -> None:
        with self.changed:
            self._job = job
            if epoch != self.epoch:
                self.epoch = epoch
                self._failures = {e: f for e, f in self._failures.items() if e >= epoch}
                for callback in self.on_epoch:
                    callback(epoch)
                self.changed.notify_all()

    def end_job(self) -> None:
        self._tell_all("left", self._job)

    def fail(self, error: BaseException, epoch: int | None = None) -> None:
        """End an epoch: this rank's calls raise ``error``, and the others' `RankFailed`.

        If it has ended already, the earlier failure stands, and is what the others are told.
        """
        epoch = self.epoch if epoch is None else epoch
        first = self._on_failed(self.rank, epoch, error)
        self._tell_all("failed", epoch, as_rank_failed(self.rank, first))

    def declare_lost(self, peer: int, reason: str) -> None:
        """Count a rank as lost, and tell the others, who may still be hearing from it."""
        with self.changed:
            news = not (self.lost or self._closed)
            self._on_lost(self.rank, peer, reason)
        for other in self.peers if news else ():
            if other != peer:
                self.post(other, "lost", peer, reason)

    def failure(self) -> BaseException | None:
        return self._failures.get(self.epoch) or self.lost

    def check(self) -> None:
        if isinstance(failure := self.failure(), RankFailed):
            raise as_rank_failed(self.rank, failure)  # afresh, with no traceback from earlier calls
        if failure:
            raise failure
        if self._closed:
            raise ValueError("this context is closed")

    def check_not_forked(self) -> None:
        """Before anything that involves another rank."""
        if self.forked:
            raise RuntimeError(
                "a forked process, such as a DataLoader's worker, cannot reach other ranks; "
                "make this call in the rank's own process"
            )

    def notify(self) -> None:
        """Call after changing something that a `Wait` looks at."""
        with self.changed:
            self.changed.notify_all()

    def is_over(self, wait: Wait, *, optional: bool = False) -> bool:
        """Raises if it never will be, which fails the job unless ``optional``. Needs the lock."""
        if wait.done():
            return True
        self.check()
        for rank in wait.absent() if self._latest_left >= self._job else ():
            if self._left.get(rank, -1) >= self._job:
                reason = f"ended its job without calling {wait.wanted}"
                if not optional:
                    self.fail(RankFailed(rank, reason))
                raise RankFailed(rank, reason)
        return False

    def wait(self, wait: Wait) -> None:
        with self.recorder.span("wait", wait.what or "transfers"), self.changed:
            since, watch = time.monotonic(), None
            suspect_at = since + CHECK_SECONDS
            try:
                while not self.is_over(wait):
                    if time.monotonic() >= suspect_at:
                        suspect_at = time.monotonic() + CHECK_SECONDS
                        self.deadlock_detector.investigate(wait)
                        if not self.deadlock_detector.is_unawaited_errand():
                            watch = watch or WatchedWait(CallSite.of(sys._getframe()), since)
                            self.watchdog.check(watch, wait)
                    else:
                        self.changed.wait(suspect_at - time.monotonic())
            finally:
                self.deadlock_detector.dismiss(wait)

    def close(self) -> None:
        with self.changed:
            self._closed = True
            self.changed.notify_all()
        if self.transport and not self.forked:
            self._tell_all("left", _FOR_GOOD)
            self.transport.close()

    def _disown(self) -> None:
        self.forked, self.changed = True, threading.Condition()
        self.deadlock_detector = DeadlockDetector(self.rank, self.post, self.fail, self.changed)
        self._handlers.update(
            probe=self.deadlock_detector.on_probe, cycle=self.deadlock_detector.on_cycle
        )

    def _tell_all(self, kind: str, *fields: object) -> None:
        for peer in self.peers:
            self.post(peer, kind, *fields)

    def _on_message(self, peer: int, message: bytes) -> None:
        try:
            kind, fields = pickle.loads(message)
            self._handlers[kind](peer, *fields)
        except Exception as error:
            self.fail(error)

    def _on_failed(self, peer: int, epoch: int, error: BaseException) -> BaseException:
        with self.changed:
            self.changed.notify_all()
            return self._failures.setdefault(epoch, error)

    def _on_left(self, peer: int, job: float) -> None:
        with self.changed:
            self._left[peer] = job
            self._latest_left = max(self._latest_left, job)
            self.changed.notify_all()

    def _on_lost(self, witness: int, rank: int, reason: str) -> None:
        with self.changed:
            if not self._closed:
                self.lost = self.lost or RankFailed(rank, reason)
            self.changed.notify_all()

    def _on_loss(self, peer: int, reason: str) -> None:
        if self._left.get(peer) != _FOR_GOOD:
            self.declare_lost(peer, reason)
        for callback in self.on_loss:
            callback(peer)
