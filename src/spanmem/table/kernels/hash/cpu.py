"""The hash of keys inside CPU kernels, as keys.cuh has it for CUDA ones. Words are int64 here."""

from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_i8,
    load_i16,
    load_i32,
    load_i64,
    store_i64,
)
from spanmem.table.flat_column import ColumnDescriptor, ValueKind
from spanmem.table.layout import Ints

_STEP = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_NULL_DIGEST = 0x6E756C6C6E756C6C
_NAN_DIGEST = 0x7FF8000000000000


@inlined
def shift_right(word: int, bits: int) -> Any:
    """Shift a word as unsigned."""
    return np.int64(np.uint64(word) >> np.uint64(bits))


@inlined
def fold(state: int, word: int) -> Any:
    """Mix a word into a hash.

    The arithmetic is unsigned, because Numba lets LLVM assume that signed never overflows.
    """
    x = (np.uint64(state) + _STEP) ^ np.uint64(word)
    x = (x ^ x >> np.uint64(30)) * _FIRST_MULTIPLIER
    x = (x ^ x >> np.uint64(27)) * _SECOND_MULTIPLIER
    return np.int64(x ^ x >> np.uint64(31))


@inlined
def signed_at(data: int, width: int, row: int) -> Any:
    if width == 8:
        return load_i64(data + 8 * row)
    if width == 4:
        return np.int64(load_i32(data + 4 * row))
    return np.int64(load_i16(data + 2 * row)) if width == 2 else np.int64(load_i8(data + row))


@inlined
def unsigned_at(data: int, width: int, row: int) -> Any:
    return signed_at(data, width, row) & shift_right(-1, 64 - 8 * width)


@kernel
def float_digest(bits: int, width: int) -> Any:
    """Return the bits of a float as a float64's, with one pattern for all NaNs and both zeros."""
    value: Any
    if width == 8:
        value = np.int64(bits).view(np.float64)
    elif width == 4:
        value = np.float64(np.int32(bits).view(np.float32))
    else:
        exponent, fraction = (bits >> 10) & 31, bits & 1023
        if exponent == 31:
            value = np.nan if fraction else np.inf
        else:
            value = ((fraction + 1024) << (exponent - 1) if exponent else fraction) * 2.0**-24
        value = -value if bits < 0 else value
    if value != value:
        return _NAN_DIGEST
    return 0 if value == 0 else np.float64(value).view(np.int64)


@kernel
def _wide_digest(address: int, words: int) -> Any:
    """Digest a wide integer, without the upper words that only extend its sign."""
    while (
        words > 1 and load_i64(address + 8 * words - 8) == load_i64(address + 8 * words - 16) >> 63
    ):
        words -= 1
    digest = load_i64(address)
    for i in range(1, words):
        digest = fold(digest, load_i64(address + 8 * i))
    return digest


@kernel
def _bytes_digest(address: int, length: int) -> Any:
    digest = fold(0, length)
    done = 0
    while done + 8 <= length:
        digest = fold(digest, load_i64(address + done))
        done += 8
    if done < length:
        word = 0
        for i in range(length - done):
            word |= (load_i8(address + done + i) & 255) << 8 * i
        digest = fold(digest, word)
    return digest


@kernel
def digest_rows(key: ColumnDescriptor, first: int, out: Ints) -> None:
    """Write the digests of the rows from ``first`` on."""
    kind, width, data, mask = key.kind, key.width, key.data, key.mask
    if kind == ValueKind.SIGNED and width == 8 and not mask:
        for i in range(len(out)):
            out[i] = load_i64(data + 8 * (first + i))
        return
    for i in range(len(out)):
        row = first + i
        if kind == ValueKind.NULL or (mask and not load_i8(mask + row)):
            out[i] = _NULL_DIGEST
        elif kind == ValueKind.SIGNED:
            out[i] = signed_at(data, width, row)
        elif kind == ValueKind.UNSIGNED:
            out[i] = unsigned_at(data, width, row)
        elif kind == ValueKind.FLOAT:
            out[i] = float_digest(signed_at(data, width, row), width)
        elif kind == ValueKind.WIDE:
            out[i] = _wide_digest(data + width * row, width // 8)
        elif kind == ValueKind.BYTES:
            start = signed_at(data, width, row)
            out[i] = _bytes_digest(key.extra + start, signed_at(data, width, row + 1) - start)
        else:
            out[i] = load_i64(key.extra + 8 * unsigned_at(data, width, row))


@kernel
def write_digests(count: int, column: ColumnDescriptor, digests: int) -> None:
    block = np.empty(1024, np.int64)
    for first in range(0, count, len(block)):
        some = block[: count - first]
        digest_rows(column, first, some)
        for i in range(len(some)):
            store_i64(digests + 8 * (first + i), some[i])
