"""What Column's kernels are given: vectors and constants."""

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
from spanmem.table.flat_column import BOOL, FLOAT64, INT64, FlatColumn, ValueKind, kind_and_width

KERNELS = KernelModule(__file__)
TILE = 1024  # as in kernels.cu
_is = pa.types


class ScalarOp(enum.IntEnum):
    """As in kernels.cu."""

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
    """The orders of two values for which a comparison is true."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    UNORDERED = 8


@dataclass(frozen=True)
class ScalarOperand:
    """``raw`` is the integer that Arrow stores, a float, bytes, or None for null."""

    type: pa.DataType
    raw: Any
    mask: None = None

    @classmethod
    def of(cls, scalar: pa.Scalar) -> "ScalarOperand":
        if not scalar.is_valid:
            return cls(types.plain(scalar.type), None)
        while isinstance(scalar, pa.ExtensionScalar | pa.DictionaryScalar):
            scalar = scalar.value
        type = scalar.type
        if types.is_text(type):
            return cls(type, scalar.as_buffer().to_pybytes())
        if _is.is_decimal(type) or _is.is_temporal(type):
            stored = pa.repeat(scalar, 1).buffers()[1].to_pybytes()[: type.byte_width]
            return cls(type, int.from_bytes(stored, "little", signed=True))
        if types.is_number(type) or type == BOOL:
            return cls(type, scalar.as_py() + 0)
        raise TypeError(f"{scalar.as_py()!r} is no number, text, date or boolean")


Operand = FlatColumn | ScalarOperand


def literal(value: Any, beside: pa.DataType) -> pa.Scalar:
    """A Python value, with the type that it has beside a column of another."""
    if isinstance(value, pa.Scalar):
        return value
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if value is None:
        return pa.scalar(None, beside)
    if isinstance(value, int | float) and not isinstance(value, bool):
        would_round = beside == FLOAT64 and abs(value) <= 1 << 64 and float(value) != value
        if isinstance(value, float) or (_is.is_floating(beside) and not would_round):
            return pa.scalar(float(value), beside if _is.is_float32(beside) else FLOAT64)
        if beside == pa.uint64() and 0 <= value < 1 << 64:
            return pa.scalar(value, beside)
        if not _is.is_decimal(beside) and -(1 << 63) <= value < 1 << 63:
            return pa.scalar(value, INT64)
        if (digits := len(str(abs(value)))) > types.MAX_DIGITS:
            raise OverflowError(f"{value} has more than {types.MAX_DIGITS} digits")
        return pa.scalar(value, pa.decimal128(digits, 0))
    if isinstance(value, str) and (_is.is_date(beside) or _is.is_timestamp(beside)):
        return pa.scalar(value).cast(beside)
    if isinstance(value, np.datetime64) and type(value.item()) is datetime.date:
        value = value.item()
    if getattr(value, "nanosecond", 0) and isinstance(value, datetime.datetime):  # pandas'
        return pa.scalar(value, pa.timestamp("ns", pa.scalar(value).type.tz))
    if getattr(value, "nanoseconds", 0) and isinstance(value, datetime.timedelta):
        return pa.scalar(value, pa.duration("ns"))
    if getattr(value, "ndim", 0):
        raise TypeError("an array is no Column; put it in a table with Table.from_arrow first")
    try:
        return pa.scalar(value)
    except (pa.ArrowException, TypeError):
        raise TypeError(f"{value!r} is no Column, number, text, date or boolean") from None


def pair(number: int) -> tuple[int, int]:
    """The lower word and the upper, each signed."""
    low, high = struct.unpack("<qq", number.to_bytes(16, "little", signed=True))
    return low, high


def bits_of(number: float) -> int:
    return int(struct.unpack("<q", struct.pack("<d", number))[0])


def describe(work: Work, operand: Operand, factor: int = 1) -> tuple[int, ...]:
    """An ``Operand`` of kernels.cu."""
    if isinstance(operand, FlatColumn):
        return (*operand.descriptor(work), 0, 0, *pair(factor))
    (kind, width), raw, text = kind_and_width(operand.type), operand.raw, 0
    if raw is None:
        kind, raw = int(ValueKind.NULL), 0
    elif isinstance(raw, bytes):
        text = upload_words(work, [np.frombuffer(raw + bytes(8 - len(raw) % 8), np.int64).tolist()])
        raw = len(raw)
    elif isinstance(raw, float):
        raw = bits_of(raw)
    return (kind, width, 0, 0, text, *pair(raw), *pair(factor))
