"""What the backends of a tensor and a key-value store share: columns, states and training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from spanmem.context import Context
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.ordering import OrderedStore
from spanmem.store.kernels.dedup import DedupedIds, OwnerMap
from spanmem.store.kernels.dtypes import FLOAT32, RowType, from_torch, to_torch
from spanmem.store.kernels.rows import StridedRows, copy
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import training_scratch_bytes, update
from spanmem.store.kernels.update.rule import UpdateRule
from spanmem.store.kernels.update.structs import NO_STATE, TO_NEAREST, IndexedRows, Rounding
from spanmem.store.sources.base import RowEdit, RowSource
from spanmem.store.sources.exchange import IdExchange

ROWS = "rows"
"""The name of the column of the rows themselves. Any others hold an optimizer's states."""
STEPS = "steps"
"""The note that counts an optimizer's steps. It seeds the rounding of half-precision rows."""

RowInitializer = Callable[[ScratchSpace, int, int], StridedRows]
"""Returns new rows, given the count and the address of their ids."""
GradientSplitter = Callable[[Any, Any, int], Iterable[tuple[Any, Any]]]
"""Cuts ids and gradients into so many parts, with equal ids in the same part on all ranks."""


class StoreColumn(Protocol):
    """A row of one type for each of a store's ids."""

    @property
    def row_type(self) -> RowType: ...

    @property
    def shard(self) -> RowSource:
        """This rank's rows."""


class _OwnedGradients(NamedTuple):
    """The gradients that have come for this rank's rows."""

    item_count: int
    ids: int
    rows: StridedRows
    row_type: RowType


