"""The operators of `Column`, as the functions that a traced `Dataset` step calls.

They keep `Column`'s rules where Polars' differ: overflow raises, and floats compare as in IEEE 754.
Each is computed by the operator itself, so none needs Polars.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NoReturn

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr, Literal, Options
from spanmem.query.expr.traversal import columns_of
from spanmem.query.functions.cuda import (
    Code,
    CudaForm,
    CudaResult,
    Operand,
    any_of,
    c_type,
    constant,
    first_of,
)
from spanmem.query.functions.registry import ScalarFunction, boolean, lookup, register
from spanmem.query.functions.scalar import fixed_point, temporal
from spanmem.query.functions.scalar.operands import are_alike
from spanmem.query.functions.scalar.patterns import like_pattern, write_match
from spanmem.table import types
from spanmem.table.column import Column, where
from spanmem.table.kernels.compute.int_float import may_round
from spanmem.table.kernels.compute.operands import ScalarOperand

_Operator = Callable[[Any, Any], Any]

ARITHMETIC: dict[str, tuple[str, _Operator]] = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
    "divide": ("/", operator.truediv),
}
COMPARISONS: dict[str, tuple[str, _Operator]] = {
    "equal": ("==", operator.eq),
    "not_equal": ("!=", operator.ne),
    "less": ("<", operator.lt),
    "less_equal": ("<=", operator.le),
    "greater": (">", operator.gt),
    "greater_equal": (">=", operator.ge),
}
"""Each comparison's symbol and operator. A traced one has its `Column` on the left."""


def _type_from_tracing(arguments: Sequence[Expr], options: Options) -> NoReturn:
    raise TypeError("this call's type is that of `Column`'s own result for an empty table")


def _is_float(type: pa.DataType) -> bool:
    return c_type(type) in ("float", "double")


def _are_numbers(call: Call) -> bool:
    kinds = (argument.type for argument in call.arguments)
    return all(_is_float(type) or fixed_point.is_exact_number(type) for type in kinds)


def _as_double(code: Code, expr: Expr, value: Operand) -> str:
    """Return the C++ of a number as a float64, rounded as `Column` rounds it."""
    scale = types.scale_of(expr.type)
    if isinstance(expr, Literal):
        stored = ScalarOperand.of(expr.value).raw or 0
        return constant(code, float(Fraction(stored, 10**scale) if scale else stored))
    whole = f"double({value.code})"
    if c_type(expr.type) == "i128":
        wide = f"double(i64({value.code} >> 64)) * 0x1p64 + double(u64({value.code}))"
        whole = f"(fn::fits_a_word({value.code}) ? double(i64({value.code})) : {wide})"
    return code.declare("double", f"{whole} / 1e{scale}" if scale else whole)


def _may_overflow(call: Call) -> bool:
    """Floats never raise, and a decimal has all the digits it needs until it has the most."""
    has_room = pa.types.is_decimal(call.type) and call.type.precision < types.MAX_DIGITS
    return not (has_room or pa.types.is_floating(call.type))


def _register_arithmetic(name: str, symbol: str, apply: _Operator) -> None:
    def write_floats(code: Code, call: Call, *operands: Operand) -> CudaResult:
        a, b = (_as_double(code, *pair) for pair in zip(call.arguments, operands, strict=True))
        return CudaResult(f"{a} / {b}" if symbol == "/" else f"fn::{name}({a}, {b})")

    def compute(call: Call, a: Any, b: Any) -> Any:
        # The operators of pyarrow 25's scalars raise for a `Column`, and do not defer to it.
        return apply(a, b) if isinstance(a, Column) else getattr(b, f"__r{apply.__name__}__")(a)

    forms = [CudaForm(lambda call: _is_float(call.type) and _are_numbers(call), write_floats)]
    if symbol != "/":
        forms += [fixed_point.cuda_arithmetic(symbol), temporal.cuda_arithmetic(symbol)]
    function = ScalarFunction(
        f"column.{name}",
        _type_from_tracing,
        columns=compute,
        cuda=first_of(*forms),
        can_fail=_may_overflow,
        symbol=symbol,
    )
    register(function)


def _compares_floats(call: Call) -> bool:
    return _are_numbers(call) and any(_is_float(argument.type) for argument in call.arguments)


def _compares_categories(call: Call) -> bool:
    return any(types.has_category_order(argument.type) for argument in call.arguments)


def _is_never_rounded(expr: Expr) -> bool:
    """Say whether `Column` compares a number with a float by converting it to float64."""
    is_whole = types.is_fixed_point(expr.type) and not types.scale_of(expr.type)
    return not (is_whole if isinstance(expr, Literal) else may_round(expr.type, pa.float64()))


