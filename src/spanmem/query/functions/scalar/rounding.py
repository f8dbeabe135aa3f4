"""Rounding. "round" has the options (decimals, mode)."""

import pyarrow as pa

from spanmem.query.expr.nodes import Call
from spanmem.query.functions.cuda import Code, CudaForm, CudaResult, Operand, constant
from spanmem.query.functions.polars_forms import method, register_polars
from spanmem.query.functions.scalar import fixed_point
from spanmem.query.functions.scalar.operands import are_alike, is_plain_number
from spanmem.table import types

_MODES = {"half_to_even": "HALF_TO_EVEN", "half_away_from_zero": "HALF_AWAY_FROM_ZERO"}
_MAX_EXACT_POWER = 22
"""The greatest power of ten that a float64 holds exactly."""


def _digits_and_rounding(call: Call) -> tuple[int, str | None]:
    if call.function != "round":
        return 0, call.function.upper()
    digits, mode = call.options
    assert isinstance(digits, int)
    return digits, _MODES.get(str(mode))


def _accepts(call: Call) -> bool:
    (argument,) = call.arguments
    digits, rounding = _digits_and_rounding(call)
    if rounding is None or not 0 <= digits <= _MAX_EXACT_POWER:
        return False
    if pa.types.is_decimal(argument.type):
        return fixed_point.is_exact_number(argument.type) and call.type.scale == argument.type.scale
    return is_plain_number(call.type) and are_alike(call, argument)


def _write(code: Code, call: Call, value: Operand) -> CudaResult:
    digits, rounding = _digits_and_rounding(call)
    assert rounding is not None
    if pa.types.is_floating(call.type):
        if not digits:
            return CudaResult(f"fn::round<fn::{rounding}>({value.code})")
        factor = constant(code, 10.0**digits)
        return CudaResult(f"fn::round_to<fn::{rounding}>({value.code}, {factor})")
    dropped = types.scale_of(call.type) - digits
    if dropped <= 0:
        return CudaResult(value.code)
    kept = fixed_point.rescaled(
        code, fixed_point.exact(call.arguments[0], value), -dropped, rounding
    )
    return fixed_point.result_of(fixed_point.rescaled(code, kept, dropped), call.type)


def _can_fail(call: Call) -> bool:
    return not is_plain_number(call.arguments[0].type)


_CUDA = CudaForm(_accepts, _write)
register_polars("round", method("round", "decimals", "mode"), _CUDA, _can_fail)
register_polars("floor", method("floor"), _CUDA, _can_fail)
register_polars("ceil", method("ceil"), _CUDA, _can_fail)
