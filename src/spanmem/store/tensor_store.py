"""The columns of a tensor, and the calls on them."""

from typing import Any

from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.store import rows
from spanmem.store.base import ROWS, Maker, Store
from spanmem.store.board import Board
from spanmem.store.cache import Cached
from spanmem.store.cache.policy import Cache
from spanmem.store.call import Call
from spanmem.store.dtypes import INT64, Form
from spanmem.store.exchange import Route
from spanmem.store.operands import Operand, Result
from spanmem.store.placement import MAPPED, Placed, Wishes, place
from spanmem.store.repeats import Repeats
from spanmem.store.rows import Rows
from spanmem.store.step import Step
from spanmem.store.window import Change, Window, read


class TensorStore(Store):
    columns: dict[str, Placed]

    def __init__(self, ctx: Context, form: Form, wishes: Wishes, cache: Cache | None) -> None:
        super().__init__(ctx, "DistTensor")
        self.wishes, self.cache = wishes, cache
        self.owners, self.length = wishes.owners(), wishes.bounds[-1]
        self.own_rows = wishes.range_of(ctx.rank)
        self.columns = {ROWS: place(ctx, form, wishes, cache)}
        self._alone = {ROWS: self.columns[ROWS].alone}
        self._board = Board(ctx) if len(set(wishes.hosts)) == 1 < ctx.size else None
        self._writes, self._counted = 0, [0, 0]
        self.memory.stores.add(self)

    def stamp(self) -> int:
        return self._writes

    def is_read_alone(self, window: Window, check: bool) -> bool:
        """Where "auto" chose to map it, the ranks still share what a check finds."""
        named = self.wishes.layout in MAPPED or self.ctx.size == 1
        return self._alone[window.column] and (named or not check)

    def gather(self, window: Window, given: Any, check: bool, dtype: Any) -> Any:
        alone, plain = self.is_read_alone(window, check), not self.cache
        with Call(self, f"gather({window})", (given,), alone=alone, only_reads=plain) as call:
            with call.agreeing():
                ids, form = self._ids(call, window, given, check), window.form.cast(dtype)
                result = Result(ids, form, self.gpu)
            column = self.columns[window.column]
            self._drop_outdated(call, column)
            width = max(column.form.nbytes, form.nbytes)
            for step, start, count in call.rounds(width, traded=not column.alone):
                wanted = ids.ids(step, start, count, window.rows)
                out = result.part(step, start, count)
                read(step, column.reader, count, wanted, out, window, form)
                result.deliver(step, start, out)
        return result.value

    def scatter(self, window: Window, given: Any, values: Any, check: bool, add: bool) -> None:
        name = f"{'scatter_add' if add else 'scatter'}({window})"
        with Call(self, name, (given, values), alone=self.is_read_alone(window, True)) as call:
            with call.agreeing():
                ids = self._ids(call, window, given, check)
                brought = Operand.of_rows(values, self.gpu, window.form, ids)
                column = self.columns[window.column]
                ids, brought = (each.apart_from(column.region, self.gpu) for each in (ids, brought))
            width = column.form.for_sums().nbytes
            for step, start, count in call.rounds(width, traded=call.together):
                wanted = ids.ids(step, start, count, window.rows)
                part, form = brought.part(step, start, count, window.form.nbytes), window.form
                if call.together:
                    repeats = Repeats(step, count, wanted, last=not add)
                    route = Route(self.ctx, step, repeats, self.owners)
                    (part,) = route.send(route.summed(part, form) if add else route.leading(part))
                    count, wanted, form = route.count, route.ids, form.for_sums() if add else form
                change = Change(window, column.form.nbytes, count, part, form, add)
                if call.together or self.ctx.size == 1:
                    change.apply(step, column.shard, wanted)
                else:
                    self._change_alone(step, column, change, wanted)
            self.finish_writing(call)

    def check_ids(self, given: Any) -> None:
        with Call(self, "", (given,), alone=True, only_reads=True) as call:
            Operand.of_ids(given, self.gpu).check_below(call.step, self.length)

    def export(self, window: Window, wanted: range) -> Array:
        """A copy on the host of some of this rank's rows in a window."""
        with Call(self, "", alone=True, only_reads=not self.cache) as call:
            with call.agreeing():
                self.check_open()
                call.count = len(wanted)
            column, result = self.columns[window.column], Result.on_host(len(wanted), window.form)
            for step, start, count in call.rounds(column.form.nbytes):
                ids = rows.numbered(step, window.rows.start + wanted.start + start, count)
                out = result.part(step, start, count)
                column.shard.read(step, count, ids, out, window.span)
                result.deliver(step, start, out)
        return result.value

    def absorb(self, window: Window, first: int, values: Array) -> None:
        """The reverse of `export`. Other ranks see the rows after `settle`."""
        with Call(self, "", alone=True) as call:
            with call.agreeing():
                self.check_open()
                brought, call.count = Operand(values, self.gpu, "rows"), len(values)
            column, form = self.columns[window.column], window.form
            for step, start, count in call.rounds(column.form.nbytes):
                part = brought.part(step, start, count, form.nbytes)
                ids = rows.numbered(step, window.rows.start + first + start, count)
                change = Change(window, column.form.nbytes, count, part, form, add=False)
                change.apply(step, column.shard, ids)

    def fill(self, name: str, make: Maker, like: object = None) -> None:
        """Give this rank's rows new values, on the stream of ``like``. All ranks call this."""
        with Call(self, f"fill({name})", (like,)) as call:
            with call.agreeing():
                self.check_open()
                call.count = len(self.own_rows)
            column = self.columns[name]
            with call.attempting():
                for step, start, count in call.rounds(column.form.for_sums().nbytes):
                    ids = rows.numbered(step, self.own_rows.start + start, count)
                    column.shard.write(step, count, ids, make(step, count, ids))
            self.finish_writing(call)
            call.compare()

    def finish_writing(self, call: Call) -> None:
        if self.ctx.size > 1 or any(c.location != "cuda" for c in self.columns.values()):
            call.step.wait()
        self.wrote()
        if call.together and any(column.mapped for column in self.columns.values()):
            call.meet()

    def wrote(self) -> None:
        self._writes += 1
        if self._board:
            self._board.writes[self.ctx.rank] = self._writes

    def settle(self, *, alone: bool, drop: bool) -> None:
        """Bring this rank's shards up to date. With ``drop``, they may then be changed directly."""
        with Call(self, "flush()", alone=alone) as call:
            with call.agreeing():
                self.check_open()
            for column in self.columns.values():
                if column.own_cache:
                    column.own_cache.flush(call.step, call.most_rows(column.form.nbytes))
                    if drop:
                        column.own_cache.drop(call.step)
            if drop:
                self.wrote()
            call.meet()

    def locate(self, step: Step, count: int, ids: int) -> Repeats:
        return Repeats(step, count, ids, self.length)

    def add_state(self, name: str, form: Form) -> None:
        with Call(self, f"add_state({name})") as call, call.agreeing():
            self.check_open()
        cache = self.cache if self.cache and self.cache.write_back else None
        self.columns[name] = place(self.ctx, form, self.wishes, cache)
        self._alone[name] = self.columns[name].alone

    def zero_state(self, name: str) -> None:
        width = self.columns[name].form.nbytes
        self.fill(name, lambda step, n, _: Rows(step.take_zeros(n * width), width, 0, n))

    def cache_counts(self) -> list[int]:
        """The hits and misses of the cache of its rows that a read meets first."""
        with self.lock:
            if cache := self._counting_cache():
                with Call(self, "", alone=True) as call:
                    counts = cache.counts(call.step)
                self.memory.recorder.add("cache_hits", counts[0] - self._counted[0])
                self.memory.recorder.add("cache_misses", counts[1] - self._counted[1])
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

    def _counting_cache(self) -> Cached | None:
        column = self.columns.get(ROWS)
        return (column.copies or column.own_cache) if column else None

    def _ids(self, call: Call, window: Window, given: Any, check: bool) -> Operand:
        self.check_open()
        ids = Operand.of_ids(given, self.gpu)
        if check:
            ids.check_below(call.step, len(window.rows))
        call.count = ids.size
        return ids

    def _drop_outdated(self, call: Call, column: Placed) -> None:
        if column.copies:
            stamp = int(self._board.writes.sum()) if self._board else call.stamp
            if stamp != column.copies_stamp:
                column.copies.drop(call.step)
                column.copies_stamp = stamp

    def _change_alone(self, step: Step, column: Placed, change: Change, ids: int) -> None:
        """A shard at a time, under its lock, so that rows stay whole and no sum is lost."""
        assert self._board is not None
        for rank in (self.ctx.rank, *self.ctx._team.in_turn()):
            with step.inner() as part, self._board.holding(rank):
                within = rows.widen(part, change.count, ids, INT64, self.wishes.range_of(rank))
                change.apply(part, column.plain(rank), within)
                part.wait()
