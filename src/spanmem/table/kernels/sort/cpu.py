"""The sort on a CPU, which is Arrow's, and the CPU kernel of the binary search."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device import arrays
from spanmem.device.kernels.intrinsics import kernel, store_i32, store_i64
from spanmem.memory.block import MemoryBlock
from spanmem.runtime.work import Work
from spanmem.table.flat_column import INT64, ColumnDescriptor, FlatColumn, ValueKind, kind_and_width
from spanmem.table.kernels.arrow_views import to_arrow
from spanmem.table.kernels.compare import compare_rows, ordered_at


def order(work: Work, keys: Sequence[FlatColumn], signs: Sequence[int]) -> MemoryBlock:
    """Return a block with the row numbers in sorted order."""
    rows = keys[0].rows
    block = work.allocate(4 * rows)
    work.allocate(16 * rows)  # charges the budget for what Arrow allocates
    columns, directions = [], []
    for key, sign in zip(keys, signs, strict=True):
        values = _comparable(work, key)
        if abs(sign) == 2 and values.null_count:
            columns.append(values.is_valid())
            directions.append("ascending")
        columns.append(values)
        directions.append("ascending" if sign > 0 else "descending")
    names = [str(i) for i in range(len(columns))]
    table = pa.record_batch(columns, names)
    indices = pc.sort_indices(table, list(zip(names, directions, strict=True)))
    arrays.view(block.address, block.nbytes).view(np.int32)[:] = indices.to_numpy()
    return block


def _comparable(work: Work, key: FlatColumn) -> pa.Array:
    """Return an array that Arrow sorts in our order.

    Arrow puts NaNs last in either direction, and has no sort for some narrow types.
    """
    kind, width = kind_and_width(key.type)
    if kind in (ValueKind.BYTES, ValueKind.WIDE):
        return to_arrow(work, key)
    if kind != ValueKind.FLOAT:
        name = f"uint{8 * width}" if kind == ValueKind.UNSIGNED else f"int{8 * width}"
        return to_arrow(work, key.with_type(pa.type_for_alias(name)))
    block = work.allocate(8 * key.rows)
    _write_ordered(key.rows, key.descriptor(work), block.address)
    return to_arrow(work, FlatColumn(INT64, key.rows, (work.make_spillable(block), 0), key.mask))


@kernel
def _write_ordered(count: int, key: ColumnDescriptor, words: int) -> None:
    for row in range(count):
        store_i64(words + 8 * row, ordered_at(key, row))


@kernel
def locate(
    count: int,
    keys: int,
    bounds: int,
    bound_count: int,
    key_count: int,
    signs: int,
    ties: int,
    result: int,
) -> None:
    for row in range(count):
        low, high = 0, bound_count
        equal = False
        while low < high:
            middle = (low + high) // 2
            order = compare_rows(bounds, middle, keys, row, key_count, signs)
            if order < 0:
                low = middle + 1
            else:
                high = middle
                equal = order == 0
        store_i32(result + 4 * row, 2 * low + equal if ties else low)
