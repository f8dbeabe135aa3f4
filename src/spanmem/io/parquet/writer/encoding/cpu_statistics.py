"""Finds the least and the greatest of a page's values, on a CPU."""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import inlined, kernel
from spanmem.io.parquet.writer.encoding.cpu_values import (
    MIN_WORD,
    bytes_of,
    is_less,
    item_of,
    load_numbers,
    sort_prefix,
)
from spanmem.io.parquet.writer.encoding.structs import (
    FLOATING,
    NONE,
    TILE_VALUES,
    UNSIGNED,
    WIDE_DECIMAL,
    Words,
)

_MAX_WORD = ~MIN_WORD
_NAN_KEY = MIN_WORD  # No float that is a number has this key.


@kernel
def extreme_items(chunk: Record, page: Record, tile: Words) -> tuple[int, int]:
    """Return the items of the least and the greatest value that is not NaN, or `NONE` twice."""
    if not page.value_count:
        return NONE, NONE
    if chunk.kind <= FLOATING:
        return _extreme_numbers(chunk, page, tile)
    return _extreme_byte_strings(chunk, page)


@inlined
def _make_sort_keys(chunk: Record, tile: Words, count: int) -> None:
    """Turn a tile of numbers into integers that order them as Parquet's statistics do."""
    if chunk.kind == UNSIGNED:
        for i in range(count):
            tile[i] = tile[i] ^ MIN_WORD
    elif chunk.kind == FLOATING:
        size = chunk.size
        magnitude_bits = (1 << 8 * size - 1) - 1
        infinity = 0x7C00 if size == 2 else 0x7F80_0000 if size == 4 else 0x7FF << 52
        for i in range(count):
            word = tile[i]
            is_nan = word & magnitude_bits > infinity
            tile[i] = _NAN_KEY if is_nan else word ^ word >> 63 & magnitude_bits


@inlined
def _item_with_key(page: Record, first: int, tile: Words, key: int) -> int:
    i = 0
    while tile[i] != key:
        i += 1
    return item_of(page.selection, page.first_item, first + i)


@kernel
def _extreme_numbers(chunk: Record, page: Record, tile: Words) -> tuple[int, int]:
    least = greatest = NONE
    least_key, greatest_key = _MAX_WORD, MIN_WORD
    is_floating = chunk.kind == FLOATING
    for first in range(0, page.value_count, TILE_VALUES):
        count = load_numbers(chunk, page, first, tile)
        _make_sort_keys(chunk, tile, count)
        low, high = _MAX_WORD, MIN_WORD
        for i in range(count):
            key = tile[i]
            low = min(low, _MAX_WORD if is_floating and key == _NAN_KEY else key)
            high = max(high, key)
        if low > high:
            continue  # All are NaN.
        if least == NONE or low < least_key:
            least, least_key = _item_with_key(page, first, tile, low), low
        if greatest == NONE or high > greatest_key:
            greatest, greatest_key = _item_with_key(page, first, tile, high), high
    return least, greatest


@kernel
def _extreme_byte_strings(chunk: Record, page: Record) -> tuple[int, int]:
    """Most texts are ruled out by their first eight bytes, with no full comparison."""
    selection, first_item, text_end = page.selection, page.first_item, chunk.text_end
    is_decimal = chunk.kind == WIDE_DECIMAL
    least = greatest = item_of(selection, first_item, 0)
    least_key, greatest_key = _MAX_WORD, MIN_WORD
    for value in range(page.value_count):
        item = item_of(selection, first_item, value)
        at, length = bytes_of(chunk, item)
        key = 0 if is_decimal else sort_prefix(at, length, text_end)
        if key < least_key or (key == least_key and is_less(chunk, item, least)):
            least, least_key = item, key
        if key > greatest_key or (key == greatest_key and is_less(chunk, greatest, item)):
            greatest, greatest_key = item, key
    return least, greatest
