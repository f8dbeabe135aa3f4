"""The Numba twins of the exact kernels. Arrow refuses a decimal product that might overflow."""

from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    high_product,
    inlined,
    kernel,
    load_i8,
    load_i64,
    store_f64,
    store_i8,
    store_i16,
    store_i32,
    store_i64,
)
from spanmem.table.flat_column import ColumnDescriptor, ValueKind
from spanmem.table.kernels.compare import exact_at, is_below, is_null, three_way
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.kernels.hash.cpu import float_digest, shift_right, signed_at

Wide = tuple[int, int]
"""The lower word and the upper."""
_MOST = (1 << 63) - 1


@inlined
def _negated(a: Wide) -> Wide:
    return -a[0], ~a[1] + (a[0] == 0)


@inlined
def _order(a: Wide, b: Wide) -> int:
    return three_way(a[1], b[1]) if a[1] != b[1] else three_way(a[0] ^ ~_MOST, b[0] ^ ~_MOST)


@kernel
def _long_product(a: Wide, b: Wide) -> tuple[Wide, bool]:
    x, y = _negated(a) if a[1] < 0 else a, _negated(b) if b[1] < 0 else b
    if y[1]:
        x, y = y, x
    carried = high_product(x[0], y[0])
    high = x[1] * y[0] + carried
    lost = y[1] != 0 or high_product(x[1], y[0]) != 0 or is_below(high, carried) or high < 0
    size = (-1, _MOST) if lost else (x[0] * y[0], high)
    return _negated(size) if (a[1] < 0) != (b[1] < 0) else size, lost


@inlined
def _product(a: Wide, b: Wide) -> tuple[Wide, bool]:
    if a[1] != a[0] >> 63 or b[1] != b[0] >> 63:
        return _long_product(a, b)
    return (a[0] * b[0], high_product(a[0], b[0]) - (a[1] & b[0]) - (b[1] & a[0])), False


@kernel
def _quotient(a: Wide, b: Wide, floors: int) -> Wide:
    """Only decimals are wider than a word, and they never round down."""
    if a[1] == a[0] >> 63 and b[1] == b[0] >> 63:
        low = a[0] // b[0] + (not floors and a[0] < 0 and a[0] % b[0] != 0)
        return low, low >> 63
    (low, high), rest = _negated(a) if a[1] < 0 else a, (0, 0)
    for _ in range(128):
        rest = rest[0] << 1 | shift_right(high, 63), rest[1] << 1 | shift_right(rest[0], 63)
        low, high = low << 1, high << 1 | shift_right(low, 63)
        if rest[1] < 0 or _order(rest, b) >= 0:
            low, rest = low | 1, (rest[0] - b[0], rest[1] - b[1] - is_below(rest[0], b[0]))
    return _negated((low, high)) if a[1] < 0 else (low, high)


@inlined
def _load(operand: Any, row: int) -> tuple[Wide, bool]:
    value, lost = exact_at(operand[:5], row) if operand[2] else operand[5:7], False
    if operand[1] == 32 and operand[2]:
        upper = load_i64(operand[2] + 32 * row + 16), load_i64(operand[2] + 32 * row + 24)
        if upper[0] != value[1] >> 63 or upper[1] != upper[0]:
            value, lost = (1, ~_MOST) if upper[1] < 0 else (-1, _MOST), True
    if operand[7] == 1 and operand[8] == 0:
        return value, lost
    value, more = _product(value, operand[7:9])
    return value, lost or more


@inlined
def _store_bits(data: int, width: int, row: int, value: Wide) -> None:
    at = data + width * row
    if width >= 8:
        store_i64(at, value[0])
        if width >= 16:
            store_i64(at + 8, value[1])
        if width == 32:
            store_i64(at + 16, value[1] >> 63)
            store_i64(at + 24, value[1] >> 63)
    elif width == 4:
        store_i32(at, value[0])
    elif width == 2:
        store_i16(at, value[0])
    else:
        store_i8(at, value[0])


@inlined
def _store(result: Any, row: int, value: Wide, lost: bool) -> None:
    if result[7] and (lost or _order(value, result[3:5]) < 0 or _order(value, result[5:7]) > 0):
        store_i64(result[7], load_i64(result[7]) | (load_i8(result[2] + row) if result[2] else 1))
    _store_bits(result[0], result[1], row, value)


@kernel
def exact_arithmetic(count: int, op: int, left: Any, right: Any, floors: int, result: Any) -> None:
    for row in range(count):
        (a, a_lost), (b, b_lost) = _load(left, row), _load(right, row)
        value, lost = a, False
        if op == ScalarOp.MULTIPLY:
            value, lost = _product(a, b)
        elif op == ScalarOp.DIVIDE:
            value = _quotient(a, b, floors)
        elif op != ScalarOp.COPY:
            b = b if op == ScalarOp.ADD else _negated(b)
            value = a[0] + b[0], a[1] + b[1] + is_below(a[0] + b[0], a[0])
            lost = (value[1] ^ a[1]) & (value[1] ^ b[1]) < 0
        _store(result, row, value, lost or a_lost or b_lost)


@kernel
def compare_exact(count: int, outcomes: int, left: Any, right: Any, flags: int) -> None:
    for row in range(count):
        store_i8(flags + row, outcomes >> 1 + _order(_load(left, row)[0], _load(right, row)[0]) & 1)


@kernel
def exact_to_real(count: int, key: ColumnDescriptor, divisor_bits: int, reals: int) -> None:
    for row in range(count):
        if key[0] == ValueKind.WIDE:
            first = key[2] + row * key[1]
            at = first + key[1] - 8
            while at > first and load_i64(at) == load_i64(at - 8) >> 63:
                at -= 8
            value = np.float64(load_i64(at))
            for lower in range(at - 8, first - 8, -8):
                value = value * 2.0**64 + np.float64(np.uint64(load_i64(lower)))
        else:
            low = exact_at(key, row)[0]
            value = np.float64(low) if key[0] == ValueKind.SIGNED else np.float64(np.uint64(low))
        store_f64(reals + 8 * row, value / np.int64(divisor_bits).view(np.float64))


@kernel
def real_to_exact(count: int, key: ColumnDescriptor, result: Any) -> None:
    for row in range(count):
        value = np.int64(float_digest(signed_at(key[2], key[1], row), key[1])).view(np.float64)
        fits, low = bool(-(2.0**63) <= value < 2.0**64), 0
        if fits:
            low = int(np.int64(value) if value < 0 else np.int64(np.uint64(value)))
        _store(result, row, (low, low >> 63 if value < 0 else 0), not fits)


@kernel
def choose(
    count: int, condition: ColumnDescriptor, yes: Any, no: Any, data: int, width: int, valid: int
) -> None:
    for row in range(count):
        taken = yes if load_i8(condition[2] + row) and not is_null(condition, row) else no
        if valid:
            store_i8(valid + row, taken[0] != ValueKind.NULL and not is_null(taken[:5], row))
        if not taken[2]:
            _store_bits(data, width, row, (taken[5] + row * taken[7], taken[6]))
        elif width == 8:
            store_i64(data + 8 * row, load_i64(taken[2] + 8 * row))
        else:
            copy_bytes(data + width * row, taken[2] + width * row, width)
