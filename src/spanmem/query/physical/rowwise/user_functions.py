"""The operators that call users' functions, and the checks of what those give."""

import copy
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import loaded_class
from spanmem.query.logical import user_functions as logical
from spanmem.query.physical.batches import table_of
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import Projection, RowwiseNode
from spanmem.runtime.runtime import Runtime
from spanmem.stats import name_of
from spanmem.table import schemas
from spanmem.table.column import Column
from spanmem.table.flat_column import BOOL
from spanmem.table.functions.columns import has_nulls, repeated
from spanmem.table.interop.importing import ImportedTable
from spanmem.table.kernels.compute.operands import literal
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.borrowed_buffers import copy_if_borrowed
from spanmem.table.record_batch import RecordBatch, max_batch_bytes
from spanmem.table.table import Table, column_of, import_any


def applied(function: logical.Function, table: Table, operation: str) -> Any:
    with table.runtime.recorder.span("function", f"{name_of(function)} in {operation}"):
        return function(table)


def is_one_value(value: Any) -> bool:
    is_listed = isinstance(value, Column | pa.Array | pa.ChunkedArray | list)
    return not (is_listed or hasattr(value, "iloc") or (arrays.is_array(value) and value.ndim))


def as_column(value: Any, table: Table, what: str) -> Column:
    """Turn what a function returned into a column as long as its table."""
    runtime, rows = table.runtime, len(table)
    if is_one_value(value):
        scalar = literal(value, pa.null())
        batch = repeated(runtime, [pa.repeat(scalar, 1)], rows)
        return Column(runtime, pa.field("value", scalar.type), [batch])
    column = column_of(runtime, "value", value)
    if len(column) != rows:
        raise ValueError(f"{what} gave {len(column):,} values for {rows:,} rows")
    return column


def _checked(column: Column, type: pa.DataType, what: str) -> RecordBatch:
    if column.type != type:
        raise TypeError(
            f"{what} gave {type} for an empty table, but {column.type} for rows; cast its result"
        )
    return column.as_one_batch()


def _owned(result: RecordBatch, given: RecordBatch) -> RecordBatch:
    """Copy what a function returned in memory of its own, which its next call may overwrite."""
    return copy_if_borrowed(result, trusted=set(given.buffers))


class FunctionFilter(RowwiseNode):
    """Keeps the rows for which a user's function is true."""

    def __init__(self, source: PlanNode, step: logical.FunctionFilter) -> None:
        super().__init__(step.schema, source, {name: name for name in step.schema.names})
        self._step = step
        self.output_indices = tuple(range(len(step.schema)))
        """The input columns to gather, which are fewer once a selection is fused in."""

    def describe(self) -> str:
        return f"filter by the function {name_of(self._step.function)}"

    def signature(self) -> str:
        return "filter by a function"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        table, what = table_of(self._step.shown, [batch], batch.runtime), "filter's function"
        flags = as_column(applied(self._step.function, table, "filter"), table, what)
        if flags.type != pa.null():
            rows = selection_vector(batch.runtime, _checked(flags, BOOL, what).column(0))
            yield batch.select(self.output_indices).take(rows)

    def fused_with(self, following: RowwiseNode) -> RowwiseNode | None:
        """Gather only the columns that a following selection keeps."""
        if not isinstance(following, Projection):
            return None
        fused = copy.copy(self)
        fused.output_indices = tuple(self.output_indices[index] for index in following.indices)
        return fused


class FunctionColumns(RowwiseNode):
    """Adds or replaces columns, each by a user's function or a constant."""

    def __init__(self, source: PlanNode, step: logical.FunctionColumns) -> None:
        made = {each.field.name: each.field.type for each in step.columns}
        kept = {name: name for name in step.shown.names if name not in made}
        super().__init__(step.schema, source, kept)
        self._step = step
        self._only_values = {e.field.name: e.only_value for e in step.columns if e.only_value}
        """The one value that a function first gave for a whole table, as its ``repr``."""
        layout = physical_layout_of(made.values())
        self._row_bytes = int(layout.widths[layout.levels == 0].sum()) - len(made)

    def describe(self) -> str:
        names = (each.field.name for each in self._step.columns)
        return f"with columns {', '.join(names)}, by functions"

    def _compute(self, column: logical.FunctionColumn, table: Table) -> RecordBatch:
        name, value = column.field.name, column.function
        what = f"the function for column {name!r}"
        if callable(column.function):
            value = applied(column.function, table, f"column {name}")
            if is_one_value(value):
                first = self._only_values.setdefault(name, repr(value))
                if first != repr(value):
                    raise ValueError(
                        f"{what} gave the one value {first} and then {value!r}; it sees only some "
                        "rows at a time, so compute a total with group_by().agg(), and give a "
                        "constant in place of a function"
                    )
        return _checked(as_column(value, table, what), column.field.type, what)

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        runtime, seen = batch.runtime, self._step.shown
        if batch.rows > 1 and batch.rows * self._row_bytes > 1.5 * max_batch_bytes(runtime):
            raise TakeTooLarge
        replaced = {}
        for column in self._step.columns:
            made = self._compute(column, table_of(seen, [batch], runtime))
            if batch.rows > 1 and made.nbytes > 2 * max_batch_bytes(runtime):
                raise TakeTooLarge
            made = _owned(made, batch)
            index = seen.get_field_index(column.field.name)
            if index >= 0:
                replaced[index] = made
            else:
                batch = RecordBatch.from_columns(runtime, batch.rows, [batch, made])
                seen = seen.append(column.field)
        yield batch.with_columns(replaced)


def has_unnamed_index(table: Any) -> bool:
    return isinstance(table, loaded_class("pandas", "DataFrame")) and table.index.names == [None]


def import_result(runtime: Runtime, made: Any, keeps_index: bool) -> ImportedTable:
    """Import a table that the function of `MapBatches` gave."""
    # Left to pandas, whether an unnamed index becomes a column depends on which rows are left.
    if has_unnamed_index(made):
        made = pa.Table.from_pandas(made, preserve_index=keeps_index)
    return import_any(runtime, made)


class MapBatches(RowwiseNode):
    """Replaces each batch by the table that a user's function makes of it."""

    def __init__(self, source: PlanNode, step: logical.MapBatches) -> None:
        super().__init__(step.schema, source, {})
        self.schema = step.schema  # with the function's own metadata
        self._step = step

    def describe(self) -> str:
        return f"map batches {name_of(self._step.function)}"

    def signature(self) -> str:
        return "map_batches"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        runtime, step = batch.runtime, self._step
        result = applied(step.function, table_of(step.shown, [batch], runtime), "map_batches")
        imported = import_result(runtime, result, step.keeps_index)
        if found := schemas.difference(self.schema, imported.schema, "its schema", "a batch"):
            raise TypeError(f"map_batches' function must keep to one schema, but {found}")
        for made in imported.batches:
            for index, field in enumerate(self.schema):
                if not field.nullable and has_nulls(made.select([index])):
                    raise ValueError(f"map_batches' function gave nulls for {field}")
            yield from _owned(made, batch).slices()
