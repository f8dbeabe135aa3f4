"""Casts, and "unpack", which reads a column that is stored as offsets from a base.

A cast's options are its type and then its mode, if it has any but "strict". What does not fit is an
error in that mode, and null in "lenient". In "wrapping", integers wrap around and floats saturate.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device.arrays import Array
from spanmem.query.expr.nodes import Call, Expr, Options
from spanmem.query.functions.cuda import (
    Code,
    CudaForm,
    CudaResult,
    Operand,
    any_of,
    c_type,
    constant,
    stored_value,
)
from spanmem.query.functions.numpy_forms import MAX_NARROW, NumpyForm, magnitude
from spanmem.query.functions.polars_forms import polars, polars_dtype
from spanmem.query.functions.registry import ScalarFunction, register
from spanmem.query.functions.scalar import fixed_point, temporal
from spanmem.query.functions.scalar.operands import are_alike, is_polars_time
from spanmem.table import types
from spanmem.table.column import Column
from spanmem.table.kernels.compute import fixed_point as fixed_point_kernels
from spanmem.table.kernels.compute.operands import ScalarOp, ScalarOperand
from spanmem.table.record_batch import RecordBatch

_MAX_EXACT_POWER = 22
_MAX_EXACT_FLOAT = 1 << 53


def cast(expr: Expr, type: pa.DataType, mode: str = "strict") -> Expr:
    """Cast an expression, unless it has the type already."""
    if expr.type == type:
        return expr
    return Call("cast", (expr,), type, (type,) if mode == "strict" else (type, mode))


def _mode(call: Call) -> str:
    return str(call.options[1]) if len(call.options) > 1 else "strict"


def _named_type(arguments: Sequence[Expr], options: Options) -> pa.DataType:
    return options[0]


def _polars_cast(call: Call, value: Any) -> Any:
    # An Enum's categories are no part of its Arrow type, and so are a third option.
    is_enum = len(call.options) > 2
    dtype = polars().Enum(call.options[2]) if is_enum else polars_dtype(call.type)
    mode = _mode(call)
    return value.cast(dtype, strict=mode == "strict", wrap_numerical=mode == "wrapping")


def _are_numbers(old: pa.DataType, new: pa.DataType) -> bool:
    """Say whether two types are numbers or booleans, of which Polars casts the one to the other."""
    if pa.types.is_boolean(old) and pa.types.is_decimal(new):
        return False
    return all(
        fixed_point.is_exact_number(type) or c_type(type) in ("bool", "float", "double")
        for type in (old, new)
    )


def _accepts(call: Call) -> bool:
    old, new = call.arguments[0].type, call.type
    if are_alike(call, *call.arguments):
        return True
    if is_polars_time(old) and is_polars_time(new):
        return temporal.can_convert(old, new)
    if is_polars_time(old) or is_polars_time(new):
        has_time_of_day = pa.types.is_time(new)  # Only some integers are one.
        return not has_time_of_day and (pa.types.is_integer(old) or pa.types.is_integer(new))
    if pa.types.is_floating(old) and types.scale_of(new) > _MAX_EXACT_POWER:
        return False
    return _are_numbers(old, new)


def _write(code: Code, call: Call, value: Operand) -> CudaResult:
    result = _converted(code, call, value)
    if _mode(call) == "strict" and result.null_if:
        return CudaResult(result.code, fails_if=any_of(result.null_if, result.fails_if))
    return result


def _converted(code: Code, call: Call, value: Operand) -> CudaResult:
    """Write a cast that gives null for what does not fit."""
    (argument,) = call.arguments
    old, new = argument.type, call.type
    if are_alike(call, argument):
        return CudaResult(value.code)
    if is_polars_time(old) and is_polars_time(new):
        return temporal.converted(code, argument, value, new)
    if pa.types.is_boolean(new):
        return CudaResult(f"{value.code} != 0")
    if pa.types.is_floating(new):
        if not pa.types.is_decimal(old):
            return CudaResult(value.code)
        return CudaResult(_decimal_as_double(argument, value))
    if pa.types.is_floating(old):
        return _from_float(code, call, value)
    if _mode(call) == "wrapping" and not (pa.types.is_decimal(old) or pa.types.is_decimal(new)):
        return CudaResult(value.code)
    rounding = "HALF_TO_EVEN" if pa.types.is_decimal(new) else "TOWARD_ZERO"
    digits = types.scale_of(new) - types.scale_of(old)
    exact = fixed_point.rescaled(code, fixed_point.exact(argument, value), digits, rounding)
    if _always_fits(call):
        return CudaResult(exact.code)
    return CudaResult(exact.code, null_if=fixed_point.misfit(exact, new))


def _decimal_as_double(argument: Expr, value: Operand) -> str:
    exact = fixed_point.exact(argument, value)
    scale = types.scale_of(argument.type)
    if exact.bound <= _MAX_EXACT_FLOAT and scale <= _MAX_EXACT_POWER:
        return f"double({exact.code}) / 1e{scale}"
    return f"fn::decimal_as_double<{scale}>({exact.code})"


def _from_float(code: Code, call: Call, value: Operand) -> CudaResult:
    if pa.types.is_decimal(call.type):
        factor = constant(code, 10.0**call.type.scale)
        scaled = f"fn::multiply(double({value.code}), {factor})"
        whole = code.declare("double", f"fn::round<fn::HALF_TO_EVEN>({scaled})")
        # Beyond this limit it takes Polars to say what the digits are, and whether they fit.
        limit = constant(code, float(min(10**call.type.precision, _MAX_EXACT_FLOAT)))
        return CudaResult(
            f"fn::saturated<i64>({whole})",
            null_if=f"!fn::is_finite({value.code})",
            fails_if=f"fn::absolute({whole}) >= {limit}",
        )
    type = c_type(call.type)
    result = CudaResult(f"fn::saturated<{type}>({value.code})")
    if _mode(call) == "wrapping":
        return result
    return replace(result, null_if=f"!fn::fits<{type}>({value.code})")


def _always_fits(call: Call) -> bool:
    """Say whether the new type has a value for each of the old."""
    (argument,) = call.arguments
    old, new = argument.type, call.type
    if pa.types.is_null(old) or (are_alike(call, argument) and not pa.types.is_dictionary(new)):
        return True
    if not _are_numbers(old, new):
        return False
    if pa.types.is_floating(new) or pa.types.is_boolean(new):
        return True
    digits = types.scale_of(new) - types.scale_of(old)
    if pa.types.is_floating(old) or digits < 0:
        return False
    old_least, old_greatest = types.range_of(old)
    least, greatest = types.range_of(new)
    return bool(least <= old_least * 10**digits and old_greatest * 10**digits <= greatest)


def _can_fail(call: Call) -> bool:
    old = call.arguments[0].type
    are_plain = _are_numbers(old, call.type) and not pa.types.is_decimal(call.type)
    return not (_always_fits(call) or (are_plain and _mode(call) != "strict"))


def _cast_bound(call: Call) -> int:
    (argument,) = call.arguments
    scale = types.scale_of(call.type)
    if fixed_point.is_exact_number(argument.type) and types.scale_of(argument.type) <= scale:
        return fixed_point.scaled_bound(argument, scale)
    return fixed_point.MAX_DECIMAL


def _suits_numpy(call: Call) -> bool:
    """Say whether a cast takes an integer or a decimal to a float64 or to a wider type."""
    old, new = call.arguments[0].type, call.type
    if not fixed_point.is_exact_number(old) or types.scale_of(old) > _MAX_EXACT_POWER:
        return False
    return bool(new == pa.float64() or (fixed_point.is_exact_number(new) and _always_fits(call)))


def _cast_in_numpy(call: Call, result: Array, values: Array) -> Array | None:
    scale = types.scale_of(call.arguments[0].type)
    if call.type == pa.float64():
        if scale and magnitude(values) > _MAX_EXACT_FLOAT:
            return None
        return np.divide(values, 10.0**scale, out=result, dtype=np.float64)
    factor = 10 ** (types.scale_of(call.type) - scale)
    if pa.types.is_decimal(call.type) and max(magnitude(values), 1) * factor > MAX_NARROW:
        return None
    return np.multiply(values, factor, out=result, dtype=result.dtype, casting="unsafe")


fixed_point.BOUND_RULES["cast"] = _cast_bound
register(
    ScalarFunction(
        "cast",
        _named_type,
        _polars_cast,
        cuda=CudaForm(_accepts, _write),
        can_fail=_can_fail,
        numpy=NumpyForm(_suits_numpy, _cast_in_numpy),
    )
)


def _unpack_columns(call: Call, offsets: Column, base: pa.Scalar) -> Column:
    runtime, values = offsets.runtime, offsets.as_one_batch().column(0)
    addend = ScalarOperand(pa.int64(), stored_value(base))
    sums = fixed_point_kernels.arithmetic(
        runtime, ScalarOp.ADD, (values, 1), (addend, 1), values.rows, call.type, values.mask
    )
    return Column(runtime, pa.field("value", call.type), [RecordBatch.from_column(runtime, sums)])


def _is_one_word(call: Call) -> bool:
    return c_type(call.type) not in (None, "i128")


def _unpack_in_numpy(call: Call, result: Array, offsets: Array, base: int) -> Array:
    return np.add(offsets, base, out=result, dtype=result.dtype, casting="unsafe")


def _write_unpack(code: Code, call: Call, offsets: Operand, base: Operand) -> CudaResult:
    return CudaResult(f"u64({base.code}) + u64({offsets.code})")


register(
    ScalarFunction(
        "unpack",
        lambda arguments, options: arguments[1].type,
        columns=_unpack_columns,
        numpy=NumpyForm(_is_one_word, _unpack_in_numpy),
        cuda=CudaForm(_is_one_word, _write_unpack),
    )
)
