"""The Numba twins of kernels.cu."""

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
from spanmem.store.cache import SKETCH, WAYS, CacheSets
from spanmem.table.kernels.hash.cpu import fold

_SEED, _MOST_USES, _CLAIMED = 0x6361636865, 255, 1 << 30
_READ, _WRITE_BACK = 0, 2


@inlined
def _set_of(sets: CacheSets, number: int) -> Any:
    return high_product(fold(_SEED, number), sets.length) * WAYS


@inlined
def _heat_of(sets: CacheSets, number: int) -> Any:
    return sets.heat + 4 * high_product(fold(_SEED + 1, number), sets.length * WAYS * SKETCH)


@inlined
def _dirty_id(sets: CacheSets, slot: int) -> Any:
    return load_i64(sets.tags + 8 * slot) - 1 if slot >= 0 and load_i8(sets.dirty + slot) else -1


@kernel
def probe(
    count: int, ids: int, sets: CacheSets, purpose: int, blank: int, slots: int, misses: int
) -> None:
    for i in range(count):
        number, slot = load_i64(ids + 8 * i), -1
        if number >= 0:
            first = _set_of(sets, number)
            for way in range(first, first + WAYS):
                if load_i64(sets.tags + 8 * way) == number + 1:
                    slot = way
            if purpose == _READ:
                counter = _heat_of(sets, number) if slot < 0 else sets.uses + 4 * slot
                store_i32(counter, min(load_i32(counter) + 1, _MOST_USES))
                tally = sets.tally + 8 * (slot < 0)
                store_i64(tally, load_i64(tally) + 1)
            if purpose == _WRITE_BACK and slot >= 0:
                store_i8(sets.dirty + slot, 1)
        store_i64(slots + 8 * i, blank if number < 0 else slot)
        store_i64(misses + 8 * i, number if slot < 0 else -1)


@kernel
def admit(count: int, ids: int, sets: CacheSets, slots: int, evicted: int) -> None:
    for i in range(count):
        number, slot = load_i64(ids + 8 * i), -1
        if number >= 0:
            least = heat = load_i32(_heat_of(sets, number))
            first = _set_of(sets, number)
            for way in range(first, first + WAYS):
                if load_i32(sets.uses + 4 * way) < least:
                    least, slot = load_i32(sets.uses + 4 * way), way
            if slot >= 0:
                store_i32(sets.uses + 4 * slot, _CLAIMED | heat)
        store_i64(slots + 8 * i, slot)
        store_i64(evicted + 8 * i, _dirty_id(sets, slot))


@kernel
def occupy(count: int, ids: int, sets: CacheSets, slots: int) -> None:
    for i in range(count):
        number, slot = load_i64(ids + 8 * i), load_i64(slots + 8 * i)
        if slot >= 0:
            store_i64(sets.tags + 8 * slot, number + 1)
            store_i32(sets.uses + 4 * slot, load_i32(sets.uses + 4 * slot) & ~_CLAIMED)
            store_i8(sets.dirty + slot, 0)
            store_i32(_heat_of(sets, number), 0)


@kernel
def age(count: int, counters: int) -> None:
    for at in range(counters, counters + 4 * count, 4):
        store_i32(at, load_i32(at) // 2)


@kernel
def list_dirty(count: int, first: int, sets: CacheSets, ids: int) -> None:
    for i in range(count):
        store_i64(ids + 8 * i, _dirty_id(sets, first + i))
