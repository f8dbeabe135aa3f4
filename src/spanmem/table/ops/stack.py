"""Turns many short columns of one type into one long column, and back.

Launching a kernel takes Python as long as the kernel takes for many thousands of rows. A batch of a
wide table has few rows, so its columns are stacked and share each launch.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FlatColumn, width_of
from spanmem.table.layout import (
    ArrowLayout,
    PhysicalLayout,
    arrow_layout_of,
    physical_layout_of,
    storage_of,
)
from spanmem.table.ops.pack import concat_columns
from spanmem.table.record_batch import RecordBatch, max_batch_rows

_MIN_COLUMNS = 8
"""Stacking fewer columns takes more launches than it saves."""
_MAX_VALUES = 1 << 20


def can_stack(type: pa.DataType) -> bool:
    """Say whether columns of this type can be stacked."""
    return arrow_layout_of(storage_of(type)) in (ArrowLayout.FIXED, ArrowLayout.BOOLEAN)


def stackable_runs(batch: RecordBatch, columns: int) -> Iterator[slice]:
    """Divide so many of a batch's columns into runs that are worth stacking, or else singly."""
    max_values = min(max_batch_rows(batch.runtime), _MAX_VALUES)
    fitting = max_values // batch.rows if batch.rows else 0
    step = fitting if min(fitting, columns) >= _MIN_COLUMNS else 1
    return (slice(start, min(start + step, columns)) for start in range(0, columns, step))


def stack(batch: RecordBatch, columns: Sequence[int]) -> FlatColumn:
    """Return the values of these columns, one column after another. One column is not copied."""
    if len(columns) == 1:
        return batch.column(columns[0])
    return concat_columns(batch, columns).column(0)


def unstack(runtime: Runtime, values: FlatColumn, columns: int) -> RecordBatch:
    """View one long column as so many columns of equal length."""
    stacked = RecordBatch.from_column(runtime, values)
    rows = values.rows // columns
    first_rows = np.arange(columns) * rows
    mask_and_data_starts = np.outer(first_rows, [1, width_of(values.type)])
    widths = np.tile(stacked.widths, columns)
    return RecordBatch(
        runtime=runtime,
        layout=_repeated_layout(values.type, columns),
        counts=np.array([rows]),
        widths=widths,
        buffers=stacked.buffers,
        buffer_indices=np.tile(stacked.buffer_indices, columns),
        byte_offsets=(stacked.byte_offsets + mask_and_data_starts).ravel() * (widths > 0),
    )


@lru_cache(256)
def _repeated_layout(type: pa.DataType, columns: int) -> PhysicalLayout:
    return physical_layout_of([type] * columns)
