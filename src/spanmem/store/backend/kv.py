"""The backend of a `KVStore`: one rank's keys and rows, and the calls that reach all ranks'."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from spanmem.collectives.consistency import on_all_ranks
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.owner import closed_on_error
from spanmem.store.backend.base import ROWS, RowInitializer, StoreBackend
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.operands import InputArray, OutputArray
from spanmem.store.kernels.dedup import ANY_KEY, DedupedIds, OwnerMap
from spanmem.store.kernels.dtypes import INT64_ROW, UINT64, RowType
from spanmem.store.kernels.key_index import SLOT_BYTES, KeyIndex, mark_found
from spanmem.store.kernels.rows import StridedRows, consecutive_ids, copy, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.placement.growable import (
    GrowableColumn,
    LocationChoice,
    allocate_first_that_fits,
)
from spanmem.store.sources.base import RowByteRange
from spanmem.store.sources.exchange import IdExchange

KEY_DTYPE = "keys"
"""The note that says "uint64" once such keys have been stored."""

_BOOL_ROW = RowType(np.dtype(np.bool_), ())
_MAX_LOAD_FACTOR = 0.65
_MIN_SLOTS = 1 << 10


class KVBackend(StoreBackend):
    """One rank's keys. A key's owner is chosen by its hash, and serves every call for it.

    The index maps a key to a row number, which is the same in all columns. Rows never move when
    the index is rebuilt. Those of deleted keys go on a free list, and are used again first.
    """

    columns: dict[str, GrowableColumn]

    def __init__(
        self, ctx: Context, row_type: RowType, locations: Sequence[str], expected_keys: int
    ) -> None:
        super().__init__(ctx, "KVStore")
        self.owners = OwnerMap(ranks=ctx.size)
        self.id_limit = ANY_KEY
        self._locations = locations
        self._expected_keys = expected_keys

        self.key_count = 0
        """The number of keys that this rank holds."""
        self._rows_used = 0
        """The rows below this belong to keys, or are on the free list."""
        self._slots_used = 0
        """The slots of the index that hold a key, even a deleted one."""
        self._free_list: GrowableColumn | None = None
        self._rows_per_copy = 1

        self._index: KeyIndex | None = on_all_ranks(ctx, lambda: self._new_index(2 * expected_keys))
        self.columns = {}
        self._add_column(ROWS, row_type)

    def get(
        self, name: str, given_keys: Any, initializer: RowInitializer | None = None
    ) -> tuple[Any, Any]:
        """Return the keys' rows of a column, and whether each key was there.

        With an ``initializer``, absent keys are first added with the rows that it gives.
        """
        call_name = f"get({name}) in training" if initializer else f"get({name})"
        with StoreCall(self, call_name, (given_keys,), only_reads=not initializer) as call:
            with call.validating():
                keys = self._checked_keys(call, given_keys)
                rows = OutputArray(keys, self.columns[name].row_type, self.gpu)
                found = OutputArray(keys, _BOOL_ROW, self.gpu)

            width = self._plan_rounds(call)
            for scratch, start, count in call.rounds(width, exchanged=call.is_collective):
                outs = [rows.part(scratch, start, count), found.part(scratch, start, count)]
                part = keys.ids(scratch, start, count)
                if call.is_collective:
                    exchange = self._send_keys(scratch, count, part)
                    asked, asked_keys = exchange.received_count, exchange.received_ids
                    replies = [scratch_rows(scratch, asked, out.stride) for out in outs]
                    self._look_up(call, scratch, name, asked, asked_keys, replies, initializer)
                    exchange.reply(replies, outs)
                else:
                    self._look_up(call, scratch, name, count, part, outs, initializer)
                rows.deliver(scratch, start, outs[0])
                found.deliver(scratch, start, outs[1])
            if initializer:
                self._note_key_dtype(keys)
                call.all_gather_or_raise()
        return rows.value, found.value

    def put(self, given_keys: Any, given_columns: Mapping[str, Any]) -> None:
        """Add or replace the keys' rows in some columns. A new key's other columns are zeros."""
        call_name = f"put({', '.join(given_columns)})"
        with StoreCall(self, call_name, (given_keys, *given_columns.values())) as call:
            with call.validating():
                keys = self._checked_keys(call, given_keys)
                columns = [self.columns[name] for name in given_columns]
                values = [
                    InputArray.of_rows(rows, self.gpu, self.columns[name].row_type, keys)
                    for name, rows in given_columns.items()
                ]

            width = self._plan_rounds(call)
            for scratch, start, count in call.rounds(width, exchanged=call.is_collective):
                parts = [
                    rows.part(scratch, start, count, column.row_type.nbytes)
                    for column, rows in zip(columns, values, strict=True)
                ]
                part_keys = keys.ids(scratch, start, count)
                deduped = DedupedIds(scratch, count, part_keys, ANY_KEY, keep_last=True)
                if call.is_collective:
                    exchange = IdExchange(self.ctx, scratch, deduped, self.owners)
                    parts = exchange.send(*map(exchange.representative_rows, parts))
                    count, part_keys = exchange.received_count, exchange.received_ids
                    deduped = DedupedIds(scratch, count, part_keys, ANY_KEY, keep_last=True)
                with call.deferring_errors():
                    row_ids = deduped.mask_duplicates(self._find_or_insert(scratch, deduped))
                    for column, part in zip(columns, parts, strict=True):
                        column.shard.write(scratch, count, row_ids, part)
            self._note_key_dtype(keys)
            call.all_gather_or_raise()

    def delete(self, given_keys: Any) -> None:
        """Remove these keys and their rows, for `KVStore.delete`."""
        with StoreCall(self, "delete()", (given_keys,)) as call:
            with call.validating():
                keys = self._checked_keys(call, given_keys)
            self._plan_rounds(call)
            for scratch, start, count in call.rounds(0, exchanged=call.is_collective):
                part = keys.ids(scratch, start, count)
                if call.is_collective:
                    exchange = self._send_keys(scratch, count, part)
                    count, part = exchange.received_count, exchange.received_ids
                with call.deferring_errors():
                    self._remove(scratch, count, part)
            call.all_gather_or_raise()

    def barrier(self) -> None:
        """Wait for all ranks, and raise on all if the store is closed on any."""
        self.check_open_on_all_ranks("count() or save()")

    def iter_local(self, names: Sequence[str]) -> Iterator[list[Array]]:
        """Yield batches of this rank's keys, each followed by their rows in the named columns.

        The batches are host copies, and some may be empty. No other rank takes part.
        """
        self.check_open()
        index = self._index
        first_slot = 0
        while index and first_slot <= index.capacity:
            first_slot, batch = self._read_slots(index, first_slot, names)
            yield batch

    def _read_slots(
        self, index: KeyIndex, first_slot: int, names: Sequence[str]
    ) -> tuple[int, list[Array]]:
        """Return the slot at which the next batch starts, and the batch that starts here."""
        with StoreCall(self, "", alone=True, only_reads=True) as call:
            with call.validating():
                self.check_open()
                if index is not self._index:
                    raise RuntimeError("the KVStore grew while its items were being read")
            scratch = call.scratch
            slots = call.rows_per_round(self._plan_rounds(call))
            count, keys, row_ids = index.entries(scratch, first_slot, slots)

            results = [OutputArray.on_host(count, INT64_ROW)]
            outs = [results[0].part(scratch, 0, count)]
            copy(scratch, outs[0].origin, keys, 8 * count)
            for name in names:
                column = self.columns[name]
                result = OutputArray.on_host(count, column.row_type)
                out = result.part(scratch, 0, count)
                column.shard.read(scratch, count, row_ids, out, RowByteRange(0, out.stride))
                results.append(result)
                outs.append(out)
            for result, out in zip(results, outs, strict=True):
                result.deliver(scratch, 0, out)
        return first_slot + slots, [result.value for result in results]

    def clear(self) -> None:
        """Drop this rank's keys. No other rank takes part. If this fails, the store is closed."""
        with self.lock, self.writing():
            self.check_open()
            row_types = {name: column.row_type for name, column in self.columns.items()}
            # The old memory is freed before the new is allocated.
            self._release()
            self.columns = {}
            self.key_count = self._rows_used = self._slots_used = 0
            with closed_on_error(self):
                self._index = self._new_index(2 * self._expected_keys)
                self.columns = {name: self._new_column(each) for name, each in row_types.items()}

    def zero_state(self, name: str) -> None:
        self._add_column(name, self.columns.pop(name).row_type)

    def _add_column(self, name: str, row_type: RowType) -> None:
        with StoreCall(self, f"add_state({name})") as call, call.validating():
            self.check_open()
            column = self._new_column(row_type)
        self.columns[name] = column

    def _local_rows(self, scratch: ScratchSpace, count: int, ids: int) -> DedupedIds:
        assert self._index is not None
        return DedupedIds(scratch, count, self._index.find(scratch, count, ids))

    def _finish_writing(self, call: StoreCall) -> None:
        """Do nothing, since every read goes through the owner, behind its writes."""

    def _release(self) -> None:
        self._index = None
        self._free_list = None

    def _checked_keys(self, call: StoreCall, given_keys: Any) -> InputArray:
        """Check the store and a caller's keys, and set the call's count."""
        self.check_open()
        keys = InputArray.of_ids(given_keys, self.gpu, "keys")
        call.count = keys.size
        return keys

    def _note_key_dtype(self, keys: InputArray) -> None:
        if keys.dtype == UINT64:
            self.notes[KEY_DTYPE] = UINT64.name

    def _plan_rounds(self, call: StoreCall) -> int:
        """Set how many rows to copy at once if the store grows, and return a key's total bytes."""
        width = sum(column.row_type.nbytes for column in self.columns.values())
        self._rows_per_copy = call.rows_per_round(width)
        return width

    def _send_keys(self, scratch: ScratchSpace, count: int, keys: int) -> IdExchange:
        deduped = DedupedIds(scratch, count, keys, ANY_KEY)
        exchange = IdExchange(self.ctx, scratch, deduped, self.owners)
        exchange.send()
        return exchange

    def _look_up(
        self,
        call: StoreCall,
        scratch: ScratchSpace,
        name: str,
        count: int,
        keys: int,
        outs: list[StridedRows],
        initializer: RowInitializer | None,
    ) -> None:
        """Look up keys that this rank owns. ``outs`` take the rows and the flags."""
        if initializer:
            with call.deferring_errors():
                deduped = DedupedIds(scratch, count, keys, ANY_KEY)
                self._find_or_insert(scratch, deduped, initializer)
        assert self._index is not None
        rows, found = outs
        row_ids = self._index.find(scratch, count, keys)
        self.columns[name].shard.read(scratch, count, row_ids, rows, RowByteRange(0, rows.stride))
        mark_found(scratch, count, row_ids, found.origin)

    def _find_or_insert(
        self, scratch: ScratchSpace, keys: DedupedIds, initializer: RowInitializer | None = None
    ) -> int:
        """Return a row number for each item, which is valid for the representatives.

        A key that had no row gets one from ``initializer``, or else one of zeros.
        """
        assert self._index is not None
        count = keys.count
        xp = arrays.namespace(self.gpu)
        row_ids = self._index.find(scratch, count, keys.ids)
        with scratch.arrays_in_budget():
            rows = scratch.view(row_ids, count, np.int64)
            representatives = scratch.view(keys.representatives, count, np.int32)
            new_items = xp.flatnonzero((rows < 0) & (representatives == xp.arange(count)))
            new_count = len(new_items)
            if not new_count:
                return row_ids
            new_keys = scratch.adopt(scratch.view(keys.ids, count, np.int64)[new_items])
            new_rows = initializer(scratch, new_count, new_keys) if initializer else None
            new_row_ids = self._allocate_rows(scratch, new_count)
            rows[new_items] = scratch.view(new_row_ids, new_count, np.int64)
        if new_rows:
            self.columns[ROWS].shard.write(scratch, new_count, new_row_ids, new_rows)
        self._index.insert(scratch, new_count, new_keys, new_row_ids)
        self.key_count += new_count
        self._slots_used += new_count
        self._rows_used = max(self._rows_used, self.key_count)
        return row_ids

    def _allocate_rows(self, scratch: ScratchSpace, count: int) -> int:
        """Make room for ``count`` more keys, and return the numbers of rows of zeros for them."""
        assert self._index is not None
        if self._slots_used + count > _MAX_LOAD_FACTOR * self._index.capacity:
            self._rebuild_index(scratch, 3 * self.key_count + 2 * count)
        for column in self.columns.values():
            column.grow(scratch, self.key_count + count, self._rows_per_copy)

        # The first `reused` numbers are overwritten from the end of the free list.
        free_rows = self._rows_used - self.key_count
        reused = min(free_rows, count)
        row_ids = consecutive_ids(scratch, self._rows_used - reused, count)
        if reused and self._free_list:
            positions = consecutive_ids(scratch, free_rows - reused, reused)
            out = StridedRows.packed(row_ids, width=8, count=reused)
            self._free_list.shard.read(scratch, reused, positions, out, RowByteRange(0, 8))
            for column in self.columns.values():
                one_row = scratch.take_zeros(column.row_type.nbytes)
                zeros = StridedRows(origin=one_row, stride=0, first=0, length=reused)
                column.shard.write(scratch, reused, row_ids, zeros)
        return row_ids

    def _remove(self, scratch: ScratchSpace, count: int, keys: int) -> None:
        """Remove keys that this rank owns, and put their rows on the free list."""
        assert self._index is not None
        free_rows = self._rows_used - self.key_count
        if self._free_list is None:
            self._free_list = GrowableColumn(self.runtime, INT64_ROW, self._locations, 0)
        self._free_list.grow(scratch, free_rows + min(count, self.key_count), self._rows_per_copy)
        with scratch.arrays_in_budget():
            rows = scratch.view(self._index.remove(scratch, count, keys), count, np.int64)
            freed = rows[arrays.namespace(self.gpu).flatnonzero(rows >= 0)]
        positions = consecutive_ids(scratch, free_rows, len(freed))
        entries = StridedRows.packed(scratch.adopt(freed), width=8, count=len(freed))
        self._free_list.shard.write(scratch, len(freed), positions, entries)
        self.key_count -= len(freed)

    def _rebuild_index(self, scratch: ScratchSpace, slots: int) -> None:
        assert self._index is not None
        index = self._new_index(slots)
        for first_slot in range(0, self._index.capacity + 1, self._rows_per_copy):
            with scratch.inner() as inner:
                count, keys, row_ids = self._index.entries(inner, first_slot, self._rows_per_copy)
                index.insert(inner, count, keys, row_ids)
        self._index = index
        self._slots_used = self.key_count

    def _new_index(self, slots: int) -> KeyIndex:
        slots = max(slots, _MIN_SLOTS)
        choices = [
            LocationChoice(location=location, capacity=slots, nbytes=SLOT_BYTES * slots)
            for location in self._locations
        ]
        return allocate_first_that_fits(
            self.runtime, choices, lambda choice: KeyIndex(self.runtime, choice.location, slots)
        )

    def _new_column(self, row_type: RowType) -> GrowableColumn:
        rows = max(self._rows_used, self._expected_keys)
        return GrowableColumn(self.runtime, row_type, self._locations, rows)
