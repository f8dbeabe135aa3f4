"""A part of a tensor's rows and columns, and reading or changing rows within it."""

from dataclasses import dataclass

from spanmem.store import rows
from spanmem.store.dtypes import Form
from spanmem.store.repeats import Repeats
from spanmem.store.rows import Rows
from spanmem.store.sources import Edit, InMemory, Source, Span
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


def read(
    step: Step, source: Source, count: int, ids: int, out: Rows, window: Window, form: Form
) -> None:
    """Into packed rows of a ``form``, which may be a cast."""
    if form is window.form:
        source.read(step, count, ids, out, window.span)
    elif step.gpu and isinstance(source, InMemory) and not source.far:
        picked = source.rows.shifted(window.offset), ids
        rows.cast(step, count, picked, out.origin, window.form, form)
    else:
        found = rows.scratch_rows(step, count, window.form.nbytes)
        source.read(step, count, ids, found, window.span)
        rows.cast(step, count, (found, 0), out.origin, window.form, form)


@dataclass(frozen=True)
class Change:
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
