"""The CPU kernels for fixed-point values. Arrow's refuse a decimal product that might overflow."""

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
from spanmem.table.kernels.compute.structs import OperandDescriptor, ResultDescriptor
from spanmem.table.kernels.hash.cpu import float_digest, shift_right, signed_at
from spanmem.table.kernels.int128 import Int128

_MAX_WORD = (1 << 63) - 1


@inlined
def _negated(a: Int128) -> Int128:
    return Int128(low=-a.low, high=~a.high + (a.low == 0))


@inlined
def _sum(a: Int128, b: Int128) -> Int128:
    low = a.low + b.low
    return Int128(low=low, high=a.high + b.high + is_below(low, a.low))


@inlined
def _shifted_left(a: Int128, lowest_bit: int) -> Int128:
    return Int128(low=a.low << 1 | lowest_bit, high=a.high << 1 | shift_right(a.low, 63))


@inlined
def _order(a: Int128, b: Int128) -> int:
    if a.high != b.high:
        return three_way(a.high, b.high)
    return three_way(a.low ^ SIGN_BIT, b.low ^ SIGN_BIT)


@inlined
def _fits_a_word(a: Int128) -> bool:
    return a.high == a.low >> 63


@kernel
def _long_product(a: Int128, b: Int128) -> tuple[Int128, bool]:
    """Return a product, and whether it overflowed. It is then the largest number of its sign."""
    x = _negated(a) if a.high < 0 else a
    y = _negated(b) if b.high < 0 else b
    if y.high:
        x, y = y, x
    carried = high_product(x.low, y.low)
    high = x.high * y.low + carried
    overflow = (
        y.high != 0 or high_product(x.high, y.low) != 0 or is_below(high, carried) or high < 0
    )
    magnitude = Int128(low=-1, high=_MAX_WORD) if overflow else Int128(low=x.low * y.low, high=high)
    is_negative = (a.high < 0) != (b.high < 0)
    return _negated(magnitude) if is_negative else magnitude, overflow


@inlined
def _product(a: Int128, b: Int128) -> tuple[Int128, bool]:
    if not (_fits_a_word(a) and _fits_a_word(b)):
        return _long_product(a, b)
    # high_product is unsigned, so each negative factor needs a correction.
    high = high_product(a.low, b.low) - (a.high & b.low) - (b.high & a.low)
    return Int128(low=a.low * b.low, high=high), False


@kernel
def _quotient(a: Int128, b: Int128, floors: int) -> Int128:
    """Divide by a positive number, rounding down if ``floors`` and else toward zero.

    Only decimals are wider than a word, and they never round down.
    """
    if _fits_a_word(a) and _fits_a_word(b):
        rounds_up = not floors and a.low < 0 and a.low % b.low != 0
        low = a.low // b.low + rounds_up
        return Int128(low=low, high=low >> 63)
    # Long division, a bit at a time. The quotient's bits replace the dividend's.
    bits = _negated(a) if a.high < 0 else a
    rest = Int128(low=0, high=0)
    for _ in range(128):
        rest = _shifted_left(rest, shift_right(bits.high, 63))
        divides = rest.high < 0 or _order(rest, b) >= 0
        if divides:
            rest = _sum(rest, _negated(b))
        bits = _shifted_left(bits, int(divides))
    return _negated(bits) if a.high < 0 else bits


@inlined
def _load(operand: OperandDescriptor, row: int) -> tuple[Int128, bool]:
    """Return a row's value times the operand's factor, and whether that overflowed."""
    column, factor = operand.column, operand.factor
    value = fixed_point_at(column, row) if column.data else operand.constant
    overflow = False
    if column.width == 32 and column.data:
        at = column.data + 32 * row
        upper = Int128(low=load_i64(at + 16), high=load_i64(at + 24))
        if upper.low != value.high >> 63 or upper.high != upper.low:
            largest = Int128(low=-1, high=_MAX_WORD)
            value = _negated(largest) if upper.high < 0 else largest
            overflow = True
    if factor.low == 1 and factor.high == 0:
        return value, overflow
    value, product_overflow = _product(value, factor)
    return value, overflow or product_overflow


