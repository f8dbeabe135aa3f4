"""The Numba twins of kernels.cu."""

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
from spanmem.store.kernels.rows.cpu import AHEAD
from spanmem.table.kernels.hash.cpu import fold

_Table = tuple[int, int, int]


@inlined
def _first_place(table: _Table, key: int) -> Any:
    return high_product(fold(table[2], key), table[1]) if key else table[1]


@inlined
def _search(table: _Table, keys: int, i: int, count: int) -> Any:
    if i + AHEAD < count:
        prefetch(table[0] + 16 * _first_place(table, load_i64(keys + 8 * (i + AHEAD))))
    key = load_i64(keys + 8 * i)
    place = _first_place(table, key)
    while load_i64(table[0] + 16 * place) != key and load_i64(table[0] + 16 * place):
        place = 0 if place + 1 == table[1] else place + 1
    return table[0] + 16 * place


@kernel
def find(count: int, keys: int, table: _Table, rows: int) -> None:
    for i in range(count):
        store_i64(rows + 8 * i, load_i64(_search(table, keys, i, count) + 8) - 1)


@kernel
def remove_keys(count: int, keys: int, table: _Table, rows: int) -> None:
    for i in range(count):
        entry = _search(table, keys, i, count) + 8
        store_i64(rows + 8 * i, load_i64(entry) - 1)
        if load_i64(entry):
            store_i64(entry, 0)


@kernel
def insert(count: int, keys: int, table: _Table, rows: int) -> None:
    for i in range(count):
        slot = _search(table, keys, i, count)
        store_i64(slot, load_i64(keys + 8 * i))
        store_i64(slot + 8, load_i64(rows + 8 * i) + 1)


@kernel
def mark_found(count: int, rows: int, found: int) -> None:
    for i in range(count):
        store_i8(found + i, 1 if load_i64(rows + 8 * i) >= 0 else 0)
