"""The operands of the compute kernels, which are flat columns and scalars, and their operations."""

import datetime
import enum
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.scalars import upload_words
from spanmem.runtime.work import Work
from spanmem.table import types
from spanmem.table.flat_column import (
    BOOL,
    FLOAT64,
    INT64,
    ColumnDescriptor,
    FlatColumn,
    ValueKind,
    kind_and_width,
)
from spanmem.table.kernels.compute.structs import OperandDescriptor
from spanmem.table.kernels.int128 import Int128

KERNELS = KernelModule(__file__)
TILE = 1024  # as in kernels.cu


class ScalarOp(enum.IntEnum):
    """The operations on each row's values. kernels.cu has the same numbers."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    COPY = 4
    AND = 5
    OR = 6
    NOT = 7
    ROOT = 8


class CompareFlags(enum.IntFlag):
    """The orders of two values for which a comparison is true. So ``<=`` is ``LESS | EQUAL``."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    UNORDERED = 8
    """One of the values is a NaN."""

    @property
    def needs_order(self) -> bool:
        """Whether the comparison tells less from greater, as == and != do not."""
        return bool(self & CompareFlags.LESS) != bool(self & CompareFlags.GREATER)


@dataclass(frozen=True)
class ScalarOperand:
    """A ScalarOperand is one value that stands for every row.

    ``raw`` is the integer that Arrow stores, a float, bytes, or None for null.
    """

    type: pa.DataType
    raw: Any
    mask: None = None
    """Lets code read the mask of any `Operand`."""

    @classmethod
    def of(cls, scalar: pa.Scalar) -> "ScalarOperand":
        """Convert one of pyarrow's scalars. Raises `TypeError` if it is nested."""
        while scalar.is_valid and isinstance(scalar, pa.ExtensionScalar | pa.DictionaryScalar):
            scalar = scalar.value
        if not scalar.is_valid:
            return cls(types.plain(scalar.type), None)
        type = scalar.type
        if types.is_text(type):
            return cls(type, scalar.as_buffer().to_pybytes())
        if pa.types.is_decimal(type) or pa.types.is_temporal(type):
            stored = pa.repeat(scalar, 1).buffers()[1].to_pybytes()[: type.byte_width]
            return cls(type, int.from_bytes(stored, "little", signed=True))
        if type == BOOL:
            return cls(type, int(scalar.as_py()))
        if types.is_number(type):
            return cls(type, scalar.as_py() + 0)
        raise TypeError(f"{scalar.as_py()!r} is no number, text, date or boolean")


Operand = FlatColumn | ScalarOperand


def literal(value: Any, beside: pa.DataType) -> pa.Scalar:
    """Convert a Python value to the scalar that it means next to a column of type ``beside``."""
    if isinstance(value, pa.Scalar):
        return value
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if value is None:
        return pa.scalar(None, beside)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _number_literal(value, beside)
    if isinstance(value, str) and types.is_date_or_timestamp(beside):
        return pa.scalar(value).cast(beside)
    if isinstance(value, np.datetime64) and type(value.item()) is datetime.date:
        value = value.item()
    # pandas' Timestamp and Timedelta have nanoseconds, which pyarrow would drop.
    if getattr(value, "nanosecond", 0) and isinstance(value, datetime.datetime):
        return pa.scalar(value, pa.timestamp("ns", pa.scalar(value).type.tz))
    if getattr(value, "nanoseconds", 0) and isinstance(value, datetime.timedelta):
        return pa.scalar(value, pa.duration("ns"))
    if getattr(value, "ndim", 0):
        raise TypeError("an array is no Column; put it in a table with Table.from_arrow first")
    try:
        return pa.scalar(value)
    except (pa.ArrowException, TypeError):
        raise TypeError(f"{value!r} is no Column, number, text, date or boolean") from None


def _number_literal(value: int | float, beside: pa.DataType) -> pa.Scalar:
    would_round = beside == FLOAT64 and abs(value) <= 1 << 64 and float(value) != value
    if isinstance(value, float) or (pa.types.is_floating(beside) and not would_round):
        return pa.scalar(float(value), beside if pa.types.is_float32(beside) else FLOAT64)
    if beside == pa.uint64() and 0 <= value < 1 << 64:
        return pa.scalar(value, beside)
    if not pa.types.is_decimal(beside) and -(1 << 63) <= value < 1 << 63:
        return pa.scalar(value, INT64)
    digits = len(str(abs(value)))
    if digits > types.MAX_DIGITS:
        raise OverflowError(f"{value} has more than {types.MAX_DIGITS} digits")
    return pa.scalar(value, pa.decimal128(digits, 0))


def bits_of(number: float) -> int:
    """Return the bits of a float64 as a signed word."""
    return int(struct.unpack("<q", struct.pack("<d", number))[0])


def describe(work: Work, operand: Operand, factor: int = 1) -> OperandDescriptor:
    """Describe an operand to a kernel. The addresses are valid during ``work``."""
    if isinstance(operand, FlatColumn):
        column, constant = operand.descriptor(work), 0
    else:
        column, constant = _describe_scalar(work, operand)
    return OperandDescriptor(column=column, constant=Int128.of(constant), factor=Int128.of(factor))


def _describe_scalar(work: Work, operand: ScalarOperand) -> tuple[ColumnDescriptor, int]:
    """Return a column with no data, and the constant that stands for its values."""
    kind, width = kind_and_width(operand.type)
    constant, text = operand.raw, 0
    if constant is None:
        kind, constant = int(ValueKind.NULL), 0
    elif isinstance(constant, bytes):
        padded = constant + bytes(8 - len(constant) % 8)
        text = upload_words(work, [np.frombuffer(padded, np.int64).tolist()])
        constant = len(constant)
    elif isinstance(constant, float):
        constant = bits_of(constant)
    return ColumnDescriptor(kind=kind, width=width, extra=text), constant
