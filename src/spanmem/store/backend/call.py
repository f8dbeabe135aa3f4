"""One call on a store: its stream, what the ranks agree on first, and its rounds."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from spanmem.errors import RankFailed
from spanmem.runtime import regions
from spanmem.store.backend.streams import streams_of
from spanmem.store.kernels.scratch import ForkedScratchSpace, ScratchSpace

if TYPE_CHECKING:
    from spanmem.store.backend.base import StoreBackend

_SHARES_OF_ROOM = 8  # a round holds several copies of its rows
_LEAST_ROOM = 16 << 10
_BYTES_AN_ID = 32
_MOST_IDS = 1 << 28


class StoreCall:
    """Runs on the stream of the caller's ``values``. All ranks make it, unless it is ``alone``.

    Set ``count`` inside `validating`. After that, ``total`` and ``stamp`` are sums over the ranks,
    and ``room`` is the bytes of rows that all can hold at once.
    """

    def __init__(
        self,
        store: "StoreBackend",
        name: str,
        values: tuple[object, ...] = (),
        *,
        alone: bool = False,
        only_reads: bool = False,
    ) -> None:
        self._store, self._name, self._values = store, name, values
        self.is_collective = not alone and store.ctx.size > 1
        self.count = self.total = self.room = self.stamp = self._longest = 0
        self._relied_on = False
        self._error: Exception | None = None
        self._only_reads, self._forked = only_reads, store.is_forked()
        if self._forked and (store.gpu or self.is_collective or not only_reads):
            raise RuntimeError(
                "a forked process, such as a DataLoader's worker, can only read a store on a CPU "
                "that has no cache and needs no other rank; use it in the rank's own process"
            )
        if self._forked and store.writers:
            raise RuntimeError(
                "this process was forked while another thread was writing to the store; "
                "let the write end before the fork"
            )

    def __enter__(self) -> Self:
        store, gpu, stream = self._store, self._store.gpu, None
        if self.is_collective:
            store.ctx.process_group.prefetch.wait_for_collective_tasks()
        self._exits = contextlib.ExitStack()
        if self._forked:  # it only reads, and the locks' holders are gone
            self.scratch: ScratchSpace = self._exits.enter_context(
                ForkedScratchSpace(store.runtime)
            )
            return self
        with self._exits as exits:
            if store.runtime.recorder.watchers and self._name not in ("", "sample()"):
                verb = self._name.partition("(")[0]
                exits.enter_context(store.runtime.recorder.span("store", verb))
            exits.enter_context(store.lock)
            if not (gpu or self._only_reads):
                exits.enter_context(store.writing())
            if gpu:
                gpu.activate()
                stream, *others = streams_of(gpu, self._values)
                store.follow(stream.ptr)
                for other in others:
                    stream.wait_event(gpu.record(other))
                    exits.callback(lambda late: late.wait_event(gpu.record(stream)), other)
                if stream.ptr != gpu.current_stream().ptr:
                    exits.enter_context(stream)
                exits.callback(store.mark, stream.ptr)
            self.scratch = exits.enter_context(ScratchSpace(store.runtime, stream))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        comm = self._store.ctx.communicator
        if error and self._relied_on and not comm.failure():
            comm.fail(error)
        self._exits.close()

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """An error inside is raised on all ranks. A later one that is no attempt fails the job."""
        store, runtime = self._store, self._store.runtime
        if store.ctx.size > 1:
            store.ctx.process_group.check(alone=not self.is_collective)
        with self.deferring_errors():
            yield
        pools = runtime.memory.pools.items()
        least = min(
            [
                min(regions.unstored_bytes(runtime, t), pool.budget - pool.charged_bytes)
                for t, pool in pools
            ]
        )
        self.room = max(least // _SHARES_OF_ROOM, _LEAST_ROOM)
        self.total = self._longest = self.count
        if self.is_collective:
            self.scratch.wait()
            counts, rooms, stamps = zip(
                *self.compare(self.count, self.room, store.write_count()), strict=True
            )
            self.total, self._longest, self.stamp = sum(counts), max(counts), sum(stamps)
            self.room = min(rooms)

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Around this rank's own work. If others go on, an error waits for the next `compare`."""
        try:
            yield
        except Exception as error:
            if not self.is_collective or isinstance(error, RankFailed):
                raise
            self._error = self._error or error

    def compare(self, *values: int) -> list[tuple[int, ...]]:
        """Every rank's values. If an attempt has failed on any, all raise, and the job goes on."""
        if not self.is_collective:
            return [values]
        name, ours = f"{self._name} on {self._store.label}", self._error and _portable(self._error)
        answers = self._store.ctx.process_group.all_gather_small(name, (ours, values))
        failed = [(rank, error) for rank, (error, _) in enumerate(answers) if error]
        self._relied_on = not failed
        if not failed:
            return [theirs for _, theirs in answers]
        failed[0][1].add_note(f"That was on rank {failed[0][0]}.")
        try:
            raise self._error or failed[0][1]
        finally:
            self._error = None
            del answers, failed  # or the error and this frame would be a cycle

    def most_rows(self, width: int, sources: int = 1) -> int:
        """For a round, in which a rank may get as many from each of some ``sources``."""
        room = self.room if self.is_collective else min(self.room, self._store.runtime.batch_bytes)
        return max(min(room // (width + _BYTES_AN_ID), _MOST_IDS) // sources, 1)

    def rounds(
        self, width: int, *, traded: bool = False
    ) -> Iterator[tuple[ScratchSpace, int, int]]:
        """Gives a step, a start and a count. If ``traded``, all ranks have as many rounds."""
        most = self.most_rows(width, self._store.ctx.size if traded else 1)
        for start in range(0, self._longest if traded else self.count, most):
            step = self._exits.enter_context(self.scratch.inner())
            yield step, min(start, self.count), max(min(most, self.count - start), 0)
            step.__exit__()

    def meet(self) -> None:
        """Return once every rank's GPU has done its part."""
        self.scratch.wait()
        self.compare()


def _portable(error: Exception) -> Exception:
    if type(error).__module__ in ("builtins", "spanmem.errors"):
        with contextlib.suppress(TypeError):
            return type(error)(str(error)[:2000])
    return RuntimeError(repr(error)[:2000])
