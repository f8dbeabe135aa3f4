"""An immutable table under the memory budget."""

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
from spanmem.table.batch_data import BatchData
from spanmem.table.column import Column
from spanmem.table.functions.columns import aligned, records
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.interop import c_data, index_column, pandas_index
from spanmem.table.interop.importing import ImportedTable, import_table
from spanmem.table.interop.to_arrow import export_batch
from spanmem.table.layout import PhysicalLayout, physical_layout_of
from spanmem.table.record_batch import RecordBatch
from spanmem.table.schemas import find_column


class _HasRuntime(Protocol):
    """A `Context`, which lies in a higher layer."""

    @property
    def runtime(self) -> Runtime: ...


class Table(MemoryOwner):
    """Arrow columns on the rank's device. Make one with `from_arrow`.

    A table may be larger than the budgets: the parts that are not in use spill. Its memory is freed
    by `close`, or when it is collected.
    """

    _runtime: Runtime
    _schema: pa.Schema
    layout: PhysicalLayout
    _stored: list[BatchData] | None
    _for_expressions = False

    def __init__(self) -> None:
        raise TypeError("make a table with Table.from_arrow(data)")

    @classmethod
    def _of(
        cls, runtime: Runtime, schema: pa.Schema, form: PhysicalLayout, batches: Iterable[BatchData]
    ) -> Self:
        table = cls.__new__(cls)
        table._runtime, table._schema, table.layout = runtime, schema, form
        table._stored = list(batches)
        return table

    @classmethod
    def from_arrow(cls, data: Any, ctx: _HasRuntime | None = None) -> Self:
        """From pyarrow, pandas, Polars, DuckDB, cuDF, any other exporter of Arrow capsules, or a
        dict of `Column`s or of NumPy, CuPy or torch arrays.

        Values that already lie on the rank's device are not copied, so do not write to them while
        the table lives. They count against the budget. A pandas index becomes a column, unless it
        is the default one.
        """
        runtime = ctx.runtime if ctx else current_runtime()
        intake = import_any(runtime, data)
        batches = list(intake.batches)
        intake = replace(intake, batches=iter(batches))
        index = index_column.true_index(intake, batches)
        if index and not pandas_index.is_default([index]):
            intake = index_column.with_index(runtime, intake, index)
        return cls._of(runtime, intake.schema, intake.layout, intake.batches)

    @property
    def _batches(self) -> list[BatchData]:
        if self._stored is None:
            raise ValueError("this table is closed")
        return self._stored

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @property
    def column_names(self) -> list[str]:
        return list(self._schema.names)

    @property
    def num_rows(self) -> int:
        return sum(batch.rows for batch in self._batches)

    @property
    def nbytes(self) -> int:
        """Of the columns as spanmem stores them, without their dictionaries."""
        return sum(int(self.layout.sizes(b.counts, b.widths).sum()) for b in self._batches)

    @property
    def device(self) -> str:
        return "cuda" if self._runtime.gpu else "cpu"

    def __len__(self) -> int:
        return self.num_rows

    def __sizeof__(self) -> int:
        """With its columns, wherever they lie. Dask places tasks by this."""
        return object.__sizeof__(self) + (self.nbytes if self._stored else 0)

    def __getitem__(self, name: str) -> Column:
        index = find_column(self._schema, name)
        batches = [batch.column(self.layout, index) for batch in self._batches]
        return Column(self._runtime, self._schema[index], batches, self._for_expressions)

    def __repr__(self) -> str:
        rows = "closed" if self._stored is None else f"{self.num_rows:,} rows on {self.device}"
        columns = ", ".join(f"{field.name}: {field.type}" for field in self._schema)
        return f"<spanmem.Table, {rows}: {columns}>"

    def to_arrow(self) -> pa.Table:
        """The rows in host memory, with their types and metadata. The result is the caller's."""
        return pa.Table.from_batches(list(self._records()), self._schema)

    def _records(self, lending: bool = True) -> Iterator[pa.RecordBatch]:
        fetch = partial(buffer_access.to_host_array, self._runtime, lending=lending)
        return records(self._runtime, self.layout, self._schema, self._batches, fetch)

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Host batches, each fetched when the reader asks for it."""
        reader = pa.RecordBatchReader.from_batches(self._schema, self._records())
        return reader.__arrow_c_stream__(requested_schema)

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **options: object
    ) -> tuple[object, object]:
        """All rows as one array on the rank's device, held there until the receiver releases it."""
        if unknown := [name for name, value in options.items() if value is not None]:
            raise TypeError(f"unknown export options: {', '.join(unknown)}")
        runtime, gpu = self._runtime, self._runtime.gpu
        batch = self._as_one_batch()
        with Work(runtime) as work, work.arrays_in_budget():
            export = export_batch(
                self.layout, batch, partial(buffer_access.borrow_view, runtime), gpu
            )
            ready = gpu and gpu.record(work.stream)
        capsule = c_data.to_capsule(export, gpu.ordinal if gpu else None, ready)
        return self.__arrow_c_schema__(), capsule

    def _as_one_batch(self) -> BatchData:
        frames = self.record_batches() or [RecordBatch.empty(self._runtime, self.layout.types)]
        return concatenate_ordered(frames).batch

    def _under(self, runtime: Runtime) -> Self:
        """As `Column._under`."""
        if self._runtime is runtime:
            return self
        intake = import_any(runtime, self)
        return self._of(runtime, intake.schema, intake.layout, intake.batches)

    def record_batches(self) -> list[RecordBatch]:
        return [RecordBatch(self._runtime, self.layout, batch) for batch in self._batches]

    def close(self) -> None:
        """Free the memory. Columns and views that were taken from the table stay valid."""
        self._stored = None
        self._runtime.memory.collect()


def import_any(runtime: Runtime, data: Any) -> ImportedTable:
    """`import_table`, which needs no work for a table of the same manager."""
    if isinstance(data, Mapping) and any(isinstance(c, Column) for c in data.values()):
        return _of_columns(runtime, data)
    if not isinstance(data, Table):
        return index_column.with_named_index(runtime, import_table(runtime, data), data)
    if data._runtime is runtime:
        return ImportedTable(data._schema, data.layout, iter(data._batches))
    return import_table(runtime, pa.RecordBatchReader.from_batches(data._schema, data._records()))


def column_of(runtime: Runtime, name: str, values: Any) -> Column:
    """From a `Column`, or from an array that a dict for `Table.from_arrow` could hold."""
    if isinstance(values, Column):
        return values._under(runtime)
    intake = import_table(runtime, {name: values})
    return Column(runtime, intake.schema[0], list(intake.batches))


def _of_columns(runtime: Runtime, data: Mapping[str, Any]) -> ImportedTable:
    columns = {name: column_of(runtime, name, values) for name, values in data.items()}
    schema = pa.schema([column._field.with_name(name) for name, column in columns.items()])
    runs = aligned([column.record_batches() for column in columns.values()])
    batches = [
        RecordBatch.from_columns(runtime, frames[0].rows, frames).batch
        for frames in runs
        if frames[0].rows
    ]
    return ImportedTable(schema, physical_layout_of(schema.types), iter(batches))
