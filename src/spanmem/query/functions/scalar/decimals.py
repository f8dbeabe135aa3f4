"""The CUDA and NumPy forms of arithmetic on decimals. Overflow and division by zero are errors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device.arrays import Array
from spanmem.query.expr.nodes import Call, Expr
from spanmem.query.functions.cuda import Code, CudaForm, CudaResult, Operand, any_of
from spanmem.query.functions.numpy_forms import MAX_NARROW, NumpyForm, magnitude
from spanmem.query.functions.scalar import fixed_point
from spanmem.query.functions.scalar.fixed_point import Exact
from spanmem.table import types


def is_decimal_call(call: Call) -> bool:
    """Say whether a call makes a decimal of decimals and integers."""
    are_exact = all(fixed_point.is_exact_number(expr.type) for expr in (call, *call.arguments))
    return are_exact and pa.types.is_decimal(call.type)


def sum_bound(call: Call) -> int:
    """Return the greatest magnitude of a sum or a difference."""
    scale = types.scale_of(call.type)
    return sum(fixed_point.scaled_bound(argument, scale) for argument in call.arguments)


def product_bound(call: Call) -> int:
    """Return the greatest magnitude of a product, before it is rounded."""
    a, b = call.arguments
    return fixed_point.bound(a) * fixed_point.bound(b)


def is_exact_product(call: Call) -> bool:
    """Say whether a product of decimals keeps all its digits."""
    scale = sum(types.scale_of(argument.type) for argument in call.arguments)
    return is_decimal_call(call) and scale == types.scale_of(call.type)


def aligned_arrays(
    exprs: Sequence[Expr], values: Sequence[Array | int]
) -> list[Array | int] | None:
    """Bring stored integers to their common scale. Gives None if an array would not be narrow."""
    scale = fixed_point.common_scale(*exprs)
    aligned = []
    for expr, stored in zip(exprs, values, strict=True):
        factor = 10 ** (scale - types.scale_of(expr.type))
        if isinstance(stored, int):
            stored *= factor
        elif factor > 1:
            if max(magnitude(stored), 1) * factor > MAX_NARROW:
                return None
            stored = stored.astype(np.int64) * factor
        aligned.append(stored)
    return aligned


def numpy_arithmetic(symbol: str) -> NumpyForm:
    """Make the form of "+", "-" or "*" for decimals."""
    function: Any = {"+": np.add, "-": np.subtract, "*": np.multiply}[symbol]

    def accepts(call: Call) -> bool:
        is_exact = is_exact_product(call) if symbol == "*" else is_decimal_call(call)
        return is_exact and types.digits_of(call.type) == types.MAX_DIGITS

    def compute(call: Call, result: Array, *values: Array | int) -> Array | None:
        operands = values if symbol == "*" else aligned_arrays(call.arguments, values)
        if operands is None:
            return None
        if fixed_point.bound(call) > MAX_NARROW:
            a, b = (max(magnitude(operand), 1) for operand in operands)
            if (a * b if symbol == "*" else a + b) > MAX_NARROW:
                return None
        return function(*operands, out=result, dtype=np.int64, casting="unsafe")

    return NumpyForm(accepts, compute)


def _added_digits(call: Call) -> int:
    """Return the zeros that a dividend needs for the quotient to have the call's scale."""
    a, b = call.arguments
    return types.scale_of(call.type) - types.scale_of(a.type) + types.scale_of(b.type)


def _can_divide(call: Call) -> bool:
    return is_decimal_call(call) and 0 <= _added_digits(call) <= types.MAX_DIGITS


def _result(value: Exact, call: Call, divisor: Operand) -> CudaResult:
    result = fixed_point.result_of(value, call.type)
    return replace(result, fails_if=any_of(result.fails_if, f"{divisor.code} == 0"))


def _write_quotient(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    dividend, divisor = map(fixed_point.exact, call.arguments, (a, b))
    dividend = fixed_point.rescaled(code, dividend, _added_digits(call))
    return _result(fixed_point.quotient(code, dividend, divisor, "HALF_TO_EVEN"), call, b)


QUOTIENT = CudaForm(_can_divide, _write_quotient)


def whole_quotient(rounding: str) -> CudaForm:
    """Make the form of a division that rounds to a whole number."""

    def write(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
        dividend, divisor = fixed_point.aligned(code, call.arguments, a, b)
        whole = fixed_point.quotient(code, dividend, divisor, rounding)
        return _result(fixed_point.rescaled(code, whole, types.scale_of(call.type)), call, b)

    return CudaForm(is_decimal_call, write)


def remainder(rounding: str) -> CudaForm:
    """Make the form of what `whole_quotient` leaves."""

    def write(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
        dividend, divisor = fixed_point.aligned(code, call.arguments, a, b)
        limit = max(dividend.bound, divisor.bound)
        type = "i64" if limit <= fixed_point.MAX_WORD else "i128"
        operands = f"{type}({dividend.code}), {type}({divisor.code})"
        rest = code.declare(type, f"fn::remainder<fn::{rounding}>({operands})")
        return _result(Exact(rest, limit, any_of(dividend.overflow, divisor.overflow)), call, b)

    return CudaForm(is_decimal_call, write)