def _register_comparison(name: str, symbol: str, apply: _Operator) -> None:
    def write_floats(code: Code, call: Call, *operands: Operand) -> CudaResult:
        values = [_as_double(code, *pair) for pair in zip(call.arguments, operands, strict=True)]
        # `Column` compares exactly an integer that float64 may have rounded.
        too_large = (
            f"fn::absolute({value}) >= 0x1p53"
            for expr, value in zip(call.arguments, values, strict=True)
            if not _is_never_rounded(expr)
        )
        return CudaResult(f" {symbol} ".join(values), fails_if=any_of(*too_large))

    function = ScalarFunction(
        f"column.{name}",
        boolean,
        columns=lambda call, a, b: apply(a, b),
        cuda=CudaForm(_compares_floats, write_floats),
        can_fail=_compares_categories,
        symbol=symbol,
    )
    register(function)


for _name, (_symbol, _apply) in ARITHMETIC.items():
    _register_arithmetic(_name, _symbol, _apply)
for _name, (_symbol, _apply) in COMPARISONS.items():
    _register_comparison(_name, _symbol, _apply)


def _cuda_form_of(name: str) -> CudaForm:
    """Return the CUDA form of one of Polars' functions, to use where the two agree."""
    form = lookup(name).cuda
    assert form is not None
    return form


def _cast(call: Call, values: Column) -> Column:
    """Cast under the name of the column that the values came from, which an error gives."""
    name = next(iter(columns_of(call.arguments)), values.field.name)
    named = Column(values.runtime, values.field.with_name(name), values.record_batches())
    return named.cast(call.type)


def _narrows_a_float(call: Call) -> bool:
    return bool(pa.types.is_floating(call.type) and call.type.bit_width < 64)


def _casts_as_polars_does(call: Call) -> bool:
    (argument,) = call.arguments
    old, new = argument.type, call.type
    if all(types.is_date_or_timestamp(type) and not types.zone_of(type) for type in (old, new)):
        agrees = True
    elif types.is_fixed_point(old) and pa.types.is_decimal(new):
        agrees = types.scale_of(old) <= new.scale
    elif types.is_number(old) or pa.types.is_boolean(old):
        agrees = pa.types.is_integer(new) or pa.types.is_boolean(new)
    else:
        agrees = are_alike(call, argument)
    return agrees and _cuda_form_of("cast").accepts(call)


def _casts_to_a_float(call: Call) -> bool:
    may_overflow = _narrows_a_float(call) and _is_float(call.arguments[0].type)
    return _is_float(call.type) and _are_numbers(call) and not may_overflow


register(
    ScalarFunction(
        "column.cast",
        lambda arguments, options: options[0],
        columns=_cast,
        cuda=first_of(
            CudaForm(_casts_as_polars_does, _cuda_form_of("cast").write),
            CudaForm(
                _casts_to_a_float,
                lambda code, call, value: CudaResult(_as_double(code, call.arguments[0], value)),
            ),
        ),
        can_fail=lambda call: _narrows_a_float(call) or lookup("cast").can_fail(call),
    )
)


def _finding_nulls(call: Call) -> Call:
    """Return the call of Polars' ``is_in`` that looks for a null as for any other value."""
    return replace(call, options=(True,))


def _converts_to_look_up(call: Call) -> bool:
    """Say whether ``is_in`` first casts to a common type, which a value may not fit."""
    value, listed = call.arguments
    kinds = types.plain(value.type), types.plain(listed.type.value_type)
    return bool(kinds[0] != kinds[1] and not types.is_text(kinds[0]))


register(
    ScalarFunction(
        "column.is_in",
        boolean,
        columns=lambda call, values, listed: values.is_in(listed.values),
        cuda=CudaForm(
            _cuda_form_of("is_in").accepts,
            lambda code, call, *operands: _cuda_form_of("is_in").write(
                code, _finding_nulls(call), *operands
            ),
        ),
        can_fail=_converts_to_look_up,
        symbol="in",
    )
)


def _write_like(code: Code, call: Call, text: Operand) -> CudaResult:
    return CudaResult(write_match(code, text.code, like_pattern(str(call.options[0]))))


register(
    ScalarFunction(
        "column.like",
        boolean,
        columns=lambda call, text: text.like(call.options[0]),
        cuda=CudaForm(lambda call: types.is_string(call.arguments[0].type), _write_like),
    )
)
# Both of the values that "column.where" chooses from have the result's type.
register(
    ScalarFunction(
        "column.where",
        lambda arguments, options: arguments[1].type,
        columns=lambda call, *arguments: where(*arguments),
        cuda=_cuda_form_of("when"),
    )
)
register(
    ScalarFunction(
        "column.hash",
        lambda arguments, options: pa.uint64(),
        columns=lambda call, keys: keys.hash(),
    )
)


def _register_date_part(part: str) -> None:
    function = ScalarFunction(
        f"column.{part}",
        lambda arguments, options: pa.int64(),
        columns=lambda call, times: getattr(times, part)(),
        cuda=_cuda_form_of(f"dt.{part}"),
    )
    register(function)


for _name in ("year", "month", "day"):
    _register_date_part(_name)
