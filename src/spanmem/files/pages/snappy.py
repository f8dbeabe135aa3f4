"""Snappy's raw format. A call of pyarrow's for each page would need the interpreter's lock."""

from spanmem.device.pointers import copy_bytes, kernel, load_i64, load_u8, store_i8, store_i64
from spanmem.files.pages.numbers import varint


@kernel
def expand(at: int, end: int, first: int, nbytes: int) -> bool:
    """Fill ``nbytes`` from ``first``, or give False. Both ranges are followed by slack."""
    stated, at = varint(at, end)
    if stated != nbytes:
        return False
    target, last = first, first + nbytes
    while at < end:
        tag, operand = load_u8(at), load_i64(at + 1)
        kind = tag & 3
        if kind == 0:
            length, at = (tag >> 2) + 1, at + 1
            if length > 60:
                at, length = at + length - 60, (operand & (1 << 8 * (length - 60)) - 1) + 1
            if length > end - at or length > last - target:
                return False
            if length <= 16:
                copy_bytes(target, at, 16)
            else:
                copy_bytes(target, at, length)
            at, target = at + length, target + length
            continue
        size, short = kind + (kind == 3), -(kind & 1 & ~(kind >> 1))  # a branch would be missed
        length = (tag >> 2 & ~(short & 56)) + 1 + (short & 3)
        distance = operand & (1 << 8 * size) - 1 | tag >> 5 << 8 & short
        at += 1 + size
        if not 0 < distance <= target - first or length > last - target:
            return False
        source = target - distance
        if distance >= 8:
            store_i64(target, load_i64(source))
            store_i64(target + 8, load_i64(source + 8))
            for i in range(16, length, 8):
                store_i64(target + i, load_i64(source + i))
        else:
            for i in range(length):
                store_i8(target + i, load_u8(source + i))
        target += length
    return at == end and target == last