@inlined
def _store_bits(data: int, width: int, row: int, value: Int128) -> None:
    at = data + width * row
    if width >= 8:
        store_i64(at, value.low)
        if width >= 16:
            store_i64(at + 8, value.high)
        if width == 32:
            store_i64(at + 16, value.high >> 63)
            store_i64(at + 24, value.high >> 63)
    elif width == 4:
        store_i32(at, value.low)
    elif width == 2:
        store_i16(at, value.low)
    else:
        store_i8(at, value.low)


@inlined
def _store(result: ResultDescriptor, row: int, value: Int128, overflow: bool) -> None:
    """Store a row's value, and set the result's flag if it does not fit and is not null."""
    least, greatest, flag = result.least, result.greatest, result.overflow
    if flag and (overflow or _order(value, least) < 0 or _order(value, greatest) > 0):
        is_valid = load_i8(result.mask + row) if result.mask else 1
        store_i64(flag, load_i64(flag) | is_valid)
    _store_bits(result.data, result.width, row, value)


@kernel
def fixed_point_arithmetic(
    count: int,
    op: int,
    left: OperandDescriptor,
    right: OperandDescriptor,
    floors: int,
    result: ResultDescriptor,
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
            value = _sum(a, b)
            overflow = (value.high ^ a.high) & (value.high ^ b.high) < 0
        _store(result, row, value, overflow or a_overflow or b_overflow)


@kernel
def compare_fixed_point(
    count: int, true_for: int, left: OperandDescriptor, right: OperandDescriptor, flags: int
) -> None:
    for row in range(count):
        a, _ = _load(left, row)
        b, _ = _load(right, row)
        bit = 1 + _order(a, b)  # that of LESS, EQUAL or GREATER in CompareFlags
        store_i8(flags + row, (true_for >> bit) & 1)


@kernel
def fixed_point_to_float(
    count: int, column: ColumnDescriptor, divisor_bits: int, floats: int
) -> None:
    kind, width, data = column.kind, column.width, column.data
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
            low = fixed_point_at(column, row).low
            value = np.float64(low) if kind == ValueKind.SIGNED else np.float64(np.uint64(low))
        store_f64(floats + 8 * row, value / np.int64(divisor_bits).view(np.float64))


@kernel
def float_to_fixed_point(count: int, column: ColumnDescriptor, result: ResultDescriptor) -> None:
    width, data = column.width, column.data
    for row in range(count):
        value = np.int64(float_digest(signed_at(data, width, row), width)).view(np.float64)
        fits = bool(-(2.0**63) <= value < 2.0**64)
        low = 0
        if fits:
            low = int(np.int64(value) if value < 0 else np.int64(np.uint64(value)))
        high = low >> 63 if value < 0 else 0
        _store(result, row, Int128(low=low, high=high), not fits)


@kernel
def choose(
    count: int,
    condition: ColumnDescriptor,
    yes: OperandDescriptor,
    no: OperandDescriptor,
    data: int,
    width: int,
    valid: int,
) -> None:
    for row in range(count):
        taken = yes if load_i8(condition.data + row) and not is_null(condition, row) else no
        column, source = taken.column, taken.column.data
        if valid:
            store_i8(valid + row, column.kind != ValueKind.NULL and not is_null(column, row))
        if not source:
            # Here a scalar's factor is its step from one row to the next.
            low = taken.constant.low + row * taken.factor.low
            _store_bits(data, width, row, Int128(low=low, high=taken.constant.high))
        elif width == 8:
            store_i64(data + 8 * row, load_i64(source + 8 * row))
        else:
            copy_bytes(data + width * row, source + width * row, width)
