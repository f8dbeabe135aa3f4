"""The CPU kernels for fixed-point values. Arrow's refuse a decimal product that might overflow.

An ``operand`` and a ``result`` are the structs of kernels.cu, as tuples. Numba has no 128-bit
integers, so those are pairs of words.
"""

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
from spanmem.table.kernels.compare import SIGN_BIT, fixed_point_at, is_below, is_null, three_way
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.kernels.hash.cpu import float_digest, shift_right, signed_at

Int128 = tuple[int, int]
"""The lower word and the upper."""

_MAX_WORD = (1 << 63) - 1


@inlined
def _negated(a: Int128) -> Int128:
    return -a[0], ~a[1] + (a[0] == 0)


@inlined
def _order(a: Int128, b: Int128) -> int:
    if a[1] != b[1]:
        return three_way(a[1], b[1])
    return three_way(a[0] ^ SIGN_BIT, b[0] ^ SIGN_BIT)


@inlined
def _fits_a_word(a: Int128) -> bool:
    return a[1] == a[0] >> 63


@kernel
def _long_product(a: Int128, b: Int128) -> tuple[Int128, bool]:
    """Return a product, and whether it overflowed. It is then the largest number of its sign."""
    x = _negated(a) if a[1] < 0 else a
    y = _negated(b) if b[1] < 0 else b
    if y[1]:
        x, y = y, x
    carried = high_product(x[0], y[0])
    high = x[1] * y[0] + carried
    overflow = y[1] != 0 or high_product(x[1], y[0]) != 0 or is_below(high, carried) or high < 0
    magnitude = (-1, _MAX_WORD) if overflow else (x[0] * y[0], high)
    is_negative = (a[1] < 0) != (b[1] < 0)
    return _negated(magnitude) if is_negative else magnitude, overflow


@inlined
def _product(a: Int128, b: Int128) -> tuple[Int128, bool]:
    if not (_fits_a_word(a) and _fits_a_word(b)):
        return _long_product(a, b)
    # high_product is unsigned, so each negative factor needs a correction.
    high = high_product(a[0], b[0]) - (a[1] & b[0]) - (b[1] & a[0])
    return (a[0] * b[0], high), False


@kernel
def _quotient(a: Int128, b: Int128, floors: int) -> Int128:
    """Divide by a positive number, rounding down if ``floors`` and else toward zero.

    Only decimals are wider than a word, and they never round down.
    """
    if _fits_a_word(a) and _fits_a_word(b):
        rounds_up = not floors and a[0] < 0 and a[0] % b[0] != 0
        low = a[0] // b[0] + rounds_up
        return low, low >> 63
    # Long division, a bit at a time. The quotient's bits replace the dividend's.
    low, high = _negated(a) if a[1] < 0 else a
    rest = 0, 0
    for _ in range(128):
        rest = rest[0] << 1 | shift_right(high, 63), rest[1] << 1 | shift_right(rest[0], 63)
        low, high = low << 1, high << 1 | shift_right(low, 63)
        if rest[1] < 0 or _order(rest, b) >= 0:
            low |= 1
            rest = rest[0] - b[0], rest[1] - b[1] - is_below(rest[0], b[0])
    return _negated((low, high)) if a[1] < 0 else (low, high)


@inlined
def _fields(operand: Any) -> tuple[ColumnDescriptor, Int128, Int128]:
    """Return an operand's column, its constant and its factor."""
    return operand[:5], operand[5:7], operand[7:9]


@inlined
def _load(operand: Any, row: int) -> tuple[Int128, bool]:
    """Return a row's value times the operand's factor, and whether that overflowed."""
    column, constant, factor = _fields(operand)
    _, width, data, _, _ = column
    value = fixed_point_at(column, row) if data else constant
    overflow = False
    if width == 32 and data:
        upper = load_i64(data + 32 * row + 16), load_i64(data + 32 * row + 24)
        if upper[0] != value[1] >> 63 or upper[1] != upper[0]:
            value = (1, SIGN_BIT) if upper[1] < 0 else (-1, _MAX_WORD)
            overflow = True
    if factor[0] == 1 and factor[1] == 0:
        return value, overflow
    value, product_overflow = _product(value, factor)
    return value, overflow or product_overflow


