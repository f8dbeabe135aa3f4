"""Writes exact arithmetic on the integers that store decimals.

A bound on each value's magnitude follows from the types. Where it allows, the C++ is in 64 bits and
has no check.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr, Literal
from spanmem.query.functions.cuda import (
    Code,
    CudaForm,
    CudaResult,
    Operand,
    any_of,
    c_type,
    integer,
    stored_value,
)
from spanmem.table import types

MAX_WORD = (1 << 63) - 1
MAX_DECIMAL: int = 10**types.MAX_DIGITS - 1
_LITERAL_BOUNDS = (10**9, 10**18)
"""Literals fall into few classes, so that the generated code seldom depends on their values."""

BOUND_RULES: dict[str, Callable[[Call], int]] = {}
"""For some functions, the `bound` of a decimal result if it did not have to fit its type."""


@dataclass(frozen=True)
class Exact:
    """An Exact is an integer in generated code, whose magnitude is at most ``bound``.

    It is an ``i64`` if the bound fits one, and else an ``i128``. It is wrong where ``overflow``
    holds, but then still has the right sign and is larger than any decimal.
    """

    code: str
    bound: int
    overflow: str = ""


def is_exact_number(type: pa.DataType) -> bool:
    """Say whether a type is an integer or a decimal that generated code and Polars both hold."""
    is_held = types.is_fixed_point(type) and c_type(type) is not None
    return is_held and 0 <= types.scale_of(type) <= types.digits_of(type)


@lru_cache(4096)
def bound(expr: Expr) -> int:
    """Return the greatest magnitude of the integers that an expression stores."""
    least, greatest = types.range_of(expr.type)
    bounds = [max(-least, greatest)]
    if isinstance(expr, Literal):
        value = stored_value(expr.value) or 0
        assert isinstance(value, int)
        bounds += [limit for limit in _LITERAL_BOUNDS if abs(value) <= limit]
    elif isinstance(expr, Call) and pa.types.is_decimal(expr.type) and expr.function in BOUND_RULES:
        bounds.append(BOUND_RULES[expr.function](expr))
    return min(bounds)


def scaled_bound(expr: Expr, scale: int) -> int:
    """Return an expression's `bound` at a scale that is at least its own."""
    return int(bound(expr) * 10 ** (scale - types.scale_of(expr.type)))


def common_scale(*exprs: Expr) -> int:
    return max(types.scale_of(expr.type) for expr in exprs)


def _c_integer(limit: int) -> str:
    return "i64" if limit <= MAX_WORD else "i128"


def exact(expr: Expr, operand: Operand) -> Exact:
    """Take an argument's stored integer."""
    limit = bound(expr)
    return Exact(f"{_c_integer(limit)}({operand.code})", limit)


def aligned(code: Code, exprs: tuple[Expr, ...], *operands: Operand) -> list[Exact]:
    """Bring arguments to their `common_scale`."""
    scale = common_scale(*exprs)
    return [
        rescaled(code, exact(expr, operand), scale - types.scale_of(expr.type))
        for expr, operand in zip(exprs, operands, strict=True)
    ]


def product(code: Code, a: Exact, b: Exact) -> Exact:
    limit, overflow = a.bound * b.bound, any_of(a.overflow, b.overflow)
    if limit <= MAX_WORD:
        value = code.declare("i64", f"fn::multiply<i64>({a.code}, {b.code})")
        return Exact(value, limit, overflow)
    if limit <= MAX_DECIMAL or max(a.bound, b.bound) <= MAX_WORD:
        value = code.declare("i128", f"fn::multiply<i128>({a.code}, {b.code})")
        return Exact(value, limit, overflow)
    checked = code.declare("fn::Checked", f"fn::checked_product({a.code}, {b.code})")
    return Exact(f"{checked}.value", MAX_DECIMAL, any_of(overflow, f"{checked}.overflow"))


def total(code: Code, a: Exact, b: Exact, *, subtracts: bool = False) -> Exact:
    """Add or subtract. The result may have a digit too many, which `result_of` finds."""
    limit = a.bound + b.bound
    type, function = _c_integer(limit), "subtract" if subtracts else "add"
    # Two decimals whose sum wraps around 128 bits give more than 38 digits even so.
    value = code.declare(type, f"fn::{function}<{type}>({a.code}, {b.code})")
    return Exact(value, limit, any_of(a.overflow, b.overflow))


def quotient(code: Code, a: Exact, b: Exact, rounding: str) -> Exact:
    """Divide, with a ``fn::Rounding``. The caller sees to a divisor of 0, which gives any value."""
    type = _c_integer(max(a.bound, b.bound))
    value = code.declare(type, f"fn::quotient<fn::{rounding}>({type}({a.code}), {type}({b.code}))")
    return Exact(f"{_c_integer(a.bound)}({value})", a.bound, any_of(a.overflow, b.overflow))


def rescaled(code: Code, value: Exact, digits: int, rounding: str = "HALF_TO_EVEN") -> Exact:
    """Multiply by a power of ten, which rounds if ``digits`` is negative."""
    if not digits:
        return value
    power = 10 ** abs(digits)
    factor = Exact(integer(power), power)
    if digits > 0:
        return product(code, value, factor)
    divided = quotient(code, value, factor, rounding)
    limit = value.bound // power + 1
    return replace(divided, code=f"{_c_integer(limit)}({divided.code})", bound=limit)


def misfit(value: Exact, type: pa.DataType) -> str:
    """Return the condition under which a value is wrong or does not fit a type; "" for never."""
    least, greatest = types.range_of(type)
    too_small = f"{value.code} < {integer(least)}" if -value.bound < least else ""
    too_large = f"{value.code} > {integer(greatest)}" if value.bound > greatest else ""
    return any_of(value.overflow, too_small, too_large)


def result_of(value: Exact, type: pa.DataType) -> CudaResult:
    """Give a value as a call's result, which fails where it does not fit."""
    return CudaResult(value.code, fails_if=misfit(value, type))


def cuda_arithmetic(symbol: str) -> CudaForm:
    """Make the form of "+", "-" or "*" for integers and decimals, which fails on overflow.

    The result may have any integer or decimal type, and is rounded half to even to that.
    """

    def accepts(call: Call) -> bool:
        if not all(is_exact_number(expr.type) for expr in (call, *call.arguments)):
            return False
        return abs(types.scale_of(call.type) - exact_scale(call)) <= types.MAX_DIGITS

    def exact_scale(call: Call) -> int:
        scales = [types.scale_of(argument.type) for argument in call.arguments]
        return sum(scales) if symbol == "*" else max(scales)

    def write(code: Code, call: Call, *operands: Operand) -> CudaResult:
        if symbol == "*":
            value = product(code, *map(exact, call.arguments, operands))
        else:
            value = total(code, *aligned(code, call.arguments, *operands), subtracts=symbol == "-")
        digits = types.scale_of(call.type) - exact_scale(call)
        return result_of(rescaled(code, value, digits), call.type)

    return CudaForm(accepts, write)
