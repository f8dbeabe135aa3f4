"""The kernels of kernels.cu for a CPU, which has only the bitmap."""

from typing import Any

from spanmem.device.kernels.intrinsics import (
    count_bits,
    inlined,
    kernel,
    load_i32,
    load_i64,
    store_i32,
    store_i64,
)
from spanmem.table.flat_column import ColumnDescriptor, ValueKind
from spanmem.table.kernels.compare import SIGN_BIT, is_below, is_null
from spanmem.table.kernels.hash.cpu import signed_at, unsigned_at
from spanmem.table.kernels.key_index.structs import Digits, Slots

_LOW_HALF = (1 << 32) - 1


@inlined
def _value_at(key: ColumnDescriptor, row: int) -> Any:
    if key.kind == ValueKind.SIGNED:
        return signed_at(key.data, key.width, row)
    return unsigned_at(key.data, key.width, row)


@inlined
def _digit_at(key: Digits, row: int) -> Any:
    return key.span + 1 if is_null(key.column, row) else _value_at(key.column, row) - key.low


@inlined
def _dense_slot(bitmap: int, word: int) -> Any:
    ranked, bit = load_i64(bitmap + 8 * (word >> 5)), 1 << (word & 31)
    return (ranked >> 32) + count_bits(ranked & (bit - 1)) if ranked & bit else -1


@kernel
def find_extremes(count: int, key: ColumnDescriptor, found: int) -> None:
    least, greatest = ~SIGN_BIT, SIGN_BIT
    for row in range(count):
        if not is_null(key, row):
            value = _value_at(key, row)
            least, greatest = min(least, value), max(greatest, value)
    store_i64(found, ~(least ^ SIGN_BIT))
    store_i64(found + 8, greatest ^ SIGN_BIT)


@kernel
def add_digits(count: int, key: Digits, stride: int, starts: int, words: int) -> None:
    for row in range(count):
        so_far = 0 if starts else load_i64(words + 8 * row)
        store_i64(words + 8 * row, so_far + stride * _digit_at(key, row))


@kernel
def set_bits(count: int, key: Digits, bitmap: int, are_first: int) -> None:
    for row in range(count):
        word = _digit_at(key, row)
        at = bitmap + 8 * (word >> 5)
        store_i64(at, load_i64(at) | 1 << (word & 31))


@kernel
def rank_all_bits(count: int, bitmap: int, total: int) -> None:
    before = 0
    for index in range(count):
        bits = load_i64(bitmap + 8 * index) & _LOW_HALF
        store_i32(bitmap + 8 * index + 4, before)
        before += count_bits(bits)
    store_i64(total, before)


@kernel
def link_rows(
    count: int,
    key: Digits,
    slots: Slots,
    heads: int,
    next_rows: int,
    lengths: int,
    limit: int,
    longest: int,
) -> None:
    greatest = 1
    for row in range(count):
        slot = _dense_slot(slots.bitmap, _digit_at(key, row))
        before = load_i32(heads + 4 * slot)
        store_i32(heads + 4 * slot, row)
        store_i32(next_rows + 4 * row, before)
        if before >= 0:
            length = load_i32(lengths + 4 * slot) + 1
            store_i32(lengths + 4 * slot, length)
            greatest = max(greatest, length + 1)
            if greatest > limit:
                break
    store_i64(longest, greatest)


@kernel
def find_rows(count: int, key: Digits, slots: Slots, heads: int, found: int) -> None:
    for row in range(count):
        word = _digit_at(key, row)
        slot = -1 if is_below(key.span, word) else _dense_slot(slots.bitmap, word)
        if slot >= 0:
            slot = load_i32(heads + 4 * slot) if heads else 0
        store_i32(found + 4 * row, slot)


@kernel
def number_groups(
    count: int, key: Digits, bitmap: int, are_first: int, groups: int, firsts: int
) -> None:
    for row in range(count - 1, -1, -1):
        slot = _dense_slot(bitmap, _digit_at(key, row))
        store_i32(groups + 4 * row, slot)
        store_i32(firsts + 4 * slot, row)
