"""The Numba twins of kernels.cu. Arrow cannot keep a table from one batch to the next."""

from typing import Any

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
from spanmem.table.kernels.compare import compare_rows, is_null, key_at
from spanmem.table.kernels.hash.cpu import digest_rows, fold, shift_right
from spanmem.table.layout import Ints

_SEED = 0x7461626C65
_BLOCK, _AHEAD = 1024, 16
_LOW = (1 << 32) - 1


@kernel
def _hash(keys: int, key_count: int, seed: int, first: int, hashes: Ints, digests: Ints) -> None:
    hashes[:] = seed
    for k in range(key_count):
        digest_rows(np.array(key_at(keys, k)), first, digests)
        for i in range(len(hashes)):
            hashes[i] = fold(hashes[i], digests[i])


@kernel
def _prepare(keys: Any, capacity: int, first: int, words: Ints, places: Ints) -> None:
    if keys[5]:
        _hash(keys[5], keys[6], _SEED, first, places, words)
        for i in range(len(words)):
            words[i] = places[i] << 32 | first + i + 1
            places[i] = high_product(places[i], capacity)
        return
    digest_rows(np.array(keys[:5]), first, words)
    for i in range(len(words)):
        if is_null(keys[:5], first + i):
            words[i], places[i] = 1, capacity + 1
        elif words[i]:
            places[i] = high_product(fold(_SEED, words[i]), capacity)
        else:
            words[i], places[i] = 1, capacity


@inlined
def _seek(table: Any, stored: int, keys: Any, word: int, place: int) -> int:
    """The address of the key's slot, or of the free one where it belongs."""
    while True:
        slot: int = table[0] + 16 * place
        found = load_i64(slot)
        if found == 0 or (found == word and not stored):
            return slot
        if stored and found >> 32 == word >> 32:
            row = (found & _LOW) - 1
            if not compare_rows(stored, row, keys[5], (word & _LOW) - 1, keys[6], 0):
                return slot
        place = 0 if place + 1 == table[1] else place + 1


@kernel
def insert_rows(
    count: int, keys: Any, table: Any, most: int, stride: int, out: int, groups: int, firsts: int
) -> None:
    """Takes no samples: a CPU can afford to fill a small table first."""
    words, places, made = np.empty(_BLOCK, np.int64), np.zeros(_BLOCK + _AHEAD, np.int64), 0
    for first in range(0, count, _BLOCK):
        rows = min(_BLOCK, count - first)
        _prepare(keys, table[1], first, words[:rows], places[:rows])
        for i in range(rows):
            prefetch(table[0] + 16 * places[i + _AHEAD])
            slot = _seek(table, keys[5], keys, words[i], places[i])
            if not load_i64(slot):
                if made == most:
                    store_i64(out + 8, 1)
                    return
                if firsts:
                    store_i32(firsts + 4 * made, first + i)
                made += 1
                store_i64(slot, words[i])
                store_i64(slot + 8, made if firsts else first + i + 1)
            store_i32(groups + 4 * (first + i), load_i32(slot + 8) - 1)
    store_i64(out, made)


@kernel
def find_rows(count: int, keys: Any, table: Any, stored: int, nulls_equal: int, found: int) -> None:
    words, places = np.empty(_BLOCK, np.int64), np.zeros(_BLOCK + _AHEAD, np.int64)
    for first in range(0, count, _BLOCK):
        rows = min(_BLOCK, count - first)
        _prepare(keys, table[1], first, words[:rows], places[:rows])
        for i in range(rows):
            prefetch(table[0] + 16 * places[i + _AHEAD])
            slot = _seek(table, stored, keys, words[i], places[i])
            store_i32(found + 4 * (first + i), load_i32(slot + 8) - 1)
    for k in range(0 if nulls_equal else keys[6]):
        key = key_at(keys[5], k) if stored else keys[:5]
        for row in range(count if key[3] else 0):
            if is_null(key, row):
                store_i32(found + 4 * row, -1)


insert_words, find_words = insert_rows, find_rows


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
    hashes, digests = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    for first in range(0, count, _BLOCK):
        rows = min(_BLOCK, count - first)
        _hash(keys, key_count, seed, first, hashes[:rows], digests[:rows])
        for i in range(rows):
            store_i64(target + 8 * (first + i), hashes[i])


@kernel
def bloom(count: int, keys: int, key_count: int, words: int, word_count: int, flags: int) -> None:
    hashes, digests = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    for first in range(0, count, _BLOCK):
        rows = min(_BLOCK, count - first)
        _hash(keys, key_count, _SEED + 1, first, hashes[:rows], digests[:rows])
        for i in range(rows):
            bits, word = 0, words + 8 * high_product(hashes[i], word_count)
            for n in range(5):
                bits |= 1 << (shift_right(hashes[i], 6 * n) & 63)
            if flags:
                store_i8(flags + first + i, load_i64(word) & bits == bits)
            else:
                store_i64(word, load_i64(word) | bits)
