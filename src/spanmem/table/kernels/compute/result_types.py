"""The type rules of arithmetic and of casts."""

from fractions import Fraction

import pyarrow as pa

from spanmem.table import types
from spanmem.table.flat_column import BOOL, FLOAT64
from spanmem.table.kernels.compute.operands import ScalarOp

_UNIT_NAMES = {10**9: "s", 10**6: "ms", 10**3: "us", 1: "ns"}


def arithmetic_type(op: ScalarOp, a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Return the type of ``a op b``, or None if the types do not go together."""
    if types.is_number(a) and types.is_number(b):
        return _number_type(op, a, b)
    if op is ScalarOp.MULTIPLY:
        if pa.types.is_duration(a) and pa.types.is_integer(b):
            return a
        if pa.types.is_integer(a) and pa.types.is_duration(b):
            return b
    if op in (ScalarOp.ADD, ScalarOp.SUBTRACT):
        return _time_type(op, a, b)
    return None


def _number_type(op: ScalarOp, a: pa.DataType, b: pa.DataType) -> pa.DataType:
    are_fixed_point = types.is_fixed_point(a) and types.is_fixed_point(b)
    has_decimal = pa.types.is_decimal(a) or pa.types.is_decimal(b)
    if op is ScalarOp.MULTIPLY and are_fixed_point and has_decimal:
        digits = types.digits_of(a) + types.digits_of(b)
        return types.decimal(digits, types.scale_of(a) + types.scale_of(b))
    if op is ScalarOp.DIVIDE and not (pa.types.is_floating(a) and pa.types.is_floating(b)):
        return FLOAT64
    common = types.common(a, b)
    assert common is not None
    if pa.types.is_floating(common):
        return pa.float32() if common.bit_width < 64 else common
    if pa.types.is_decimal(common):
        digits = types.MAX_DIGITS if op is ScalarOp.MULTIPLY else common.precision + 1
        return types.decimal(digits, common.scale)
    return common


def _time_type(op: ScalarOp, a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Return the type of a sum or a difference of dates, timestamps and durations."""
    if not all(types.is_date_or_timestamp(type) or pa.types.is_duration(type) for type in (a, b)):
        return None
    unit = _UNIT_NAMES[min(types.nanoseconds_per_unit(a), types.nanoseconds_per_unit(b), 10**9)]
    if types.is_date_or_timestamp(a) and pa.types.is_duration(b):
        return pa.timestamp(unit, types.zone_of(a))
    if types.common(a, b) and (op is ScalarOp.SUBTRACT or pa.types.is_duration(a)):
        return pa.duration(unit)
    return None


def cast_ratio(old: pa.DataType, new: pa.DataType) -> Fraction | None:
    """Return what a cast multiplies the stored integers by, or None if it does more than that."""
    if (types.is_fixed_point(old) or old == BOOL) and types.is_fixed_point(new):
        return Fraction(10) ** (types.scale_of(new) - types.scale_of(old))
    if not (types.has_time_unit(old) and types.has_time_unit(new)):
        return None
    if pa.types.is_timestamp(old) and pa.types.is_date(new) and (old.tz or pa.types.is_date64(new)):
        return None  # The day depends on the zone, and a date64 must be a whole day.
    are_timestamps = pa.types.is_timestamp(old) and pa.types.is_timestamp(new)
    if are_timestamps or types.common(old, new):
        return Fraction(types.nanoseconds_per_unit(old), types.nanoseconds_per_unit(new))
    return None
