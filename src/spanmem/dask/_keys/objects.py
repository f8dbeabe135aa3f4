"""Computes the digests of Python objects, for key columns that are not all text."""

import datetime as dt
import functools
import math
import numbers
import uuid
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spanmem.table.flat_column import ColumnDescriptor, ValueKind
from spanmem.table.kernels.hash.cpu import digest_rows, fold

_MICROSECOND = dt.timedelta(microseconds=1)


def digest_objects(values: Any) -> pa.Array:
    """Return each object's digest as an int64, which hashes as the object would in a typed column.

    That works because an integer is its own digest. Each is found from its value alone, whereas the
    type that Arrow would infer depends on the other rows.

    Since 1 == 1.0 == Decimal("1.00"), a whole number of any class counts as an integer.
    """
    codes, distinct = pd.factorize(np.asarray(values))
    digests = np.fromiter(map(_digest, distinct), np.int64, len(distinct))
    return pa.array(digests).take(pa.array(codes, mask=codes < 0))


def _digest(value: Any) -> int:
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else pd.Timedelta(value)
    match value:
        case str():
            return _digest(value.encode())
        case bytes():
            return _digest_bytes(value)
        case uuid.UUID():
            return _digest(value.bytes)
        case numbers.Real() | Decimal() | np.bool_():
            return _digest_number(value)
        case dt.datetime():
            return int(pd.Timestamp(value).as_unit("us").asm8.view(np.int64))
        case dt.timedelta():
            return value // _MICROSECOND
        case dt.date() | dt.time():
            return int(pa.scalar(value).value)
        case pd.Period():
            return int(value.ordinal)
        case pd.Interval():
            return _digest(value.left)
        case tuple():
            items = (0 if pd.isna(item) is True else _digest(item) for item in value)
            return int(functools.reduce(fold, items, 0))
    raise TypeError(f"it holds a {type(value).__name__}; convert it to numbers, text or times")


def _digest_number(value: Any) -> int:
    if math.isfinite(value) and value == int(value):
        return (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)  # wrapped into an int64
    return int(np.float64(value).view(np.int64))


def _digest_bytes(value: bytes) -> int:
    """Run the hash kernel on a binary column of one row."""
    data = np.frombuffer(value, np.uint8)
    offsets = np.array([0, len(value)], np.int64)
    key = ColumnDescriptor(
        kind=int(ValueKind.BYTES), width=8, data=offsets.ctypes.data, extra=data.ctypes.data
    )
    digest = np.empty(1, np.int64)
    digest_rows(key, 0, digest)
    return int(digest[0])
