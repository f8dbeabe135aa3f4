"""Ranks that make collective calls together: all of a job's, or a part that was split off."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from spanmem.comm import pickling
from spanmem.comm.control.communicator import Communicator
from spanmem.comm.control.wait import Wait, call_mismatch
from spanmem.comm.groups.prefetch import PrefetchQueue
from spanmem.comm.transfers.eager_queue import EagerQueue


class ProcessGroup:
    """A set of ranks that number their collective calls alike, and so can match them up.

    A *round* is the exchange that collectives are built from: each rank leaves a small value for
    each rank under the call's key (`post_to_all`), waits for everyone's (`values_posted`), and
    takes them (`take_values`).

    Ranks here are numbered within the group. Errors name the job's ranks.
    """

    def __init__(
        self,
        comm: Communicator,
        eager_queue: EagerQueue,
        members: Sequence[int],
        name: Hashable = (),
    ) -> None:
        self.comm = comm
        self.eager_queue = eager_queue
        self.members = members
        """The job's rank for each of the group's."""
        self.name = name
        """Keeps this group's messages apart from other groups'. It is empty for the whole job."""
        self.rank = members.index(comm.rank)
        self.size = len(members)
        self.closed = False
        self.prefetch = PrefetchQueue(comm)
        self._epoch = 0
        self._call_count = 0

    @property
    def call_count(self) -> int:
        """The number of collective calls that this rank has made in the epoch."""
        return self._call_count

    def check(self, *, alone: bool = False) -> None:
        """Raise if the group cannot be used. ``alone`` is for a call that needs no other rank."""
        if self.size > 1 and not alone:
            self.comm.check_not_forked()
        self.comm.check()
        if self.closed:
            raise ValueError("this context is closed")

    def peers(self) -> list[int]:
        """Return the other ranks, from the next one on, so that not all send to the same first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def describe_call(self, what: str) -> str:
        """Return a call's name as errors and warnings should give it."""
        return f"{what} in a split context" if self.name else what

    def next_call_key(self) -> Hashable:
        """Begin a collective call, and return its key, which is the same on all ranks."""
        self.prefetch.wait_for_collective_tasks()
        self.check()
        with self.comm.changed:
            if self._epoch != self.comm.epoch:
                self._epoch = self.comm.epoch
                self._call_count = 0
            self._call_count += 1
            return self.name, self._epoch, self._call_count

    # One round

    def post_to_all(self, key: Hashable, value_for: Callable[[int], object]) -> None:
        """Leave ``value_for(rank)`` under ``key`` for each rank, this one included."""
        for rank in (*self.peers(), self.rank):
            self.eager_queue.put(self.members[rank], key, value_for(rank))

    def values_posted(self, key: Hashable, what: str) -> Wait:
        """Return the wait for every rank's value under ``key``, in the call named ``what``."""
        box = self.eager_queue.box(key)
        return Wait(
            done=lambda: len(box) == self.size,
            what=self.describe_call(what),
            absent=lambda: [member for member in self.members if member not in box],
        )

    def take_values(self, key: Hashable) -> list[Any]:
        """Remove and return the values under ``key``, in rank order."""
        box = self.eager_queue.box(key)
        self.eager_queue.discard(key)
        return [box[member] for member in self.members]

    def wait_for_values(
        self, key: Hashable, what: str, *, may_return_early: bool
    ) -> list[Any] | None:
        """Wait for every rank's value under ``key``, and take them.

        With ``may_return_early``, return None as soon as a missing rank is in a call that this one
        has yet to make, since the two would otherwise wait for each other.
        """
        all_posted = self.values_posted(key, what)
        self.comm.wait(self._with_early_return(all_posted) if may_return_early else all_posted)
        return self.take_values(key) if all_posted.done() else None

    def _with_early_return(self, wait: Wait) -> Wait:
        is_in_a_cycle = False

        def end_early() -> None:
            nonlocal is_in_a_cycle
            is_in_a_cycle = True

        def done() -> bool:
            if wait.done() or is_in_a_cycle:
                return True
            return any(self.eager_queue.is_ahead(rank) for rank in wait.absent())

        return replace(wait, done=done, end_early=end_early)

    def find_mismatch(self, call_names: Sequence[str]) -> ValueError | None:
        """Return an error if the ranks did not all make the same call. Each has named its own."""
        ours = call_names[self.rank]
        for member, theirs in zip(self.members, call_names, strict=True):
            if theirs != ours:
                return call_mismatch((self.comm.rank, ours), (member, theirs))
        return None

    # An all-gather in one round

    def all_gather_small(self, name: str, value: object) -> list[Any]:
        """Return every rank's small value, for the collective call that ``name`` describes."""
        key = self.start_all_gather(name, value)
        self.comm.wait(self.values_posted(key, name))
        return self.finish_all_gather(key)

    def start_all_gather(self, name: str, value: object) -> Hashable:
        """Begin an `all_gather_small`, and return the key to pass to `values_posted`."""
        key = self.next_call_key()
        self.post_to_all(key, lambda rank: (name, value))
        return key

    def finish_all_gather(self, key: Hashable) -> list[Any]:
        """Return the values once all are posted, or raise if the ranks made different calls."""
        posted = self.take_values(key)
        if error := self.find_mismatch([name for name, _ in posted]):
            raise error
        return [value for _, value in posted]

    # New groups

    def duplicate(self, name: Hashable, *, alone: bool = False) -> "ProcessGroup":
        """Return a group whose calls keep an order of their own. This sends nothing.

        It has the same ranks, or with ``alone`` only this one.
        """
        members = [self.comm.rank] if alone else self.members
        return ProcessGroup(self.comm, self.eager_queue, members, name)

    def split(self, color: Hashable, key: Any) -> "ProcessGroup | None":
        """Return the group of the ranks with an equal color, by key. All ranks call this."""
        pickled_color = pickling.dumps(color, share_script_classes=True)
        choices = self.all_gather_small("split()", (pickled_color, key))
        if color is None:
            return None
        keys_and_ranks = [
            (their_key, rank)
            for rank, (their_color, their_key) in enumerate(choices)
            if pickle.loads(their_color) == color
        ]
        members = [self.members[rank] for _, rank in sorted(keys_and_ranks)]
        name = self.name, self._epoch, self._call_count
        return ProcessGroup(self.comm, self.eager_queue, members, name)
