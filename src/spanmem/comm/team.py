"""Ranks that make collective calls together: all of a job's, or a part that was split off."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from spanmem.comm import pickling
from spanmem.comm.communicator import Communicator
from spanmem.comm.deadlock import Wait, mismatch
from spanmem.comm.errands import Errands
from spanmem.comm.mail import Mail


class Team:
    """``members`` has the job's rank for each of the team's. Errors name the job's ranks."""

    def __init__(
        self, comm: Communicator, mail: Mail, members: Sequence[int], name: Hashable = ()
    ) -> None:
        self.comm, self.mail, self.members, self.name = comm, mail, members, name
        self.rank, self.size = members.index(comm.rank), len(members)
        self.closed = False
        self.errands = Errands(comm)
        self._epoch = self._calls = 0

    def check(self, *, alone: bool = False) -> None:
        """``alone`` is for a call that involves no other rank."""
        if self.size > 1 and not alone:
            self.comm.check_reach()
        self.comm.check()
        if self.closed:
            raise ValueError("this context is closed")

    def in_turn(self) -> list[int]:
        """The other ranks. Each starts with a different one, so they do not all call on one."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def label(self, what: str) -> str:
        return f"{what} in a split context" if self.name else what

    def next_call(self) -> Hashable:
        """A key for a collective call, which is the same on all ranks."""
        self.errands.give_way()
        self.check()
        with self.comm.changed:
            if self._epoch != self.comm.epoch:
                self._epoch, self._calls = self.comm.epoch, 0
            self._calls += 1
            return self.name, self._epoch, self._calls

    def tell(self, key: Hashable, value_for: Callable[[int], object]) -> None:
        """Leave a value under ``key`` for each rank, this one included."""
        for rank in (*self.in_turn(), self.rank):
            self.mail.put(self.members[rank], key, value_for(rank))

    def hearing(self, key: Hashable, what: str) -> Wait:
        """For every rank's value under ``key``."""
        box = self.mail.box(key)
        return Wait(
            lambda: len(box) == self.size,
            self.label(what),
            lambda: [member for member in self.members if member not in box],
        )

    def heard(self, key: Hashable) -> list[Any]:
        """Take the values, in rank order."""
        box = self.mail.box(key)
        self.mail.discard(key)
        return [box[member] for member in self.members]

    def collect(self, key: Hashable, what: str, *, patient: bool = True) -> list[Any] | None:
        """Wait for every rank's value under ``key``, and take them.

        Unless ``patient``, give None as soon as a missing rank is in a call that this one has yet
        to make, since they would otherwise wait for each other.
        """
        whole = wait = self.hearing(key, what)
        if not patient:
            yielded: list[None] = []
            wait = replace(
                whole,
                done=lambda: (
                    whole.done() or yielded or any(map(self.mail.is_ahead, whole.absent()))
                ),
                give_way=lambda: yielded.append(None),
            )
        self.comm.wait(wait)
        return self.heard(key) if whole.done() else None

    def exchange(self, name: str, value: object) -> list[Any]:
        """An all-gather of small values, for the collective call that ``name`` describes."""
        call = self.announce(name, value)
        self.comm.wait(self.hearing(call, name))
        return self.answers(call)

    def announce(self, name: str, value: object) -> Hashable:
        """The first half of `exchange`, which gives the key to wait for."""
        call = self.next_call()
        self.tell(call, lambda rank: (name, value))
        return call

    def answers(self, call: Hashable) -> list[Any]:
        answers = self.heard(call)
        if error := self.disagreement([name for name, _ in answers]):
            raise error
        return [value for _, value in answers]

    def disagreement(self, names: Sequence[str]) -> ValueError | None:
        ours = names[self.rank]
        for member, theirs in zip(self.members, names, strict=True):
            if theirs != ours:
                return mismatch((self.comm.rank, ours), (member, theirs))
        return None

    @property
    def calls(self) -> int:
        """How many this rank has made."""
        return self._calls

    def branch(self, name: Hashable, *, alone: bool = False) -> "Team":
        """The same ranks, or only this one, for calls that keep an order of their own."""
        return Team(self.comm, self.mail, [self.comm.rank] if alone else self.members, name)

    def split(self, color: Hashable, key: Any) -> "Team | None":
        answers = self.exchange("split()", (pickling.dumps(color, pickling.PeerPickler), key))
        if color is None:
            return None
        alike = sorted((k, rank) for rank, (c, k) in enumerate(answers) if pickle.loads(c) == color)
        name = (self.name, self._epoch, self._calls)
        return Team(self.comm, self.mail, [self.members[rank] for _, rank in alike], name)
