"""The CPU kernels of the codec. kernels.cu describes a segment.

Each call is one thread's share: every ``step``-th row of the table, from ``first`` on.
"""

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
from spanmem.table.kernels.codec.segments import (
    BASE,
    BITS,
    CODED,
    COUNT,
    EXTRA,
    GREATEST_WORD,
    IS_OFFSETS,
    LEAST_WORD,
    PLAIN,
    WIDTH,
)
from spanmem.table.kernels.offsets import Offsets
from spanmem.table.kernels.offsets_cpu import length_at, offset_at, store_offset
from spanmem.table.layout import Ints
from spanmem.table.pieces import SEGMENT_HEADER_BYTES

_LEAST = -(1 << 63)
_GREATEST = (1 << 63) - 1


@inlined
def _value(plain: int, i: int, width: int, is_offsets: int) -> int:
    """Return value i, or the length that ends at offset i. Of a wide value, its lowest word."""
    if is_offsets:
        return int(length_at(Offsets(data=plain, width=width), i - 1))
    if width == 1:
        return int(load_i8(plain + i))
    if width == 2:
        return int(load_i16(plain + 2 * i))
    if width == 4:
        return int(load_i32(plain + 4 * i))
    return int(load_i64(plain + width * i))


@inlined
def _range(plain: int, count: int, width: int, is_offsets: int, mask: int) -> tuple[int, int]:
    """Return the least and the greatest value, or all of int64 if one does not fit a word."""
    least, greatest = _GREATEST, _LEAST
    excess = 0
    first_coded = 1 if is_offsets else 0  # The first offset has no length.
    for i in range(first_coded, count):
        if mask == 0 or load_i8(mask + i):
            value = _value(plain, i, width, is_offsets)
            least, greatest = min(least, value), max(greatest, value)
            for at in range(8, width, 8):
                excess |= load_i64(plain + width * i + at) ^ (value >> 63)
    return (_LEAST, _GREATEST) if excess else (least, greatest)


@kernel
def measure(segments: Ints, first: int, step: int) -> None:
    for s in range(first, len(segments), step):
        segment = segments[s]
        plain, mask = segment[PLAIN], segment[EXTRA]
        count, width, is_offsets = segment[COUNT], segment[WIDTH], segment[IS_OFFSETS]
        if width == 1 and mask == 0:  # constants let the commonest loops be vectorised
            least, greatest = _range(plain, count, 1, 0, 0)
        elif width == 8 and mask == 0 and not is_offsets:
            least, greatest = _range(plain, count, 8, 0, 0)
        elif width == 16 and mask == 0:
            least, greatest = _range(plain, count, 16, 0, 0)
        else:
            least, greatest = _range(plain, count, width, is_offsets, mask)
        segment[LEAST_WORD] = least
        segment[GREATEST_WORD] = greatest


@kernel
def pack(segments: Ints, first: int, step: int) -> None:
    for s in range(first, len(segments), step):
        segment = segments[s]
        plain, coded = segment[PLAIN], segment[CODED]
        count, width, is_offsets = segment[COUNT], segment[WIDTH], segment[IS_OFFSETS]
        bits, base = segment[BITS], segment[BASE]
        first_coded = 0
        word = 0
        filled = 0
        if is_offsets:
            store_i64(coded, offset_at(Offsets(data=plain, width=width), 0))
            coded += SEGMENT_HEADER_BYTES
            # The first offset has no length, and its bits are zeros.
            first_coded = 1
            filled = bits
        for i in range(first_coded, count if bits else 0):
            delta = _value(plain, i, width, is_offsets) - base
            delta = 0 if delta >> bits else delta  # Only a null can lie outside the frame.
            word |= delta << filled
            filled += bits
            if filled >= 64:
                store_i64(coded, word)
                coded += 8
                filled -= 64
                word = delta >> (bits - filled)
        if filled:
            store_i64(coded, word)


@inlined
def _delta_at(coded: int, i: int, bits: int) -> int:
    """Return what is stored for value i, which is its distance from the base."""
    position = i * bits
    delta: int = (load_i64(coded + (position >> 3)) >> (position & 7)) & ((1 << bits) - 1)
    return delta


@kernel
def unpack(segments: Ints, first: int, step: int) -> None:
    for s in range(first, len(segments), step):
        segment = segments[s]
        plain, coded = segment[PLAIN], segment[CODED]
        count, width = segment[COUNT], segment[WIDTH]
        bits, base = segment[BITS], segment[BASE]
        if segment[IS_OFFSETS]:
            addend = segment[EXTRA]
            offset = load_i64(coded) + addend - base
            for i in range(count):
                offset += base + _delta_at(coded + SEGMENT_HEADER_BYTES, i, bits)
                store_offset(Offsets(data=plain, width=width), i, offset)
        elif width == 1:
            for i in range(count):
                store_i8(plain + i, base + _delta_at(coded, i, bits))
        elif width == 2:
            for i in range(count):
                store_i16(plain + 2 * i, base + _delta_at(coded, i, bits))
        elif width == 4:
            for i in range(count):
                store_i32(plain + 4 * i, base + _delta_at(coded, i, bits))
        else:
            for i in range(count):
                value = base + _delta_at(coded, i, bits)
                store_i64(plain + width * i, value)
                for at in range(8, width, 8):
                    store_i64(plain + width * i + at, value >> 63)
