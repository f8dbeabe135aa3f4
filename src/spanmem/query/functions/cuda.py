"""What a function's CUDA form is made of, and how generated code holds values.

A form gives the C++ that computes one row. It may use codegen/cuda/row_functions.cuh.
Values go into parameters and never into the text, so that one compilation serves them all.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from spanmem.query.expr.nodes import Call
from spanmem.table import types
from spanmem.table.kernels.compute.operands import ScalarOperand
from spanmem.table.layout import as_large, value_width

_SIGNED = {1: "i8", 2: "short", 4: "int", 8: "i64", 16: "i128"}
_c_types_by_type_id: dict[int, str | None] = {}
_FLOATS = {pa.float32(): "float", pa.float64(): "double"}


class Code(Protocol):
    """What a form may use of codegen's `CodeBuilder`."""

    def word(self, value: int = 0) -> str: ...

    def constant_bytes(self, data: bytes) -> str: ...

    def declare(self, c_type: str, code: str) -> str: ...

    def fail_if(self, condition: str) -> None: ...


class Operand(Protocol):
    """An argument's value, as two C++ expressions that are cheap to repeat.

    Under a null, ``code`` has any bits, on which a form must not trap.
    """

    @property
    def code(self) -> str: ...

    @property
    def valid(self) -> str: ...


@dataclass(frozen=True)
class CudaResult:
    """A call's result, as C++ expressions. By default it is null where any argument is."""

    code: str
    """The value, which is then converted to the `c_type` of the call's type."""
    null_if: str = ""
    """A further condition that makes the result null."""
    fails_if: str = ""
    """The condition under which a valid row needs the function's other form, which may raise."""
    valid: str | None = None
    """Replaces the default, for a function that can make a value of nulls."""
    needs: tuple[str, ...] = ()
    """For each argument, the condition under which its failure counts. The default is always."""


@dataclass(frozen=True)
class CudaForm:
    """The C++ of a function."""

    accepts: Callable[[Call], bool]
    """Says whether there is C++ for a call's types, options and literals."""
    write: Callable[..., CudaResult]
    """Takes a `Code`, the call, and then an `Operand` for each argument."""


def first_of(*forms: CudaForm) -> CudaForm:
    """Make the form that passes a call to the first of some forms that accepts it."""

    def write(code: Code, call: Call, *operands: Operand) -> CudaResult:
        form = next(form for form in forms if form.accepts(call))
        return form.write(code, call, *operands)

    return CudaForm(lambda call: any(form.accepts(call) for form in forms), write)


def template(text: str) -> Callable[..., CudaResult]:
    """Make a `CudaForm.write` of a C++ expression with a pair of braces for each argument."""
    return lambda code, call, *operands: CudaResult(text.format(*(each.code for each in operands)))


def c_type(type: pa.DataType) -> str | None:
    """Return the C++ type in which generated code holds a value, or None if it has none.

    That is the type in which a batch stores it, but ``bool`` for a boolean and ``Text`` for text.
    """
    if isinstance(type, pa.Decimal128Type):
        return _SIGNED[value_width(type)]
    if type.id not in _c_types_by_type_id:
        _c_types_by_type_id[type.id] = _find_c_type(type)
    return _c_types_by_type_id[type.id]


def _find_c_type(type: pa.DataType) -> str | None:
    if isinstance(type, pa.BaseExtensionType) or pa.types.is_decimal256(type):
        return None
    if pa.types.is_boolean(type):
        return "bool"
    if pa.types.is_unsigned_integer(type):
        return f"u{type.bit_width}"
    if types.is_fixed_point(type) or types.has_time_unit(type):
        return _SIGNED[value_width(type)]
    return "Text" if as_large(type) else _FLOATS.get(type)


def stored_value(scalar: pa.Scalar) -> int | float | bytes | None:
    """Return a flat scalar as a batch stores it, or None for a null."""
    stored: int | float | bytes | None = ScalarOperand.of(scalar).raw
    if pa.types.is_floating(scalar.type) and scalar.is_valid:
        return float(scalar.as_py())  # This keeps the sign of a zero.
    return stored


def constant(code: Code, value: int | float | bytes) -> str:
    """Add a parameter. Return its code: an ``i64`` or an ``i128``, a ``double``, or a ``Text``."""
    if isinstance(value, bytes):
        return f"Text{{{code.constant_bytes(value)}, {code.word(len(value))}}}"
    if isinstance(value, float):
        (bits,) = struct.unpack("<q", struct.pack("<d", value))
        return f"fn::double_of({code.word(bits)})"
    if -(1 << 63) <= value < 1 << 63:
        return code.word(value)
    high, low = divmod(value, 1 << 64)
    return f"fn::from_words({code.word(high)}, {code.word(low)})"


def integer(value: int) -> str:
    """Write an integer that follows from types alone, and so may be in the text."""
    if abs(value) < 1 << 63:
        return f"{value}ll"
    high, low = divmod(value, 1 << 64)
    return f"fn::from_words({high}ll, {low}ull)"


def all_of(*conditions: str) -> str:
    """Join conditions with AND. Those that are empty or always true are left out."""
    open_ones = [each for each in dict.fromkeys(conditions) if each not in ("", "true")]
    if len(open_ones) < 2:
        return open_ones[0] if open_ones else "true"
    return " && ".join(f"({each})" for each in open_ones)


def any_of(*conditions: str) -> str:
    """Join conditions with OR. Those that are empty are left out, and none at all gives ""."""
    if "true" in conditions:
        return "true"
    return " || ".join(f"({each})" for each in conditions if each)
