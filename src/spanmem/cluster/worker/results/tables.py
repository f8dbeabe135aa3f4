"""Finds and pickles the tables and columns in a result.

Their buffers can spill already, so a result never pins them. Nothing here imports `spanmem.table`
ahead of need, since that loads Numba and pyarrow, which a worker may never use.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from spanmem.comm.pickling import Reduced
from spanmem.device.arrays import loaded_class
from spanmem.memory.buffer import Buffer
from spanmem.runtime.current import current_runtime
from spanmem.runtime.runtime import Runtime

if TYPE_CHECKING:
    from spanmem.table.record_batch import RecordBatch


def is_table(value: Any, runtime: Runtime) -> bool:
    """Return whether a value is an open table, or a column, whose buffers this runtime manages."""
    if isinstance(value, loaded_class("spanmem.table.table", "Table")):
        return value.runtime is runtime and not value.is_closed
    return _is_column(value) and value.runtime is runtime


def buffers_of(table: Any) -> Iterator[Buffer]:
    """Yield the buffers of a table or a column, and those of its dictionaries."""
    batches = table.record_batches()
    for batch in batches:  # the list grows as it is walked
        yield from batch.buffers
        batches += batch.dictionaries


def reduce(table: Any) -> Reduced:
    """Say how to pickle a table or a column, to a pickler that sets each `Buffer` aside."""
    schema_or_field = table.field if _is_column(table) else table.schema
    return _rebuild, (schema_or_field, table.record_batches())


def _is_column(value: object) -> bool:
    return isinstance(value, loaded_class("spanmem.table.column", "Column"))


def _rebuild(schema_or_field: Any, batches: "list[RecordBatch]") -> object:
    from spanmem.table.serialization import rebuild

    return rebuild(current_runtime(), schema_or_field, batches)
