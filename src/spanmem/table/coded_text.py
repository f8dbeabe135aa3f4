"""Text that a batch stores as codes into a dictionary, although its type is a plain string."""

import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FlatColumn
from spanmem.table.interop.importing import import_table
from spanmem.table.layout import physical_layout_of
from spanmem.table.record_batch import RecordBatch

MAX_ENTRY_BYTES = 256
"""Text with a longer entry is better left plain, since each row is budgeted as the longest."""


def code_type(entry_count: int) -> pa.DataType:
    """Return the type of the codes into a dictionary of so many entries."""
    if entry_count <= 1 << 8:
        return pa.uint8()
    return pa.uint16() if entry_count <= 1 << 16 else pa.uint32()


def from_codes(
    runtime: Runtime, type: pa.DataType, codes: FlatColumn, entries: pa.LargeBinaryArray
) -> RecordBatch:
    """Make a batch of one column of a string or binary ``type``.

    ``entries`` are distinct, not null, and sorted bytewise. The code under a null is 0.
    """
    is_fixed = pa.types.is_fixed_size_binary(type)
    if not len(entries):
        entries = pa.array([bytes(type.byte_width if is_fixed else 0)], pa.large_binary())
    (dictionary,) = import_table(runtime, pa.record_batch([entries], ["entries"])).batches
    text = dictionary.take(codes, missing=0).column(0).with_mask(codes.mask)
    return RecordBatch.from_column(runtime, text).with_layout(physical_layout_of([type]))
