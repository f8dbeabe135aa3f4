"""The CPU kernels that match those in kernels.cu, which describes each."""

from typing import Any

from spanmem.device.kernels.intrinsics import (
    high_product,
    inlined,
    kernel,
    load_i64,
    prefetch,
    store_i8,
    store_i64,
)
from spanmem.store.kernels.key_index import SLOT_BYTES, KeyTable
from spanmem.store.kernels.rows.cpu import PREFETCH_DISTANCE
from spanmem.table.kernels.hash.cpu import fold


@inlined
def _home_slot(table: KeyTable, key: int) -> Any:
    return high_product(fold(table.seed, key), table.capacity) if key else table.capacity


@inlined
def _search(table: KeyTable, keys: int, i: int, count: int) -> Any:
    """Return the address of the slot of key ``i``, or of the free slot that ends its run."""
    if i + PREFETCH_DISTANCE < count:
        later_key = load_i64(keys + 8 * (i + PREFETCH_DISTANCE))
        prefetch(table.slots + SLOT_BYTES * _home_slot(table, later_key))
    key = load_i64(keys + 8 * i)
    slot = _home_slot(table, key)
    seen = load_i64(table.slots + SLOT_BYTES * slot)
    while seen != key and seen:
        slot = 0 if slot + 1 == table.capacity else slot + 1
        seen = load_i64(table.slots + SLOT_BYTES * slot)
    return table.slots + SLOT_BYTES * slot


@kernel
def find(count: int, keys: int, table: KeyTable, rows: int) -> None:
    for i in range(count):
        entry = _search(table, keys, i, count) + 8
        store_i64(rows + 8 * i, load_i64(entry) - 1)


@kernel
def remove_keys(count: int, keys: int, table: KeyTable, rows: int) -> None:
    for i in range(count):
        entry = _search(table, keys, i, count) + 8
        store_i64(rows + 8 * i, load_i64(entry) - 1)
        if load_i64(entry):
            store_i64(entry, 0)


@kernel
def insert(count: int, keys: int, table: KeyTable, rows: int) -> None:
    for i in range(count):
        slot = _search(table, keys, i, count)
        store_i64(slot, load_i64(keys + 8 * i))
        store_i64(slot + 8, load_i64(rows + 8 * i) + 1)


@kernel
def mark_found(count: int, rows: int, found: int) -> None:
    for i in range(count):
        store_i8(found + i, 1 if load_i64(rows + 8 * i) >= 0 else 0)
