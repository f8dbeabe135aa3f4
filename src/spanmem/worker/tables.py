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
    if hasattr(table, "_field"):
        return _column, (table._field, table._batches)
    return _table, (table.schema, table._batches)


def _table(schema: Any, batches: "list[Batch]") -> object:
    from spanmem.table.form import Form
    from spanmem.table.table import Table

    return Table._of(current_manager(), schema, Form(schema.types), map(_interned, batches))


def _column(field: Any, batches: "list[Batch]") -> object:
    from spanmem.table.column import Column

    return Column(current_manager(), field, list(map(_interned, batches)))


def _interned(batch: "Batch") -> "Batch":
    from spanmem.table.batch import with_shared_dictionaries

    return with_shared_dictionaries(current_manager(), batch)
