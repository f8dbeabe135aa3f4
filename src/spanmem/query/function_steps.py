"""Builds the steps that take users' functions. Each is called on an empty table, for its types."""

from collections.abc import Mapping, Sized
from typing import Any

import pyarrow as pa

from spanmem.device.arrays import loaded_class
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.logical.user_functions import (
    Function,
    FunctionColumn,
    FunctionColumns,
    FunctionFilter,
    MapBatches,
)
from spanmem.query.physical.batches import table_of
from spanmem.query.physical.user_functions import (
    applied,
    as_column,
    has_unnamed_index,
    import_result,
    is_one_value,
)
from spanmem.runtime.runtime import Runtime
from spanmem.table import schemas
from spanmem.table.column import Column
from spanmem.table.flat_column import BOOL
from spanmem.table.interop import pandas_index


def _check_callable(function: object, operation: str) -> None:
    if not callable(function):
        raise TypeError(
            f"{operation} takes a function of a table, such as lambda t: t['x'] > 0, "
            f"not {function!r}"
        )


def filter(runtime: Runtime, plan: LogicalPlan, function: Function) -> LogicalPlan:
    _check_callable(function, "filter")
    table = table_of(plan.schema, [], runtime)
    found = function(table)
    if not isinstance(found, Column | Sized):
        raise TypeError(f"filter's function must give a boolean for each row, not {found!r}")
    type = as_column(found, table, "filter's function").type
    if type not in (BOOL, pa.null()):
        raise TypeError(f"filter's function must give booleans, not {type}")
    return FunctionFilter(plan, plan.schema, function)


def with_columns(runtime: Runtime, plan: LogicalPlan, functions: Mapping[str, Any]) -> LogicalPlan:
    seen, columns = plan.schema, []
    for name, function in functions.items():
        if isinstance(function, Column):
            raise TypeError(f"give column {name!r} as a function of a table, not as a Column")
        table = table_of(seen, [], runtime)
        value = applied(function, table, f"column {name}") if callable(function) else function
        field = pa.field(name, as_column(value, table, f"the function for column {name!r}").type)
        columns.append(
            FunctionColumn(field, function, repr(value) if is_one_value(value) else None)
        )
        if name not in seen.names:
            seen = seen.append(field)
    return FunctionColumns(plan, plan.schema, tuple(columns))


def map_batches(
    runtime: Runtime, plan: LogicalPlan, function: Function, schema: pa.Schema | None
) -> LogicalPlan:
    _check_callable(function, "map_batches")
    if schema is not None:
        result = pa.schema(schema)
        keeps_index = pandas_index.UNNAMED in result.names
    else:
        made = applied(function, table_of(plan.schema, [], runtime), "map_batches")
        keeps_index = (
            has_unnamed_index(made)
            and pandas_index.UNNAMED in plan.schema.names
            and not isinstance(made.index, loaded_class("pandas", "RangeIndex"))
        )
        found = import_result(runtime, made, keeps_index).schema
        result = pa.schema([field.with_nullable(True) for field in found], found.metadata)
    return MapBatches(plan, plan.schema, function, schemas.with_distinct_names(result), keeps_index)