class StoreBackend(OrderedStore, ABC):
    """One rank's part of a store. All ranks make one together."""

    columns: Mapping[str, StoreColumn]
    owners: OwnerMap
    id_limit: int
    """Says which ids can have rows, as `DedupedIds` takes it."""

    def __init__(self, ctx: Context, kind: str) -> None:
        super().__init__(ctx, kind)
        self.notes: dict[str, Any] = {}
        """JSON values that a checkpoint keeps with the rows."""
        self.restored = False
        """Whether the rows have come from a checkpoint or other files."""
        self._claimed_states: set[str] = set()
        """The states that an optimizer has taken since they were made or loaded."""

    def close(self) -> None:
        if self.is_forked():
            self.closed = True
            return
        with self.lock:
            self._release()
            self.closed = True
            self.columns = {}
        self.runtime.memory.collect()

    def check_open_on_all_ranks(self, call_name: str) -> None:
        """Raise on all ranks if the store is closed on any. All ranks call this together."""
        with StoreCall(self, call_name) as call, call.validating():
            self.check_open()

    def train(self, ids: Any, grads: Any, rule: UpdateRule, split: GradientSplitter) -> None:
        """Update each row once, with all the gradients that the ranks bring it.

        All ranks call this together, with contiguous torch tensors on the device, the ids as int64.
        """
        with StoreCall(self, f"step({rule.method.name})", (ids, grads)) as call:
            with call.validating():
                self.check_open()
                call.count = len(ids)
            columns = [self.columns[name] for name in (ROWS, *rule.states) if name]
            in_place = self.ctx.size == 1 and all(column.shard.direct for column in columns)
            self.notes[STEPS] = self.notes.get(STEPS, 0) + 1
            for part_ids, part_grads in self._split_to_fit(call, ids, grads, split, in_place):
                with call.scratch.inner() as scratch:
                    owned = self._send_to_owners(scratch, part_ids, part_grads)
                    self._update_own_rows(scratch, owned, rule)
            self._finish_writing(call)

    def sum_gradients(self, ids: Any, grads: Any, split: GradientSplitter) -> list[tuple[Any, Any]]:
        """Sum each row's gradients on the rank that owns it. Call it as you would `train`.

        The result is pairs of tensors that train as the given ones would: ids, and float32
        gradients. Of equal ids one has the sum, and the others have zeros, as do ids of no row.
        """
        results = []
        with StoreCall(self, "the sum of the gradients", (ids, grads), only_reads=True) as call:
            with call.validating():
                self.check_open()
                call.count = len(ids)
            sum_type = self.columns[ROWS].row_type.for_sums()
            in_place = self.ctx.size == 1
            for part_ids, part_grads in self._split_to_fit(call, ids, grads, split, in_place):
                with call.scratch.inner() as scratch:
                    owned = self._send_to_owners(scratch, part_ids, part_grads)
                    count = owned.item_count
                    owned_ids = ids.new_empty(count)
                    sums = grads.new_zeros((count, *sum_type.shape), dtype=to_torch(sum_type.dtype))
                    copy(scratch, owned_ids.data_ptr(), owned.ids, 8 * count)
                    out = StridedRows.packed(sums.data_ptr(), width=sum_type.nbytes, count=count)
                    row_ids = self._local_rows(scratch, count, owned.ids)
                    target = IndexedRows(rows=out)
                    update(scratch, row_ids, owned.rows, owned.row_type, target, sum_type)
                    results.append((owned_ids, sums))
        return results

    def _split_to_fit(
        self, call: StoreCall, ids: Any, grads: Any, split: GradientSplitter, in_place: bool
    ) -> Iterable[tuple[Any, Any]]:
        """Cut the gradients into parts whose scratch memory fits, equally many on all ranks."""
        width = self.columns[ROWS].row_type.for_sums().nbytes
        scratch_per_id = 16 + (width // 64 if in_place else width)
        parts = -(-call.total_count * scratch_per_id // call.round_bytes)
        return split(ids, grads, parts) if parts > 1 else [(ids, grads)]

    def _send_to_owners(self, scratch: ScratchSpace, ids: Any, grads: Any) -> _OwnedGradients:
        count = len(ids)
        row_type = self.columns[ROWS].row_type.with_dtype(from_torch(grads.dtype))
        rows = StridedRows.packed(grads.data_ptr(), width=row_type.nbytes, count=count)
        if self.ctx.size == 1:
            return _OwnedGradients(count, ids=ids.data_ptr(), rows=rows, row_type=row_type)
        deduped = DedupedIds(scratch, count, ids.data_ptr(), self.id_limit)
        exchange = IdExchange(self.ctx, scratch, deduped, self.owners)
        (received,) = exchange.send(exchange.summed_rows(rows, row_type))
        return _OwnedGradients(
            item_count=exchange.received_count,
            ids=exchange.received_ids,
            rows=received,
            row_type=row_type.for_sums(),
        )

    def _update_own_rows(
        self, scratch: ScratchSpace, owned: _OwnedGradients, rule: UpdateRule
    ) -> None:
        row_type = self.columns[ROWS].row_type
        scratch.preallocate(training_scratch_bytes(owned.item_count, row_type))
        row_ids = self._local_rows(scratch, owned.item_count, owned.ids)
        edits = {}
        for name in (ROWS, *rule.states):
            if name:
                column = self.columns[name]
                edits[name] = RowEdit(scratch, column.shard, row_ids, column.row_type.nbytes)
        rounding = TO_NEAREST
        if row_type.dtype != FLOAT32:
            rounding = Rounding(keys=owned.ids, seed=self.notes[STEPS])
        update(
            scratch,
            row_ids,
            owned.rows,
            owned.row_type,
            edits[ROWS].rows,
            row_type,
            states=[edits[name].rows if name else NO_STATE for name in rule.states],
            rule=rule,
            rounding=rounding,
        )
        for edit in edits.values():
            edit.write_back()

    def ensure_state(self, name: str, row_type: RowType) -> None:
        """Make a state unless it is there, for a load to fill. All ranks call this together."""
        if name not in self.columns or self.columns[name].row_type != row_type:
            self._add_column(name, row_type)
        self._claimed_states.discard(name)

    def claim_states(self, row_types: Mapping[str, RowType]) -> None:
        """Give a new optimizer its states. All ranks call this together.

        It goes on from the states of a checkpoint, but those of another optimizer are zeroed.
        """
        for name, row_type in row_types.items():
            if name in self._claimed_states:
                self.zero_state(name)
            self.ensure_state(name, row_type)
            self._claimed_states.add(name)

    @abstractmethod
    def zero_state(self, name: str) -> None:
        """Set all rows of a state to zeros. All ranks call this together."""

    @abstractmethod
    def _add_column(self, name: str, row_type: RowType) -> None:
        """Add a column of zeros. All ranks call this together."""

    @abstractmethod
    def _local_rows(self, scratch: ScratchSpace, count: int, ids: int) -> DedupedIds:
        """Return the rows in this rank's shards for some ids that it owns."""

    @abstractmethod
    def _finish_writing(self, call: StoreCall) -> None:
        """Return once whoever reads would see what this collective call wrote."""

    @abstractmethod
    def _release(self) -> None:
        """Drop whatever the store holds beside its columns, as it closes."""
