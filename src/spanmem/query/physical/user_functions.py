"""The nodes that call users' functions. Each first calls it on an empty table, for its types."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import loaded_class
from spanmem.query.physical.batches import table_of
from spanmem.query.physical.plan import PlanNode, Projection, RowwiseNode, column_indices
from spanmem.runtime.runtime import Runtime
from spanmem.stats import name_of
from spanmem.table import schemas
from spanmem.table.column import Column
from spanmem.table.flat_column import BOOL
from spanmem.table.functions.columns import has_nulls, repeated
from spanmem.table.interop import pandas_index
from spanmem.table.interop.importing import ImportedTable
from spanmem.table.kernels.compute.operands import literal
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.borrowed_buffers import copy_if_borrowed
from spanmem.table.record_batch import RecordBatch, max_batch_bytes
from spanmem.table.table import Table, column_of, import_any

Function = Callable[[Table], Any]


def _applied(function: Function, table: Table, operation: str) -> Any:
    with table.runtime.recorder.span("function", f"{name_of(function)} in {operation}"):
        return function(table)


def _check_callable(function: object, operation: str) -> None:
    if not callable(function):
        raise TypeError(
            f"{operation} takes a function of a table, such as lambda t: t['x'] > 0, "
            f"not {function!r}"
        )


def _is_one_value(value: Any) -> bool:
    is_listed = isinstance(value, Column | pa.Array | pa.ChunkedArray | list)
    return not (is_listed or hasattr(value, "iloc") or (arrays.is_array(value) and value.ndim))


def _column(value: Any, table: Table, what: str) -> Column:
    """Turn what a function returned into a column as long as its table."""
    runtime, rows = table.runtime, len(table)
    if _is_one_value(value):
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


class Filter(RowwiseNode):
    """Keeps the rows for which a user's function is true."""

    def __init__(self, runtime: Runtime, source: PlanNode, function: Function) -> None:
        _check_callable(function, "filter")
        super().__init__(source.schema, source, {name: name for name in source.schema.names})
        self._function = function
        self.output_indices = column_indices(source.schema, source.schema.names)
        """The input columns to gather, which are fewer once a projection is fused in."""
        table = table_of(source.schema, [], runtime)
        found = function(table)
        if not isinstance(found, Column | Sized):
            raise TypeError(f"filter's function must give a boolean for each row, not {found!r}")
        type = _column(found, table, "filter's function").type
        if type not in (BOOL, pa.null()):
            raise TypeError(f"filter's function must give booleans, not {type}")

    def describe(self) -> str:
        return f"filter {name_of(self._function)}"

    def signature(self) -> str:
        return "filter"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        table, what = table_of(self.inputs[0].schema, [batch], batch.runtime), "filter's function"
        flags = _column(_applied(self._function, table, "filter"), table, what)
        if flags.type != pa.null():
            rows = selection_vector(batch.runtime, _checked(flags, BOOL, what).column(0))
            yield batch.select(self.output_indices).take(rows)

    def fused_with(self, following: RowwiseNode) -> RowwiseNode | None:
        """Gather only the columns that a following select keeps."""
        if not isinstance(following, Projection):
            return None
        fused = copy.copy(self)
        fused.output_indices = tuple(self.output_indices[index] for index in following.indices)
        return fused


