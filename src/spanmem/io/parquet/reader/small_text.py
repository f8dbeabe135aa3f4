"""Codes the text of a tiny table, so that a join which repeats its rows copies only codes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.runtime.runtime import Runtime
from spanmem.table import coded_text
from spanmem.table.interop.importing import import_table
from spanmem.table.record_batch import RecordBatch

MAX_ROWS = 256
"""The most rows of a tiny table. Its codes take one byte."""
_MAX_COLUMNS = 16
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def with_coded_text(runtime: Runtime, record: pa.RecordBatch) -> pa.RecordBatch | RecordBatch:
    """Import a few rows with their text coded, or return them as they are if none can be."""
    if record.num_columns > _MAX_COLUMNS or record.nbytes > runtime.batch_bytes // 16:
        return record
    arrays, dictionaries = record.columns, {}
    for position, array in enumerate(arrays):
        if array.type in _TEXT_TYPES and not array.null_count:
            texts = array.cast(pa.large_binary())
            entries = texts.unique().sort()
            if len(entries) and coded_text.can_be_budgeted(entries):
                found = pc.index_in(texts, value_set=entries)
                codes = np.frombuffer(found.buffers()[1], np.int32, len(found)).astype(np.uint8)
                buffers = [None, pa.py_buffer(codes)]  # `pyarrow.array` would import pandas.
                arrays[position] = pa.Array.from_buffers(pa.uint8(), len(codes), buffers)
                dictionaries[position] = entries
    if not dictionaries:
        return record
    with_codes = pa.RecordBatch.from_arrays(arrays, record.schema.names)
    batch, *others = import_table(runtime, with_codes).batches
    if others:
        return record
    types = record.schema.types
    return batch.with_columns(
        {
            position: coded_text.from_codes(runtime, types[position], batch.column(position), own)
            for position, own in dictionaries.items()
        }
    )
