"""The all-gather of streams that outgrow memory."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, NoReturn, Self

from spanmem.collectives.call import delivery, fetch, refuse, ship
from spanmem.collectives.serialization import ValueFrames, ValueHeader, serialize
from spanmem.comm.control.communicator import as_rank_failed
from spanmem.comm.control.deadlock import Wait
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.comm.transfers.receive_queue import SendCounter
from spanmem.context import Context, resolve_joined
from spanmem.errors import RankFailed
from spanmem.memory.reservation import refuse_pickling

_NAME = "AllGather()"


class AllGather:
    """Brings every value that any rank inserts to all of them, where it waits, spillable.

    All ranks make it together, and all call `finish`. Values are what `all_gather` takes.
    Iterating, with ``for`` or ``async for``, takes each out once as ``(source, value)``: by source
    and then in the order inserted, or unless ``ordered`` as they come. That may begin at any time.
    """

    def __init__(self, ordered: bool = True, ctx: Context | None = None) -> None:
        self._ctx, self._ordered = resolve_joined(ctx), ordered
        self._team, self._progress = self._ctx.process_group, self._ctx.comm_runtime.progress
        self._epoch, self._key = self._team.comm.epoch, self._team.next_call_key()
        self._team.post_to_all(self._key, lambda rank: (_NAME, None))
        self._agreed = self._finished = self._closed = False
        self._slots = {rank: self._claim(rank) for rank in range(self._team.size)}
        """For the next letter of each rank that has not ended."""
        self._due: tuple[int, ValueHeader | ValueFrames] | None = None
        self._coming: Pending[tuple[int, Any] | None] | None = None
        self._broken: Exception | None = None

    def insert(self, value: Any) -> None:
        """Returns once the value may change. It waits for no other rank's code."""
        self._progress.run(self._insert(value))

    def insert_async(self, value: Any) -> Pending[None]:
        """Start an `insert`."""
        return self._progress.start(self._insert(value))

    def finish(self) -> None:
        """Say that this rank inserts no more. Never waits."""
        self._check()
        self._end(None)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self

    def __next__(self) -> tuple[int, Any]:
        coming, self._coming = self._coming, None
        if found := coming.result() if coming else self._progress.run(self._next()):
            return found
        raise StopIteration

    def __aiter__(self) -> AsyncIterator[tuple[int, Any]]:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        coming = self._coming = self._coming or self._progress.start(self._next(), optional=True)
        try:
            found = await coming
        except Exception:  # but not when cancelled, so that the value is not lost
            self._coming = None
            raise
        self._coming = None
        if found:
            return found
        raise StopAsyncIteration

    def close(self) -> None:
        """Free what was not taken out. Before `finish`, this fails the gathering on all ranks."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)

    def _check(self) -> None:
        self._team.check()
        if self._closed:
            raise ValueError("this AllGather is closed")
        if self._team.comm.epoch != self._epoch:
            raise ValueError("a job failed while this AllGather was under way; start a new one")

    def _claim(self, rank: int) -> list[Any]:
        return self._team.eager_queue.claim(self._team.members[rank], self._key)

    def _end(self, letter: RankFailed | None) -> None:
        if not self._finished:
            self._finished = True
            for member in self._team.members:
                self._team.eager_queue.write(member, self._key, letter)

    def _insert(self, value: Any) -> CallSteps[None]:
        self._check()
        if self._finished:
            raise ValueError("this AllGather is finished, and takes no more values")
        ctx, out = self._ctx, SendCounter(self._team.comm)
        mail, members = self._team.eager_queue, self._team.members
        room = min(map(mail.room_at, members))
        ours = serialize(ctx, value, room, snapshot=True)
        theirs = serialize(ctx, value, room) if ours.bundles and ctx.size > 1 else ours
        loads = dict.fromkeys(self._team.peers(), theirs) | {ctx.rank: ours}
        for rank, load in loads.items():
            ship(ctx, rank, load, out)
        with self._team.comm.changed:  # so that threads' values come in one order on all ranks
            for rank, load in loads.items():
                mail.write(members[rank], self._key, load.header, load.header.inline_bytes)
        yield from delivery(ctx, out)

    def _next(self) -> CallSteps[tuple[int, Any] | None]:
        """If this raises, the same value is next."""
        self._check()
        yield from self._agree()
        while self._slots and not self._due:
            yield self._letter()
            with self._team.comm.changed:
                self._check()
                self._take_letter()
        if not self._due:
            self._check()
            return None
        source, load = self._due
        if isinstance(load, ValueHeader):
            load = yield from fetch(self._ctx, load)
            self._due = source, load
        value, self._due = load.deserialize(self._ctx.runtime), None
        return source, value

    def _agree(self) -> CallSteps[None]:
        if not self._agreed:
            yield self._team.values_posted(self._key, _NAME)
            with self._team.comm.changed:
                self._check()
                names = [name for name, _ in self._team.take_values(self._key)]
                self._broken, self._agreed = self._team.find_mismatch(names), True
        if self._broken:
            raise self._broken

    def _sources(self) -> list[int]:
        return sorted(self._slots)[:1] if self._ordered else list(self._slots)

    def _letter(self) -> Wait:
        with self._team.comm.changed:
            slots = {self._team.members[source]: self._slots[source] for source in self._sources()}

        def done() -> bool:
            return self._closed or any(slots.values())

        names = self._team.label("next(AllGather)"), self._team.label("AllGather.finish()")
        return Wait(done, names[0], lambda: () if done() else slots, names[1], any_will_do=True)

    def _take_letter(self) -> None:
        source = next(source for source in self._sources() if self._slots[source])
        if isinstance(letter := self._slots[source][0], RankFailed):
            raise letter
        del self._slots[source]
        if letter:
            self._due, self._slots[source] = (source, letter), self._claim(source)
            self._team.eager_queue.confirm(self._team.members[source], letter.inline_bytes)

    def _close(self, error: BaseException | None) -> None:
        comm, mail = self._team.comm, self._team.eager_queue
        with comm.changed:
            if not self._closed and comm.epoch == self._epoch:
                early = RankFailed(comm.rank, "closed an AllGather without calling finish()")
                self._end(as_rank_failed(comm.rank, error or early))
                if not self._agreed:
                    mail.discard_when_full(self._key, self._team.size)
                for source, slot in self._slots.items():
                    member = self._team.members[source]
                    mail.withdraw(member, self._key, slot)
                    mail.divert(member, self._key, partial(_throw_away, self._ctx, member))
                if self._due and (not self._coming or self._coming.done()):
                    refuse(self._ctx, [self._due[1]])
            self._closed, self._due = True, None
            self._slots.clear()
            comm.changed.notify_all()


def _throw_away(ctx: Context, member: int, letter: ValueHeader | RankFailed | None) -> bool:
    """Gives whether that was the rank's last."""
    if not isinstance(letter, ValueHeader):
        return True
    refuse(ctx, [letter])
    ctx.process_group.eager_queue.confirm(member, letter.inline_bytes)
    return False
