"""The scalar function that finishes ``item``, and raises Polars' error unless there was one row."""

import polars as pl
import pyarrow.compute as pc

from spanmem.query.expr.nodes import Call, Expr
from spanmem.query.functions.registry import ScalarFunction, always, call, first_type, register
from spanmem.table.column import Column


def single_value(value: Expr, rows: Expr, allows_none: bool) -> Expr:
    """Return ``value``, once it is checked that its group has one row, or perhaps none."""
    return call("single_value", value, rows, options=(allows_none,))


def _checked(checking: Call, value: Column, rows: Column) -> Column:
    (allows_none,) = checking.options
    counts = pc.min_max(rows.to_arrow()).as_py()
    wanted = "no or a single value" if allows_none else "a single value"
    if counts["max"] is not None and counts["max"] > 1:
        found = f"{counts['max']} values"
    elif counts["min"] == 0 and not allows_none:
        found = "none"
    else:
        return value
    raise pl.exceptions.ComputeError(f"aggregation 'item' expected {wanted}, got {found}")


register(ScalarFunction("single_value", first_type, columns=_checked, can_fail=always))
