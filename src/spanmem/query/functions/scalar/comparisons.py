"""Comparisons. As in Polars, a NaN equals a NaN and is greater than every number."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device.arrays import Array
from spanmem.query.expr.nodes import Call, Literal
from spanmem.query.functions.cuda import (
    Code,
    CudaForm,
    CudaResult,
    Operand,
    all_of,
    any_of,
    c_type,
)
from spanmem.query.functions.numpy_forms import NumpyForm
from spanmem.query.functions.polars_forms import method
from spanmem.query.functions.registry import ScalarFunction, boolean, register
from spanmem.query.functions.scalar import decimals, fixed_point
from spanmem.query.functions.scalar.operands import are_alike
from spanmem.table import types
from spanmem.table.column import Column
from spanmem.table.layout import as_large, value_width

_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _has_cuda_form(call: Call) -> bool:
    a, b = call.arguments
    if fixed_point.is_exact_number(a.type) and fixed_point.is_exact_number(b.type):
        return True
    return are_alike(a, b) and c_type(a.type) is not None


def _comparison(code: Code, symbol: str, call: Call, a: Operand, b: Operand) -> str:
    """Return the C++ that compares two values, whether or not they are null."""
    type = call.arguments[0].type
    if types.is_fixed_point(type):
        left, right = fixed_point.aligned(code, call.arguments, a, b)
        return f"{left.code} {symbol} {right.code}"
    if not (pa.types.is_floating(type) or types.is_text(type)):
        return f"{a.code} {symbol} {b.code}"
    if symbol in (">", "<="):
        a, b, symbol = b, a, _MIRRORED[symbol]
    negation = "!" if symbol in ("!=", ">=") else ""
    function = "equal" if symbol in ("==", "!=") else "less"
    return f"{negation}fn::{function}({a.code}, {b.code})"


def _has_dictionary(call: Call) -> bool:
    """Say whether a side is a dictionary, which may be an Enum that lacks the other's value."""
    return any(pa.types.is_dictionary(argument.type) for argument in call.arguments)


def _columns_agree(call: Call) -> bool:
    """Say whether `Column` compares these types as Polars does."""
    a, b = call.arguments
    if types.is_fixed_point(a.type) and types.is_fixed_point(b.type):
        return True
    is_plain = types.has_time_unit(a.type) or types.is_text(a.type) or pa.types.is_boolean(a.type)
    return is_plain and are_alike(a, b)


def _are_stored_as_integers(call: Call) -> bool:
    type = call.arguments[0].type
    return _has_cuda_form(call) and (types.is_fixed_point(type) or types.has_time_unit(type))


def _register_comparison(name: str, symbol: str) -> None:
    def on_columns(call: Call, a: Any, b: Any) -> Column:
        if isinstance(a, Column):
            result: Column = _OPERATORS[symbol](a, b)
        else:
            result = _OPERATORS[_MIRRORED[symbol]](b, a)
        return result

    def write(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
        return CudaResult(_comparison(code, symbol, call, a, b))

    def in_numpy(call: Call, result: Array, *values: Array | int) -> Array | None:
        sides = decimals.aligned_arrays(call.arguments, values)
        return sides and getattr(np, name)(*sides, out=result)

    function = ScalarFunction(
        name,
        boolean,
        polars=lambda call, a, b: _OPERATORS[symbol](a, b),
        columns=on_columns,
        cuda=CudaForm(_has_cuda_form, write),
        can_fail=_has_dictionary,
        prefers_columns=_columns_agree,
        numpy=NumpyForm(_are_stored_as_integers, in_numpy),
        symbol=symbol,
    )
    register(function)


def _write_equal_missing(code: Code, call: Call, a: Operand, b: Operand) -> CudaResult:
    equal = _comparison(code, "==", call, a, b)
    both_null = f"!{a.valid} && !{b.valid}"
    return CudaResult(any_of(all_of(a.valid, b.valid, equal), both_null), valid="true")


def _is_in_a_literal_list(call: Call) -> bool:
    value, listed = call.arguments
    if not (isinstance(listed, Literal) and isinstance(listed.value, pa.ListScalar)):
        return False
    item = Literal(pa.scalar(None, listed.type.value_type))
    return listed.value.is_valid and are_alike(value, item) and c_type(value.type) is not None


def _write_is_in(code: Code, call: Call, value: Operand, _: Operand) -> CudaResult:
    listed = call.arguments[1]
    assert isinstance(listed, Literal)
    items = listed.value.values
    values = items.cast(as_large(items.type) or items.type).drop_null()
    table = code.constant_bytes(_search_table(values))
    found = f"fn::is_in({value.code}, {table}, {code.word(len(values))})"
    if not any(call.options):
        return CudaResult(found)
    lists_null = code.word(int(items.null_count > 0))
    return CudaResult(f"{value.valid} ? {found} : {lists_null} != 0", valid="true")


def _search_table(items: pa.Array) -> bytes:
    """Lay out values that are not null in order, as ``fn::is_in`` reads them."""
    if not len(items):
        return b""
    if types.is_text(items.type):
        keys = pa.table({"length": pc.binary_length(items), "bytes": items})
        texts = keys.sort_by([("length", "ascending"), ("bytes", "ascending")])["bytes"].chunk(0)
        offsets = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1)
        return (offsets + offsets.nbytes).tobytes() + bytes(texts.buffers()[2])
    sortable = items
    if pa.types.is_decimal(items.type):  # Some releases of Arrow cannot sort narrow decimals.
        sortable = items.cast(pa.decimal128(items.type.precision, items.type.scale))
    values = (items.cast(pa.uint8()) if pa.types.is_boolean(items.type) else sortable).sort()
    stored = np.frombuffer(values.buffers()[1], np.uint8, len(values) * values.type.byte_width)
    return stored.reshape(len(values), -1)[:, : value_width(items.type)].tobytes()


for _name, _symbol in (
    ("equal", "=="),
    ("not_equal", "!="),
    ("less", "<"),
    ("less_equal", "<="),
    ("greater", ">"),
    ("greater_equal", ">="),
):
    _register_comparison(_name, _symbol)

register(
    ScalarFunction(
        "equal_missing",
        boolean,
        polars=method("eq_missing"),
        cuda=CudaForm(_has_cuda_form, _write_equal_missing),
        can_fail=_has_dictionary,
    )
)
# A null gives null, unless the call has the option True: it is then looked for as any value is.
register(
    ScalarFunction(
        "is_in",
        boolean,
        polars=lambda call, value, listed: value.is_in(listed, nulls_equal=any(call.options)),
        cuda=CudaForm(_is_in_a_literal_list, _write_is_in),
        can_fail=_has_dictionary,
        symbol="in",
    )
)
