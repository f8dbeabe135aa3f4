"""Rebuilds a table or a column that was pickled as its schema or field, and its record batches."""

import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table.column import Column
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


def rebuild(
    runtime: Runtime, described: pa.Schema | pa.Field, batches: list[RecordBatch]
) -> Table | Column:
    """Return a `Table` for a schema, or a `Column` for a field. ``runtime`` holds the buffers."""
    batches = [batch.with_runtime(runtime) for batch in batches]
    if isinstance(described, pa.Field):
        return Column(runtime, described, batches)
    return Table.from_record_batches(runtime, described, batches)
