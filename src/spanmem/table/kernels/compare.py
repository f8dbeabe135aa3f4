"""The Numba twin of compare.cuh. A table of keys is passed by its address."""

from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import inlined, kernel, load_i8, load_i64
from spanmem.table.flat_column import ColumnDescriptor, ValueKind
from spanmem.table.kernels.hash.cpu import float_digest, signed_at, unsigned_at

SIGN_BIT = -(1 << 63)


@inlined
def key_at(keys: int, index: int) -> ColumnDescriptor:
    at = keys + 40 * index
    return load_i64(at), load_i64(at + 8), load_i64(at + 16), load_i64(at + 24), load_i64(at + 32)


@inlined
def is_null(key: ColumnDescriptor, row: int) -> bool:
    return bool(key[3] != 0 and load_i8(key[3] + row) == 0)


@inlined
def is_below(a: int, b: int) -> bool:
    """As unsigned words."""
    return bool(np.uint64(a) < np.uint64(b))


@inlined
def ordered_at(key: ColumnDescriptor, row: int) -> Any:
    """Unlike its twin's, these words are in order when they are signed."""
    if key[0] == ValueKind.UNSIGNED:
        return unsigned_at(key[2], key[1], row) ^ SIGN_BIT
    word = signed_at(key[2], key[1], row)
    if key[0] == ValueKind.FLOAT:
        word = float_digest(word, key[1])
        return ~word ^ SIGN_BIT if word < 0 else word
    return word


@inlined
def exact_at(key: ColumnDescriptor, row: int) -> tuple[int, int]:
    """The lower word and the upper."""
    if key[0] == ValueKind.WIDE:
        return load_i64(key[2] + row * key[1]), load_i64(key[2] + row * key[1] + 8)
    if key[0] == ValueKind.UNSIGNED:
        return unsigned_at(key[2], key[1], row), 0
    low = signed_at(key[2], key[1], row)
    return low, low >> 63


@inlined
def three_way(a: int, b: int) -> int:
    return int(a > b) - int(a < b)


@kernel
def compare_values(a: ColumnDescriptor, i: int, b: ColumnDescriptor, j: int) -> int:
    if a[0] == ValueKind.BYTES:
        x, y = load_i64(a[2] + 8 * i), load_i64(b[2] + 8 * j)
        x_length, y_length = load_i64(a[2] + 8 * i + 8) - x, load_i64(b[2] + 8 * j + 8) - y
        for at in range(min(x_length, y_length)):
            order = three_way(load_i8(a[4] + x + at) & 255, load_i8(b[4] + y + at) & 255)
            if order:
                return order
        return three_way(x_length, y_length)
    if a[0] != ValueKind.WIDE:
        return three_way(ordered_at(a, i), ordered_at(b, j))
    flip = 0
    for at in range(a[1] - 8, -1, -8):
        x, y = load_i64(a[2] + i * a[1] + at), load_i64(b[2] + j * a[1] + at)
        if x != y:
            return three_way(x ^ flip, y ^ flip)
        flip = SIGN_BIT
    return 0


@kernel
def compare_rows(a: int, i: int, b: int, j: int, key_count: int, signs: int) -> int:
    for k in range(key_count):
        x, y = key_at(a, k), key_at(b, k)
        x_null, y_null = is_null(x, i), is_null(y, j)
        if x_null != y_null:
            return int(x_null) - int(y_null)
        order = 0 if x_null else compare_values(x, i, y, j)
        if order:
            return order * int(load_i64(signs + 8 * k)) if signs else order
    return 0
