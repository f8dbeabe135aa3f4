"""Reads and compares the values of a leaf column on a CPU, and writes them in the plain encoding.

``chunk`` is an `OutputChunk` record, and ``page`` an `OutputPage`. The kernels load a tile of
values into an array of words first, which keeps the choice of a width out of their loops.
"""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i8,
    load_i16,
    load_i32,
    load_i64,
    load_u8,
    store_i8,
    store_i32,
    store_i64,
    swap_bytes,
)
from spanmem.io.parquet.writer.encoding.structs import (
    BOOLEAN,
    FLOATING,
    TEXT,
    TILE_VALUES,
    UNSIGNED,
    WIDE_DECIMAL,
    Words,
)

MIN_WORD = -1 << 63
_SHORT_TEXT_BYTES = 48


@inlined
def item_of(selection: int, first_item: int, value: int) -> int:
    """Return the item of one of a page's values, given the page's fields of these names."""
    item: int = load_i32(selection + 4 * value) if selection else first_item + value
    return item


@inlined
def load_offset(offsets: int, width: int, index: int) -> int:
    offset: int = load_i32(offsets + 4 * index) if width == 4 else load_i64(offsets + 8 * index)
    return offset


@kernel
def load_tile(
    array: int, width: int, is_signed: bool, page: Record, first: int, tile: Words
) -> int:
    """Load an integer for each of a page's values from ``first`` on. Return how many fit the tile.

    Of an integer that is wider than a word, this gives the lowest word.
    """
    count: int = min(page.value_count - first, TILE_VALUES)
    selection, first_item = page.selection, page.first_item
    kept_bits = -1 if is_signed or width >= 8 else (1 << 8 * width) - 1
    if width == 1:
        for i in range(count):
            item = item_of(selection, first_item, first + i)
            tile[i] = load_i8(array + item) & kept_bits
    elif width == 2:
        for i in range(count):
            item = item_of(selection, first_item, first + i)
            tile[i] = load_i16(array + 2 * item) & kept_bits
    elif width == 4:
        for i in range(count):
            item = item_of(selection, first_item, first + i)
            tile[i] = load_i32(array + 4 * item) & kept_bits
    else:
        for i in range(count):
            item = item_of(selection, first_item, first + i)
            tile[i] = load_i64(array + width * item)
    return count


@kernel
def load_numbers(chunk: Record, page: Record, first: int, tile: Words) -> int:
    """`load_tile` the values of a column whose kind fits a word."""
    return load_tile(chunk.values, chunk.width, chunk.kind != UNSIGNED, page, first, tile)


@inlined
def input_code_of(chunk: Record, item: int) -> int:
    codes, width = chunk.input_codes, chunk.input_code_width
    if width == 1:
        return load_u8(codes + item)
    code: int = load_i16(codes + 2 * item) & 0xFFFF if width == 2 else load_i32(codes + 4 * item)
    return code


@inlined
def bytes_of(chunk: Record, item: int) -> tuple[int, int]:
    """Return the address and the length of a text or a wide decimal."""
    values, width = chunk.values, chunk.width
    if chunk.kind == WIDE_DECIMAL:
        return values + item * width, width
    index = input_code_of(chunk, item) if chunk.input_codes else item
    start = load_offset(values, width, index)
    return chunk.text + start, load_offset(values, width, index + 1) - start


@inlined
def load_prefix(at: int, length: int, text_end: int) -> int:
    """Load up to eight bytes of a text, filled up with zeros."""
    word = 0
    if at + 8 <= text_end:
        word = load_i64(at) & (-1 if length >= 8 else (1 << 8 * length) - 1)
    else:
        for i in range(min(length, 8)):
            word |= load_u8(at + i) << 8 * i
    return word


@inlined
def sort_prefix(at: int, length: int, text_end: int) -> int:
    """Return an integer that orders texts as their first eight bytes do."""
    key: int = swap_bytes(load_prefix(at, length, text_end)) ^ MIN_WORD
    return key


@kernel
def is_less(chunk: Record, item: int, other: int) -> bool:
    """Say whether one text or wide decimal sorts before another."""
    ours, our_length = bytes_of(chunk, item)
    theirs, their_length = bytes_of(chunk, other)
    if chunk.kind == WIDE_DECIMAL:
        flipped_bit = 0  # Only the highest word has a sign.
        for place in range(our_length - 8, -8, -8):
            our_word = load_i64(ours + place) ^ flipped_bit
            their_word = load_i64(theirs + place) ^ flipped_bit
            if our_word != their_word:
                return bool(our_word < their_word)
            flipped_bit = MIN_WORD
        return False
    for place in range(0, min(our_length, their_length), 8):
        our_word = sort_prefix(ours + place, our_length - place, chunk.text_end)
        their_word = sort_prefix(theirs + place, their_length - place, chunk.text_end)
        if our_word != their_word:
            return bool(our_word < their_word)
    return our_length < their_length


@kernel
def put_value(chunk: Record, item: int, at: int) -> None:
    """Write one value as the plain encoding has it, but a text without its length."""
    size, width = chunk.size, chunk.width
    if chunk.kind <= FLOATING:
        source = chunk.values + item * width
        is_negative = chunk.kind != UNSIGNED and load_i8(source + width - 1) < 0
        for i in range(size):
            store_i8(at + i, load_u8(source + i) if i < width else 255 * is_negative)
        return
    source, length = bytes_of(chunk, item)
    if chunk.kind == WIDE_DECIMAL:
        for i in range(size):
            store_i8(at + i, load_u8(source + size - 1 - i))
    else:
        copy_bytes(at, source, length)


@kernel
def put_plain(chunk: Record, page: Record, at: int, tile: Words) -> int:
    """Write a page's values in the plain encoding, and return the address after them.

    This may write a few words beyond that address.
    """
    kind, size = chunk.kind, chunk.size
    if kind > FLOATING:
        return _put_byte_strings(chunk, page, at)
    for first in range(0, page.value_count, TILE_VALUES):
        count = load_numbers(chunk, page, first, tile)
        if kind == BOOLEAN:
            for group in range(0, count, 8):
                bits = 0
                for i in range(min(8, count - group)):
                    bits |= (tile[group + i] != 0) << i
                store_i8(at, bits)
                at += 1
        else:
            for i in range(count):
                store_i64(at, tile[i])
                at += size
    return at


@kernel
def _put_byte_strings(chunk: Record, page: Record, at: int) -> int:
    kind, text_end = chunk.kind, chunk.text_end
    selection, first_item = page.selection, page.first_item
    for value in range(page.value_count):
        item = item_of(selection, first_item, value)
        if kind != TEXT:
            put_value(chunk, item, at)
            at += chunk.size
            continue
        source, length = bytes_of(chunk, item)
        store_i32(at, length)
        if length <= _SHORT_TEXT_BYTES <= text_end - source:
            copy_bytes(at + 4, source, _SHORT_TEXT_BYTES)  # A constant length needs no call.
        else:
            copy_bytes(at + 4, source, length)
        at += 4 + length
    return at
