"""The CPU kernels that match those in kernels.cu, which describes each."""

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
from spanmem.store.kernels.dedup import OwnerTable
from spanmem.table.kernels.hash.cpu import fold

_SEED = 0x72657065617473
_OWNER_SEED = 0x6F776E6572


@kernel
def find_representatives(
    count: int,
    ids: int,
    id_limit: int,
    slots: int,
    capacity: int,
    representatives: int,
    last_items: int,
) -> None:
    for i in range(count):
        row_id = load_i64(ids + 8 * i)
        representative = -1
        slot = high_product(fold(_SEED, row_id), capacity)
        while representative < 0 and (id_limit < 0 or 0 <= row_id < id_limit):
            seen = load_i32(slots + 4 * slot)
            if not seen:
                store_i32(slots + 4 * slot, i + 1)
                representative = i
            elif load_i64(ids + 8 * (seen - 1)) == row_id:
                representative = seen - 1
                if last_items:
                    store_i32(last_items + 4 * representative, i)
            slot = 0 if slot + 1 == capacity else slot + 1
        store_i32(representatives + 4 * i, representative)


@kernel
def prefer_last(count: int, representatives: int, last_items: int) -> None:
    for i in range(count):
        representative = load_i32(representatives + 4 * i)
        if representative >= 0:
            last = load_i32(last_items + 4 * representative)
            store_i32(representatives + 4 * i, max(representative, last))


@kernel
def mask_duplicates(count: int, representatives: int, values: int, masked: int) -> None:
    for i in range(count):
        representative = load_i32(representatives + 4 * i)
        store_i64(masked + 8 * i, load_i64(values + 8 * i) if representative == i else -1)


@inlined
def _rank_for(owners: OwnerTable, row_id: int) -> Any:
    if not owners.first_ids:
        return high_product(fold(_OWNER_SEED, row_id), owners.ranks)
    low = 0
    left = owners.ranks
    while left > 1:
        if load_i64(owners.first_ids + 8 * (low + left // 2)) <= row_id:
            low += left // 2
        left -= left // 2
    return load_i64(owners.destinations + 8 * low)


@kernel
def count_by_rank(
    count: int, ids: int, representatives: int, owners: OwnerTable, sizes: int, positions: int
) -> None:
    for i in range(count):
        if load_i32(representatives + 4 * i) == i:
            size = sizes + 4 * _rank_for(owners, load_i64(ids + 8 * i))
            store_i32(positions + 4 * i, load_i32(size))
            store_i32(size, load_i32(size) + 1)


@kernel
def sort_by_rank(
    count: int,
    ids: int,
    representatives: int,
    owners: OwnerTable,
    starts: int,
    positions: int,
    inverse: int,
    distinct: int,
    items: int,
) -> None:
    for i in range(count):
        representative = load_i32(representatives + 4 * i)
        row_id = load_i64(ids + 8 * i)
        position = -1
        if representative >= 0:
            start = load_i64(starts + 8 * _rank_for(owners, row_id))
            position = start + load_i32(positions + 4 * representative)
        store_i64(inverse + 8 * i, position)
        if representative == i:
            store_i64(distinct + 8 * position, row_id)
            store_i64(items + 8 * position, i)
