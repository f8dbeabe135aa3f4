"""One rank's keys and rows, and the calls that reach all ranks'."""

from collections.abc import Mapping, Sequence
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
from spanmem.store.placement.growable import GrowableColumn, LocationChoice, at_first_with_room
from spanmem.store.sources.exchange import IdExchange
from spanmem.store.sources.local import RowByteRange

_FLAG = RowType(np.dtype(np.bool_), ())
_FULLEST = 0.65
_LEAST_SLOTS = 1 << 10


class KVBackend(StoreBackend):
    """``live`` keys have rows below ``_top``. The rest of those rows are on a stack, for reuse."""

    columns: dict[str, GrowableColumn]

    def __init__(
        self, ctx: Context, form: RowType, locations: Sequence[str], expected: int
    ) -> None:
        super().__init__(ctx, "KVStore")
        self.owners, self.length = OwnerMap(ctx.size), ANY_KEY
        self._locations, self._expected = locations, expected
        self.live = self._top = self._slots_used = 0
        self._spare: GrowableColumn | None = None
        self._most = 1
        self.index: KeyIndex | None = on_all_ranks(ctx, lambda: self._new_index(2 * expected))
        self.columns = {}
        self.add_state(ROWS, form)

    def get(self, name: str, given: Any, make: RowInitializer | None = None) -> tuple[Any, Any]:
        """The rows, and whether each was there. With ``make``, keys that were not get new rows."""
        label = f"get({name})" + " in training" * bool(make)
        with StoreCall(self, label, (given,), only_reads=not make) as call:
            with call.validating():
                keys, form = self._keys(call, given), self.columns[name].form
                results = OutputArray(keys, form, self.gpu), OutputArray(keys, _FLAG, self.gpu)
            for step, start, count in call.rounds(self._width(call), traded=call.is_collective):
                outs = replies = [result.part(step, start, count) for result in results]
                route, wanted = None, keys.ids(step, start, count)
                if call.is_collective:
                    route = self._sent(step, count, wanted)
                    count, wanted = route.count, route.ids
                    replies = [scratch_rows(step, count, out.stride) for out in outs]
                if make:
                    with call.deferring_errors():
                        self._claim(step, DedupedIds(step, count, wanted, ANY_KEY), make)
                self._read(step, name, count, wanted, replies)
                if route:
                    route.answer(replies, outs)
                for result, out in zip(results, outs, strict=True):
                    result.deliver(step, start, out)
            if make:
                self._note_keys(keys)
                call.compare()
        return results[0].value, results[1].value

    def put(self, given: Any, values: Mapping[str, Any]) -> None:
        with StoreCall(self, f"put({', '.join(values)})", (given, *values.values())) as call:
            with call.validating():
                keys = self._keys(call, given)
                columns = [(self.columns[name], rows) for name, rows in values.items()]
                brought = [
                    (c, InputArray.of_rows(rows, self.gpu, c.form, keys)) for c, rows in columns
                ]
            for step, start, count in call.rounds(self._width(call), traded=call.is_collective):
                parts = [rows.part(step, start, count, c.form.nbytes) for c, rows in brought]
                repeats = DedupedIds(step, count, keys.ids(step, start, count), ANY_KEY, last=True)
                if call.is_collective:
                    route = IdExchange(self.ctx, step, repeats, self.owners)
                    parts = route.send(*map(route.leading, parts))
                    repeats = DedupedIds(step, route.count, route.ids, ANY_KEY, last=True)
                with call.deferring_errors():
                    places = repeats.distinct(self._claim(step, repeats))
                    for (column, _), part in zip(brought, parts, strict=True):
                        column.shard.write(step, repeats.count, places, part)
            self._note_keys(keys)
            call.compare()

    def delete(self, given: Any) -> None:
        with StoreCall(self, "delete()", (given,)) as call:
            with call.validating():
                keys = self._keys(call, given)
            self._width(call)
            for step, start, count in call.rounds(0, traded=call.is_collective):
                wanted = keys.ids(step, start, count)
                if call.is_collective:
                    route = self._sent(step, count, wanted)
                    count, wanted = route.count, route.ids
                with call.deferring_errors():
                    self._remove(step, count, wanted)
            call.compare()

    def block(self, index: KeyIndex, first: int, names: Sequence[str]) -> tuple[int, list[Array]]:
        """Where the next block starts, and the keys and columns of this one, on the host."""
        with StoreCall(self, "", alone=True, only_reads=True) as call:
            with call.validating():
                self.check_open()
                if index is not self.index:
                    raise RuntimeError("the KVStore grew while its items were being read")
            step, most = call.scratch, call.most_rows(self._width(call))
            count, keys, rows = index.entries(step, first, most)
            results = [OutputArray.on_host(count, INT64_ROW)]
            outs = [results[0].part(step, 0, count)]
            copy(step, outs[0].origin, keys, 8 * count)
            for column in (self.columns[name] for name in names):
                results.append(OutputArray.on_host(count, column.form))
                outs.append(results[-1].part(step, 0, count))
                column.shard.read(step, count, rows, outs[-1], RowByteRange(0, column.form.nbytes))
            for result, out in zip(results, outs, strict=True):
                result.deliver(step, 0, out)
        return first + most, [result.value for result in results]

    def clear(self) -> None:
        """Drop this rank's keys."""
        with self.lock, self.writing():
            self.check_open()
            forms = {name: column.form for name, column in self.columns.items()}
            self.index, self.columns, self._spare = None, {}, None
            self.live = self._top = self._slots_used = 0
            with closed_on_error(self):
                self.index = self._new_index(2 * self._expected)
                self.columns = {name: self._new_shelf(form) for name, form in forms.items()}

    def finish_writing(self, call: StoreCall) -> None:
        """Every read goes through the owner, behind its writes."""

    def locate(self, step: ScratchSpace, count: int, ids: int) -> DedupedIds:
        assert self.index is not None
        return DedupedIds(step, count, self.index.find(step, count, ids))

    def add_state(self, name: str, form: RowType) -> None:
        with StoreCall(self, f"add_state({name})") as call, call.validating():
            self.check_open()
            shelf = self._new_shelf(form)
        self.columns[name] = shelf

    def zero_state(self, name: str) -> None:
        self.add_state(name, self.columns.pop(name).form)

    def let_go(self) -> None:
        self.index = self._spare = None

    def _keys(self, call: StoreCall, given: Any) -> InputArray:
        self.check_open()
        keys = InputArray.of_ids(given, self.gpu, "keys")
        call.count = keys.size
        return keys

    def _note_keys(self, keys: InputArray) -> None:
        if keys.dtype == UINT64:
            self.notes["keys"] = UINT64.name

    def _width(self, call: StoreCall) -> int:
        """Of all columns together. It also settles how many rows to copy at once if they move."""
        width = sum(column.form.nbytes for column in self.columns.values())
        self._most = call.most_rows(width)
        return width

    def _sent(self, step: ScratchSpace, count: int, keys: int) -> IdExchange:
        route = IdExchange(self.ctx, step, DedupedIds(step, count, keys, ANY_KEY), self.owners)
        route.send()
        return route

    def _read(
        self, step: ScratchSpace, name: str, count: int, keys: int, outs: list[StridedRows]
    ) -> None:
        assert self.index is not None
        rows = self.index.find(step, count, keys)
        self.columns[name].shard.read(step, count, rows, outs[0], RowByteRange(0, outs[0].stride))
        mark_found(step, count, rows, outs[1].origin)

    def _claim(
        self, step: ScratchSpace, repeats: DedupedIds, make: RowInitializer | None = None
    ) -> int:
        """The leaders' rows. Keys that had none get one, which ``make`` or the caller fills."""
        assert self.index is not None
        count, xp = repeats.count, arrays.namespace(self.gpu)
        found = self.index.find(step, count, repeats.ids)
        with step.arrays_in_budget():
            rows, leaders = (
                step.view(found, count, np.int64),
                step.view(repeats.leaders, count, np.int32),
            )
            items = xp.flatnonzero((rows < 0) & (leaders == xp.arange(count)))
            if not (new := len(items)):
                return found
            keys = step.adopt(step.view(repeats.ids, count, np.int64)[items])
            made = make and make(step, new, keys)
            numbers = self._free_rows(step, new)
            rows[items] = step.view(numbers, new, np.int64)
        if made:
            self.columns[ROWS].shard.write(step, new, numbers, made)
        self.index.insert(step, new, keys, numbers)
        self.live, self._slots_used = self.live + new, self._slots_used + new
        self._top = max(self._top, self.live)
        return found

    def _free_rows(self, step: ScratchSpace, count: int) -> int:
        """Make room for more keys, and give rows for them, of zeros."""
        assert self.index is not None
        if self._slots_used + count > _FULLEST * self.index.capacity:
            self._rebuild(step, 3 * self.live + 2 * count)
        for column in self.columns.values():
            column.grow(step, self.live + count, self._most)
        spare = self._top - self.live
        reused = min(spare, count)
        numbers = consecutive_ids(step, self._top - reused, count)
        if reused and self._spare:
            places = consecutive_ids(step, spare - reused, reused)
            self._spare.shard.read(
                step, reused, places, StridedRows(numbers, 8, 0, reused), RowByteRange(0, 8)
            )
            for column in self.columns.values():
                zeros = StridedRows(step.take_zeros(column.form.nbytes), 0, 0, reused)
                column.shard.write(step, reused, numbers, zeros)
        return numbers

    def _remove(self, step: ScratchSpace, count: int, keys: int) -> None:
        assert self.index is not None
        spare = self._top - self.live
        self._spare = self._spare or GrowableColumn(self.runtime, INT64_ROW, self._locations, 0)
        self._spare.grow(step, spare + min(count, self.live), self._most)
        with step.arrays_in_budget():
            rows = step.view(self.index.remove(step, count, keys), count, np.int64)
            freed = rows[arrays.namespace(self.gpu).flatnonzero(rows >= 0)]
        count = len(freed)
        self._spare.shard.write(
            step,
            count,
            consecutive_ids(step, spare, count),
            StridedRows(step.adopt(freed), 8, 0, count),
        )
        self.live -= count

    def _rebuild(self, step: ScratchSpace, slots: int) -> None:
        assert self.index is not None
        index = self._new_index(slots)
        for first in range(0, self.index.capacity + 1, self._most):
            with step.inner() as part:
                index.insert(part, *self.index.entries(part, first, self._most))
        self.index, self._slots_used = index, self.live

    def _new_index(self, slots: int) -> KeyIndex:
        slots = max(slots, _LEAST_SLOTS)
        options = [
            LocationChoice(location, slots, SLOT_BYTES * slots) for location in self._locations
        ]
        return at_first_with_room(
            self.runtime, options, lambda at, n: KeyIndex(self.runtime, at, n)
        )

    def _new_shelf(self, form: RowType) -> GrowableColumn:
        return GrowableColumn(self.runtime, form, self._locations, max(self._top, self._expected))
