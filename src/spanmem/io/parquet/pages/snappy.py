"""Snappy's raw format, as kernels. Calling pyarrow's would need the interpreter's lock."""

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i16,
    load_i32,
    load_i64,
    load_u8,
    store_i8,
    store_i16,
    store_i32,
    store_i64,
    trailing_zeros,
)
from spanmem.io.parquet.pages.integers import put_varint, varint
from spanmem.io.parquet.pages.interface import SNAPPY_TABLE_BYTES

_BLOCK_BYTES = 64 << 10


@kernel
def decompress(at: int, end: int, first: int, nbytes: int) -> bool:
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


@kernel
def whole_blocks(at: int, end: int, remaining: int, most: int) -> int:
    """Find the tags from ``at`` that make whole blocks, or all of the ``remaining`` output.

    Those make at most ``most`` bytes. Their stored size is the result's upper half, and the size of
    their output its lower half. This one needs no slack.
    """
    first, made, found = at, 0, 0
    while at < end:
        tag = load_u8(at)
        kind, length = tag & 3, (tag >> 2) + 1
        if kind == 1:
            length, at = (tag >> 2 & 7) + 4, at + 2
        elif kind:
            at += 3 if kind == 2 else 5
        elif length <= 60:
            at += 1 + length
        else:
            digits, length = length - 60, 1
            for i in range(min(digits, end - at - 1)):
                length += load_u8(at + 1 + i) << 8 * i
            at += 1 + digits + length
        made += length
        if at > end or made > min(remaining, most):
            break
        if made % _BLOCK_BYTES == 0 or made == remaining:
            found = (at - first) << 32 | made
    return found


@kernel
def compress(first: int, end: int, at: int, table: int) -> int:
    """Compress a range to ``at``, and return the address after the output.

    Both ranges are followed by slack. ``table`` has `SNAPPY_TABLE_BYTES`, for where each hash of
    four bytes was last seen.
    """
    at = put_varint(at, end - first)
    for block in range(first, end, _BLOCK_BYTES):
        last, pending, here, misses = min(block + _BLOCK_BYTES, end), block, block + 1, 32
        for slot in range(table, table + SNAPPY_TABLE_BYTES, 8):
            store_i64(slot, 0)
        while here + 4 <= last:
            slot = _slot(table, here)
            match = block + (load_i16(slot) & 0xFFFF)
            store_i16(slot, here - block)
            if load_i32(match) != load_i32(here):
                here, misses = here + (misses >> 5), misses + 1  # hurries through noise
                continue
            length = 4
            while True:
                differs = load_i64(match + length) ^ load_i64(here + length)
                length += trailing_zeros(differs) >> 3
                if differs or here + length >= last:
                    break
            length = min(length, last - here)
            at = _put_copy(_put_literal(at, pending, here - pending), here - match, length)
            pending = here = here + length
            misses = 32
            store_i16(_slot(table, here - 1), here - 1 - block)
        at = _put_literal(at, pending, last - pending)
    return at


@inlined
def _slot(table: int, at: int) -> int:
    return table + int(load_i32(at) * 0x9E3779B1 >> 17 & SNAPPY_TABLE_BYTES - 2)


@inlined
def _put_literal(at: int, source: int, length: int) -> int:
    if length <= 16:
        store_i8(at, length - 1 << 2)
        copy_bytes(at + 1, source, 16)
        return at + length + (length > 0)
    store_i32(at, length - 1 << 2 if length <= 60 else 61 << 2 | length - 1 << 8)
    at += 1 if length <= 60 else 3
    copy_bytes(at, source, length)
    return at + length


@inlined
def _put_copy(at: int, distance: int, length: int) -> int:
    while length > 64:
        store_i32(at, 2 | 63 << 2 | distance << 8)
        at, length = at + 3, length - 64
    short = (length >= 4) & (length < 12) & (distance < 2048)
    brief = 1 | length - 4 << 2 | distance >> 8 << 5 | (distance & 255) << 8
    store_i32(at, brief if short else 2 | length - 1 << 2 | distance << 8)
    return at + 3 - short
