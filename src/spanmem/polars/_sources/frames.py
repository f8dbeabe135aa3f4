"""Polars' frames in memory, on their way into a plan and out of it."""

from dataclasses import dataclass, replace

import polars as pl
import pyarrow as pa

from spanmem.collectives.row_ranges import even_share
from spanmem.context import Context
from spanmem.polars import dtypes
from spanmem.polars._sources.files import PLACEHOLDER
from spanmem.query.dataset import rows_held_by
from spanmem.query.from_memory import from_arrow
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.physical.scans.memory import MemoryScan


@dataclass(frozen=True, eq=False)
class FrameRows:
    """The `RowsHandle` of a frame: the whole one, on every rank, or else this rank's share."""

    frame: pl.DataFrame
    schema: pa.Schema
    is_whole: bool = True

    def share(self, rank: int, size: int) -> "FrameRows":
        rows = even_share(self.frame.height, rank, size)
        return replace(self, frame=self.frame.slice(rows.start, len(rows)), is_whole=False)

    def open(self, ctx: Context) -> MemoryScan:
        """Copy the rows into the budget, a slice at a time, since Arrow's form may be a copy."""
        frame = self.frame
        row_bytes = max(frame.estimated_size() / max(frame.height, 1), 1)
        slices = frame.iter_slices(max(int(ctx.runtime.batch_bytes / 2 / row_bytes), 1))
        batches = (batch for each in slices for batch in to_arrow(each, self.schema).to_batches())
        reader = pa.RecordBatchReader.from_batches(self.schema, batches)
        held = rows_held_by(from_arrow(reader, ctx, replicated=self.is_whole).plan)
        assert held is not None
        return held


def frame_plan(frame: pl.DataFrame) -> LogicalPlan:
    """Return the plan of a frame's rows."""
    if frame.width:
        return nodes.InMemory(FrameRows(frame, dtypes.to_arrow_schema(frame.schema)))
    placeholders = pl.Series(PLACEHOLDER, dtype=pl.Boolean).clear(frame.height)
    return nodes.select(frame_plan(placeholders.to_frame()), [])


def to_arrow(frame: pl.DataFrame, schema: pa.Schema) -> pa.Table:
    """Convert a frame, without the metadata in which Polars notes its dtypes."""
    return pa.Table.from_arrays(frame.to_arrow().columns, schema=schema)


def to_frame(table: pa.Table, schema: pl.Schema) -> pl.DataFrame:
    """Convert a result, and give it the dtypes that Arrow's types cannot tell apart."""
    if not schema:
        return pl.DataFrame(height=table.num_rows)
    columns = {}
    for (name, dtype), values in zip(schema.items(), table.columns, strict=True):
        column = pl.Series(values)
        columns[name] = column if column.dtype == dtype else column.cast(dtype)
    return pl.DataFrame(columns)
