"""A sub-tensor's part of a column, and how rows are read and written within it."""

from dataclasses import dataclass

from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import StridedRows, cast, consecutive_ids, move, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import update
from spanmem.store.kernels.update.structs import IndexedRows
from spanmem.store.sources.base import RowByteRange, RowEdit, RowSource
from spanmem.store.sources.local import MemoryRowSource


@dataclass(frozen=True)
class TensorWindow:
    """Some ``rows`` of a column, and in each the ``row_type`` that starts ``offset`` bytes in."""

    column: str
    rows: range
    row_type: RowType
    offset: int = 0

    @property
    def byte_range(self) -> RowByteRange:
        return RowByteRange(self.offset, self.row_type.nbytes)

    def narrowed(self, rows: slice, second_axis: slice | None = None) -> "TensorWindow":
        """Return the window of some slices of this one, which have no step."""
        kept_rows = self.rows[rows]
        row_type = self.row_type
        offset = self.offset
        if second_axis is not None:
            kept = range(row_type.shape[0])[second_axis]
            element = RowType(row_type.dtype, row_type.shape[1:])
            row_type = RowType(row_type.dtype, (len(kept), *element.shape))
            offset += kept.start * element.nbytes
        # An empty slice may stop before it starts.
        kept_rows = range(kept_rows.start, kept_rows.start + len(kept_rows))
        return TensorWindow(column=self.column, rows=kept_rows, row_type=row_type, offset=offset)

    def read(
        self,
        scratch: ScratchSpace,
        source: RowSource,
        count: int,
        ids: int,
        out: StridedRows,
        out_type: RowType,
    ) -> None:
        """Read this window's part of some rows into packed rows, casting if the type differs."""
        if out_type is self.row_type:
            source.read(scratch, count, ids, out, self.byte_range)
        elif (
            scratch.gpu and isinstance(source, MemoryRowSource) and not source.prefers_bucketed_ids
        ):
            rows = source.rows.shifted(self.offset)
            cast(scratch, count, rows, self.row_type, out.origin, out_type, source_ids=ids)
        else:
            uncast = scratch_rows(scratch, count, self.row_type.nbytes)
            source.read(scratch, count, ids, uncast, self.byte_range)
            cast(scratch, count, uncast, self.row_type, out.origin, out_type)

    def __str__(self) -> str:
        """Describe what the ranks of a collective call must agree on."""
        return f"{self.column}, {self.row_type.nbytes} bytes from byte {self.offset}"


@dataclass(frozen=True)
class RowWrite:
    """Some ``rows`` to put in a window, or to ``add`` to it. Of equal ids the last is put."""

    window: TensorWindow
    column_width: int
    """The bytes of a whole row of the window's column."""
    count: int
    rows: StridedRows
    row_type: RowType
    add: bool

    def apply(self, scratch: ScratchSpace, shard: RowSource, ids: int) -> None:
        count = self.count
        offset, width = self.window.byte_range
        deduped = DedupedIds(scratch, count, ids, keep_last=not self.add)
        if width == self.column_width and not self.add:
            shard.write(scratch, count, deduped.mask_duplicates(), self.rows)
            return

        # A source writes only whole rows, so anything else changes the rows that are there.
        edit = RowEdit(scratch, shard, deduped, self.column_width)
        target = IndexedRows(rows=edit.rows.rows.shifted(offset), ids=edit.rows.ids)
        if self.add:
            update(scratch, deduped, self.rows, self.row_type, target, self.window.row_type)
        else:
            items = deduped.mask_duplicates(consecutive_ids(scratch, 0, count))
            move(
                scratch,
                count,
                self.rows,
                target.rows,
                width,
                source_ids=items,
                target_ids=target.ids,
            )
        edit.write_back()
