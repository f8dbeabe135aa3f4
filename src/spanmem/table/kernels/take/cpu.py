"""The CPU kernels of the gather. Arrow's take refuses several layouts, and knows no budget.

kernels.cu describes their arguments.
"""

from typing import Any

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i8,
    load_i32,
    load_i64,
    store_i8,
    store_i32,
    store_i64,
)
from spanmem.table.flat_column import ColumnDescriptor, ValueKind
from spanmem.table.kernels.compare import fixed_point_at, is_null
from spanmem.table.kernels.offsets import Offsets
from spanmem.table.kernels.offsets_cpu import length_at, offset_at, store_offset
from spanmem.table.kernels.take.structs import MOVE_BYTES, BufferMove


@kernel
def _any_row_at(index: ColumnDescriptor, item: int) -> int:
    """Read an index of any kind. A null gives -1. One with no data counts from ``extra`` on."""
    if not index.data:
        return index.extra + item
    return -1 if is_null(index, item) else fixed_point_at(index, item).low


@inlined
def _row_at(index: ColumnDescriptor, item: int, missing: int) -> Any:
    """Read an index, fastest if it is int32 with no nulls. ``missing`` stands for no row."""
    is_plain = index.kind == ValueKind.SIGNED and index.width == 4 and not index.mask
    row = load_i32(index.data + 4 * item) + 0 if is_plain else _any_row_at(index, item)
    return missing if row < 0 else row


@inlined
def _gather(
    count: int, index: ColumnDescriptor, missing: int, source: int, target: int, width: int
) -> None:
    for item in range(count):
        row = _row_at(index, item, missing)
        if row >= 0:
            copy_bytes(target + width * item, source + width * row, width)
        else:
            for at in range(width):
                store_i8(target + width * item + at, 0)


@inlined
def _move_at(moves: int, index: int) -> BufferMove:
    at = moves + MOVE_BYTES * index
    return BufferMove(source=load_i64(at), target=load_i64(at + 8), width=load_i64(at + 16))


@kernel
def gather(count: int, index: ColumnDescriptor, missing: int, moves: int, move_count: int) -> None:
    for m in range(move_count):
        move = _move_at(moves, m)
        source, target, width = move.source, move.target, move.width
        # With a constant width the copy compiles to one load and one store.
        if not source:
            for item in range(count):
                store_i8(target + item, _row_at(index, item, missing) >= 0)
        elif width == 8:
            _gather(count, index, missing, source, target, 8)
        elif width == 4:
            _gather(count, index, missing, source, target, 4)
        elif width == 16:
            _gather(count, index, missing, source, target, 16)
        elif width == 1:
            _gather(count, index, missing, source, target, 1)
        else:
            _gather(count, index, missing, source, target, width)


@kernel
def sum_lists(
    count: int, index: ColumnDescriptor, missing: int, offsets: Offsets, target: Offsets, total: int
) -> None:
    """Do what ``measure_lists``, ``scan_totals`` and ``sum_lengths`` do on a GPU, in one pass."""
    end = 0
    store_offset(target, 0, 0)
    for item in range(count):
        row = _row_at(index, item, missing)
        if not offsets.data:
            end += row
        elif row >= 0:
            end += length_at(offsets, row)
        store_offset(target, item + 1, end)
    store_i64(total, end)


@kernel
def copy_lists(
    count: int,
    index: ColumnDescriptor,
    missing: int,
    offsets: Offsets,
    taken: Offsets,
    move: BufferMove,
    lane_bits: int,
) -> None:
    source, target, width = move.source, move.target, move.width
    for item in range(count):
        start = offset_at(taken, item) * width
        nbytes = length_at(taken, item) * width
        if nbytes:
            first = source + offset_at(offsets, _row_at(index, item, missing)) * width
            if nbytes == 1:
                store_i8(target + start, load_i8(first))
            else:
                copy_bytes(target + start, first, nbytes)


@kernel
def list_elements(
    count: int,
    first: int,
    index: ColumnDescriptor,
    missing: int,
    offsets: Offsets,
    taken: Offsets,
    list_count: int,
    places: int,
    items: int,
) -> None:
    # Find the list that holds the first element, and walk on from there.
    item, high = 0, list_count
    while high - item > 1:
        middle = (item + high) // 2
        if offset_at(taken, middle) <= first:
            item = middle
        else:
            high = middle
    for i in range(count):
        while offset_at(taken, item + 1) <= first + i:
            item += 1
        start = offset_at(offsets, _row_at(index, item, missing))
        store_i64(places + 8 * i, start + first + i - offset_at(taken, item))
        if items:
            store_i32(items + 4 * i, item)
