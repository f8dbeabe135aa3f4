"""What a tensor and a key-value store share: calls, their order, and training."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from spanmem.context import Context
from spanmem.store.backend.call import StoreCall
from spanmem.store.kernels.dedup import DedupedIds, OwnerMap
from spanmem.store.kernels.dtypes import FLOAT32, RowType, from_torch, to_torch
from spanmem.store.kernels.rows import StridedRows, copy
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import TO_NEAREST, Rounding, UpdateRule, scratch_bytes, update
from spanmem.store.sources.exchange import IdExchange
from spanmem.store.sources.local import RowEdit, RowSource

ROWS = "rows"
"""The column of the rows themselves. Any others hold an optimizer's state."""
STEPS = "steps"
"""The note that counts an optimizer's steps. It seeds the rounding of half-precision rows."""

RowInitializer = Callable[[ScratchSpace, int, int], StridedRows]
"""Gives new rows for a count of ids."""
GradientSplitter = Callable[[Any, Any, int], Iterable[tuple[Any, Any]]]
"""Cuts ids and gradients into so many parts, with equal ids in the same part on all ranks."""


class StoreColumn(Protocol):
    @property
    def form(self) -> RowType: ...

    @property
    def shard(self) -> RowSource:
        """This rank's rows."""


class _OwnedGradients(NamedTuple):
    """The gradients that have come for this rank's rows, and the address of their ids."""

    item_count: int
    ids: int
    gradients: tuple[StridedRows, RowType]


