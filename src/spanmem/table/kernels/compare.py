"""Reads and orders values inside CPU kernels, as compare.cuh does inside CUDA ones.

-0.0 equals 0.0, and all NaNs are equal and above all numbers. An array of column descriptors is
passed by its address.
"""

from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import inlined, kernel, load_i8, load_i64
from spanmem.table.flat_column import DESCRIPTOR_BYTES, ColumnDescriptor, ValueKind
from spanmem.table.kernels.hash.cpu import float_digest, signed_at, unsigned_at
from spanmem.table.kernels.int128 import Int128

SIGN_BIT = -(1 << 63)


@inlined
def descriptor_at(descriptors: int, index: int) -> ColumnDescriptor:
    """Read one descriptor of an array."""
    at = descriptors + DESCRIPTOR_BYTES * index
    return ColumnDescriptor(
        kind=load_i64(at),
        width=load_i64(at + 8),
        data=load_i64(at + 16),
        mask=load_i64(at + 24),
        extra=load_i64(at + 32),
    )


@inlined
def is_null(column: ColumnDescriptor, row: int) -> bool:
    return bool(column.mask != 0 and load_i8(column.mask + row) == 0)


@inlined
def is_below(a: int, b: int) -> bool:
    """Compare two words as unsigned."""
    return bool(np.uint64(a) < np.uint64(b))


@inlined
def ordered_at(column: ColumnDescriptor, row: int) -> Any:
    """Return a number of up to 8 bytes as a word that keeps the numbers' order.

    These words are in order as signed integers, whereas those of compare.cuh are as unsigned ones.
    """
    if column.kind == ValueKind.UNSIGNED:
        return unsigned_at(column.data, column.width, row) ^ SIGN_BIT
    word = signed_at(column.data, column.width, row)
    if column.kind == ValueKind.FLOAT:
        word = float_digest(word, column.width)
        return ~word ^ SIGN_BIT if word < 0 else word
    return word


@inlined
def fixed_point_at(column: ColumnDescriptor, row: int) -> Int128:
    """Return an integer, or a decimal's lowest 128 bits."""
    if column.kind == ValueKind.WIDE:
        at = column.data + row * column.width
        return Int128(low=load_i64(at), high=load_i64(at + 8))
    if column.kind == ValueKind.UNSIGNED:
        return Int128(low=unsigned_at(column.data, column.width, row), high=0)
    low = signed_at(column.data, column.width, row)
    return Int128(low=low, high=low >> 63)


@inlined
def three_way(a: int, b: int) -> int:
    """Return -1, 0 or 1 as ``a`` is below, equal to or above ``b``."""
    return int(a > b) - int(a < b)


@kernel
def compare_values(a: ColumnDescriptor, i: int, b: ColumnDescriptor, j: int) -> int:
    """Return the `three_way` order of two values of one type that are not null."""
    if a.kind == ValueKind.BYTES:
        a_start, b_start = signed_at(a.data, a.width, i), signed_at(b.data, b.width, j)
        a_length = signed_at(a.data, a.width, i + 1) - a_start
        b_length = signed_at(b.data, b.width, j + 1) - b_start
        for at in range(min(a_length, b_length)):
            a_byte = load_i8(a.extra + a_start + at) & 255
            b_byte = load_i8(b.extra + b_start + at) & 255
            order = three_way(a_byte, b_byte)
            if order:
                return order
        return three_way(a_length, b_length)
    if a.kind != ValueKind.WIDE:
        return three_way(ordered_at(a, i), ordered_at(b, j))
    width = a.width
    flip = 0  # Only the highest word is signed.
    for at in range(width - 8, -1, -8):
        a_word, b_word = load_i64(a.data + i * width + at), load_i64(b.data + j * width + at)
        if a_word != b_word:
            return three_way(a_word ^ flip, b_word ^ flip)
        flip = SIGN_BIT
    return 0


@kernel
def compare_rows(a: int, i: int, b: int, j: int, key_count: int, signs: int) -> int:
    """Return the `three_way` order of two rows by their keys. Nulls are equal, and last.

    ``signs`` is 0, or the address of a word for each key, which is negative if the key descends,
    and even if its nulls come first.
    """
    for k in range(key_count):
        a_key, b_key = descriptor_at(a, k), descriptor_at(b, k)
        a_null, b_null = is_null(a_key, i), is_null(b_key, j)
        if a_null != b_null:
            nulls_first = signs != 0 and load_i64(signs + 8 * k) % 2 == 0
            return int(b_null) - int(a_null) if nulls_first else int(a_null) - int(b_null)
        order = 0 if a_null else compare_values(a_key, i, b_key, j)
        if order:
            return order * int(load_i64(signs + 8 * k)) if signs else order
    return 0
