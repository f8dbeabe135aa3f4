"""Gets a shuffle's chunks to their owners, and tells when all have arrived."""

import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from spanmem.comm.control.communicator import as_rank_failed
from spanmem.comm.control.wait import Wait
from spanmem.comm.groups.progress import CallSteps
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.memory.packed import PackedBuffers
from spanmem.shuffle.chunk import ShuffleChunk

_MAX_BATCHES_IN_FLIGHT = 2
_FINISH = "Shuffler.finish()"

_EndNotice = tuple[int, Any] | RankFailed
"""A rank's last word to another: how many chunks it sent there and a note, or its failure."""


class ChunkExchange:
    """The communication of one shuffle.

    All ranks make one together, with the same ``name``, which describes it in errors. It ends on
    counts: each rank tells each other how many chunks it sent there, so they may arrive in any
    order.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        self._runtime = ctx.runtime
        self._comm = ctx.communicator
        self._group = ctx.process_group
        self._transfers = ctx.comm_runtime.transfers
        self._name = name
        self._epoch = self._comm.epoch

        self._lock = threading.Lock()
        self._chunks_sent_to: Counter[int] = Counter()
        self._chunks_in_flight = 0
        self._bytes_in_flight = 0
        self._has_ended = False
        self._arrived: dict[tuple[int, int], ShuffleChunk] = {}
        """The chunks that this rank owns, by their source and serial number."""
        self._end_notices: list[_EndNotice] | None = None

        self._key = self._group.next_call_key()
        self._transfers.register(self._key, self)
        self._opening_key = self._group.start_all_gather(name, None)

    def wait_until_open(self) -> CallSteps[None]:
        """Wait until all ranks can receive. Nothing may be sent before that."""
        yield self._group.values_posted(self._opening_key, self._name)
        self._group.finish_all_gather(self._opening_key)

    def check(self) -> None:
        self._group.check()
        if self._comm.epoch != self._epoch:
            raise ValueError("a job failed while this shuffle was under way; start a new one")

    def send(self, chunks: list[tuple[int, ShuffleChunk]]) -> None:
        """Start sending each chunk to its owner. First wait, if too much is in flight already."""
        self.check()
        group = self._group
        max_bytes = _MAX_BATCHES_IN_FLIGHT * self._runtime.batch_bytes
        self._comm.wait(Wait(lambda: self._bytes_in_flight <= max_bytes))
        # Each rank starts with a different neighbour, so that they do not all send to the same.
        for owner, chunk in sorted(chunks, key=lambda each: (each[0] - group.rank) % group.size):
            with self._lock:
                chunk = replace(chunk, serial=self._chunks_sent_to[owner])
                self._chunks_sent_to[owner] += 1
            if owner == group.rank:
                self._arrived[owner, chunk.serial] = chunk
            else:
                self._offer(group.members[owner], chunk.pack())

    def deliver(self, source: int, packed: PackedBuffers) -> None:
        """Keep a chunk that has arrived. The `TransferManager` calls this."""
        chunk = ShuffleChunk.unpack(self._runtime, packed)
        self._arrived[self._group.members.index(source), chunk.serial] = chunk
        self._comm.notify()

    def end(self, note: object) -> None:
        """Say that this rank sends no more. Every rank gets the note."""
        self._has_ended = True
        self._group.post_to_all(self._key, lambda rank: (self._chunks_sent_to[rank], note))

    def complete(self, *, may_return_early: bool) -> tuple[list[ShuffleChunk], list[Any]] | None:
        """After `end`, wait for all chunks in and out, and return those that came and the notes.

        The chunks are in order of their source, and then as they were sent. With
        ``may_return_early`` this can return None: see `ProcessGroup.wait_for_values`.
        """
        self.check()
        if self._end_notices is None:
            self._end_notices = self._group.wait_for_values(
                self._key, _FINISH, may_return_early=may_return_early
            )
        if self._end_notices is None:
            return None
        counts_and_notes = self._unless_failed(self._end_notices)
        self._comm.wait(self._all_transferred(counts_and_notes))
        chunks = [self._arrived.pop(key) for key in sorted(self._arrived)]
        return chunks, [note for _, note in counts_and_notes]

    def wait_until_complete(self) -> CallSteps[None]:
        """Wait for all that `complete` would wait for."""
        if self._end_notices is None:
            yield self._group.values_posted(self._key, _FINISH)
            self._end_notices = self._group.take_values(self._key)
        yield self._all_transferred(self._unless_failed(self._end_notices))

    def abandon(self, error: BaseException | None) -> None:
        """Take no more chunks. Ranks that still wait for this one to end get `RankFailed`."""
        self._transfers.unregister(self._key)
        self._arrived.clear()
        if not self._has_ended and self._comm.epoch == self._epoch:
            self._has_ended = True
            rank = self._comm.rank
            too_early = RankFailed(rank, "closed a Shuffler without calling finish()")
            self._group.post_to_all(self._key, lambda _: as_rank_failed(rank, error or too_early))

    def _offer(self, member: int, packed: PackedBuffers) -> None:
        nbytes = packed.nbytes
        self._add_in_flight(+1, nbytes)
        self._transfers.send(member, self._key, packed, partial(self._add_in_flight, -1, -nbytes))

    def _add_in_flight(self, chunks: int, nbytes: int) -> None:
        with self._lock:
            self._chunks_in_flight += chunks
            self._bytes_in_flight += nbytes
        self._comm.notify()

    def _unless_failed(self, notices: list[_EndNotice]) -> list[tuple[int, Any]]:
        counts_and_notes = []
        for notice in notices:
            if isinstance(notice, RankFailed):
                self.check()  # the notice may only echo this rank's own error
                raise notice
            counts_and_notes.append(notice)
        return counts_and_notes

    def _all_transferred(self, counts_and_notes: list[tuple[int, Any]]) -> Wait:
        expected = sum(count for count, _ in counts_and_notes)
        return Wait(lambda: len(self._arrived) == expected and not self._chunks_in_flight)
