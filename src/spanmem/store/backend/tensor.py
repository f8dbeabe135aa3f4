"""The columns of a tensor, and the calls on them."""

from typing import Any

from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.store.backend.base import ROWS, RowInitializer, StoreBackend
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.operands import InputArray, OutputArray
from spanmem.store.backend.window import RowWrite, TensorWindow, read
from spanmem.store.cache import CachedRowSource
from spanmem.store.cache.policy import Cache
from spanmem.store.kernels import rows
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.dtypes import INT64, RowType
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.placement.shard_locks import ShardLocks
from spanmem.store.placement.sharded import MAPPED_LAYOUTS, ShardedColumn, ShardingSpec, place
from spanmem.store.sources.exchange import IdExchange


class TensorBackend(StoreBackend):
    columns: dict[str, ShardedColumn]

    def __init__(
        self, ctx: Context, form: RowType, wishes: ShardingSpec, cache: Cache | None
    ) -> None:
        super().__init__(ctx, "DistTensor")
        self.sharding, self.cache = wishes, cache
        self.owners, self.length = wishes.owners(), wishes.bounds[-1]
        self.own_rows = wishes.range_of(ctx.rank)
        self.columns = {ROWS: place(ctx, form, wishes, cache)}
        self._alone = {ROWS: self.columns[ROWS].is_read_alone}
        self._board = ShardLocks(ctx) if len(set(wishes.hosts)) == 1 < ctx.size else None
        self._writes, self._counted = 0, [0, 0]
        self.runtime.stores.add(self)

    def write_count(self) -> int:
        return self._writes

    def is_read_alone(self, window: TensorWindow, check: bool) -> bool:
        """Where "auto" chose to map it, the ranks still share what a check finds."""
        named = self.sharding.layout in MAPPED_LAYOUTS or self.ctx.size == 1
        return self._alone[window.column] and (named or not check)

    def gather(self, window: TensorWindow, given: Any, check: bool, dtype: Any) -> Any:
        alone, plain = self.is_read_alone(window, check), not self.cache
        with StoreCall(self, f"gather({window})", (given,), alone=alone, only_reads=plain) as call:
            with call.validating():
                ids, form = self._ids(call, window, given, check), window.form.cast(dtype)
                result = OutputArray(ids, form, self.gpu)
            column = self.columns[window.column]
            self._drop_outdated(call, column)
            width = max(column.form.nbytes, form.nbytes)
            for step, start, count in call.rounds(width, traded=not column.is_read_alone):
                wanted = ids.ids(step, start, count, window.rows)
                out = result.part(step, start, count)
                read(step, column.reader, count, wanted, out, window, form)
                result.deliver(step, start, out)
        return result.value

    def scatter(
        self, window: TensorWindow, given: Any, values: Any, check: bool, add: bool
    ) -> None:
        name = f"{'scatter_add' if add else 'scatter'}({window})"
        with StoreCall(self, name, (given, values), alone=self.is_read_alone(window, True)) as call:
            with call.validating():
                ids = self._ids(call, window, given, check)
                brought = InputArray.of_rows(values, self.gpu, window.form, ids)
                column = self.columns[window.column]
                ids, brought = (each.apart_from(column.region, self.gpu) for each in (ids, brought))
            width = column.form.for_sums().nbytes
            for step, start, count in call.rounds(width, traded=call.is_collective):
                wanted = ids.ids(step, start, count, window.rows)
                part, form = brought.part(step, start, count, window.form.nbytes), window.form
                if call.is_collective:
                    repeats = DedupedIds(step, count, wanted, last=not add)
                    route = IdExchange(self.ctx, step, repeats, self.owners)
                    (part,) = route.send(route.summed(part, form) if add else route.leading(part))
                    count, wanted, form = route.count, route.ids, form.for_sums() if add else form
                change = RowWrite(window, column.form.nbytes, count, part, form, add)
                if call.is_collective or self.ctx.size == 1:
                    change.apply(step, column.shard, wanted)
                else:
                    self._change_alone(step, column, change, wanted)
            self.finish_writing(call)

    def check_ids(self, given: Any) -> None:
        with StoreCall(self, "", (given,), alone=True, only_reads=True) as call:
            InputArray.of_ids(given, self.gpu).check_below(call.scratch, self.length)

    def export(self, window: TensorWindow, wanted: range) -> Array:
        """A copy on the host of some of this rank's rows in a window."""
        with StoreCall(self, "", alone=True, only_reads=not self.cache) as call:
            with call.validating():
                self.check_open()
                call.count = len(wanted)
            column, result = (
                self.columns[window.column],
                OutputArray.on_host(len(wanted), window.form),
            )
            for step, start, count in call.rounds(column.form.nbytes):
                ids = rows.consecutive_ids(step, window.rows.start + wanted.start + start, count)
                out = result.part(step, start, count)
                column.shard.read(step, count, ids, out, window.span)
                result.deliver(step, start, out)
        return result.value

    def absorb(self, window: TensorWindow, first: int, values: Array) -> None:
        """The reverse of `export`. Other ranks see the rows after `settle`."""
        with StoreCall(self, "", alone=True) as call:
            with call.validating():
                self.check_open()
                brought, call.count = InputArray(values, self.gpu, "rows"), len(values)
            column, form = self.columns[window.column], window.form
            for step, start, count in call.rounds(column.form.nbytes):
                part = brought.part(step, start, count, form.nbytes)
                ids = rows.consecutive_ids(step, window.rows.start + first + start, count)
                change = RowWrite(window, column.form.nbytes, count, part, form, add=False)
                change.apply(step, column.shard, ids)

    def fill(self, name: str, make: RowInitializer, like: object = None) -> None:
        """Give this rank's rows new values, on the stream of ``like``. All ranks call this."""
        with StoreCall(self, f"fill({name})", (like,)) as call:
            with call.validating():
                self.check_open()
                call.count = len(self.own_rows)
            column = self.columns[name]
            with call.deferring_errors():
                for step, start, count in call.rounds(column.form.for_sums().nbytes):
                    ids = rows.consecutive_ids(step, self.own_rows.start + start, count)
                    column.shard.write(step, count, ids, make(step, count, ids))
            self.finish_writing(call)
            call.compare()

    def finish_writing(self, call: StoreCall) -> None:
        if self.ctx.size > 1 or any(c.location != "cuda" for c in self.columns.values()):
            call.scratch.wait()
        self.wrote()
        if call.is_collective and any(column.mapped for column in self.columns.values()):
            call.meet()

    def wrote(self) -> None:
        self._writes += 1
        if self._board:
            self._board.writes[self.ctx.rank] = self._writes

    def settle(self, *, alone: bool, drop: bool) -> None:
        """Bring this rank's shards up to date. With ``drop``, they may then be changed directly."""
        with StoreCall(self, "flush()", alone=alone) as call:
            with call.validating():
                self.check_open()
            for column in self.columns.values():
                if column.own_cache:
                    column.own_cache.flush(call.scratch, call.most_rows(column.form.nbytes))
                    if drop:
                        column.own_cache.drop(call.scratch)
            if drop:
                self.wrote()
            call.meet()

    def locate(self, step: ScratchSpace, count: int, ids: int) -> DedupedIds:
        return DedupedIds(step, count, ids, self.length)

    def add_state(self, name: str, form: RowType) -> None:
        with StoreCall(self, f"add_state({name})") as call, call.validating():
            self.check_open()
        cache = self.cache if self.cache and self.cache.write_back else None
        self.columns[name] = place(self.ctx, form, self.sharding, cache)
        self._alone[name] = self.columns[name].is_read_alone

    def zero_state(self, name: str) -> None:
        width = self.columns[name].form.nbytes
        self.fill(name, lambda step, n, _: StridedRows(step.take_zeros(n * width), width, 0, n))

    def cache_counts(self) -> list[int]:
        """The hits and misses of the cache of its rows that a read meets first."""
        with self.lock:
            if cache := self._counting_cache():
                with StoreCall(self, "", alone=True) as call:
                    counts = cache.counts(call.scratch)
                self.runtime.recorder.add("cache_hits", counts[0] - self._counted[0])
                self.runtime.recorder.add("cache_misses", counts[1] - self._counted[1])
                self._counted = counts
            return self._counted

    def report(self) -> None:
        if self.lock.acquire(blocking=False):  # a call in flight may be waiting for other ranks
            try:
                self.cache_counts()
            finally:
                self.lock.release()

    def before_barrier(self) -> None:
        if self.gpu and self._board and not self.closed:
            self.wait()
            for stream in filter(None, (self.gpu.current_stream(), self.gpu.torch_stream())):
                stream.synchronize()

    def let_go(self) -> None:
        self.cache_counts()
        self._board = None

    def _counting_cache(self) -> CachedRowSource | None:
        column = self.columns.get(ROWS)
        return (column.copies or column.own_cache) if column else None

    def _ids(self, call: StoreCall, window: TensorWindow, given: Any, check: bool) -> InputArray:
        self.check_open()
        ids = InputArray.of_ids(given, self.gpu)
        if check:
            ids.check_below(call.scratch, len(window.rows))
        call.count = ids.size
        return ids

    def _drop_outdated(self, call: StoreCall, column: ShardedColumn) -> None:
        if column.copies:
            stamp = int(self._board.writes.sum()) if self._board else call.stamp
            if stamp != column.copies_stamp:
                column.copies.drop(call.scratch)
                column.copies_stamp = stamp

    def _change_alone(
        self, step: ScratchSpace, column: ShardedColumn, change: RowWrite, ids: int
    ) -> None:
        """A shard at a time, under its lock, so that rows stay whole and no sum is lost."""
        assert self._board is not None
        for rank in (self.ctx.rank, *self.ctx.process_group.peers()):
            with step.inner() as part, self._board.holding(rank):
                within = rows.widen(part, change.count, ids, INT64, self.sharding.range_of(rank))
                change.apply(part, column.plain(rank), within)
                part.wait()
