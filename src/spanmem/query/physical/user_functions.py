"""The steps that call users' functions. Each is first called on an empty table, for its types."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import pyarrow as pa

from spanmem.device import arrays
from spanmem.query.physical.batches import table_of as table_of
from spanmem.query.physical.plan import PlanNode, Projection, RowwiseNode, column_indices
from spanmem.runtime.runtime import Runtime
from spanmem.stats import name_of
from spanmem.table import schemas
from spanmem.table.column import Column
from spanmem.table.flat_column import BOOL
from spanmem.table.functions.columns import has_nulls
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.interop import pandas_index
from spanmem.table.interop.importing import ImportedTable
from spanmem.table.kernels.compute.operands import literal
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.concat import repeated
from spanmem.table.ops.ownership import owned
from spanmem.table.record_batch import RecordBatch, max_batch_bytes
from spanmem.table.table import Table, column_of, import_any

Function = Callable[[Table], Any]


def _applied(function: Function, table: Table, step: str) -> Any:
    with table._runtime.recorder.span("function", f"{name_of(function)} in {step}"):
        return function(table)


def _check_callable(function: object, step: str) -> None:
    if not callable(function):
        raise TypeError(
            f"{step} takes a function of a table, such as lambda t: t['x'] > 0, not {function!r}"
        )


def _is_one_value(value: Any) -> bool:
    is_listed = isinstance(value, Column | pa.Array | pa.ChunkedArray | list)
    return not (is_listed or hasattr(value, "iloc") or (arrays.is_array(value) and value.ndim))


def _column(value: Any, table: Table, what: str) -> Column:
    """What a function returned, as a column as long as its table."""
    runtime, rows = table._runtime, len(table)
    if _is_one_value(value):
        scalar = literal(value, pa.null())
        frame = repeated(runtime, [pa.repeat(scalar, 1)], rows)
        return Column(runtime, pa.field("value", scalar.type), [frame.batch])
    if len(column := column_of(runtime, "value", value)) != rows:
        raise ValueError(f"{what} gave {len(column):,} values for {rows:,} rows")
    return column


def _checked(column: Column, type: pa.DataType, what: str) -> RecordBatch:
    if column.type != type:
        raise TypeError(
            f"{what} gave {type} for an empty table, but {column.type} for rows; cast its result"
        )
    return concatenate_ordered(column.record_batches())


def _owned(result: RecordBatch, given: RecordBatch) -> RecordBatch:
    """Copy what a function returned in memory of its own, which its next call may overwrite."""
    batch = owned(result.runtime, result.layout, result.batch, trusted=set(given.batch.buffers))
    return RecordBatch(result.runtime, result.layout, batch)


class Filter(RowwiseNode):
    def __init__(self, runtime: Runtime, source: PlanNode, function: Function) -> None:
        _check_callable(function, "filter")
        super().__init__(source.schema, source, {name: name for name in source.schema.names})
        self._function, self._places = function, column_indices(source.schema, source.schema.names)
        table = table_of(source.schema, [], runtime)
        if not isinstance(found := function(table), Column | Sized):
            raise TypeError(f"filter's function must give a boolean for each row, not {found!r}")
        if (type := _column(found, table, "filter's function").type) not in (BOOL, pa.null()):
            raise TypeError(f"filter's function must give booleans, not {type}")

    def describe(self) -> str:
        return f"filter {name_of(self._function)}"

    def signature(self) -> str:
        return "filter"

    def apply(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        table, what = table_of(self.inputs[0].schema, [frame], frame.runtime), "filter's function"
        flags = _column(_applied(self._function, table, "filter"), table, what)
        if flags.type != pa.null():
            rows = selection_vector(frame.runtime, _checked(flags, BOOL, what).column(0))
            yield frame.select(self._places).take(rows)

    def fused_with(self, following: RowwiseNode) -> RowwiseNode | None:
        """Gather only the columns that a following select keeps."""
        if not isinstance(following, Projection):
            return None
        fused = copy.copy(self)
        fused._places = tuple(self._places[place] for place in following.indices)
        return fused


class WithColumns(RowwiseNode):
    """A function sees the input, and the columns with new names that come before its own."""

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

    def apply(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        runtime, names = frame.runtime, self.inputs[0].schema.names
        if frame.rows > 1 and frame.rows * self._row_bytes > 1.5 * max_batch_bytes(runtime):
            raise TakeTooLarge
        replaced = {}
        for (name, function), seen in zip(self._functions.items(), self._seen, strict=True):
            column = self._call(name, function, table_of(seen, [frame], runtime))
            type = self.schema.field(name).type
            made = _checked(column, type, f"the function for column {name!r}")
            if frame.rows > 1 and made.nbytes > 2 * max_batch_bytes(runtime):
                raise TakeTooLarge
            made = _owned(made, frame)
            if name in names:
                replaced[names.index(name)] = made
            else:
                frame = RecordBatch.from_columns(runtime, frame.rows, [frame, made])
        if replaced:
            columns = (replaced.get(i) or frame.select([i]) for i in range(len(self.schema)))
            frame = RecordBatch.from_columns(runtime, frame.rows, columns)
        yield frame


def _has_unnamed_index(table: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(table, pandas.DataFrame) and table.index.names == [None])


class MapBatches(RowwiseNode):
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
                self._keeps_index = not isinstance(made.index, sys.modules["pandas"].RangeIndex)
            schema = self._intake(runtime, made).schema
            schema = pa.schema([field.with_nullable(True) for field in schema], schema.metadata)
        super().__init__(schemas.with_distinct_names(pa.schema(schema)), source, {})
        self.schema = pandas_index.without_range(pa.schema(schema))  # the function's own metadata

    def describe(self) -> str:
        return f"map batches {name_of(self._function)}"

    def signature(self) -> str:
        return "map_batches"

    def _intake(self, runtime: Runtime, made: Any) -> ImportedTable:
        # Left to pandas, whether an unnamed index becomes a column depends on which rows are left.
        if _has_unnamed_index(made):
            made = pa.Table.from_pandas(made, preserve_index=self._keeps_index)
        return import_any(runtime, made)

    def apply(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        runtime = frame.runtime
        table = table_of(self.inputs[0].schema, [frame], runtime)
        intake = self._intake(runtime, _applied(self._function, table, "map_batches"))
        if found := schemas.difference(self.schema, intake.schema, "its schema", "a batch"):
            raise TypeError(f"map_batches' function must keep to one schema, but {found}")
        for batch in intake.batches:
            made = RecordBatch(runtime, intake.layout, batch)
            for place, field in enumerate(self.schema):
                if not field.nullable and has_nulls(made.select([place])):
                    raise ValueError(f"map_batches' function gave nulls for {field}")
            yield from _owned(made, frame).slices()
