"""Reads Parquet's encodings of integers on a CPU, as bytes.cuh and integers.cuh do.

A function that returns an address gives one beyond ``end`` if its input is cut off or malformed.
Packed values are loaded as whole words, for which every page is followed by slack.
"""

from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_i64,
    load_u8,
    load_word,
    store_i8,
    store_i16,
    store_i32,
    store_i64,
    store_word,
)


@kernel
def read_varint(at: int, end: int) -> tuple[int, int]:
    """Return an unsigned varint, and the address after it."""
    value = 0
    for digit in range(min(end - at, 10)):
        byte = load_u8(at + digit)
        value |= (byte & 127) << 7 * digit
        if byte < 128:
            return value, at + digit + 1
    return 0, end + 1


@inlined
def read_zigzag(at: int, end: int) -> tuple[int, int]:
    """Return a signed varint, and the address after it."""
    value, at = read_varint(at, end)
    return (value >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(value & 1), at


@inlined
def sign_extended(word: int, nbytes: int) -> int:
    return word << 64 - 8 * nbytes >> 64 - 8 * nbytes


@inlined
def load_packed(at: int, bits: int, index: int) -> int:
    """Return one of the values of up to 56 bits that are packed from ``at`` on."""
    word: int = load_i64(at + (index * bits >> 3))
    return word >> (index * bits & 7) & (1 << bits) - 1


@inlined
def store_number(array: int, width: int, index: int, number: int) -> None:
    """Store a signed number in an array whose items have 1, 2, 4, 8, 16 or 32 bytes."""
    if width == 8:
        store_word(array, index, number)
    elif width == 4:
        store_i32(array + 4 * index, number)
    elif width == 1:
        store_i8(array + index, number)
    elif width == 2:
        store_i16(array + 2 * index, number)
    else:
        for offset in range(0, width, 8):
            store_i64(array + width * index + offset, number >> 63 if offset else number)


@inlined
def read_run(at: int, end: int, bits: int, max_length: int) -> tuple[int, int, int]:
    """Read the header of a run of the hybrid of run lengths and bit packing.

    Return the run's length, or 0 if it is malformed; its repeated value, or -1 if it is packed;
    and the address after the header and that value.
    """
    header, at = read_varint(at, end)
    if not 2 <= header < 1 << 32:
        return 0, 0, at
    if header & 1:
        length = min((header >> 1) * 8, max_length)
        return (length if at + (length * bits + 7) // 8 <= end else 0), -1, at
    nbytes = (bits + 7) // 8
    value = load_i64(at) & (1 << 8 * nbytes) - 1
    is_sound = at + nbytes <= end and not value >> bits
    return (min(header >> 1, max_length) if is_sound else 0), value, at + nbytes


@kernel
def decode_hybrid(at: int, end: int, bits: int, count: int, words: int) -> bool:
    """Decode ``count`` values of up to 32 bits into words. Say whether they were all there."""
    while count:
        length, repeated, at = read_run(at, end, bits, count)
        if not length:
            return False
        if repeated < 0:
            for i in range(length):
                store_word(words, i, load_packed(at, bits, i))
            at += (length * bits + 7) // 8
        else:
            for i in range(length):
                store_word(words, i, repeated)
        count -= length
        words += 8 * length
    return True


@kernel
def decode_deltas(at: int, end: int, count: int, words: int) -> int:
    """Decode DELTA_BINARY_PACKED into one word or more, and return the address after it."""
    block_size, at = read_varint(at, end)
    miniblocks, at = read_varint(at, end)
    stated_count, at = read_varint(at, end)
    value, at = read_zigzag(at, end)
    if at > end or stated_count != count or not 0 < miniblocks <= block_size < 1 << 31:
        return end + 1
    if block_size % (32 * miniblocks):
        return end + 1
    miniblock_size = block_size // miniblocks
    store_word(words, 0, value)
    done = 1
    while done < count:
        least_delta, bit_widths = read_zigzag(at, end)
        at = bit_widths + miniblocks
        if at > end:
            return end + 1
        for miniblock in range(min(miniblocks, -(-(count - done) // miniblock_size))):
            bits, length = load_u8(bit_widths + miniblock), min(miniblock_size, count - done)
            if bits > 64 or at + (length * bits + 7) // 8 > end:
                return end + 1
            _unpack(at, bits, length, words + 8 * done)
            for i in range(done, done + length):
                value += least_delta + load_word(words, i)
                store_word(words, i, value)
            at = min(at + miniblock_size // 8 * bits, end)  # Some writers do not pad the last.
            done += length
    return at


@inlined
def _unpack(at: int, bits: int, count: int, words: int) -> None:
    """Unpack values of up to 64 bits."""
    if bits <= 56:
        for i in range(count):
            store_word(words, i, load_packed(at, bits, i))
        return
    for i in range(count):
        address, shift = at + (i * bits >> 3), i * bits & 7
        low = load_i64(address) >> shift & 0xFFFF_FFFF
        high = load_i64(address + 4) >> shift & (1 << bits - 32) - 1
        store_word(words, i, high << 32 | low)