class StoreBackend(ABC):
    """Calls on one take turns, on threads and on streams alike. All ranks make one together."""

    columns: Mapping[str, StoreColumn]
    owners: OwnerMap
    length: int
    """As `DedupedIds` takes it."""

    def __init__(self, ctx: Context, kind: str) -> None:
        self.ctx, self.runtime, self.gpu = ctx, ctx.runtime, ctx.runtime.gpu
        self.kind, self.label = kind, f"the {kind} of call {ctx.process_group.call_count}"
        self.notes: dict[str, Any] = {}
        self.claimed: set[str] = set()
        """The states that an optimizer has taken since they were made or loaded."""
        self.restored = False
        """Whether the rows have come from a checkpoint or other files."""
        self.lock = threading.RLock()
        self.closed, self.writers, self._pid = False, 0, os.getpid()
        self._last_stream: int | None = None
        self._done = self.gpu and self.gpu.record(self.gpu.default_stream)

    def check_open(self) -> None:
        if self.closed:
            raise ValueError(f"this {self.kind} is closed")

    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Tells a process that is forked meanwhile not to trust its copy. Needs the lock."""
        self.writers += 1
        try:
            yield
        finally:
            self.writers -= 1

    def follow(self, stream: int) -> None:
        """Put a stream behind the last call. Needs the lock, as does `mark`."""
        if stream != self._last_stream or stream == 2:  # each thread has a stream 2 of its own
            assert self.gpu and self._done
            self.gpu.cupy.cuda.runtime.streamWaitEvent(stream, self._done.ptr)

    def mark(self, stream: int) -> None:
        assert self.gpu and self._done
        self.gpu.cupy.cuda.runtime.eventRecord(self._done.ptr, stream)
        self._last_stream = stream

    def wait(self) -> None:
        if self._done:
            self._done.synchronize()

    def write_count(self) -> int:
        """Grows whenever this rank may have changed rows."""
        return 0

    def close(self) -> None:
        if self.is_forked():
            self.closed = True
            return
        with self.lock:
            self.let_go()
            self.closed, self.columns = True, {}
        self.runtime.memory.collect()

    def train(self, ids: Any, grads: Any, rule: UpdateRule, split: GradientSplitter) -> None:
        """Update each row once, with all the gradients that the ranks bring it.

        All ranks call this together, with contiguous tensors on the device and the ids as int64.
        """
        with StoreCall(self, f"step({rule.method.name})", (ids, grads)) as call:
            with call.validating():
                self.check_open()
                call.count = len(ids)
            columns = [self.columns[name] if name else None for name in (ROWS, *rule.states)]
            in_place = self.ctx.size == 1 and all(c.shard.direct for c in columns if c)
            self.notes[STEPS] = self.notes.get(STEPS, 0) + 1
            for some_ids, some_grads in self._in_parts(call, ids, grads, split, in_place):
                with call.scratch.inner() as step:
                    self._train(
                        step, self._send_to_owners(step, some_ids, some_grads), columns, rule
                    )
            self.finish_writing(call)

    def sum_gradients(self, ids: Any, grads: Any, split: GradientSplitter) -> list[tuple[Any, Any]]:
        """Sum each row's gradients on the rank that owns it. It is called as `train` is.

        The result is pairs of tensors that train as the given ones would: ids, and float32
        gradients. Of equal ids one has the sum, and the others have zeros, as do ids of no row.
        """
        results = []
        with StoreCall(self, "the sum of the gradients", (ids, grads), only_reads=True) as call:
            with call.validating():
                self.check_open()
                call.count = len(ids)
            form = self.columns[ROWS].form.for_sums()
            for some_ids, some_grads in self._in_parts(call, ids, grads, split, self.ctx.size == 1):
                with call.scratch.inner() as step:
                    count, owned, gradients = self._send_to_owners(step, some_ids, some_grads)
                    owned_ids = ids.new_empty(count)
                    sums = grads.new_zeros((count, *form.shape), dtype=to_torch(form.dtype))
                    copy(step, owned_ids.data_ptr(), owned, 8 * count)
                    target = StridedRows(sums.data_ptr(), form.nbytes, 0, count)
                    update(step, self.locate(step, count, owned), gradients, ((target, 0), form))
                    results.append((owned_ids, sums))
        return results

    def _in_parts(
        self, call: StoreCall, ids: Any, grads: Any, split: GradientSplitter, in_place: bool
    ) -> Iterable[tuple[Any, Any]]:
        """Cut the gradients into parts whose scratch memory fits, equally many on all ranks."""
        width = self.columns[ROWS].form.for_sums().nbytes
        scratch_per_id = 16 + (width // 64 if in_place else width)
        parts = -(-call.total * scratch_per_id // call.room)
        return split(ids, grads, parts) if parts > 1 else [(ids, grads)]

    def _send_to_owners(self, step: ScratchSpace, ids: Any, grads: Any) -> _OwnedGradients:
        count = len(ids)
        form = self.columns[ROWS].form.of(from_torch(grads.dtype))
        rows = StridedRows(grads.data_ptr(), form.nbytes, 0, count)
        if self.ctx.size == 1:
            return _OwnedGradients(count, ids.data_ptr(), (rows, form))
        repeats = DedupedIds(step, count, ids.data_ptr(), self.length)
        route = IdExchange(self.ctx, step, repeats, self.owners)
        (rows,) = route.send(route.summed(rows, form))
        return _OwnedGradients(route.count, route.ids, (rows, form.for_sums()))

    def _train(
        self,
        step: ScratchSpace,
        owned: _OwnedGradients,
        columns: list[StoreColumn | None],
        rule: UpdateRule,
    ) -> None:
        form = self.columns[ROWS].form
        step.expect(scratch_bytes(owned.item_count, form))
        repeats = self.locate(step, owned.item_count, owned.ids)
        edits = [RowEdit(step, c.shard, repeats, c.form.nbytes) if c else None for c in columns]
        rows, *states = [edit.rows if edit else None for edit in edits]
        assert rows is not None
        rounding = TO_NEAREST if form.dtype == FLOAT32 else Rounding(owned.ids, self.notes[STEPS])
        update(step, repeats, owned.gradients, (rows, form), states, rule, rounding)
        for edit in filter(None, edits):
            edit.finish()

    def take_state(self, name: str, form: RowType) -> None:
        """Make a state unless it is there, as a checkpoint does. All ranks call this together."""
        if name not in self.columns or self.columns[name].form != form:
            self.add_state(name, form)
        self.claimed.discard(name)

    def claim_states(self, forms: Mapping[str, RowType]) -> None:
        """For a new optimizer, which goes on from a checkpoint but not from another optimizer."""
        for name, form in forms.items():
            if name in self.claimed:
                self.zero_state(name)
            self.take_state(name, form)
            self.claimed.add(name)

    @abstractmethod
    def let_go(self) -> None:
        """Release whatever the store holds beside its columns, as it closes."""

    @abstractmethod
    def finish_writing(self, call: StoreCall) -> None:
        """On return, whoever reads sees what this collective call wrote."""

    @abstractmethod
    def locate(self, step: ScratchSpace, count: int, ids: int) -> DedupedIds:
        """The rows in this rank's shards for ids that it owns."""

    @abstractmethod
    def add_state(self, name: str, form: RowType) -> None:
        """All ranks call this together. It starts as zeros."""

    @abstractmethod
    def zero_state(self, name: str) -> None: ...
