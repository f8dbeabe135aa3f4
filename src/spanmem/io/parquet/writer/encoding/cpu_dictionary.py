"""Builds a column chunk's dictionary on a CPU, a page at a time.

A slot of the hash table holds one more than a code.
"""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_i32,
    load_word,
    store_i32,
    store_word,
)
from spanmem.io.parquet.writer.encoding.cpu_values import (
    MIN_WORD,
    bytes_of,
    item_of,
    load_numbers,
    load_prefix,
    load_tile,
)
from spanmem.io.parquet.writer.encoding.structs import (
    FLOATING,
    MAX_DICTIONARY_BYTES,
    TEXT,
    TILE_VALUES,
    Words,
)

_ODD = 0x2545F4914F6CDD1D


@inlined
def has_overflowed(chunk: Record) -> bool:
    entry_count, entry_bytes = load_word(chunk.counters, 0), load_word(chunk.counters, 1)
    return bool(entry_count > chunk.max_entries or entry_bytes > MAX_DICTIONARY_BYTES)


@kernel
def _load_keys(chunk: Record, page: Record, first: int, tile: Words) -> int:
    """Load a key for each of a page's values from ``first`` on. Return how many fit the tile.

    Equal values have equal keys. So do some others, but only strings of eight bytes or more, and
    the keys of those are negative.
    """
    if chunk.input_codes:
        return load_tile(chunk.input_codes, chunk.input_code_width, False, page, first, tile)
    if chunk.kind <= FLOATING:
        return load_numbers(chunk, page, first, tile)
    count: int = min(page.value_count - first, TILE_VALUES)
    selection, first_item, text_end = page.selection, page.first_item, chunk.text_end
    for i in range(count):
        at, length = bytes_of(chunk, item_of(selection, first_item, first + i))
        key = load_prefix(at, length, text_end)
        for place in range(8, length, 8):
            key = (key ^ key >> 29) * _ODD + load_prefix(at + place, length - place, text_end)
        tile[i] = key | length << 56 if length < 8 else key + length | MIN_WORD
    return count


@inlined
def _have_equal_bytes(chunk: Record, item: int, other: int) -> bool:
    ours, length = bytes_of(chunk, item)
    theirs, their_length = bytes_of(chunk, other)
    differences = length ^ their_length
    for place in range(0, min(length, their_length), 8):
        our_word = load_prefix(ours + place, length - place, chunk.text_end)
        their_word = load_prefix(theirs + place, their_length - place, chunk.text_end)
        differences |= our_word ^ their_word
    return differences == 0


@kernel
def _add_entry(chunk: Record, item: int, key: int) -> int:
    """Make an item an entry, and return its code. If it does not fit, it is only counted."""
    counters = chunk.counters
    code: int = load_word(counters, 0)
    nbytes = 4 + bytes_of(chunk, item)[1] if chunk.kind == TEXT else chunk.size
    store_word(counters, 0, code + 1)
    store_word(counters, 1, load_word(counters, 1) + nbytes)
    if code < chunk.max_entries:
        store_i32(chunk.entries + 4 * code, item)
        store_word(chunk.keys, code, key)
    return code


@kernel
def insert_page(chunk: Record, page: Record, tile: Words) -> None:
    """Give each of a page's values its code, unless the dictionary outgrows its limits."""
    slots, keys, entries, codes = chunk.slots, chunk.keys, chunk.entries, chunk.codes
    selection, first_item = page.selection, page.first_item
    slot_count = 2 * chunk.max_entries
    has_exact_keys = chunk.kind <= FLOATING
    for first in range(0, page.value_count, TILE_VALUES):
        for i in range(_load_keys(chunk, page, first, tile)):
            item, key = item_of(selection, first_item, first + i), tile[i]
            slot = ((key ^ key >> 32) * _ODD >> 32 & 0xFFFF_FFFF) * slot_count >> 32
            while True:
                code = load_i32(slots + 4 * slot) - 1
                if code < 0:
                    code = _add_entry(chunk, item, key)
                    if has_overflowed(chunk):
                        return
                    store_i32(slots + 4 * slot, code + 1)
                    break
                if load_word(keys, code) == key and (
                    has_exact_keys
                    or key >= 0
                    or _have_equal_bytes(chunk, item, load_i32(entries + 4 * code))
                ):
                    break
                slot = 0 if slot + 1 == slot_count else slot + 1
            store_i32(codes + 4 * item, code)
