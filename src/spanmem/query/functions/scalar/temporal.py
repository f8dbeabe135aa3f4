"""Dates, timestamps and durations. Only the host knows time zones other than UTC."""

import re

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr
from spanmem.query.functions.cuda import Code, CudaForm, CudaResult, Operand, any_of, integer
from spanmem.query.functions.polars_forms import method, register_polars
from spanmem.query.functions.registry import never
from spanmem.query.functions.scalar import fixed_point
from spanmem.query.functions.scalar.fixed_point import Exact
from spanmem.query.functions.scalar.operands import is_polars_time, literal_text
from spanmem.table import types

_MAX_DAYS = 95_000_000
"""Polars' calendar ends a little beyond this many days from 1970."""
_DATES_MOVE_IN = pa.timestamp("us")
_DAYS = re.compile(r"(-?[0-9]{1,7})d")


def _is_instant_in_utc(type: pa.DataType) -> bool:
    is_instant = is_polars_time(type) and types.is_date_or_timestamp(type)
    return is_instant and types.zone_of(type) in (None, "UTC")


def can_convert(old: pa.DataType, new: pa.DataType) -> bool:
    """Say whether `converted` takes two types."""
    are_durations = pa.types.is_duration(old) and pa.types.is_duration(new)
    return are_durations or (_is_instant_in_utc(old) and _is_instant_in_utc(new))


def _in_unit(code: Code, value: Exact, old: pa.DataType, unit: pa.DataType) -> Exact:
    """Count a time in another type's unit. An instant rounds down, and a duration toward zero."""
    old_unit, new_unit = types.nanoseconds_per_unit(old), types.nanoseconds_per_unit(unit)
    if old_unit == new_unit:
        return value
    ratio = max(old_unit, new_unit) // min(old_unit, new_unit)
    factor = Exact(integer(ratio), ratio)
    if old_unit > new_unit:
        return fixed_point.product(code, value, factor)
    rounding = "TOWARD_ZERO" if pa.types.is_duration(old) else "FLOOR"
    divided = code.declare("i64", f"fn::quotient<fn::{rounding}, i64>({value.code}, {factor.code})")
    return Exact(divided, value.bound // ratio + 1, value.overflow)


def converted(code: Code, expr: Expr, value: Operand, type: pa.DataType) -> CudaResult:
    """Write a cast from one unit of time to another."""
    result = _in_unit(code, fixed_point.exact(expr, value), expr.type, type)
    return fixed_point.result_of(result, type)


def cuda_arithmetic(symbol: str) -> CudaForm:
    """Make the form of "+", "-" or "*" for times. It fails where Polars' integers would wrap."""

    def accepts(call: Call) -> bool:
        a, b = (argument.type for argument in call.arguments)
        if not is_polars_time(call.type):
            return False
        if symbol == "*":
            is_factor = pa.types.is_signed_integer
            return any(span == call.type and is_factor(other) for span, other in ((a, b), (b, a)))
        if not (is_polars_time(a) and is_polars_time(b)):
            return False
        if pa.types.is_duration(b):
            return not pa.types.is_time(a)
        if pa.types.is_duration(a):
            return symbol == "+" and pa.types.is_timestamp(b)
        have_one_zone = types.zone_of(a) == types.zone_of(b)
        are_instants = types.is_date_or_timestamp(a) and types.is_date_or_timestamp(b)
        return symbol == "-" and (a == b or (are_instants and have_one_zone))

    def write(code: Code, call: Call, *operands: Operand) -> CudaResult:
        values = list(map(fixed_point.exact, call.arguments, operands))
        if symbol == "*":
            return fixed_point.result_of(fixed_point.product(code, *values), call.type)
        old_types = [argument.type for argument in call.arguments]
        is_date = pa.types.is_date(call.type)
        unit = _DATES_MOVE_IN if is_date else call.type
        a, b = (
            _in_unit(code, value, old, unit) for value, old in zip(values, old_types, strict=True)
        )
        moved = fixed_point.total(code, a, b, subtracts=symbol == "-")
        overflow = any_of(*(fixed_point.misfit(value, unit) for value in (a, b, moved)))
        result = Exact(f"i64({moved.code})", fixed_point.MAX_WORD, overflow)
        if is_date:
            result = _in_unit(code, result, unit, call.type)
        return fixed_point.result_of(result, call.type)

    return CudaForm(accepts, write)


def _calendar_form(part: str) -> CudaForm:
    """Make the form of a part of a date, from its C++ in terms of the ``days`` since 1970."""

    def write(code: Code, call: Call, value: Operand) -> CudaResult:
        (argument,) = call.arguments
        days = _in_unit(code, fixed_point.exact(argument, value), argument.type, pa.date32()).code
        beyond = f"{days} < -{_MAX_DAYS} || {days} > {_MAX_DAYS}"
        return CudaResult(part.format(days=f"int({days})"), fails_if=beyond)

    return CudaForm(lambda call: _is_instant_in_utc(call.arguments[0].type), write)


for _name, _part in (
    ("year", "fn::civil_date({days}).year"),
    ("quarter", "(fn::civil_date({days}).month + 2) / 3"),
    ("month", "fn::civil_date({days}).month"),
    ("day", "fn::civil_date({days}).day"),
    ("weekday", "fn::remainder<fn::FLOOR, i64>({days} + 3ll, 7) + 1"),
    ("date", "{days}"),
):
    register_polars(f"dt.{_name}", method(f"dt.{_name}"), _calendar_form(_part), never)


def _offset_days(call: Call) -> int | None:
    match = _DAYS.fullmatch(literal_text(call.arguments[1]) or "")
    return int(match[1]) if match else None


def _moves_a_date_by_days(call: Call) -> bool:
    return call.arguments[0].type == pa.date32() and _offset_days(call) is not None


def _write_offset(code: Code, call: Call, date: Operand, _: Operand) -> CudaResult:
    days = code.declare("i64", f"{date.code} + {code.word(_offset_days(call) or 0)}")
    return CudaResult(days, fails_if=f"{days} < -{_MAX_DAYS} || {days} > {_MAX_DAYS}")


register_polars(
    "dt.offset_by", method("dt.offset_by"), CudaForm(_moves_a_date_by_days, _write_offset)
)
