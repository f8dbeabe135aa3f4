"""The public `Table`: an immutable list of record batches with a schema."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

import pyarrow as pa

from spanmem.memory.owner import MemoryOwner
from spanmem.runtime import buffer_access
from spanmem.runtime.current import current_runtime
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.column import Column
from spanmem.table.functions.columns import aligned
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.interop import c_data, index_column, pandas_index
from spanmem.table.interop.importing import ImportedTable, import_table
from spanmem.table.interop.to_arrow import arrow_batches, export_batch
from spanmem.table.layout import PhysicalLayout, physical_layout_of
from spanmem.table.record_batch import RecordBatch
from spanmem.table.schemas import find_column


class _HasRuntime(Protocol):
    """Stands for a `Context`, which lies in a higher layer."""

    @property
    def runtime(self) -> Runtime: ...


class Table(MemoryOwner):
    """Arrow columns on the rank's device. Make one with `from_arrow`.

    A table may be larger than the budgets: the parts that are not in use spill. Its memory is freed
    by `close`, or when it is collected.
    """

    runtime: Runtime
    """Internal: the runtime that holds the table's buffers."""
    layout: PhysicalLayout
    """Internal: how the schema's columns are stored, in a batch that has no coded text."""
    _schema: pa.Schema
    _stored: list[RecordBatch] | None
    _for_expressions: bool

    def __init__(self) -> None:
        raise TypeError("make a table with Table.from_arrow(data)")

    @classmethod
    def from_arrow(cls, data: Any, ctx: _HasRuntime | None = None) -> Self:
        """Make a table of another library's, or of a dict of columns.

        ``data`` may come from pyarrow, pandas, Polars, DuckDB, cuDF or any other exporter of Arrow
        capsules. A dict may hold `Column`s, or NumPy, CuPy or torch arrays.

        Values that already lie on the rank's device are not copied, so do not write to them while
        the table lives. They count against the budget. A pandas index becomes a column, unless it
        is the default one.
        """
        runtime = ctx.runtime if ctx else current_runtime()
        imported = import_any(runtime, data)
        batches = list(imported.batches)
        imported = replace(imported, batches=iter(batches))
        index = index_column.true_index(imported, batches)
        if index and not pandas_index.is_default([index]):
            imported = index_column.with_index(runtime, imported, index)
        return cls.from_record_batches(
            runtime, imported.schema, imported.batches, layout=imported.layout
        )

    @classmethod
    def from_record_batches(
        cls,
        runtime: Runtime,
        schema: pa.Schema,
        batches: Iterable[RecordBatch],
        *,
        layout: PhysicalLayout | None = None,
        for_expressions: bool = False,
    ) -> Self:
        """Internal: wrap batches whose types are stored as the schema's are, with no copy.

        Giving the schema's ``layout`` saves looking it up. ``for_expressions`` is for the tables
        that a `Dataset` passes to a user's function: their columns have no truth value, and their
        ``values`` are copies.
        """
        table = super().__new__(cls)  # since __init__ refuses users
        table.runtime = runtime
        table.layout = layout or physical_layout_of(schema.types)
        table._schema = schema
        table._stored = [batch.with_layout(table.layout) for batch in batches]
        table._for_expressions = for_expressions
        return table

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def column_names(self) -> list[str]:
        return list(self._schema.names)

    @property
    def num_rows(self) -> int:
        return sum(batch.rows for batch in self.record_batches())

    @property
    def nbytes(self) -> int:
        """The size of the columns as spanmem stores them, without their dictionaries."""
        return sum(batch.stored_bytes for batch in self.record_batches())

    @property
    def device(self) -> str:
        return "cuda" if self.runtime.gpu else "cpu"

    @property
    def is_closed(self) -> bool:
        """Internal: whether `close` has been called."""
        return self._stored is None

    def __len__(self) -> int:
        return self.num_rows

    def __sizeof__(self) -> int:
        """Count the columns too, wherever they lie. Dask places tasks by this."""
        return object.__sizeof__(self) + (self.nbytes if self._stored else 0)

    def __getitem__(self, name: str) -> Column:
        index = find_column(self._schema, name)
        batches = [batch.select([index]) for batch in self.record_batches()]
        return Column(self.runtime, self._schema[index], batches, self._for_expressions)

    def __repr__(self) -> str:
        rows = "closed" if self.is_closed else f"{self.num_rows:,} rows on {self.device}"
        columns = ", ".join(f"{field.name}: {field.type}" for field in self._schema)
        return f"<spanmem.Table, {rows}: {columns}>"

    def to_arrow(self) -> pa.Table:
        """Return the rows in host memory, with their types and metadata, for the caller to keep."""
        return pa.Table.from_batches(list(self.arrow_batches()), self._schema)

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Export host batches, each fetched when the reader asks for it."""
        reader = pa.RecordBatchReader.from_batches(self._schema, self.arrow_batches())
        return reader.__arrow_c_stream__(requested_schema)

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **options: object
    ) -> tuple[object, object]:
        """Export all rows as one array on the rank's device.

        It is held there until the receiver releases it.
        """
        unknown = [name for name, value in options.items() if value is not None]
        if unknown:
            raise TypeError(f"unknown export options: {', '.join(unknown)}")
        runtime, gpu = self.runtime, self.runtime.gpu
        batch = self.as_one_batch().decoded()
        with Work(runtime) as work, work.arrays_in_budget():
            export = export_batch(batch, partial(buffer_access.borrow_view, runtime), gpu)
            ready = gpu and gpu.record(work.stream)
        capsule = c_data.to_capsule(export, gpu.ordinal if gpu else None, ready)
        return self.__arrow_c_schema__(), capsule

    def close(self) -> None:
        """Free the memory. Columns and views that were taken from the table stay valid."""
        self._stored = None
        self.runtime.memory.collect()

    def record_batches(self) -> list[RecordBatch]:
        """Internal: return a new list of the table's batches, which may be empty."""
        if self._stored is None:
            raise ValueError("this table is closed")
        return list(self._stored)

    def as_one_batch(self) -> RecordBatch:
        """Internal: return all rows as one batch, which is a copy if they lie in several."""
        batches = self.record_batches() or [RecordBatch.empty(self.runtime, self.layout.types)]
        return concatenate_ordered(batches)

    def arrow_batches(self, lending: bool = True) -> Iterator[pa.RecordBatch]:
        """Internal: yield the rows as pyarrow's batches, each made when it is asked for."""
        return arrow_batches(self.record_batches(), self._schema, lending=lending)

    def in_runtime(self, runtime: Runtime) -> Self:
        """Internal: return this table, or a copy if another runtime holds it.

        Two runtimes must never spill the same buffer.
        """
        if self.runtime is runtime:
            return self
        imported = import_any(runtime, self)
        return self.from_record_batches(
            runtime, imported.schema, imported.batches, layout=imported.layout
        )