class WithColumns(RowwiseNode):
    """Adds or replaces columns, each by a user's function or a constant.

    A function sees the input, and the columns with new names that come before its own.
    """

    def __init__(self, runtime: Runtime, source: PlanNode, functions: Mapping[str, Any]) -> None:
        self._functions, self._seen = functions, list[pa.Schema]()
        self._constants: dict[str, str] = {}
        """The one value that a function first gave for a whole table, as its ``repr``."""
        seen = schema = source.schema
        for name, function in functions.items():
            self._seen.append(seen)
            field = pa.field(name, self._call(name, function, table_of(seen, [], runtime)).type)
            if name in schema.names:
                schema = schema.set(schema.get_field_index(name), field)
            else:
                schema, seen = schema.append(field), seen.append(field)
        kept = {name: name for name in source.schema.names if name not in functions}
        super().__init__(schema, source, kept)
        made = physical_layout_of(schema.field(name).type for name in functions)
        self._row_bytes = int(made.widths[made.levels == 0].sum()) - len(functions)

    def describe(self) -> str:
        return f"with columns {', '.join(self._functions)}"

    def _call(self, name: str, function: Any, table: Table) -> Column:
        if isinstance(function, Column):
            raise TypeError(f"give column {name!r} as a function of a table, not as a Column")
        value = _applied(function, table, f"column {name}") if callable(function) else function
        column = _column(value, table, f"the function for column {name!r}")
        if callable(function) and _is_one_value(value):
            first = self._constants.setdefault(name, repr(value))
            if first != repr(value):
                raise ValueError(
                    f"the function for column {name!r} gave the one value {first} and then "
                    f"{value!r}; it sees only some rows at a time, so compute a total with "
                    "group_by().agg(), and give a constant in place of a function"
                )
        return column

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        runtime, names = batch.runtime, self.inputs[0].schema.names
        if batch.rows > 1 and batch.rows * self._row_bytes > 1.5 * max_batch_bytes(runtime):
            raise TakeTooLarge
        replaced = {}
        for (name, function), seen in zip(self._functions.items(), self._seen, strict=True):
            column = self._call(name, function, table_of(seen, [batch], runtime))
            type = self.schema.field(name).type
            made = _checked(column, type, f"the function for column {name!r}")
            if batch.rows > 1 and made.nbytes > 2 * max_batch_bytes(runtime):
                raise TakeTooLarge
            made = _owned(made, batch)
            if name in names:
                replaced[names.index(name)] = made
            else:
                batch = RecordBatch.from_columns(runtime, batch.rows, [batch, made])
        yield batch.with_columns(replaced)


def _has_unnamed_index(table: Any) -> bool:
    return isinstance(table, loaded_class("pandas", "DataFrame")) and table.index.names == [None]


class MapBatches(RowwiseNode):
    """Replaces each batch by the table that a user's function makes of it."""

    def __init__(
        self, runtime: Runtime, source: PlanNode, function: Function, schema: pa.Schema | None
    ) -> None:
        _check_callable(function, "map_batches")
        self._function = function
        self._keeps_index = schema is not None and pandas_index.UNNAMED in pa.schema(schema).names
        """Whether the unnamed index of a pandas frame that the function gives is a column."""
        if schema is None:
            made = _applied(function, table_of(source.schema, [], runtime), "map_batches")
            if _has_unnamed_index(made) and pandas_index.UNNAMED in source.schema.names:
                self._keeps_index = not isinstance(made.index, loaded_class("pandas", "RangeIndex"))
            schema = self._import(runtime, made).schema
            schema = pa.schema([field.with_nullable(True) for field in schema], schema.metadata)
        super().__init__(schemas.with_distinct_names(pa.schema(schema)), source, {})
        self.schema = pandas_index.without_range(pa.schema(schema))  # the function's own metadata

    def describe(self) -> str:
        return f"map batches {name_of(self._function)}"

    def signature(self) -> str:
        return "map_batches"

    def _import(self, runtime: Runtime, made: Any) -> ImportedTable:
        # Left to pandas, whether an unnamed index becomes a column depends on which rows are left.
        if _has_unnamed_index(made):
            made = pa.Table.from_pandas(made, preserve_index=self._keeps_index)
        return import_any(runtime, made)

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        runtime = batch.runtime
        table = table_of(self.inputs[0].schema, [batch], runtime)
        imported = self._import(runtime, _applied(self._function, table, "map_batches"))
        if found := schemas.difference(self.schema, imported.schema, "its schema", "a batch"):
            raise TypeError(f"map_batches' function must keep to one schema, but {found}")
        for made in imported.batches:
            for index, field in enumerate(self.schema):
                if not field.nullable and has_nulls(made.select([index])):
                    raise ValueError(f"map_batches' function gave nulls for {field}")
            yield from _owned(made, batch).slices()
