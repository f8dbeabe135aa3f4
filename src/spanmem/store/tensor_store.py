"""The columns of a tensor, and the calls on them."""

from dataclasses import dataclass
from typing import Any

from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.store import rows
from spanmem.store.base import ROWS, Maker, Store
from spanmem.store.cache import Cached
from spanmem.store.cache.policy import Cache
from spanmem.store.call import Call
from spanmem.store.dtypes import INT64, Form
from spanmem.store.exchange import Route
from spanmem.store.operands import Operand, Result
from spanmem.store.placement import MAPPED, Placed, Wishes, place
from spanmem.store.repeats import Repeats
from spanmem.store.rows import Rows
from spanmem.store.sharing import Board
from spanmem.store.sources import Edit, Source, Span
from spanmem.store.step import Step
from spanmem.store.update import update


@dataclass(frozen=True)
class Window:
    """Part of a column: some ``rows``, and in each a ``form`` that starts ``offset`` bytes in."""

    column: str
    rows: range
    form: Form
    offset: int = 0

    @property
    def span(self) -> Span:
        return Span(self.offset, self.form.nbytes)

    def __str__(self) -> str:
        """What ranks must agree on."""
        return f"{self.column}, {self.form.nbytes} bytes from byte {self.offset}"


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
        self._writes, self._seen, self._counted = 0, 0, [0, 0]
        self.memory.stores.add(self)

    def stamp(self) -> int:
        return self._writes

    def is_read_alone(self, window: Window, check: bool) -> bool:
        """Where "auto" chose to map it, the ranks still share what a check finds."""
        named = self.wishes.layout in MAPPED or self.ctx.size == 1
        return self._alone[window.column] and (named or not check)

    def gather(self, window: Window, given: Any, check: bool, dtype: Any) -> Any:
        alone = self.is_read_alone(window, check)
        with Call(self, f"gather({window})", (given,), alone=alone) as call:
            with call.agreeing():
                ids, form = self._ids(call, window, given, check), window.form.cast(dtype)
                result = Result(ids, form, self.gpu)
            column = self.columns[window.column]
            self._drop_outdated(call, column)
            width = max(column.form.nbytes, form.nbytes)
            for step, start, count in call.rounds(width, traded=not column.alone):
                out, wanted = (
                    result.part(step, start, count),
                    ids.ids(step, start, count, window.rows),
                )
                _read(step, column.reader, count, wanted, out, window, form)
                result.deliver(step, start, out)
        return result.value

    def scatter(self, window: Window, given: Any, values: Any, check: bool, add: bool) -> None:
        name = f"{'scatter_add' if add else 'scatter'}({window})"
        with Call(self, name, (given, values), alone=self.is_read_alone(window, True)) as call:
            with call.agreeing():
                ids = self._ids(call, window, given, check)
                brought = Operand.of_rows(values, self.gpu, window.form, ids)
            column = self.columns[window.column]
            width = column.form.for_sums().nbytes
            for step, start, count in call.rounds(width, traded=call.together):
                wanted = ids.ids(step, start, count, window.rows)
                part, form = brought.part(step, start, count, window.form.nbytes), window.form
                if call.together:
                    route = Route(
                        self.ctx, step, Repeats(step, count, wanted, last=not add), self.owners
                    )
                    (part,) = route.send(route.summed(part, form) if add else route.leading(part))
                    count, wanted, form = route.count, route.ids, form.for_sums() if add else form
                change = _Change(window, column.form.nbytes, count, part, form, add)
                if call.together or self.ctx.size == 1:
                    change.apply(step, column.shard, wanted)
                else:
                    self._change_alone(step, column, change, wanted)
            self.finish_writing(call)

    def export(self, window: Window, wanted: range) -> Array:
        """A copy on the host of some of this rank's rows in a window."""
        with Call(self, "", alone=True) as call:
            with call.agreeing():
                self.check_open()
                call.count = len(wanted)
            column, result = self.columns[window.column], Result.on_host(len(wanted), window.form)
            for step, start, count in call.rounds(column.form.nbytes):
                ids = rows.numbered(step, window.rows.start + wanted.start + start, count)
                column.shard.read(
                    step, count, ids, out := result.part(step, start, count), window.span
                )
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
                _Change(window, column.form.nbytes, count, part, form, False).apply(
                    step, column.shard, ids
                )

    def fill(self, name: str, make: Maker, like: object = None) -> None:
        """Give this rank's rows new values, on the stream of ``like``. All ranks call this."""
        with Call(self, f"fill({name})", (like,)) as call:
            with call.agreeing():
                self.check_open()
                call.count = len(self.own_rows)
            column = self.columns[name]
            for step, start, count in call.rounds(column.form.for_sums().nbytes):
                ids = rows.numbered(step, self.own_rows.start + start, count)
                column.shard.write(step, count, ids, make(step, count, ids))
            self.finish_writing(call)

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

    def close(self) -> None:
        with self.lock:
            self.cache_counts()
            self._board = None
            super().close()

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
            if stamp != self._seen:
                column.copies.drop(call.step)
                self._seen = stamp

    def _change_alone(self, step: Step, column: Placed, change: "_Change", ids: int) -> None:
        """A shard at a time, under its lock, so that rows stay whole and no sum is lost."""
        assert self._board is not None
        for rank in (self.ctx.rank, *self.ctx._team.in_turn()):
            with step.inner() as part, self._board.holding(rank):
                within = rows.widen(part, change.count, ids, INT64, self.wishes.range_of(rank))
                change.apply(part, column.plain(rank), within)
                part.wait()


def _read(
    step: Step, source: Source, count: int, ids: int, out: Rows, window: Window, form: Form
) -> None:
    if form is window.form:
        source.read(step, count, ids, out, window.span)
    elif step.gpu and source.direct and not getattr(source, "far", False):
        picked = source.direct.shifted(window.offset), ids
        rows.cast(step, count, picked, out.origin, window.form, form)
    else:
        found = rows.scratch_rows(step, count, window.form.nbytes)
        source.read(step, count, ids, found, window.span)
        rows.cast(step, count, (found, 0), out.origin, window.form, form)


@dataclass(frozen=True)
class _Change:
    """``count`` rows of a ``form``, to put or add in a window of rows ``width`` bytes long."""

    window: Window
    width: int
    count: int
    rows: Rows
    form: Form
    add: bool

    def apply(self, step: Step, shard: Source, ids: int) -> None:
        count, (offset, width) = self.count, self.window.span
        repeats = Repeats(step, count, ids, last=not self.add)
        if width == self.width and not self.add:
            shard.write(step, count, repeats.distinct(), self.rows)
            return
        edit = Edit(step, shard, repeats, self.width)
        target = edit.rows[0].shifted(offset), edit.rows[1]
        if self.add:
            update(step, repeats, (self.rows, self.form), (target, self.window.form))
        else:
            leaders = repeats.distinct(rows.numbered(step, 0, count))
            rows.move(step, count, (self.rows, leaders), target, width)
        edit.finish()
