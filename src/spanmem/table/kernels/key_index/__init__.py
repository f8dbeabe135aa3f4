"""An index of keys that are stored as integers, which generated kernels can probe.

A row's keys are packed into one word (see ranges.py), and each distinct word has a *slot*. Where
the words are dense, a bitmap has a bit for each, and a word's slot is the number of set bits before
its own. That takes one read, of a structure that usually fits the cache. Otherwise a GPU uses a
hash table, and a CPU has no index. The rows of a slot form a chain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spanmem.memory.buffer import Buffer
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import DeviceScalars, allocate_filled, read_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.kernels.hashtable import KeyGroups
from spanmem.table.kernels.key_index.ranges import (
    KERNELS,
    TILE,
    ValueRange,
    as_one_key,
    is_stored_as_integer,
    measure,
    strides,
)
from spanmem.table.kernels.key_index.structs import Digits, HashedWords, Slots
from spanmem.table.kernels.take.lists import scan_totals

MAX_CHAIN = 256
"""The most rows that a key may have, since one thread follows its chain."""
_JOIN_BITMAP_BYTES = 64  # for each row
_GROUP_BITMAP_BYTES = 8
_SMALL_BITMAP_BYTES = 4 << 20
_BLOOM_FROM_SLOTS = 1 << 20
_BLOOM_BITS = 16  # for each row
_MIN_GROUPED_ROWS = 1 << 16
_FEW_WORDS = 1 << 16


@dataclass(frozen=True, eq=False)
class KeyIndex:
    """The keys of a join's build side. It holds no addresses, so all of it can spill."""

    ranges: Sequence[ValueRange]
    strides: Sequence[int]
    bitmap: Buffer | None
    hash_table: Buffer | None = None
    """The entries, and then the Bloom filter."""
    capacity: int = 0
    bloom_blocks: int = 0
    heads: Buffer | None = None
    """The first row of each slot. None if the index only says which keys there are."""
    next_rows: Buffer | None = None
    """The row after each in its chain, or -1. None if no two rows have the same key."""

    def slots(self, work: Work) -> Slots:
        """Describe the slots to a kernel. The addresses are valid during ``work``."""
        if self.hash_table is None:
            assert self.bitmap is not None
            return Slots(bitmap=work.read(self.bitmap), hashed=HashedWords())
        hashed = _hashed_words(work.read(self.hash_table), self.capacity, self.bloom_blocks)
        return Slots(bitmap=0, hashed=hashed)


def build(
    runtime: Runtime,
    keys: Sequence[FlatColumn],
    ranges: Sequence[ValueRange],
    *,
    with_rows: bool,
    may_hash: bool,
) -> KeyIndex | None:
    """Index a row or more. Gives None if the keys do not pack, or if one has too many rows.

    Only a GPU ``may_hash`` keys that are not dense. This waits for it only ``with_rows``.
    """
    factors, rows = strides(ranges), keys[0].rows
    if factors is None:
        return None
    is_dense = _is_dense(runtime, factors[-1], _JOIN_BITMAP_BYTES * rows)
    if not (is_dense or may_hash):
        return None
    key, own = as_one_key(runtime, keys, ranges)

    def operation(work: Work) -> KeyIndex | None:
        digits = own.describe(work, key)
        if is_dense:
            bitmap = _ranked_bitmap(work, rows, digits, own.digits, 0, work.allocate(8).address)
            index = KeyIndex(ranges, factors[:-1], bitmap)
        else:
            index = _with_hash_table(work, rows, digits, KeyIndex(ranges, factors[:-1], None))
        return _with_chains(work, rows, digits, index) if with_rows else index

    return run_operator(runtime, operation)


def _is_dense(runtime: Runtime, words: int, worth_bytes: int) -> bool:
    return words // 4 <= min(max(worth_bytes, _SMALL_BITMAP_BYTES), runtime.operator_budget // 2)


