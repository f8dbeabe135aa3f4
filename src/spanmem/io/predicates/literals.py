"""Rewrites a filter's comparisons so that each literal is compared exactly.

Arrow casts both sides of a comparison to a common type, which may round or overflow, and casts the
values of an ``isin`` to the column's type, which may round them or parse text. Here the column is
left alone, and the literal is replaced by its nearest neighbour in the column's type. With
integers, ``x < 2.5`` becomes ``x <= 2``, and ``x == 2.5`` is false.
"""

import math
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.predicates.expressions import ExpressionNode, FunctionCall, LiteralValue
from spanmem.table import types

Exact = int | Fraction | float | bytes
"""A value that Python compares exactly: a number, a time in nanoseconds, or the bytes of a text."""

MIRRORED = {
    "equal": "equal",
    "not_equal": "not_equal",
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
"""Each comparison, and the one that means the same with its sides swapped."""

_UTC = ("UTC", "Etc/UTC", "+00:00", "Z")


def kind_of(type: pa.DataType) -> str | None:
    """Name the kind of a type's values. Only those of one kind can be compared."""
    if types.is_number(type):
        return "a number"
    if types.is_text(type):
        return "text"
    if types.is_date_or_timestamp(type):
        return "a time with a zone" if types.zone_of(type) else "a date or time with no zone"
    if pa.types.is_time(type):
        return "a time of day"
    if pa.types.is_duration(type):
        return "a duration"
    return "a boolean" if pa.types.is_boolean(type) else None


def with_dates_parsed(values: pa.Array, column: pa.DataType) -> pa.Array:
    """Parse ISO 8601 text for a column of dates or timestamps, if its type holds all the values."""
    if types.is_date_or_timestamp(column) and types.is_string(values.type):
        with suppress(pa.ArrowInvalid):
            return values.cast(column)
    return values


def check_comparable(column: pa.DataType, literal: pa.DataType) -> None:
    """Raise `pyarrow.ArrowTypeError` unless values of the two types can be compared."""
    if kind_of(column) == kind_of(literal):
        return
    # A date begins at another instant in each zone, so only UTC leaves no doubt.
    for date, instant in ((column, literal), (literal, column)):
        if pa.types.is_date(date) and types.zone_of(instant) in _UTC:
            return
    raise pa.ArrowTypeError(f"{kind_of(column)} cannot be compared with {kind_of(literal)}")


def exact_values(values: pa.Array) -> list[Exact]:
    """Return the values that are not null. Their type must have a `kind_of`."""
    type = values.type
    if kind_of(type) == "text":
        return list(values.cast(pa.large_binary()).drop_null().to_pylist())
    values = values.drop_null()
    if pa.types.is_temporal(type):
        ticks = values.view(pa.int32() if type.bit_width == 32 else pa.int64())
        return [count * types.nanoseconds_per_unit(type) for count in ticks.to_pylist()]
    if pa.types.is_decimal(type):
        return [Fraction(value) for value in values.to_pylist()]
    return list(values.to_pylist())


def compare(
    function: str, operand: ExpressionNode, type: pa.DataType, literal: pa.Scalar
) -> ExpressionNode:
    """Return ``function(operand, literal)`` with a literal of the operand's own ``type``."""
    if kind_of(type) in ("text", "a boolean") or literal.type == type:
        return FunctionCall(function, (operand, LiteralValue(literal)))
    value = _as_written(exact_values(pa.repeat(literal, 1))[0], type)
    below, above = _neighbours(value, type)
    never = FunctionCall("less", (operand, operand))  # but null where the operand is
    nearest: int | float | None
    if below is not None and below == above:
        nearest = below
    elif function in ("equal", "not_equal"):
        return never if function == "equal" else FunctionCall("invert", (never,))
    elif function in ("less", "less_equal"):
        function, nearest = "less_equal", below
    else:
        function, nearest = "greater_equal", above
    if nearest is None:
        return never
    return FunctionCall(function, (operand, LiteralValue(_array_of([nearest], type)[0])))


def members(values: pa.Array, type: pa.DataType) -> pa.Array:
    """Return those of an ``isin``'s values that a ``type`` can hold exactly, in that type."""
    if kind_of(type) in ("text", "a boolean"):
        return values
    if values.type != type:
        pairs = (_neighbours(_as_written(value, type), type) for value in exact_values(values))
        representable = [below for below, above in pairs if below is not None and below == above]
        others = [pa.nulls(min(values.null_count, 1), type)]
        if pa.types.is_floating(type) and _has(values, math.nan):
            others.append(pa.array([math.nan], type))
        values = pa.concat_arrays([_array_of(representable, type), *others])
    if pa.types.is_floating(type) and _has(values, 0.0):  # Arrow looks floats up by their bits
        values = pa.concat_arrays([values, pa.array([0.0, -0.0], type)])
    return values


def _has(values: pa.Array, number: float) -> bool:
    if not pa.types.is_floating(values.type):
        return False
    values = values.cast(pa.float64())
    found = pc.is_nan(values) if math.isnan(number) else pc.equal(values, number)
    return bool(found.true_count)


def _as_written(value: Exact, type: pa.DataType) -> int | Fraction | float:
    """Return a literal as it was meant. Between floats and decimals, 0.1 means those digits."""
    assert not isinstance(value, bytes)
    if isinstance(value, float):
        is_fraction = math.isfinite(value) and not value.is_integer()
        return Fraction(repr(value)) if is_fraction and pa.types.is_decimal(type) else value
    if pa.types.is_floating(type) and value.denominator > 1:
        return float(value) if Fraction(repr(float(value))) == value else value
    return value


def _neighbours(
    value: int | Fraction | float, type: pa.DataType
) -> tuple[int | float | None, int | float | None]:
    """Return the type's greatest value that is not above ``value``, and its least not below.

    They are given as they are stored. One is None if the type has no such value.
    """
    if value != value:
        return None, None
    if pa.types.is_floating(type):
        make = np.float32 if type == pa.float32() else np.float64
        with np.errstate(over="ignore"):
            near = make(float(value))
            below = near if float(near) <= value else np.nextafter(near, make(-math.inf))
            above = near if float(near) >= value else np.nextafter(near, make(math.inf))
        return float(below), float(above)
    least, greatest = types.range_of(type)
    if isinstance(value, float) and math.isinf(value):
        return (greatest, None) if value > 0 else (None, least)
    if pa.types.is_temporal(type):
        steps: int | Fraction = Fraction(value) / types.nanoseconds_per_unit(type)
    elif pa.types.is_decimal(type):
        steps = Fraction(value) * Fraction(10) ** type.scale
    else:
        steps = value if isinstance(value, int) else Fraction(value)
    floor, ceiling = math.floor(steps), math.ceil(steps)
    return (
        min(floor, greatest) if floor >= least else None,
        max(ceiling, least) if ceiling <= greatest else None,
    )


def _array_of(stored: list[int | float], type: pa.DataType) -> pa.Array:
    """Make an array from values as they are stored: unscaled decimals, or counts of a time unit."""
    if pa.types.is_decimal(type):
        return pa.array([Decimal(f"{number}e{-type.scale}") for number in stored], type)
    return pa.array(stored, type)
