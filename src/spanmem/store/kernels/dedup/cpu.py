"""The Numba twins of kernels.cu."""

from typing import Any

from spanmem.device.kernels.intrinsics import (
    high_product,
    inlined,
    kernel,
    load_i32,
    load_i64,
    store_i32,
    store_i64,
)
from spanmem.table.kernels.hash.cpu import fold

_SEED, _OWNER_SEED = 0x72657065617473, 0x6F776E6572
_Owners = tuple[int, int, int]


@kernel
def lead(
    count: int, ids: int, length: int, slots: int, capacity: int, leaders: int, lasts: int
) -> None:
    for i in range(count):
        wanted, leader = load_i64(ids + 8 * i), -1
        place = high_product(fold(_SEED, wanted), capacity)
        while leader < 0 and (length < 0 or 0 <= wanted < length):
            seen = load_i32(slots + 4 * place)
            if not seen:
                store_i32(slots + 4 * place, i + 1)
                leader = i
            elif load_i64(ids + 8 * (seen - 1)) == wanted:
                leader = seen - 1
                if lasts:
                    store_i32(lasts + 4 * leader, i)
            place = 0 if place + 1 == capacity else place + 1
        store_i32(leaders + 4 * i, leader)


@kernel
def follow_lasts(count: int, leaders: int, lasts: int) -> None:
    for i in range(count):
        leader = load_i32(leaders + 4 * i)
        if leader >= 0:
            store_i32(leaders + 4 * i, max(leader, load_i32(lasts + 4 * leader)))


@kernel
def keep_leaders(count: int, leaders: int, values: int, kept: int) -> None:
    for i in range(count):
        leader = load_i32(leaders + 4 * i)
        store_i64(kept + 8 * i, load_i64(values + 8 * i) if leader == i else -1)


@inlined
def _rank_for(owners: _Owners, number: int) -> Any:
    firsts, via, left = owners
    if not firsts:
        return high_product(fold(_OWNER_SEED, number), left)
    low = 0
    while left > 1:
        if load_i64(firsts + 8 * (low + left // 2)) <= number:
            low += left // 2
        left -= left // 2
    return load_i64(via + 8 * low)


@kernel
def count_by_rank(
    count: int, ids: int, leaders: int, owners: _Owners, sizes: int, numbers: int
) -> None:
    for i in range(count):
        if load_i32(leaders + 4 * i) == i:
            size = sizes + 4 * _rank_for(owners, load_i64(ids + 8 * i))
            store_i32(numbers + 4 * i, load_i32(size))
            store_i32(size, load_i32(size) + 1)


@kernel
def sort_by_rank(
    count: int,
    ids: int,
    leaders: int,
    owners: _Owners,
    starts: int,
    numbers: int,
    places: int,
    distinct: int,
    items: int,
) -> None:
    for i in range(count):
        leader, number, place = load_i32(leaders + 4 * i), load_i64(ids + 8 * i), -1
        if leader >= 0:
            start = load_i64(starts + 8 * _rank_for(owners, number))
            place = start + load_i32(numbers + 4 * leader)
        store_i64(places + 8 * i, place)
        if leader == i:
            store_i64(distinct + 8 * place, number)
            store_i64(items + 8 * place, i)
