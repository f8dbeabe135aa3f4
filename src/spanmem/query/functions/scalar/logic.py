"""Three-valued logic, operations on bits, and the tests for null and NaN."""

import operator
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from spanmem.query.expr.nodes import Call
from spanmem.query.expr.traversal import AND
from spanmem.query.functions.cuda import (
    Code,
    CudaForm,
    CudaResult,
    Operand,
    all_of,
    any_of,
    c_type,
    template,
)
from spanmem.query.functions.polars_forms import method, register_polars
from spanmem.query.functions.registry import (
    ScalarFunction,
    boolean,
    never,
    register,
)
from spanmem.query.functions.scalar.operands import all_are, are_alike, is_plain_number

_are_booleans = all_are(pa.types.is_boolean)


def _write_and(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    # One false operand decides, whatever the other is. The value is then false in any case.
    both = all_of(a.valid, b.valid)
    valid = any_of(both, all_of(a.valid, f"!{a.code}"), all_of(b.valid, f"!{b.code}"))
    return CudaResult(f"{a.code} & {b.code}", valid=valid)


def _write_or(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    valid = any_of(all_of(a.valid, b.valid), all_of(a.valid, a.code), all_of(b.valid, b.code))
    return CudaResult(f"{a.code} | {b.code}", valid=valid)


def _register_logic(name: str, apply: Callable[..., Any], write: Callable[..., CudaResult]) -> None:
    def form(call: Call, *arguments: Any) -> Any:
        if isinstance(arguments[0], pa.Scalar):  # Only the second knows the operator.
            return apply(*reversed(arguments))
        return apply(*arguments)

    cuda = CudaForm(_are_booleans, write)
    register(ScalarFunction(name, boolean, form, form, cuda, symbol=name))


_register_logic(AND, operator.and_, _write_and)
_register_logic("or", operator.or_, _write_or)
_register_logic("not", operator.invert, template("!{}"))


def _has_value(call: Call) -> bool:
    return c_type(call.arguments[0].type) is not None


register(
    ScalarFunction(
        "is_null",
        boolean,
        polars=method("is_null"),
        columns=lambda call, column: column.is_null(),
        cuda=CudaForm(_has_value, lambda code, call, a: CudaResult(f"!{a.valid}", valid="true")),
    )
)
register(
    ScalarFunction(
        "is_not_null",
        boolean,
        polars=method("is_not_null"),
        columns=lambda call, column: ~column.is_null(),
        cuda=CudaForm(_has_value, lambda code, call, a: CudaResult(a.valid, valid="true")),
    )
)


def _have_bits(call: Call) -> bool:
    type = call.arguments[0].type
    return are_alike(*call.arguments) and (pa.types.is_integer(type) or pa.types.is_boolean(type))


for _name, _method, _text in (
    ("bit_and", "and_", "{} & {}"),
    ("bit_or", "or_", "{} | {}"),
    ("bit_not", "not_", "~{}"),
    ("xor", "xor", "{} ^ {}"),
):
    register_polars(_name, method(_method), CudaForm(_have_bits, template(_text)), never)

for _name, _text in (
    ("is_nan", "fn::is_nan({0})"),
    ("is_not_nan", "!fn::is_nan({0})"),
    ("is_finite", "fn::is_finite({0})"),
    ("is_infinite", "!fn::is_nan({0}) && !fn::is_finite({0})"),
):
    register_polars(
        _name, method(_name), CudaForm(all_are(is_plain_number), template(_text)), never
    )
