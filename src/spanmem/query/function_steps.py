"""Builds the steps that take users' functions. Each is first called on an empty table.

That call gives the result's type. If it can also be traced, the step computes an expression, and
the function is not called again.
"""

from collections.abc import Mapping, Sized
from typing import Any

import pyarrow as pa

from spanmem.device.arrays import loaded_class
from spanmem.query.expr.nodes import Expr, Literal, column
from spanmem.query.expr.traversal import columns_of
from spanmem.query.logical.nodes import Filter, Project
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.logical.user_functions import (
    Function,
    FunctionColumn,
    FunctionColumns,
    FunctionFilter,
    MapBatches,
)
from spanmem.query.physical.batches import table_of
from spanmem.query.physical.rowwise.user_functions import (
    applied,
    as_column,
    has_unnamed_index,
    import_result,
    is_one_value,
)
from spanmem.query.tracing.traced import call_traced
from spanmem.runtime.runtime import Runtime
from spanmem.table import schemas, types
from spanmem.table.column import Column
from spanmem.table.flat_column import BOOL
from spanmem.table.interop import pandas_index
from spanmem.table.kernels.compute.operands import literal


def _check_callable(function: object, operation: str) -> None:
    if not callable(function):
        raise TypeError(
            f"{operation} takes a function of a table, such as lambda t: t['x'] > 0, "
            f"not {function!r}"
        )


def filter(runtime: Runtime, plan: LogicalPlan, function: Any) -> LogicalPlan:
    _check_callable(function, "filter")
    table = table_of(plan.schema, [], runtime)
    found, predicate = call_traced(function, table)
    if not isinstance(found, Column | Sized):
        raise TypeError(f"filter's function must give a boolean for each row, not {found!r}")
    type = as_column(found, table, "filter's function").type
    if type not in (BOOL, pa.null()):
        raise TypeError(f"filter's function must give booleans, not {type}")
    if predicate is not None and type == BOOL:
        return Filter(plan, predicate)
    return FunctionFilter(plan, plan.schema, function)


def with_columns(runtime: Runtime, plan: LogicalPlan, functions: Mapping[str, Any]) -> LogicalPlan:
    """Build projections if every function can be traced, and else one step that calls them all."""
    seen, columns, exprs = plan.schema, list[FunctionColumn](), dict[str, Expr]()
    for name, function in functions.items():
        if isinstance(function, Column):
            raise TypeError(f"give column {name!r} as a function of a table, not as a Column")
        table = table_of(seen, [], runtime)
        value, expr = call_traced(function, table) if callable(function) else _constant(function)
        field = pa.field(name, as_column(value, table, f"the function for column {name!r}").type)
        only_value = repr(value) if is_one_value(value) else None
        columns.append(FunctionColumn(field, function, only_value))
        if expr is not None:
            exprs[name] = expr
        if name not in seen.names:
            seen = seen.append(field)
    if len(exprs) == len(functions):
        return _projected(plan, exprs)
    return FunctionColumns(plan, plan.schema, tuple(columns))


def _constant(value: Any) -> tuple[Any, Expr | None]:
    """Return a value, and its expression if it is one flat value."""
    scalar = literal(value, pa.null()) if is_one_value(value) else None
    is_flat = scalar is not None and types.is_flat(scalar.type)
    return value, Literal(scalar) if is_flat else None


def _projected(plan: LogicalPlan, exprs: Mapping[str, Expr]) -> LogicalPlan:
    """Add or replace columns. An expression reads the input, and the new names before its own."""

    def extended(source: LogicalPlan, made: Mapping[str, Expr]) -> LogicalPlan:
        kept: dict[str, Expr] = {name: column(source.schema, name) for name in source.schema.names}
        return Project(source, tuple({**kept, **made}.items()))

    old_names = set(plan.schema.names)
    added, replaced = dict[str, Expr](), dict[str, Expr]()
    for name, expr in exprs.items():
        if not added.keys().isdisjoint(columns_of([expr])):
            plan, added = extended(plan, added), {}
        (replaced if name in old_names else added)[name] = expr
    return extended(plan, added | replaced)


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
