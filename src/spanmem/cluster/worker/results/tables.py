"""Tables and columns as results. Their buffers spill already, and are never held here."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from spanmem.cluster.worker.results.array_layout import loaded_class
from spanmem.memory.buffer import Buffer
from spanmem.runtime.current import current_runtime
from spanmem.runtime.runtime import Runtime

if TYPE_CHECKING:  # these import Numba and pyarrow, which a worker may never need
    from spanmem.table.batch_data import BatchData


def is_table(value: Any, runtime: Runtime) -> bool:
    """Whether it is an open table or a column of this manager."""
    if isinstance(value, loaded_class("spanmem.table.table", "Table")):
        return value._runtime is runtime and value._stored is not None
    return isinstance(value, loaded_class("spanmem.table.column", "Column")) and (
        value._runtime is runtime
    )


def buffers_of(table: Any) -> Iterator[Buffer]:
    batches = list(table._batches)
    for batch in batches:
        yield from batch.buffers
        batches += batch.dictionaries


def reduce(table: Any) -> tuple[Any, ...]:
    """For a pickler that knows what to do with a `Buffer`."""
    return _rebuilt, (table._field if hasattr(table, "_field") else table.schema, table._batches)


def _rebuilt(described: Any, batches: "list[BatchData]") -> object:
    from spanmem.table.serialization import rebuild

    return rebuild(current_runtime(), described, batches)
