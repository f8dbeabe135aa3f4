"""Tables and columns as results. Their buffers spill already, and are never held here."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.process import current_manager
from spanmem.worker.layout import loaded_class

if TYPE_CHECKING:  # these import Numba and pyarrow, which a worker may never need
    from spanmem.table.batch import Batch


def is_table(value: Any, memory: Manager) -> bool:
    """Whether it is an open table or a column of this manager."""
    if isinstance(value, loaded_class("spanmem.table.table", "Table")):
        return value._memory is memory and value._stored is not None
    return isinstance(value, loaded_class("spanmem.table.column", "Column")) and (
        value._memory is memory
    )


def buffers_of(table: Any) -> Iterator[Buffer]:
    batches = list(table._batches)
    for batch in batches:
        yield from batch.buffers
        batches += batch.dictionaries


def reduce(table: Any) -> tuple[Any, ...]:
    """For a pickler that knows what to do with a `Buffer`."""
    return _rebuilt, (table._field if hasattr(table, "_field") else table.schema, table._batches)


def _rebuilt(described: Any, batches: "list[Batch]") -> object:
    from spanmem.table.rebuilding import rebuilt

    return rebuilt(current_manager(), described, batches)
