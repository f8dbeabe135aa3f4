"""Parquet's ways to store integers: varints, runs with bit packing, and deltas.

A reader takes the bytes from ``at`` to ``end``, and gives False or an address beyond ``end`` if
they do not hold what they should. A ``put_`` function gives the address after what it wrote. Both
may touch `SLACK_BYTES` further on.
"""

from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    leading_zeros,
    load_i64,
    load_u8,
    load_word,
    store_i8,
    store_i64,
    store_word,
)

_BLOCK, _PARTS, _PART = 128, 4, 32  # of the deltas that we write


@kernel
def varint(at: int, end: int) -> tuple[int, int]:
    """Read a varint, and return it and the address after it. This needs no slack."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            break
        byte = load_u8(at)
        at, value = at + 1, value | (byte & 127) << shift
        if byte < 128:
            return value, at
    return 0, end + 1


@inlined
def signed(zigzag: int) -> int:
    return (zigzag >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(zigzag & 1)


@kernel
def unpack(at: int, bits: int, count: int, words: int) -> None:
    """Unpack ``count`` integers of ``bits`` bits each, with no check of bounds."""
    if bits <= 56:
        mask = (1 << bits) - 1
        for i in range(count):
            store_word(words, i, load_i64(at + (i * bits >> 3)) >> (i * bits & 7) & mask)
        return
    mask = (1 << bits - 32) - 1
    for i in range(count):
        place, skip = at + (i * bits >> 3), i * bits & 7
        low, high = load_i64(place) >> skip & 0xFFFF_FFFF, load_i64(place + 4) >> skip & mask
        store_word(words, i, low | high << 32)


@kernel
def decode_rle(at: int, end: int, bits: int, count: int, words: int) -> bool:
    """Decode Parquet's hybrid of run lengths and bit packing."""
    if bits > 32:
        return False
    while count:
        header, at = varint(at, end)
        if not 2 <= header < 1 << 32:
            return False
        length = min(header >> 1 << 3 * (header & 1), count)
        nbytes = (length * bits + 7 if header & 1 else bits + 7) >> 3
        if at + nbytes > end:
            return False
        if header & 1:
            unpack(at, bits, length, words)
        else:
            value = load_i64(at) & (1 << 8 * nbytes) - 1
            if value >> bits:
                return False
            for i in range(length):
                store_word(words, i, value)
        at, count, words = at + nbytes, count - length, words + 8 * length
    return True


@kernel
def decode_deltas(at: int, end: int, width: int, count: int, words: int) -> bool:
    """Decode DELTA_BINARY_PACKED integers, which wrap at ``width`` bytes."""
    block, at = varint(at, end)
    parts, at = varint(at, end)
    stated, at = varint(at, end)
    value, at = varint(at, end)
    if at > end or stated != count or not 0 < parts <= block < 1 << 31 or block % (32 * parts):
        return False
    value, done, spare = signed(value), 1, 64 - 8 * width
    if count:
        store_i64(words, value << spare >> spare)
    while done < count:
        least, sizes = varint(at, end)
        at, least = sizes + parts, signed(least)
        if at > end:
            return False
        for part in range(parts):
            bits, length = load_u8(sizes + part), min(block // parts, count - done)
            if not length:
                break
            if bits > 8 * width or at + (length * bits + 7 >> 3) > end:
                return False
            unpack(at, bits, length, words + 8 * done)
            for i in range(done, done + length):
                value += least + load_word(words, i)
                store_word(words, i, value << spare >> spare)
            at, done = at + block // parts * bits // 8, done + length
    return True


@kernel
def put_varint(at: int, value: int) -> int:
    while value >> 7:
        store_i8(at, value | 128)
        at, value = at + 1, value >> 7 & (1 << 57) - 1
    store_i8(at, value)
    return at + 1


@inlined
def zigzag(value: int) -> int:
    return value << 1 ^ value >> 63


@inlined
def bit_length(word: int) -> int:
    bits: int = 64 - leading_zeros(word)
    return bits


@kernel
def put_packed(at: int, bits: int, count: int, words: int) -> int:
    """Bit-pack integers in groups of eight, the last filled up with zeros."""
    end, word, filled = at + (count + 7) // 8 * bits, 0, 0
    done = count & -8 if bits <= 8 else 0
    for i in range(0, done, 8):
        group = 0
        for place in range(8):
            group |= load_word(words, i + place) << place * bits
        store_i64(at, group)
        at += bits
    for i in range(done, count):
        value = load_word(words, i)
        word |= value << filled
        filled += bits
        if filled >= 64:
            store_i64(at, word)
            at, filled = at + 8, filled - 64
            word = value >> bits - filled & (1 << filled) - 1 if filled else 0
    while at < end:
        store_i64(at, word)
        at, word = at + 8, 0
    return end


@kernel
def put_run(at: int, bits: int, count: int, words: int) -> int:
    """Write one run for `decode_rle`. Compression finds any repeats within it."""
    if not count:
        return at
    first, differs = load_i64(words), 0
    for i in range(count):
        differs |= load_word(words, i) ^ first
    if differs:
        return put_packed(put_varint(at, (count + 7) // 8 << 1 | 1), bits, count, words)
    return put_repeat(at, bits, count, first)


@kernel
def put_repeat(at: int, bits: int, count: int, value: int) -> int:
    at = put_varint(at, count << 1)
    store_i64(at, value)
    return at + (bits + 7) // 8


@kernel
def put_deltas(at: int, width: int, count: int, words: int) -> int:
    """Write DELTA_BINARY_PACKED integers. The words are overwritten."""
    value, spare = load_i64(words) if count else 0, 64 - 8 * width
    for number in (_BLOCK, _PARTS, count, zigzag(value << spare >> spare)):
        at = put_varint(at, number)
    for first in range(1, count, _BLOCK):
        last, least = min(first + _BLOCK, count), (1 << 63) - 1
        for i in range(first, last):
            before, value = value, load_word(words, i)
            store_word(words, i, value - before << spare >> spare)
            least = min(least, value - before << spare >> spare)
        sizes = put_varint(at, zigzag(least))
        at = sizes + _PARTS
        for part in range(_PARTS):
            start, union = first + part * _PART, 0
            length = max(min(last - start, _PART), 0)
            for i in range(start, start + length):
                store_word(words, i, load_word(words, i) - least)
                union |= load_word(words, i)
            bits = bit_length(union)
            store_i8(sizes + part, bits)
            for place in range(put_packed(at, bits, length, words + 8 * start), at + 4 * bits):
                store_i8(place, 0)
            at += _PART // 8 * bits
    return at
