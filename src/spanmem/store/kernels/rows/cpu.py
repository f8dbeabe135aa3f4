"""The CPU forms of the helpers in rows.cuh, and of the moves in kernels.cu. NumPy does casts."""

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

PREFETCH_DISTANCE = 8
"""How many items ahead a loop asks for the memory that it will read."""


@inlined
def has(rows: StridedRows, row_id: int) -> bool:
    return rows.first <= row_id < rows.first + rows.length


@inlined
def row_at(rows: StridedRows, row_id: int) -> Any:
    """Return the address of a row that exists."""
    row = rows.origin + row_id * rows.stride
    if not rows.chunks:
        return row
    # A binary search for the last chunk that starts at or before the row.
    low = 0
    left = rows.chunk_count
    while left > 1:
        if load_i64(rows.chunks + 16 * (low + left // 2)) <= row_id:
            low += left // 2
        left -= left // 2
    return row + load_i64(rows.chunks + 16 * low + 8)


@inlined
def id_at(ids: int, i: int) -> Any:
    """Return the id of item ``i``, which with no ids is ``i`` itself."""
    return load_i64(ids + 8 * i) if ids else i


@kernel
def move(
    start: int,
    stop: int,
    source: StridedRows,
    source_ids: int,
    target: StridedRows,
    target_ids: int,
    width: int,
    fill: int,
) -> None:
    """Move the items from ``start`` to ``stop``, which are one core's share."""
    for i in range(start, stop):
        ahead = i + PREFETCH_DISTANCE
        if ahead < stop and has(source, id_at(source_ids, ahead)):
            prefetch(row_at(source, id_at(source_ids, ahead)))
        source_id = id_at(source_ids, i)
        target_id = id_at(target_ids, i)
        if not has(target, target_id):
            continue
        row = row_at(target, target_id)
        if has(source, source_id):
            copy_bytes(row, row_at(source, source_id), width)
        elif fill:
            for k in range(width):
                store_i8(row + k, 0)
