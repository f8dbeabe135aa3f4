"""The Numba twins of rows.cuh, and of the moves in kernels.cu. NumPy does the casts."""

from typing import Any

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i64,
    prefetch,
    store_i8,
)
from spanmem.store.kernels.rows import StridedRows

AHEAD = 8


@inlined
def has(rows: StridedRows, number: int) -> bool:
    return rows.first <= number < rows.first + rows.length


@inlined
def row_at(rows: StridedRows, number: int) -> Any:
    row = rows.origin + number * rows.stride
    if not rows.chunks:
        return row
    low, left = 0, rows.chunk_count
    while left > 1:
        if load_i64(rows.chunks + 16 * (low + left // 2)) <= number:
            low += left // 2
        left -= left // 2
    return row + load_i64(rows.chunks + 16 * low + 8)


@inlined
def id_at(ids: int, i: int) -> Any:
    return load_i64(ids + 8 * i) if ids else i


@kernel
def move(
    start: int,
    stop: int,
    rows: StridedRows,
    ids: int,
    out: StridedRows,
    picks: int,
    width: int,
    fill: int,
) -> None:
    for i in range(start, stop):
        if i + AHEAD < stop and has(rows, id_at(ids, i + AHEAD)):
            prefetch(row_at(rows, id_at(ids, i + AHEAD)))
        source, target = id_at(ids, i), id_at(picks, i)
        if not has(out, target):
            continue
        row = row_at(out, target)
        if has(rows, source):
            copy_bytes(row, row_at(rows, source), width)
        elif fill:
            for k in range(width):
                store_i8(row + k, 0)