@inlined
def _store_bits(data: int, width: int, row: int, value: Int128) -> None:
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
def _store(result: Any, row: int, value: Int128, overflow: bool) -> None:
    """Store a row's value, and set the result's flag if it does not fit and is not null."""
    data, width, mask = result[:3]
    least, greatest, flag = result[3:5], result[5:7], result[7]
    if flag and (overflow or _order(value, least) < 0 or _order(value, greatest) > 0):
        is_valid = load_i8(mask + row) if mask else 1
        store_i64(flag, load_i64(flag) | is_valid)
    _store_bits(data, width, row, value)


@kernel
def fixed_point_arithmetic(
    count: int, op: int, left: Any, right: Any, floors: int, result: Any
) -> None:
    for row in range(count):
        a, a_overflow = _load(left, row)
        b, b_overflow = _load(right, row)
        value, overflow = a, False
        if op == ScalarOp.MULTIPLY:
            value, overflow = _product(a, b)
        elif op == ScalarOp.DIVIDE:
            value = _quotient(a, b, floors)
        elif op != ScalarOp.COPY:
            b = b if op == ScalarOp.ADD else _negated(b)
            value = a[0] + b[0], a[1] + b[1] + is_below(a[0] + b[0], a[0])
            overflow = (value[1] ^ a[1]) & (value[1] ^ b[1]) < 0
        _store(result, row, value, overflow or a_overflow or b_overflow)


@kernel
def compare_fixed_point(count: int, true_for: int, left: Any, right: Any, flags: int) -> None:
    for row in range(count):
        a, _ = _load(left, row)
        b, _ = _load(right, row)
        bit = 1 + _order(a, b)  # that of LESS, EQUAL or GREATER in CompareFlags
        store_i8(flags + row, (true_for >> bit) & 1)


@kernel
def fixed_point_to_float(
    count: int, column: ColumnDescriptor, divisor_bits: int, floats: int
) -> None:
    kind, width, data, _, _ = column
    for row in range(count):
        if kind == ValueKind.WIDE:
            lowest = data + row * width
            highest = lowest + width - 8
            while highest > lowest and load_i64(highest) == load_i64(highest - 8) >> 63:
                highest -= 8  # This word only extends the sign.
            value = np.float64(load_i64(highest))
            for at in range(highest - 8, lowest - 8, -8):
                value = value * 2.0**64 + np.float64(np.uint64(load_i64(at)))
        else:
            low, _ = fixed_point_at(column, row)
            value = np.float64(low) if kind == ValueKind.SIGNED else np.float64(np.uint64(low))
        store_f64(floats + 8 * row, value / np.int64(divisor_bits).view(np.float64))


@kernel
def float_to_fixed_point(count: int, column: ColumnDescriptor, result: Any) -> None:
    _, width, data, _, _ = column
    for row in range(count):
        value = np.int64(float_digest(signed_at(data, width, row), width)).view(np.float64)
        fits = bool(-(2.0**63) <= value < 2.0**64)
        low = 0
        if fits:
            low = int(np.int64(value) if value < 0 else np.int64(np.uint64(value)))
        high = low >> 63 if value < 0 else 0
        _store(result, row, (low, high), not fits)


@kernel
def choose(
    count: int, condition: ColumnDescriptor, yes: Any, no: Any, data: int, width: int, valid: int
) -> None:
    _, _, flags, _, _ = condition
    for row in range(count):
        taken = yes if load_i8(flags + row) and not is_null(condition, row) else no
        column, constant, step = _fields(taken)
        kind, _, source, _, _ = column
        if valid:
            store_i8(valid + row, kind != ValueKind.NULL and not is_null(column, row))
        if not source:
            _store_bits(data, width, row, (constant[0] + row * step[0], constant[1]))
        elif width == 8:
            store_i64(data + 8 * row, load_i64(source + 8 * row))
        else:
            copy_bytes(data + width * row, source + width * row, width)
