"""Turns many short columns of one type into one long vector, and back.

Launching a kernel takes Python as long as the kernel takes for many thousands of rows. A batch of a
wide table has few rows, so its columns are stacked and share each launch.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import FlatColumn, kind_and_width
from spanmem.table.layout import (
    ArrowLayout,
    PhysicalLayout,
    arrow_layout_of,
    physical_layout_of,
    storage_of,
)
from spanmem.table.ops.pack import concat_columns
from spanmem.table.record_batch import RecordBatch, max_batch_rows

_FEWEST_COLUMNS = 8
"""Stacking fewer columns takes more launches than it saves."""
_MAX_VALUES = 1 << 20


def can_stack(type: pa.DataType) -> bool:
    """Say whether columns of this type can be stacked."""
    return arrow_layout_of(storage_of(type)) in (ArrowLayout.FIXED, ArrowLayout.BOOLEAN)


def stackable_runs(frame: RecordBatch, columns: int) -> Iterator[slice]:
    """Divide so many of a frame's columns into runs that are worth stacking, or else singly."""
    fitting = min(max_batch_rows(frame.runtime), _MAX_VALUES) // frame.rows if frame.rows else 0
    step = fitting if min(fitting, columns) >= _FEWEST_COLUMNS else 1
    return (slice(start, min(start + step, columns)) for start in range(0, columns, step))


def stack(frame: RecordBatch, columns: Sequence[int]) -> FlatColumn:
    """Return the values of these columns, one column after another. One column is not copied."""
    if len(columns) == 1:
        return frame.column(columns[0])
    batch = concat_columns(frame.runtime, frame.layout, frame.batch, columns)
    return RecordBatch(frame.runtime, frame.layout.of_column(columns[0]), batch).column(0)


def unstack(runtime: Runtime, values: FlatColumn, columns: int) -> RecordBatch:
    """View a vector as so many columns of equal length."""
    _, long = values.lowered()
    rows = values.rows // columns
    starts = np.outer(np.arange(columns) * rows, [1, kind_and_width(values.type)[1]])
    widths, homes = np.tile(long.widths, columns), np.tile(long.buffer_indices, columns)
    offsets = (long.byte_offsets + starts).ravel() * (widths > 0)
    batch = BatchData(np.array([rows]), widths, long.buffers, homes, offsets)
    return RecordBatch(runtime, _repeated_form(values.type, columns), batch)


@lru_cache(256)
def _repeated_form(type: pa.DataType, columns: int) -> PhysicalLayout:
    return physical_layout_of([type] * columns)
