"""Gets parcels to their owners, and tells when all have arrived."""

import threading
from collections import Counter
from dataclasses import replace
from typing import Any

from spanmem.comm.control.communicator import as_rank_failed
from spanmem.comm.control.deadlock import Wait
from spanmem.comm.groups.progress import CallSteps
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.memory.packed import PackedBuffers
from spanmem.shuffle.chunk import ShuffleChunk

_QUEUED_BATCHES = 2
_END = "Shuffler.finish()"


class ChunkExchange:
    """All ranks make one together, with the same ``name``, which describes it in errors.

    It ends on counts: each rank tells each other how many parcels it sent there.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        self._comm, self._courier, self._runtime = (
            ctx.communicator,
            ctx.comm_runtime.transfers,
            ctx.runtime,
        )
        self._team, self._epoch = ctx.process_group, self._comm.epoch
        self._lock = threading.Lock()
        self._sent: Counter[int] = Counter()
        self._queued_bytes = self._queued = 0
        self._arrived: dict[tuple[int, int], ShuffleChunk] = {}
        self._notices: list[Any] | None = None
        self._ended = False
        self._address = self._team.next_call_key()
        self._courier.listen(self._address, self)
        self._name, self._call = name, self._team.start_all_gather(name, None)

    def opening(self) -> CallSteps[None]:
        """Nothing may be sent until all ranks can receive."""
        yield self._team.values_posted(self._call, self._name)
        self._team.finish_all_gather(self._call)

    def check(self) -> None:
        self._team.check()
        if self._comm.epoch != self._epoch:
            raise ValueError("a job failed while this shuffle was under way; start a new one")

    def send(self, parcels: list[tuple[int, ShuffleChunk]]) -> None:
        """Takes parcels with their owners. Waits while too much is queued already."""
        self.check()
        team, most = self._team, _QUEUED_BATCHES * self._runtime.batch_bytes
        self._comm.wait(Wait(lambda: self._queued_bytes <= most))
        # Each rank starts with a different neighbour, so that they do not all call on one.
        for owner, parcel in sorted(parcels, key=lambda p: (p[0] - team.rank) % team.size):
            with self._lock:
                parcel = replace(parcel, serial=self._sent[owner])
                self._sent[owner] += 1
            if owner == team.rank:
                self._arrived[owner, parcel.serial] = parcel
            else:
                self._ship(team.members[owner], parcel.pack())

    def _ship(self, owner: int, packed: PackedBuffers) -> None:
        nbytes = packed.nbytes

        def count(sign: int) -> None:
            with self._lock:
                self._queued += sign
                self._queued_bytes += sign * nbytes
            self._comm.notify()

        count(+1)
        self._courier.send(owner, self._address, packed, lambda: count(-1))

    def deliver(self, source: int, packed: PackedBuffers) -> None:
        parcel = ShuffleChunk.unpack(self._runtime, packed)
        self._arrived[self._team.members.index(source), parcel.serial] = parcel
        self._comm.notify()

    def end(self, note: object) -> None:
        """Say that this rank sends no more. Every rank gets the note."""
        self._ended = True
        self._team.post_to_all(self._address, lambda rank: (self._sent[rank], note))

    def complete(self, *, patient: bool) -> tuple[list[ShuffleChunk], list[Any]] | None:
        """After `end`, wait for all parcels in and out. Gives those that came in, by source and
        then in the order sent, and the ranks' notes. For None, see `Team.collect`.
        """
        self.check()
        self._notices = self._notices or self._team.collect(self._address, _END, patient=patient)
        if self._notices is None:
            return None
        self._comm.wait(self._traffic(self._notices))
        parcels = [self._arrived.pop(key) for key in sorted(self._arrived)]
        return parcels, [note for _, note in self._notices]

    def arrival(self) -> CallSteps[None]:
        """After these, `complete` does not wait."""
        if self._notices is None:
            yield self._team.values_posted(self._address, _END)
            self._notices = self._team.take_values(self._address)
        yield self._traffic(self._notices)

    def _traffic(self, notices: list[Any]) -> Wait:
        for notice in notices:
            if isinstance(notice, RankFailed):
                self.check()  # it may only echo this rank's own error
                raise notice
        expected = sum(count for count, _ in notices)
        return Wait(lambda: len(self._arrived) == expected and not self._queued)

    def abandon(self, error: BaseException | None) -> None:
        """Take no more parcels. Ranks that still wait for this one to end get `RankFailed`."""
        self._courier.forget(self._address)
        self._arrived.clear()
        if not self._ended and self._comm.epoch == self._epoch:
            self._ended = True
            rank = self._comm.rank
            early = RankFailed(rank, "closed a Shuffler without calling finish()")
            self._team.post_to_all(self._address, lambda _: as_rank_failed(rank, error or early))
