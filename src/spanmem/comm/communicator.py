"""A rank's control messages, and what it knows of the others' health."""

import pickle
import threading
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from spanmem.comm.transport import Transport
from spanmem.errors import RankFailed


def failure_of(rank: int, error: BaseException) -> RankFailed:
    """What the other ranks should raise when ``error`` ends this one's work."""
    if isinstance(error, RankFailed):
        return RankFailed(error.rank, error.reason, error.traceback)
    what = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    return RankFailed(rank, f"raised {what}", "".join(traceback.format_exception(error)).rstrip())


@dataclass(frozen=True)
class _Call:
    name: str
    value: object
    blocks_its_rank: bool


def _is_the_only_caller() -> bool:
    return sum(not thread.name.startswith("spanmem-") for thread in threading.enumerate()) == 1


class Communicator:
    """Every wait here ends when the rank that it waits for fails or leaves.

    A session runs numbered *jobs*. After one that failed, the ranks may disagree about how many
    collective calls they made, so a new *epoch* begins, and what is left of the old one is dropped.
    """

    def __init__(self, rank: int, size: int, transport: Transport | None) -> None:
        self.rank, self.size = rank, size
        self.peers = [(rank + step) % size for step in range(1, size)]
        self.epoch = 0
        self.on_loss: list[Callable[[int], None]] = []
        self._transport = transport
        self._handlers: dict[str, Callable[..., None]] = {
            "mail": self._on_mail,
            "failed": self._on_failed,
            "left": self._on_left,
        }
        self._changed = threading.Condition()
        self._job = self._calls = 0
        self._mail: dict[tuple[int, Hashable], dict[int, Any]] = {}
        self._failures: dict[int, BaseException] = {}
        self._lost: RankFailed | None = None
        self._left: dict[int, float] = {}
        self._closed = False

    def handle(self, kind: str, handler: Callable[..., None]) -> None:
        """``handler(peer, *fields)`` runs on the transport's thread, and must not block."""
        self._handlers[kind] = handler

    def start(self) -> None:
        if self._transport:
            self._transport.start(self._on_message, self._on_loss)

    def post(self, peer: int, kind: str, *fields: object) -> None:
        assert self._transport is not None
        self._transport.send(peer, pickle.dumps((kind, fields), pickle.HIGHEST_PROTOCOL))

    def begin_job(self, job: int, epoch: int) -> None:
        with self._changed:
            self._job = job
            if epoch != self.epoch:
                self.epoch, self._calls = epoch, 0
                self._mail = {key: box for key, box in self._mail.items() if key[0] >= epoch}
                self._failures = {e: f for e, f in self._failures.items() if e >= epoch}
                self._changed.notify_all()

    def end_job(self) -> None:
        for peer in self.peers:
            self.post(peer, "left", self._job)

    def fail(self, error: BaseException, epoch: int | None = None) -> None:
        """End an epoch: this rank's calls raise ``error``, and the others' `RankFailed`."""
        epoch = self.epoch if epoch is None else epoch
        self._on_failed(self.rank, epoch, error)
        for peer in self.peers:
            self.post(peer, "failed", epoch, failure_of(self.rank, error))

    def failure(self) -> BaseException | None:
        return self._failures.get(self.epoch) or self._lost

    def check(self) -> None:
        if isinstance(failure := self.failure(), RankFailed):
            raise failure_of(
                self.rank, failure
            )  # a fresh one, with no traceback from earlier calls
        if failure:
            raise failure
        if self._closed:
            raise ValueError("this context is closed")

    def notify(self) -> None:
        """Call after changing something that a `wait` looks at."""
        with self._changed:
            self._changed.notify_all()

    def wait(self, done: Callable[[], object]) -> None:
        with self._changed:
            while not done():
                self.check()
                self._changed.wait()

    def next_call(self) -> int:
        """The number of a collective call, which is the same on all ranks."""
        self.check()
        with self._changed:
            self._calls += 1
            return self._calls

    def mail(self, key: Hashable, value_for: Callable[[int], object]) -> None:
        """Leave a value under ``key`` for each rank, this one included."""
        for peer in self.peers:
            self.post(peer, "mail", self.epoch, key, value_for(peer))
        self._on_mail(self.rank, self.epoch, key, value_for(self.rank))

    def collect(self, key: Hashable, what: str, *, patient: bool = True) -> list[Any] | None:
        """Wait for every rank's mail under ``key``, and give it in rank order.

        Unless ``patient``, give None as soon as a missing rank is in a call that this one has yet
        to make, since they would otherwise wait for each other.
        """
        with self._changed:
            box = self._mail.setdefault((self.epoch, key), {})
            while missing := [rank for rank in range(self.size) if rank not in box]:
                self.check()
                for rank in missing:
                    if self._left.get(rank, -1) >= self._job:
                        self.fail(RankFailed(rank, f"ended its job without calling {what}"))
                        self.check()
                    for other in (
                        o for o in self._mail.values() if self.rank not in o and rank in o
                    ):
                        if not patient:
                            return None
                        self._refuse_deadlock(rank, other[rank], what)
                self._changed.wait()
            del self._mail[self.epoch, key]
        return [box[rank] for rank in range(self.size)]

    def exchange(self, name: str, value: object) -> list[Any]:
        """An all-gather of small values, for the collective call that ``name`` describes."""
        call = self.next_call()
        self.mail(call, lambda rank: _Call(name, value, _is_the_only_caller()))
        answers: list[_Call] = self.collect(call, name) or []
        for rank, answer in enumerate(answers):
            if answer.name != name:
                raise self._mismatch(name, rank, answer.name)
        return [answer.value for answer in answers]

    def _refuse_deadlock(self, rank: int, mail: object, what: str) -> None:
        """``rank`` left ``mail`` for a call that this one has not made, and has not made ours."""
        if isinstance(mail, _Call) and mail.blocks_its_rank and _is_the_only_caller():
            self.fail(self._mismatch(what, rank, mail.name))
            self.check()

    def _mismatch(self, ours: str, rank: int, theirs: str) -> ValueError:
        return ValueError(
            f"rank {self.rank} called {ours} where rank {rank} called {theirs}; "
            "all ranks must make the same collective calls in the same order"
        )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._transport:
            for peer in self.peers:
                self.post(peer, "left", float("inf"))
            self._transport.close()

    def _on_message(self, peer: int, message: bytes) -> None:
        try:
            kind, fields = pickle.loads(message)
            self._handlers[kind](peer, *fields)
        except Exception as error:
            self.fail(error)

    def _on_mail(self, peer: int, epoch: int, key: Hashable, value: object) -> None:
        with self._changed:
            if epoch >= self.epoch:
                self._mail.setdefault((epoch, key), {})[peer] = value
                self._changed.notify_all()

    def _on_failed(self, peer: int, epoch: int, error: BaseException) -> None:
        with self._changed:
            self._failures.setdefault(epoch, error)
            self._changed.notify_all()

    def _on_left(self, peer: int, job: float) -> None:
        with self._changed:
            self._left[peer] = job
            self._changed.notify_all()

    def _on_loss(self, peer: int, reason: str) -> None:
        with self._changed:
            if self._left.get(peer) != float("inf"):
                self._lost = self._lost or RankFailed(peer, reason)
            self._changed.notify_all()
        for callback in self.on_loss:
            callback(peer)