def _ranked_bitmap(
    work: Work, rows: int, digits: Digits, words: int, are_first: int, total: int
) -> Buffer:
    """Set each word's bit, and rank the bits. Their number goes to the address ``total``."""
    count = -(-words // 32)
    bitmap = allocate_filled(work, 8 * count)
    KERNELS.run(work, "set_bits", rows, digits, bitmap.address, are_first, tile=TILE)
    if work.gpu is None:
        KERNELS.run(work, "rank_all_bits", count, bitmap.address, total)
    else:
        tiles = -(-count // TILE)
        totals = work.allocate(8 * tiles).address
        KERNELS.run(work, "rank_bits", count, bitmap.address, totals, 0, tile=TILE)
        scan_totals(work, tiles, totals, total)
        KERNELS.run(work, "rank_bits", count, bitmap.address, totals, 1, tile=TILE)
    return work.make_spillable(bitmap)


def _hashed_words(address: int, capacity: int, bloom_blocks: int) -> HashedWords:
    bloom = address + 8 * capacity if bloom_blocks else 0
    return HashedWords(entries=address, capacity=capacity, bloom=bloom, bloom_blocks=bloom_blocks)


def _with_hash_table(work: Work, rows: int, digits: Digits, index: KeyIndex) -> KeyIndex:
    # A small table stays in the cache even when it is sparse, and then is searched sooner.
    capacity = max(2 * rows, min(8 * rows, _BLOOM_FROM_SLOTS, work.runtime.batch_bytes // 64))
    bloom_blocks = rows * _BLOOM_BITS // 32 if capacity > _BLOOM_FROM_SLOTS else 0
    table = allocate_filled(work, 8 * capacity + 4 * bloom_blocks)
    hashed = _hashed_words(table.address, capacity, bloom_blocks)
    KERNELS.run(work, "insert_words", rows, digits, hashed, tile=TILE)
    buffer = work.make_spillable(table)
    return replace(index, hash_table=buffer, capacity=capacity, bloom_blocks=bloom_blocks)


def _with_chains(work: Work, rows: int, digits: Digits, index: KeyIndex) -> KeyIndex | None:
    slots, slot_count = index.slots(work), index.capacity or rows
    heads, next_rows = allocate_filled(work, 4 * slot_count, 255), work.allocate(4 * rows)
    longest = allocate_filled(work, 8 + 4 * slot_count).address
    chains = heads.address, next_rows.address, longest + 8, MAX_CHAIN, longest
    KERNELS.run(work, "link_rows", rows, digits, slots, *chains, tile=TILE)
    (length,) = read_words(work, longest, 1)
    if length > MAX_CHAIN:
        return None
    index = replace(index, heads=work.make_spillable(heads))
    return replace(index, next_rows=work.make_spillable(next_rows)) if length > 1 else index


def find(runtime: Runtime, index: KeyIndex, key: FlatColumn) -> FlatColumn:
    """Give each row of a lone key a row that has it, or -1. A null matches nothing.

    An index with no rows gives 0 for a match.
    """
    (own,) = index.ranges

    def operation(work: Work) -> FlatColumn:
        heads = work.read(index.heads) if index.heads else 0
        arguments = own.describe(work, key), index.slots(work), heads
        found = work.allocate(4 * key.rows)
        KERNELS.run(work, "find_rows", key.rows, *arguments, found.address, tile=TILE)
        return FlatColumn(INT32, key.rows, (work.make_spillable(found), 0))

    return run_operator(runtime, operation)


def group(runtime: Runtime, keys: Sequence[FlatColumn]) -> KeyGroups | None:
    """Group many rows by dense keys, in the order of their words. Gives None for other keys."""
    rows = keys[0].rows
    if rows < _MIN_GROUPED_ROWS or not all(is_stored_as_integer(key.type) for key in keys):
        return None
    ranges = measure(runtime, keys)
    factors = strides(ranges)
    if factors is None or not _is_dense(runtime, factors[-1], _GROUP_BITMAP_BYTES * rows):
        return None
    if runtime.gpu and len(keys) == 1 and factors[-1] < _FEW_WORDS:
        return None  # All threads would meet in a few words of the bitmap.
    key, own = as_one_key(runtime, keys, ranges)

    def operation(work: Work) -> KeyGroups:
        digits, total = own.describe(work, key), DeviceScalars(work)
        are_first = allocate_filled(work, 4 * -(-rows // 32)).address
        bitmap = work.read(_ranked_bitmap(work, rows, digits, own.digits, are_first, total.address))
        (count,) = total.read()
        groups, firsts = work.allocate(4 * rows), work.allocate(4 * count)
        arguments = digits, bitmap, are_first, groups.address, firsts.address
        KERNELS.run(work, "number_groups", rows, *arguments, tile=TILE)
        return KeyGroups(
            group_ids=FlatColumn(INT32, rows, (work.make_spillable(groups), 0)),
            first_rows=FlatColumn(INT32, count, (work.make_spillable(firsts), 0)),
        )

    return run_operator(runtime, operation)