def import_any(runtime: Runtime, data: Any) -> ImportedTable:
    """Import what `import_table` accepts, one of spanmem's tables, or a dict of their columns.

    The last two need no work if the same runtime holds them.
    A named pandas index becomes a column.
    """
    if isinstance(data, Mapping) and any(isinstance(value, Column) for value in data.values()):
        return _import_columns(runtime, data)
    if not isinstance(data, Table):
        return index_column.with_named_index(runtime, import_table(runtime, data), data)
    if data.runtime is runtime:
        return ImportedTable(data.schema, data.layout, iter(data.record_batches()))
    reader = pa.RecordBatchReader.from_batches(data.schema, data.arrow_batches())
    return import_table(runtime, reader)


def column_of(runtime: Runtime, name: str, values: Any) -> Column:
    """Make a column of whatever a dict for `Table.from_arrow` could hold."""
    if isinstance(values, Column):
        return values.in_runtime(runtime)
    imported = import_table(runtime, {name: values})
    return Column(runtime, imported.schema[0], list(imported.batches))


def _import_columns(runtime: Runtime, data: Mapping[str, Any]) -> ImportedTable:
    columns = {name: column_of(runtime, name, values) for name, values in data.items()}
    schema = pa.schema([column.field.with_name(name) for name, column in columns.items()])
    batches = [
        RecordBatch.from_columns(runtime, parts[0].rows, parts)
        for parts in aligned([column.operand_batches() for column in columns.values()])
        if parts[0].rows
    ]
    return ImportedTable(schema, physical_layout_of(schema.types), iter(batches))
