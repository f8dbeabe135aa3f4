"""A part of a tensor's rows and columns, and reading or changing rows within it."""

from dataclasses import dataclass

from spanmem.store.kernels import rows
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import update
from spanmem.store.sources.local import MemoryRowSource, RowByteRange, RowEdit, RowSource


@dataclass(frozen=True)
class TensorWindow:
    """Part of a column: some ``rows``, and in each a ``form`` that starts ``offset`` bytes in."""

    column: str
    rows: range
    form: RowType
    offset: int = 0

    @property
    def span(self) -> RowByteRange:
        return RowByteRange(self.offset, self.form.nbytes)

    def __str__(self) -> str:
        """What ranks must agree on."""
        return f"{self.column}, {self.form.nbytes} bytes from byte {self.offset}"


def read(
    step: ScratchSpace,
    source: RowSource,
    count: int,
    ids: int,
    out: StridedRows,
    window: TensorWindow,
    form: RowType,
) -> None:
    """Into packed rows of a ``form``, which may be a cast."""
    if form is window.form:
        source.read(step, count, ids, out, window.span)
    elif step.gpu and isinstance(source, MemoryRowSource) and not source.far:
        picked = source.rows.shifted(window.offset), ids
        rows.cast(step, count, picked, out.origin, window.form, form)
    else:
        found = rows.scratch_rows(step, count, window.form.nbytes)
        source.read(step, count, ids, found, window.span)
        rows.cast(step, count, (found, 0), out.origin, window.form, form)


@dataclass(frozen=True)
class RowWrite:
    """``count`` rows of a ``form``, to put or add in a window of rows ``width`` bytes long."""

    window: TensorWindow
    width: int
    count: int
    rows: StridedRows
    form: RowType
    add: bool

    def apply(self, step: ScratchSpace, shard: RowSource, ids: int) -> None:
        count, (offset, width) = self.count, self.window.span
        repeats = DedupedIds(step, count, ids, last=not self.add)
        if width == self.width and not self.add:
            shard.write(step, count, repeats.distinct(), self.rows)
            return
        edit = RowEdit(step, shard, repeats, self.width)
        target = edit.rows[0].shifted(offset), edit.rows[1]
        if self.add:
            update(step, repeats, (self.rows, self.form), (target, self.window.form))
        else:
            leaders = repeats.distinct(rows.consecutive_ids(step, 0, count))
            rows.move(step, count, (self.rows, leaders), target, width)
        edit.finish()
