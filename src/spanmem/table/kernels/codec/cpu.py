"""The Numba twin of kernels.cu. Each takes every ``step``-th row of a table of spans."""

from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_i8,
    load_i16,
    load_i32,
    load_i64,
    store_i8,
    store_i16,
    store_i32,
    store_i64,
)
from spanmem.table.layout import Ints
from spanmem.table.pieces import SEGMENT_HEADER_BYTES

_GREATEST = (1 << 63) - 1


@inlined
def _value(plain: int, i: int, width: int, lengths: int) -> int:
    """Of a wide value, the lowest word."""
    if lengths:
        return int(load_i64(plain + 8 * i) - load_i64(plain + 8 * i - 8))
    if width == 1:
        return int(load_i8(plain + i))
    if width == 2:
        return int(load_i16(plain + 2 * i))
    if width == 4:
        return int(load_i32(plain + 4 * i))
    return int(load_i64(plain + width * i))


@inlined
def _range(plain: int, count: int, width: int, lengths: int, mask: int) -> tuple[int, int]:
    least, greatest, excess = _GREATEST, -_GREATEST - 1, 0
    for i in range(lengths, count):
        if mask == 0 or load_i8(mask + i):
            value = _value(plain, i, width, lengths)
            least, greatest = min(least, value), max(greatest, value)
            for at in range(8, width, 8):
                excess |= load_i64(plain + width * i + at) ^ (value >> 63)
    return (-_GREATEST - 1, _GREATEST) if excess else (least, greatest)


@kernel
def measure(spans: Ints, first: int, step: int) -> None:
    for s in range(first, len(spans), step):
        plain, _, count, width, lengths, _, _, mask = spans[s]
        if width == 1 and mask == 0:  # constants let the commonest loops be vectorised
            spans[s, 6], spans[s, 5] = _range(plain, count, 1, 0, 0)
        elif width == 16 and mask == 0:
            spans[s, 6], spans[s, 5] = _range(plain, count, 16, 0, 0)
        else:
            spans[s, 6], spans[s, 5] = _range(plain, count, width, lengths, mask)


@kernel
def pack(spans: Ints, first: int, step: int) -> None:
    for s in range(first, len(spans), step):
        plain, coded, count, width, lengths, bits, base, _ = spans[s]
        if lengths:
            store_i64(coded, load_i64(plain))
            coded += SEGMENT_HEADER_BYTES
        word, filled = 0, bits * lengths
        for i in range(lengths, count if bits else 0):
            rest = _value(plain, i, width, lengths) - base
            rest = 0 if rest >> bits else rest
            word |= rest << filled
            filled += bits
            if filled >= 64:
                store_i64(coded, word)
                coded, filled = coded + 8, filled - 64
                word = rest >> (bits - filled)
        if filled:
            store_i64(coded, word)


@inlined
def _rest(coded: int, i: int, bits: int) -> int:
    rest: int = (load_i64(coded + (i * bits >> 3)) >> (i * bits & 7)) & ((1 << bits) - 1)
    return rest


@kernel
def unpack(spans: Ints, first: int, step: int) -> None:
    for s in range(first, len(spans), step):
        plain, coded, count, width, lengths, bits, base, addend = spans[s]
        if lengths:
            offset = load_i64(coded) + addend - base
            for i in range(count):
                offset += base + _rest(coded + SEGMENT_HEADER_BYTES, i, bits)
                store_i64(plain + 8 * i, offset)
        elif width == 1:
            for i in range(count):
                store_i8(plain + i, base + _rest(coded, i, bits))
        elif width == 2:
            for i in range(count):
                store_i16(plain + 2 * i, base + _rest(coded, i, bits))
        elif width == 4:
            for i in range(count):
                store_i32(plain + 4 * i, base + _rest(coded, i, bits))
        else:
            for i in range(count):
                value = base + _rest(coded, i, bits)
                store_i64(plain + width * i, value)
                for at in range(8, width, 8):
                    store_i64(plain + width * i + at, value >> 63)
