"""Builds the expression that computes what one of `Column`'s operators does.

The operator has already accepted these operands. An operand is an `Expr`, or else a `Value`. A
function here gives None where no expression is known to have the operator's result.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.query.expr.nodes import Call, Expr, Literal
from spanmem.query.functions.cuda import c_type
from spanmem.query.functions.registry import lookup
from spanmem.table import types
from spanmem.table.flat_column import BOOL
from spanmem.table.functions.columns import as_arrow_array, scalar_for
from spanmem.table.kernels.compute.int_float import may_round
from spanmem.table.kernels.compute.operands import literal


@dataclass(frozen=True)
class Value:
    """A Python value that a function gave to an operator."""

    given: Any


Operand = Expr | Value


def _beside(operand: Operand, column: Expr) -> Expr:
    """Return an operand as an expression. A Python value's type depends on the column's."""
    if isinstance(operand, Value):
        return Literal(literal(operand.given, types.plain(column.type)))
    return operand


def arithmetic(name: str, type: pa.DataType, column: Expr, other: Operand, reflected: bool) -> Expr:
    operands = column, _beside(other, column)
    return Call(f"column.{name}", operands[::-1] if reflected else operands, type)


def logic(name: str, column: Expr, *others: Operand) -> Expr | None:
    operands = column, *(_beside(other, column) for other in others)
    return Call(name, operands, BOOL) if all(each.type == BOOL for each in operands) else None


def comparison(name: str, column: Expr, other: Operand) -> Expr:
    """Call Polars' comparison where it is `Column`'s too, since scans skip row groups by that."""
    right = _beside(other, column)
    if isinstance(right, Literal):
        right = Literal(_narrowed(pa.repeat(right.value, 1), column.type)[0])
    shared = Call(name, (column, right), BOOL)
    kinds = column.type, right.type
    are_exact = all(c_type(type) and not pa.types.is_floating(type) for type in kinds)
    if are_exact and lookup(name).prefers_columns(shared):
        return shared
    return Call(f"column.{name}", (column, right), BOOL)


def _narrowed(values: pa.Array, type: pa.DataType) -> pa.Array:
    """Give values the type of the column that they are compared with, if that changes none."""
    tests = types.is_fixed_point, types.is_string, types.has_time_unit
    if c_type(type) and any(test(values.type) and test(type) for test in tests):
        with contextlib.suppress(pa.ArrowException):
            narrowed = values.cast(type)
            if narrowed.cast(values.type).equals(values):
                return narrowed
    return values


def is_in(column: Expr, values: Any) -> Expr:
    """List the values in order, since a set gives them in another order on each rank."""
    listed = _narrowed(as_arrow_array(values, types.plain(column.type)), column.type)
    with contextlib.suppress(pa.ArrowNotImplementedError, pa.ArrowTypeError):
        listed = listed.take(pc.sort_indices(listed))
    as_one_value = pa.ListArray.from_arrays([0, len(listed)], listed)[0]
    return Call("column.is_in", (column, Literal(as_one_value)), BOOL)


def cast(column: Expr, type: pa.DataType) -> Expr:
    return column if column.type == type else Call("column.cast", (column,), type, (type,))


def where(type: pa.DataType, condition: Expr, *sides: Operand) -> Expr | None:
    """Cast both sides to the result's type. Categories and rounding have rules of their own."""
    columns = [side for side in sides if not isinstance(side, Value)]
    kinds = [column.type for column in columns]
    if any(types.has_category_order(own) or may_round(types.plain(own), type) for own in kinds):
        return None
    if len(columns) < len(sides) and not (types.is_flat(type) and type == types.plain(type)):
        return None
    beside = kinds[0] if kinds else None
    typed = (
        Literal(scalar_for(side.given, beside).cast(type))
        if isinstance(side, Value)
        else cast(side, type)
        for side in sides
    )
    return Call("column.where", (condition, *typed), type)
