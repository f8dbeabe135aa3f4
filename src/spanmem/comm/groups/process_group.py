"""Ranks that make collective calls together: all of a job's, or a part that was split off."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from spanmem.comm import pickling
from spanmem.comm.control.communicator import Communicator
from spanmem.comm.control.deadlock import Wait, mismatch
from spanmem.comm.groups.prefetch import PrefetchQueue
from spanmem.comm.transfers.eager_queue import EagerQueue


class ProcessGroup:
    """``members`` has the job's rank for each of the team's. Errors name the job's ranks."""

    def __init__(
        self, comm: Communicator, mail: EagerQueue, members: Sequence[int], name: Hashable = ()
    ) -> None:
        self.comm, self.eager_queue, self.members, self.name = comm, mail, members, name
        self.rank, self.size = members.index(comm.rank), len(members)
        self.closed = False
        self.prefetch = PrefetchQueue(comm)
        self._epoch = self._calls = 0

    def check(self, *, alone: bool = False) -> None:
        """``alone`` is for a call that involves no other rank."""
        if self.size > 1 and not alone:
            self.comm.check_not_forked()
        self.comm.check()
        if self.closed:
            raise ValueError("this context is closed")

    def peers(self) -> list[int]:
        """The other ranks. Each starts with a different one, so they do not all call on one."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def label(self, what: str) -> str:
        return f"{what} in a split context" if self.name else what

    def next_call_key(self) -> Hashable:
        """A key for a collective call, which is the same on all ranks."""
        self.prefetch.wait_for_collective_tasks()
        self.check()
        with self.comm.changed:
            if self._epoch != self.comm.epoch:
                self._epoch, self._calls = self.comm.epoch, 0
            self._calls += 1
            return self.name, self._epoch, self._calls

    def post_to_all(self, key: Hashable, value_for: Callable[[int], object]) -> None:
        """Leave a value under ``key`` for each rank, this one included."""
        for rank in (*self.peers(), self.rank):
            self.eager_queue.put(self.members[rank], key, value_for(rank))

    def values_posted(self, key: Hashable, what: str) -> Wait:
        """For every rank's value under ``key``."""
        box = self.eager_queue.box(key)
        return Wait(
            lambda: len(box) == self.size,
            self.label(what),
            lambda: [member for member in self.members if member not in box],
        )

    def take_values(self, key: Hashable) -> list[Any]:
        """Take the values, in rank order."""
        box = self.eager_queue.box(key)
        self.eager_queue.discard(key)
        return [box[member] for member in self.members]

    def collect(self, key: Hashable, what: str, *, patient: bool = True) -> list[Any] | None:
        """Wait for every rank's value under ``key``, and take them.

        Unless ``patient``, give None as soon as a missing rank is in a call that this one has yet
        to make, since they would otherwise wait for each other.
        """
        whole = wait = self.values_posted(key, what)
        if not patient:
            yielded: list[None] = []
            wait = replace(
                whole,
                done=lambda: (
                    whole.done() or yielded or any(map(self.eager_queue.is_ahead, whole.absent()))
                ),
                give_way=lambda: yielded.append(None),
            )
        self.comm.wait(wait)
        return self.take_values(key) if whole.done() else None

    def all_gather_small(self, name: str, value: object) -> list[Any]:
        """An all-gather of small values, for the collective call that ``name`` describes."""
        call = self.start_all_gather(name, value)
        self.comm.wait(self.values_posted(call, name))
        return self.finish_all_gather(call)

    def start_all_gather(self, name: str, value: object) -> Hashable:
        """The first half of `all_gather_small`, which gives the key to wait for."""
        call = self.next_call_key()
        self.post_to_all(call, lambda rank: (name, value))
        return call

    def finish_all_gather(self, call: Hashable) -> list[Any]:
        answers = self.take_values(call)
        if error := self.find_mismatch([name for name, _ in answers]):
            raise error
        return [value for _, value in answers]

    def find_mismatch(self, names: Sequence[str]) -> ValueError | None:
        ours = names[self.rank]
        for member, theirs in zip(self.members, names, strict=True):
            if theirs != ours:
                return mismatch((self.comm.rank, ours), (member, theirs))
        return None

    @property
    def call_count(self) -> int:
        """How many this rank has made."""
        return self._calls

    def duplicate(self, name: Hashable, *, alone: bool = False) -> "ProcessGroup":
        """The same ranks, or only this one, for calls that keep an order of their own."""
        return ProcessGroup(
            self.comm, self.eager_queue, [self.comm.rank] if alone else self.members, name
        )

    def split(self, color: Hashable, key: Any) -> "ProcessGroup | None":
        answers = self.all_gather_small(
            "split()", (pickling.dumps(color, share_script_classes=True), key)
        )
        if color is None:
            return None
        alike = sorted((k, rank) for rank, (c, k) in enumerate(answers) if pickle.loads(c) == color)
        name = (self.name, self._epoch, self._calls)
        return ProcessGroup(
            self.comm, self.eager_queue, [self.members[rank] for _, rank in alike], name
        )
