"""The CPU kernels of the hash table. Arrow cannot keep a table from one batch to the next.

Rows are hashed a block at a time, so that their slots can be prefetched.
"""

import numpy as np

from spanmem.device.kernels.intrinsics import (
    high_product,
    inlined,
    kernel,
    load_i32,
    load_i64,
    prefetch,
    store_i8,
    store_i32,
    store_i64,
)
from spanmem.table.kernels.compare import compare_rows, descriptor_at, is_null
from spanmem.table.kernels.hash.cpu import digest_rows, fold, shift_right
from spanmem.table.kernels.hashtable.structs import InsertProgress, KeyColumns, SlotArray
from spanmem.table.layout import Ints

_SEED = 0x7461626C65
_BLOCK_ROWS = 1024
_PREFETCH_DISTANCE = 16
_LOW_HALF = (1 << 32) - 1
_PROGRESS_GROUPS = 8 * InsertProgress._fields.index("groups")
_PROGRESS_OVERFULL = 8 * InsertProgress._fields.index("overfull")


@kernel
def _hash(
    descriptors: int, key_count: int, seed: int, first: int, hashes: Ints, digests: Ints
) -> None:
    """Hash the rows from ``first`` on. ``digests`` is scratch space."""
    hashes[:] = seed
    for k in range(key_count):
        digest_rows(descriptor_at(descriptors, k), first, digests)
        for i in range(len(hashes)):
            hashes[i] = fold(hashes[i], digests[i])


@kernel
def _prepare(keys: KeyColumns, capacity: int, first: int, words: Ints, places: Ints) -> None:
    """Write, for the rows from ``first`` on, the word to look for and the slot to start at."""
    if keys.descriptors:
        _hash(keys.descriptors, keys.key_count, _SEED, first, places, words)
        for i in range(len(words)):
            words[i] = (places[i] << 32) | (first + i + 1)
            places[i] = high_product(places[i], capacity)
        return
    digest_rows(keys.first, first, words)
    for i in range(len(words)):
        if is_null(keys.first, first + i):
            words[i], places[i] = 1, capacity + 1
        elif words[i]:
            places[i] = high_product(fold(_SEED, words[i]), capacity)
        else:
            words[i], places[i] = 1, capacity


@inlined
def _probe(table: SlotArray, stored_keys: int, keys: KeyColumns, word: int, place: int) -> int:
    """Return the address of the key's slot, or of the free one where it belongs."""
    while True:
        slot = table.slots + 16 * place
        found = load_i64(slot)
        if found == 0 or (found == word and not stored_keys):
            return slot
        if stored_keys and found >> 32 == word >> 32:
            stored_row, row = (found & _LOW_HALF) - 1, (word & _LOW_HALF) - 1
            if not compare_rows(stored_keys, stored_row, keys.descriptors, row, keys.key_count, 0):
                return slot
        place = 0 if place + 1 == table.capacity else place + 1


@kernel
def insert_rows(
    count: int,
    keys: KeyColumns,
    table: SlotArray,
    max_groups: int,
    stride: int,
    progress: int,
    groups: int,
    firsts: int,
) -> None:
    """Insert every row. ``stride`` is unused, because a CPU takes no samples."""
    words = np.empty(_BLOCK_ROWS, np.int64)
    places = np.zeros(_BLOCK_ROWS + _PREFETCH_DISTANCE, np.int64)
    group_count = 0
    for first in range(0, count, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, count - first)
        _prepare(keys, table.capacity, first, words[:rows], places[:rows])
        for i in range(rows):
            prefetch(table.slots + 16 * places[i + _PREFETCH_DISTANCE])
            slot = _probe(table, keys.descriptors, keys, words[i], places[i])
            if not load_i64(slot):
                if group_count == max_groups:
                    store_i64(progress + _PROGRESS_OVERFULL, 1)
                    return
                if firsts:
                    store_i32(firsts + 4 * group_count, first + i)
                group_count += 1
                store_i64(slot, words[i])
                store_i64(slot + 8, group_count if firsts else first + i + 1)
            store_i32(groups + 4 * (first + i), load_i32(slot + 8) - 1)
    store_i64(progress + _PROGRESS_GROUPS, group_count)


@kernel
def find_rows(
    count: int, keys: KeyColumns, table: SlotArray, stored_keys: int, nulls_equal: int, found: int
) -> None:
    words = np.empty(_BLOCK_ROWS, np.int64)
    places = np.zeros(_BLOCK_ROWS + _PREFETCH_DISTANCE, np.int64)
    for first in range(0, count, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, count - first)
        _prepare(keys, table.capacity, first, words[:rows], places[:rows])
        for i in range(rows):
            prefetch(table.slots + 16 * places[i + _PREFETCH_DISTANCE])
            slot = _probe(table, stored_keys, keys, words[i], places[i])
            store_i32(found + 4 * (first + i), load_i32(slot + 8) - 1)
    if nulls_equal:
        return
    for k in range(keys.key_count):
        key = descriptor_at(keys.descriptors, k) if stored_keys else keys.first
        if key.mask:
            for row in range(count):
                if is_null(key, row):
                    store_i32(found + 4 * row, -1)


# Only a GPU needs kernels of their own for a lone key.
insert_words = insert_rows
find_words = find_rows


@kernel
def list_members(count: int, groups: int, offsets: int, placed: int, members: int) -> None:
    for row in range(count):
        group = load_i32(groups + 4 * row)
        before = load_i32(placed + 4 * group)
        store_i32(placed + 4 * group, before + 1)
        store_i32(members + 4 * (load_i64(offsets + 8 * group) + before), row)


@kernel
def mark(count: int, found: int, flags: int) -> None:
    for row in range(count):
        group = load_i32(found + 4 * row)
        if group >= 0:
            store_i8(flags + group, 1)


@kernel
def write_hashes(count: int, keys: int, key_count: int, seed: int, target: int) -> None:
    hashes, digests = np.empty(_BLOCK_ROWS, np.int64), np.empty(_BLOCK_ROWS, np.int64)
    for first in range(0, count, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, count - first)
        _hash(keys, key_count, seed, first, hashes[:rows], digests[:rows])
        for i in range(rows):
            store_i64(target + 8 * (first + i), hashes[i])


@kernel
def bloom(count: int, keys: int, key_count: int, words: int, word_count: int, flags: int) -> None:
    """Test each key's five bits of one word of the filter, or with no ``flags`` set them."""
    hashes, digests = np.empty(_BLOCK_ROWS, np.int64), np.empty(_BLOCK_ROWS, np.int64)
    for first in range(0, count, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, count - first)
        _hash(keys, key_count, _SEED + 1, first, hashes[:rows], digests[:rows])
        for i in range(rows):
            word = words + 8 * high_product(hashes[i], word_count)
            bits = 0
            for n in range(5):
                bits |= 1 << (shift_right(hashes[i], 6 * n) & 63)
            if flags:
                store_i8(flags + first + i, (load_i64(word) & bits) == bits)
            else:
                store_i64(word, load_i64(word) | bits)
