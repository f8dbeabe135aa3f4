"""One call on a store: its lock and stream, what the ranks first agree on, and its rounds."""

import contextlib
from collections.abc import Iterator
from typing import Self

from spanmem.device.gpu import Gpu, Stream
from spanmem.errors import RankFailed
from spanmem.runtime import regions
from spanmem.store.backend.ordering import OrderedStore
from spanmem.store.backend.streams import streams_of
from spanmem.store.kernels.scratch import ForkedScratchSpace, ScratchSpace

_COPIES_PER_ROUND = 8  # a round may hold so many times the bytes of its rows
_MIN_ROUND_BYTES = 16 << 10
_SCRATCH_BYTES_PER_ID = 32
_MAX_IDS_PER_ROUND = 1 << 28
_UNTRACED_NAMES = ("", "sample()")
_MAX_MESSAGE_CHARACTERS = 2000


class StoreCall:
    """A context manager around one call on a store. All ranks enter it, unless it is ``alone``.

    It holds the store's lock, and runs on the stream of the caller's ``values``. The ranks must
    give the same ``name``. A call checks its arguments and sets ``count`` inside `validating`, and
    then works through its `rounds`.

    An error inside `validating` or `deferring_errors` is raised on all ranks, and the job goes on.
    Any other error after that fails the job, since the other ranks are counting on this one.
    """

    scratch: ScratchSpace
    """Memory that lasts for the whole call."""

    def __init__(
        self,
        store: OrderedStore,
        name: str,
        values: tuple[object, ...] = (),
        *,
        alone: bool = False,
        only_reads: bool = False,
    ) -> None:
        self._store = store
        self._name = name
        self._values = values
        self._only_reads = only_reads
        self.is_collective = not alone and store.ctx.size > 1

        self.count = 0
        """The number of this rank's items."""
        self.total_count = 0
        """The sum of the ranks' counts. `validating` sets this and the next two."""
        self.round_bytes = 0
        """The bytes of rows that every rank has room for in one round."""
        self.total_write_count = 0
        """The sum of the ranks' `OrderedStore.write_count`, in a collective call."""
        self._max_count = 0
        self._others_go_on = False
        self._deferred_error: Exception | None = None

        self._is_forked = store.is_forked()
        if self._is_forked:
            self._check_allowed_in_a_fork()

    def _check_allowed_in_a_fork(self) -> None:
        if self._store.gpu or self.is_collective or not self._only_reads:
            raise RuntimeError(
                "a forked process, such as a DataLoader's worker, can only read a store on a CPU "
                "that has no cache and needs no other rank; use it in the rank's own process"
            )
        if self._store.active_writers:
            raise RuntimeError(
                "this process was forked while another thread was writing to the store; "
                "let the write end before the fork"
            )

    def __enter__(self) -> Self:
        store = self._store
        runtime = store.runtime
        if self.is_collective:
            store.ctx.process_group.prefetch.wait_for_collective_tasks()
        self._exits = contextlib.ExitStack()
        if self._is_forked:
            # It only reads, so it takes no lock. A thread that held one did not survive the fork.
            self.scratch = self._exits.enter_context(ForkedScratchSpace(runtime))
            return self

        with self._exits as exits:
            if runtime.recorder.watchers and self._name not in _UNTRACED_NAMES:
                verb = self._name.partition("(")[0]
                exits.enter_context(runtime.recorder.span("store", verb))
            exits.enter_context(store.lock)
            stream = None
            if store.gpu:
                stream = self._enter_stream(store.gpu, exits)
            elif not self._only_reads:
                exits.enter_context(store.writing())
            self.scratch = exits.enter_context(ScratchSpace(runtime, stream))
            self._exits = exits.pop_all()
        return self

    def _enter_stream(self, gpu: Gpu, exits: contextlib.ExitStack) -> Stream:
        """Make the call's stream current, and order it with the last call and the caller's work."""
        gpu.activate()
        stream, *others = streams_of(gpu, self._values)
        self._store.wait_for_last_call(stream.ptr)
        for other in others:
            stream.wait_event(gpu.record(other))
            exits.callback(lambda waiter: waiter.wait_event(gpu.record(stream)), other)
        if stream.ptr != gpu.current_stream().ptr:
            exits.enter_context(stream)
        exits.callback(self._store.record_call, stream.ptr)
        return stream

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        communicator = self._store.ctx.communicator
        if error and self._others_go_on and not communicator.failure():
            communicator.fail(error)
        self._exits.close()

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Run the call's checks, and then let the ranks agree on their outcome and on the sizes."""
        store = self._store
        if store.ctx.size > 1:
            store.ctx.process_group.check(alone=not self.is_collective)
        with self.deferring_errors():
            yield

        runtime = store.runtime
        free_bytes = [
            min(regions.unstored_bytes(runtime, tier), pool.budget - pool.charged_bytes)
            for tier, pool in runtime.memory.pools.items()
        ]
        self.round_bytes = max(min(free_bytes) // _COPIES_PER_ROUND, _MIN_ROUND_BYTES)
        self.total_count = self._max_count = self.count
        if self.is_collective:
            self.scratch.wait()
            by_rank = self.all_gather_or_raise(self.count, self.round_bytes, store.write_count())
            counts, round_bytes, write_counts = zip(*by_rank, strict=True)
            self.total_count = sum(counts)
            self._max_count = max(counts)
            self.round_bytes = min(round_bytes)
            self.total_write_count = sum(write_counts)

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Run local work. In a collective call, `all_gather_or_raise` raises its error."""
        try:
            yield
        except Exception as error:
            if not self.is_collective or isinstance(error, RankFailed):
                raise
            self._deferred_error = self._deferred_error or error

    def all_gather_or_raise(self, *values: int) -> list[tuple[int, ...]]:
        """Return every rank's values, or raise on all ranks if any has a deferred error."""
        if not self.is_collective:
            return [values]
        own_error = self._deferred_error and _portable(self._deferred_error)
        name = f"{self._name} on {self._store.label}"
        answers = self._store.ctx.process_group.all_gather_small(name, (own_error, values))
        failed_ranks = [rank for rank, (error, _) in enumerate(answers) if error]
        self._others_go_on = not failed_ranks
        if not failed_ranks:
            return [theirs for _, theirs in answers]

        first_error = answers[failed_ranks[0]][0]
        first_error.add_note(f"That was on rank {failed_ranks[0]}.")
        try:
            raise self._deferred_error or first_error
        finally:
            self._deferred_error = None
            del answers, first_error  # or the error and this frame would be a reference cycle

    def rows_per_round(self, width: int, senders: int = 1) -> int:
        """Return how many rows a round may have, if a rank can get that many from each sender."""
        nbytes = self.round_bytes
        if not self.is_collective:
            nbytes = min(nbytes, self._store.runtime.batch_bytes)
        rows = min(nbytes // (width + _SCRATCH_BYTES_PER_ID), _MAX_IDS_PER_ROUND)
        return max(rows // senders, 1)

    def rounds(
        self, width: int, *, exchanged: bool = False
    ) -> Iterator[tuple[ScratchSpace, int, int]]:
        """Yield a scratch space, a first item and an item count for each round.

        If the items are ``exchanged`` between ranks, all get equally many rounds, some empty.
        """
        size = self.rows_per_round(width, self._store.ctx.size if exchanged else 1)
        for start in range(0, self._max_count if exchanged else self.count, size):
            # The call's own exit frees it, if the caller's loop ends in an error.
            scratch = self._exits.enter_context(self.scratch.inner())
            first = min(start, self.count)
            yield scratch, first, min(size, self.count - first)
            scratch.__exit__()

    def barrier(self) -> None:
        """Return once every rank's GPU has done its part of the call."""
        self.scratch.wait()
        self.all_gather_or_raise()


def _portable(error: Exception) -> Exception:
    """Return a short copy of an error, of a class that any rank can unpickle."""
    if type(error).__module__ in ("builtins", "spanmem.errors"):
        with contextlib.suppress(TypeError):
            return type(error)(str(error)[:_MAX_MESSAGE_CHARACTERS])
    return RuntimeError(repr(error)[:_MAX_MESSAGE_CHARACTERS])
