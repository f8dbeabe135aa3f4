"""The backend of a `DistTensor`: its columns, and the calls that read and write them."""

from typing import Any

from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.store.backend.arguments import TensorSpec
from spanmem.store.backend.base import ROWS, RowInitializer, StoreBackend
from spanmem.store.backend.call import StoreCall
from spanmem.store.backend.operands import InputArray, OutputArray
from spanmem.store.backend.window import RowWrite, TensorWindow
from spanmem.store.cache.source import CachedRowSource
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.dtypes import INT64, RowType
from spanmem.store.kernels.rows import StridedRows, consecutive_ids, widen_ids
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.placement.shard_locks import ShardLocks
from spanmem.store.placement.sharded import MAPPED_LAYOUTS, ShardedColumn, place_column
from spanmem.store.sources.exchange import IdExchange


class TensorBackend(StoreBackend):
    """One rank's part of a tensor and of its optimizer's states, which are sharded alike."""

    columns: dict[str, ShardedColumn]

    def __init__(self, ctx: Context, spec: TensorSpec) -> None:
        super().__init__(ctx, "DistTensor")
        self.sharding = spec.sharding
        self.cache = spec.cache
        self.owners = spec.sharding.owners()
        self.length = self.id_limit = spec.sharding.bounds[-1]
        self._own_rows = spec.sharding.range_of(ctx.rank)
        self._write_count = 0
        self._reported_cache_counts = [0, 0]

        self.columns = {ROWS: place_column(ctx, spec.row_type, spec.sharding, spec.cache)}
        # This outlives the columns, so that a call on a closed tensor still raises on all ranks.
        self._is_column_read_alone = {ROWS: self.columns[ROWS].is_read_alone}
        shares_one_host = ctx.size > 1 and spec.sharding.host_count == 1
        self._shard_locks = ShardLocks(ctx) if shares_one_host else None
        self.runtime.stores.add(self)

    def write_count(self) -> int:
        return self._write_count

    def is_read_alone(self, window: TensorWindow, check: bool) -> bool:
        """Return whether a gather needs no other rank.

        Where "auto" chose to map the tensor, the ranks still share what a ``check`` finds.
        """
        asked_for_mapping = self.sharding.layout in MAPPED_LAYOUTS or self.ctx.size == 1
        return self._is_column_read_alone[window.column] and (asked_for_mapping or not check)

    def gather(self, window: TensorWindow, given_ids: Any, check: bool, dtype: Any) -> Any:
        """Return a window's rows at these ids, for `DistTensor.gather`."""
        name = f"gather({window})"
        alone = self.is_read_alone(window, check)
        with StoreCall(self, name, (given_ids,), alone=alone, only_reads=not self.cache) as call:
            with call.validating():
                ids = self._checked_ids(call, window, given_ids, check)
                out_type = window.row_type.cast(dtype)
                result = OutputArray(ids, out_type, self.gpu)
            column = self.columns[window.column]
            self._invalidate_if_stale(call, column)
            width = max(column.row_type.nbytes, out_type.nbytes)
            for scratch, start, count in call.rounds(width, exchanged=not column.is_read_alone):
                row_ids = ids.ids(scratch, start, count, window.rows)
                out = result.part(scratch, start, count)
                window.read(scratch, column.reader, count, row_ids, out, out_type)
                result.deliver(scratch, start, out)
        return result.value

    def scatter(
        self, window: TensorWindow, given_ids: Any, given_rows: Any, check: bool, add: bool
    ) -> None:
        """Overwrite a window's rows at these ids, or with ``add`` add to them."""
        name = f"{'scatter_add' if add else 'scatter'}({window})"
        alone = self.is_read_alone(window, check=True)
        with StoreCall(self, name, (given_ids, given_rows), alone=alone) as call:
            with call.validating():
                ids = self._checked_ids(call, window, given_ids, check)
                values = InputArray.of_rows(given_rows, self.gpu, window.row_type, ids)
                column = self.columns[window.column]
                ids = ids.copy_if_in(column.region, self.gpu)
                values = values.copy_if_in(column.region, self.gpu)

            width = column.row_type.for_sums().nbytes
            for scratch, start, count in call.rounds(width, exchanged=call.is_collective):
                row_ids = ids.ids(scratch, start, count, window.rows)
                write = RowWrite(
                    window=window,
                    column_width=column.row_type.nbytes,
                    count=count,
                    rows=values.part(scratch, start, count, window.row_type.nbytes),
                    row_type=window.row_type,
                    add=add,
                )
                if call.is_collective:
                    self._write_on_owners(scratch, column, write, row_ids)
                elif self.ctx.size == 1:
                    write.apply(scratch, column.shard, row_ids)
                else:
                    self._write_under_locks(scratch, column, write, row_ids)
            self._finish_writing(call)

    def _write_on_owners(
        self, scratch: ScratchSpace, column: ShardedColumn, write: RowWrite, ids: int
    ) -> None:
        """Send each row to its owner, even if that is mapped, so that one rank picks the winner."""
        deduped = DedupedIds(scratch, write.count, ids, keep_last=not write.add)
        exchange = IdExchange(self.ctx, scratch, deduped, self.owners)
        if write.add:
            (received,) = exchange.send(exchange.summed_rows(write.rows, write.row_type))
        else:
            (received,) = exchange.send(exchange.representative_rows(write.rows))
        own_write = RowWrite(
            window=write.window,
            column_width=write.column_width,
            count=exchange.received_count,
            rows=received,
            row_type=write.row_type.for_sums() if write.add else write.row_type,
            add=write.add,
        )
        own_write.apply(scratch, column.shard, exchange.received_ids)

    def _write_under_locks(
        self, scratch: ScratchSpace, column: ShardedColumn, write: RowWrite, ids: int
    ) -> None:
        """Write a shard at a time under its lock, so that rows stay whole and no sum is lost."""
        assert self._shard_locks is not None
        for rank in (self.ctx.rank, *self.ctx.process_group.peers()):
            with scratch.inner() as inner, self._shard_locks.holding(rank):
                shard_ids = widen_ids(inner, write.count, ids, INT64, self.sharding.range_of(rank))
                write.apply(inner, column.uncached(rank), shard_ids)
                inner.wait()

    def check_ids(self, given_ids: Any) -> None:
        """Raise IndexError if an id is past the end. No other rank takes part."""
        with StoreCall(self, "", (given_ids,), alone=True, only_reads=True) as call:
            InputArray.of_ids(given_ids, self.gpu).check_below(call.scratch, self.length)

    def read_local(self, window: TensorWindow, rows: range) -> Array:
        """Return a host copy of some of a window's rows, which must be this rank's."""
        with StoreCall(self, "", alone=True, only_reads=not self.cache) as call:
            with call.validating():
                self.check_open()
                call.count = len(rows)
            column = self.columns[window.column]
            result = OutputArray.on_host(len(rows), window.row_type)
            for scratch, start, count in call.rounds(column.row_type.nbytes):
                ids = consecutive_ids(scratch, window.rows.start + rows.start + start, count)
                out = result.part(scratch, start, count)
                column.shard.read(scratch, count, ids, out, window.byte_range)
                result.deliver(scratch, start, out)
        return result.value

    def write_local(self, window: TensorWindow, first: int, given_rows: Array) -> None:
        """Do the reverse of `read_local`. Other ranks see the rows after `flush_caches`."""
        with StoreCall(self, "", alone=True) as call:
            with call.validating():
                self.check_open()
                values = InputArray(given_rows, self.gpu, "rows")
                call.count = len(given_rows)
            column = self.columns[window.column]
            for scratch, start, count in call.rounds(column.row_type.nbytes):
                write = RowWrite(
                    window=window,
                    column_width=column.row_type.nbytes,
                    count=count,
                    rows=values.part(scratch, start, count, window.row_type.nbytes),
                    row_type=window.row_type,
                    add=False,
                )
                ids = consecutive_ids(scratch, window.rows.start + first + start, count)
                write.apply(scratch, column.shard, ids)

    def fill(self, name: str, initializer: RowInitializer, like: object = None) -> None:
        """Give this rank's rows new values, on the stream of ``like``. All ranks call this."""
        with StoreCall(self, f"fill({name})", (like,)) as call:
            with call.validating():
                self.check_open()
                call.count = len(self._own_rows)
            column = self.columns[name]
            with call.deferring_errors():
                for scratch, start, count in call.rounds(column.row_type.for_sums().nbytes):
                    ids = consecutive_ids(scratch, self._own_rows.start + start, count)
                    column.shard.write(scratch, count, ids, initializer(scratch, count, ids))
            self._finish_writing(call)
            call.all_gather_or_raise()

    def flush_caches(self, *, alone: bool, drop: bool) -> None:
        """Write the dirty rows of this rank's caches back to its shards.

        With ``drop`` the caches are also emptied, so that the shards may be changed directly.
        """
        with StoreCall(self, "flush()", alone=alone) as call:
            with call.validating():
                self.check_open()
            for column in self.columns.values():
                cache = column.owner_cache
                if cache:
                    cache.flush(call.scratch, call.rows_per_round(column.row_type.nbytes))
                    if drop:
                        cache.invalidate(call.scratch)
            if drop:
                self._count_write()
            call.barrier()

    def zero_state(self, name: str) -> None:
        width = self.columns[name].row_type.nbytes

        def zeros(scratch: ScratchSpace, count: int, ids: int) -> StridedRows:
            return StridedRows.packed(scratch.take_zeros(count * width), width=width, count=count)

        self.fill(name, zeros)

    def cache_counts(self) -> list[int]:
        """Return the hits and misses of the rows' first cache, and add them to the statistics."""
        with self.lock:
            cache = self._first_cache()
            if cache:
                with StoreCall(self, "", alone=True) as call:
                    hits, misses = cache.hits_and_misses(call.scratch)
                reported_hits, reported_misses = self._reported_cache_counts
                self.runtime.recorder.add("cache_hits", hits - reported_hits)
                self.runtime.recorder.add("cache_misses", misses - reported_misses)
                self._reported_cache_counts = [hits, misses]
            return self._reported_cache_counts

    def report(self) -> None:
        """Update the statistics, unless a call is in flight: it may be waiting for other ranks."""
        if self.lock.acquire(blocking=False):
            try:
                self.cache_counts()
            finally:
                self.lock.release()

    def before_barrier(self) -> None:
        """Finish the writes that ranks which map this one's shard must see, those to views too."""
        if self.gpu and self._shard_locks and not self.closed:
            self.synchronize()
            for stream in (self.gpu.current_stream(), self.gpu.torch_stream()):
                if stream:
                    stream.synchronize()

    def _add_column(self, name: str, row_type: RowType) -> None:
        self.check_open_on_all_ranks(f"add_state({name})")
        cache = self.cache if self.cache and self.cache.write_back else None
        self.columns[name] = place_column(self.ctx, row_type, self.sharding, cache)
        self._is_column_read_alone[name] = self.columns[name].is_read_alone

    def _local_rows(self, scratch: ScratchSpace, count: int, ids: int) -> DedupedIds:
        return DedupedIds(scratch, count, ids, self.length)

    def _finish_writing(self, call: StoreCall) -> None:
        columns = self.columns.values()
        if self.ctx.size > 1 or any(column.location != "cuda" for column in columns):
            call.scratch.wait()
        self._count_write()
        if call.is_collective and any(column.is_mapped for column in columns):
            call.barrier()

    def _release(self) -> None:
        self.cache_counts()
        self._shard_locks = None

    def _count_write(self) -> None:
        self._write_count += 1
        if self._shard_locks:
            self._shard_locks.write_counts[self.ctx.rank] = self._write_count

    def _first_cache(self) -> CachedRowSource | None:
        """Return the cache that a read of the rows meets first."""
        column = self.columns.get(ROWS)
        return (column.reader_cache or column.owner_cache) if column else None

    def _checked_ids(
        self, call: StoreCall, window: TensorWindow, given_ids: Any, check: bool
    ) -> InputArray:
        """Check the tensor and a caller's ids, and set the call's count."""
        self.check_open()
        ids = InputArray.of_ids(given_ids, self.gpu)
        if check:
            ids.check_below(call.scratch, len(window.rows))
        call.count = ids.size
        return ids

    def _invalidate_if_stale(self, call: StoreCall, column: ShardedColumn) -> None:
        """Empty the cache of other ranks' rows if any rank has written since it was filled."""
        if not column.reader_cache:
            return
        if self._shard_locks:
            version = int(self._shard_locks.write_counts.sum())
        else:
            version = call.total_write_count
        if version != column.reader_cache_version:
            column.reader_cache.invalidate(call.scratch)
            column.reader_cache_version = version
