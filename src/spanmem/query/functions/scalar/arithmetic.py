"""Arithmetic. Integers wrap around, and give null where they are divided by zero."""

import operator
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr
from spanmem.query.expr.traversal import columns_of
from spanmem.query.functions.cuda import (
    Code,
    CudaForm,
    CudaResult,
    Operand,
    c_type,
    first_of,
    template,
)
from spanmem.query.functions.polars_forms import (
    PolarsForm,
    method,
    polars_type_rule,
    register_polars,
    sql_form,
)
from spanmem.query.functions.registry import ScalarFunction, never, register
from spanmem.query.functions.scalar import decimals, fixed_point, temporal
from spanmem.query.functions.scalar.operands import are_alike, is_plain_number
from spanmem.table import types


def _are_plain_numbers(call: Call) -> bool:
    return are_alike(call, *call.arguments) and is_plain_number(call.type)


def _are_integers(call: Call) -> bool:
    return are_alike(*call.arguments) and pa.types.is_integer(call.arguments[0].type)


def _are_floats(call: Call) -> bool:
    return _are_plain_numbers(call) and pa.types.is_floating(call.type)


def _is_constant(expr: Expr) -> bool:
    return not columns_of([expr])


def _may_raise(call: Call) -> bool:
    """Say whether a call has anything but integers and floats, which never raise."""
    return not all(is_plain_number(expr.type) for expr in (call, *call.arguments))


def _register_ring_operation(
    name: str, symbol: str, apply: Callable[[Any, Any], Any], polars: PolarsForm | None = None
) -> None:
    """Register an addition, a subtraction or a multiplication."""
    decimal_bound = decimals.product_bound if symbol == "*" else decimals.sum_bound
    checked = fixed_point.cuda_arithmetic(symbol)
    function = {"+": "add", "-": "subtract", "*": "multiply"}[symbol]

    def bound(call: Call) -> int:
        return decimal_bound(call) if decimals.is_decimal_call(call) else fixed_point.MAX_DECIMAL

    def can_fail(call: Call) -> bool:
        if decimals.is_decimal_call(call):
            return bound(call) > fixed_point.MAX_DECIMAL
        return _may_raise(call)

    def write_plain(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
        value = f"fn::{function}({a.code}, {b.code})"
        if symbol != "*" and pa.types.is_floating(call.type):
            # Polars leaves a constant zero out of a sum, which shows in the sign of a zero.
            is_left, is_right = map(_is_constant, call.arguments)
            if is_right and not is_left:
                value = f"{b.code} == 0 ? {a.code} : {value}"
            elif is_left and not is_right:
                value = f"{a.code} == 0 ? {symbol}{b.code} : {value}"
        return CudaResult(value)

    cuda = first_of(
        CudaForm(_are_plain_numbers, write_plain),
        CudaForm(
            lambda call: decimals.is_decimal_call(call) and checked.accepts(call), checked.write
        ),
        temporal.cuda_arithmetic(symbol),
    )
    fixed_point.BOUND_RULES[name] = bound
    entry = ScalarFunction(
        name,
        polars_type_rule(name),
        polars=polars or (lambda call, a, b: apply(a, b)),
        cuda=cuda,
        can_fail=can_fail,
        numpy=decimals.numpy_arithmetic(symbol),
        symbol=symbol,
    )
    register(entry)


_register_ring_operation("add", "+", operator.add)
_register_ring_operation("subtract", "-", operator.sub)
_register_ring_operation("multiply", "*", operator.mul)
# SQL's product of decimals keeps all digits, where Polars' own rounds to the greater scale.
_register_ring_operation("decimal_multiply", "*", operator.mul, sql_form("a * b"))


def _float_quotient(call: Call, a: Operand, b: Operand) -> str:
    """Return the C++ of a division in the call's type of float."""
    type = c_type(call.type)
    dividend, divisor = f"{type}({a.code})", f"{type}({b.code})"
    if _is_constant(call.arguments[1]) and not _is_constant(call.arguments[0]):
        # Polars multiplies a column by the reciprocal of a constant, which can round otherwise.
        return f"fn::multiply({dividend}, {type}(1) / {divisor})"
    return f"{dividend} / {divisor}"


def _gives_float(call: Call) -> bool:
    return _are_floats(call) or (_are_integers(call) and call.type == pa.float64())


def _write_float_quotient(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    return CudaResult(_float_quotient(call, a, b))


def _write_float_floor(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    return CudaResult(f"fn::round<fn::FLOOR>({_float_quotient(call, a, b)})")


def _write_float_modulo(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    whole = _write_float_floor(code, call, a, b).code
    return CudaResult(f"fn::subtract({a.code}, fn::multiply({b.code}, {whole}))")


def _integer_division(function: str, rounding: str) -> CudaForm:
    def accepts(call: Call) -> bool:
        is_widened = call.type == pa.int64() and call.arguments[0].type != pa.uint64()
        return _are_integers(call) and (are_alike(call, *call.arguments) or is_widened)

    def write(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
        value = f"fn::{function}<fn::{rounding}, {c_type(call.type)}>({a.code}, {b.code})"
        return CudaResult(value, null_if=f"{b.code} == 0")

    return CudaForm(accepts, write)


register_polars(
    "divide",
    method("truediv"),
    first_of(CudaForm(_gives_float, _write_float_quotient), decimals.QUOTIENT),
    _may_raise,
    symbol="/",
)
register_polars("decimal_divide", sql_form("a / b"), decimals.QUOTIENT, symbol="/")
register_polars(
    "floor_divide",
    method("floordiv"),
    first_of(
        CudaForm(_are_floats, _write_float_floor),
        _integer_division("quotient", "FLOOR"),
        decimals.whole_quotient("FLOOR"),
    ),
    _may_raise,
    symbol="//",
)
register_polars(
    "modulo",
    method("mod"),
    first_of(
        CudaForm(_are_floats, _write_float_modulo),
        _integer_division("remainder", "FLOOR"),
        decimals.remainder("FLOOR"),
    ),
    _may_raise,
    symbol="%",
)
# These round toward zero, as SQL does.
register_polars("trunc_divide", method("truncdiv"), can_fail=_may_raise)
register_polars("integer_divide", sql_form("div(a, b)"), decimals.whole_quotient("TOWARD_ZERO"))
register_polars(
    "remainder",
    sql_form("a % b"),
    first_of(
        CudaForm(_are_floats, template("fn::float_remainder({}, {})")),
        _integer_division("remainder", "TOWARD_ZERO"),
        decimals.remainder("TOWARD_ZERO"),
    ),
    _may_raise,
)


def _has_sign(call: Call) -> bool:
    is_number = types.is_number(call.type) or pa.types.is_duration(call.type)
    return is_number and are_alike(call, *call.arguments)


def _can_be_negated(call: Call) -> bool:
    return _has_sign(call) and not pa.types.is_unsigned_integer(call.type)


register_polars(
    "negate", method("neg"), CudaForm(_can_be_negated, template("fn::negate({})")), never, "-"
)
register_polars("abs", method("abs"), CudaForm(_has_sign, template("fn::absolute({})")), never)
register_polars("sign", method("sign"), CudaForm(_are_plain_numbers, template("fn::sign({})")))
register_polars("sqrt", method("sqrt"), CudaForm(_are_floats, template("fn::root({})")), _may_raise)
