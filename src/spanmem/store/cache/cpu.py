"""The CPU kernels that match those in kernels.cu, which describes each."""

from typing import Any

from spanmem.device.kernels.intrinsics import (
    high_product,
    inlined,
    kernel,
    load_i8,
    load_i32,
    load_i64,
    store_i8,
    store_i32,
    store_i64,
)
from spanmem.store.cache.source import COUNTERS_PER_SLOT, READ, WAYS, WRITE_BACK, CacheSets
from spanmem.table.kernels.hash.cpu import fold

_SEED = 0x6361636865
_MAX_USES = 255
_CLAIMED = 1 << 30


@inlined
def _first_slot_of_set(sets: CacheSets, row_id: int) -> Any:
    return high_product(fold(_SEED, row_id), sets.set_count) * WAYS


@inlined
def _sketch_counter(sets: CacheSets, row_id: int) -> Any:
    counters = sets.set_count * WAYS * COUNTERS_PER_SLOT
    return sets.sketch + 4 * high_product(fold(_SEED + 1, row_id), counters)


@inlined
def _dirty_id(sets: CacheSets, slot: int) -> Any:
    """Return the id of the row in a slot if that is dirty, and otherwise -1."""
    return load_i64(sets.tags + 8 * slot) - 1 if slot >= 0 and load_i8(sets.dirty + slot) else -1


@kernel
def probe(
    count: int, ids: int, sets: CacheSets, purpose: int, absent_slot: int, slots: int, misses: int
) -> None:
    for i in range(count):
        row_id = load_i64(ids + 8 * i)
        slot = -1
        if row_id >= 0:
            first = _first_slot_of_set(sets, row_id)
            for way in range(first, first + WAYS):
                if load_i64(sets.tags + 8 * way) == row_id + 1:
                    slot = way
            if purpose == READ:
                counter = _sketch_counter(sets, row_id) if slot < 0 else sets.uses + 4 * slot
                store_i32(counter, min(load_i32(counter) + 1, _MAX_USES))
                total = sets.stats + 8 * (slot < 0)
                store_i64(total, load_i64(total) + 1)
            if purpose == WRITE_BACK and slot >= 0:
                store_i8(sets.dirty + slot, 1)
        store_i64(slots + 8 * i, absent_slot if row_id < 0 else slot)
        store_i64(misses + 8 * i, row_id if slot < 0 else -1)


@kernel
def admit(count: int, ids: int, sets: CacheSets, slots: int, evicted: int) -> None:
    for i in range(count):
        row_id = load_i64(ids + 8 * i)
        slot = -1
        if row_id >= 0:
            frequency = load_i32(_sketch_counter(sets, row_id))
            least = frequency
            first = _first_slot_of_set(sets, row_id)
            for way in range(first, first + WAYS):
                if load_i32(sets.uses + 4 * way) < least:
                    least = load_i32(sets.uses + 4 * way)
                    slot = way
            if slot >= 0:
                store_i32(sets.uses + 4 * slot, _CLAIMED | frequency)
        store_i64(slots + 8 * i, slot)
        store_i64(evicted + 8 * i, _dirty_id(sets, slot))


@kernel
def occupy(count: int, ids: int, sets: CacheSets, slots: int) -> None:
    for i in range(count):
        row_id = load_i64(ids + 8 * i)
        slot = load_i64(slots + 8 * i)
        if slot >= 0:
            store_i64(sets.tags + 8 * slot, row_id + 1)
            store_i32(sets.uses + 4 * slot, load_i32(sets.uses + 4 * slot) & ~_CLAIMED)
            store_i8(sets.dirty + slot, 0)
            store_i32(_sketch_counter(sets, row_id), 0)


@kernel
def age(count: int, counters: int) -> None:
    for counter in range(counters, counters + 4 * count, 4):
        store_i32(counter, load_i32(counter) // 2)


@kernel
def list_dirty(count: int, first: int, sets: CacheSets, ids: int) -> None:
    for i in range(count):
        store_i64(ids + 8 * i, _dirty_id(sets, first + i))
