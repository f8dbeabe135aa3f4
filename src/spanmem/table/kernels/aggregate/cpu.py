"""The CPU kernels of the reductions. Arrow's cannot serve, because its sums wrap silently."""

from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_f64,
    load_i32,
    load_i64,
    store_f64,
    store_i8,
    store_i32,
    store_i64,
)
from spanmem.table.kernels.aggregate.structs import Reduction
from spanmem.table.kernels.compare import compare_values, fixed_point_at, is_below, is_null
from spanmem.table.kernels.hash.cpu import float_digest, signed_at


@inlined
def _cell(job: Reduction, row: int, width: int) -> Any:
    """Return the address of the row's cell and mark its group as seen, or return 0 for a null."""
    groups, cells, seen = job.groups, job.cells, job.seen
    if is_null(job.values, row):
        return 0
    group = np.int64(load_i32(groups + 4 * row)) if groups else 0
    if seen:
        store_i8(seen + group, 1)
    return cells + width * group


@kernel
def count_values(count: int, job: Reduction) -> None:
    earlier_counts = job.values.data
    for row in range(count):
        cell = _cell(job, row, 8)
        if cell:
            more = load_i64(earlier_counts + 8 * row) if earlier_counts else 1
            store_i64(cell, load_i64(cell) + more)


@kernel
def sum_floats(count: int, job: Reduction) -> None:
    data, width = job.values.data, job.values.width
    for row in range(count):
        cell = _cell(job, row, 8)
        if cell:
            bits = signed_at(data, width, row)
            value = np.int64(bits if width == 8 else float_digest(bits, width)).view(np.float64)
            store_f64(cell, load_f64(cell) + value)


@kernel
def sum_128(count: int, job: Reduction) -> None:
    values = job.values
    for row in range(count):
        cell = _cell(job, row, 16)
        if cell:
            value = fixed_point_at(values, row)
            total = load_i64(cell) + value.low
            store_i64(cell, total)
            store_i64(cell + 8, load_i64(cell + 8) + value.high + is_below(total, value.low))


@kernel
def sum_256(count: int, job: Reduction) -> None:
    data, width = job.values.data, job.values.width
    for row in range(count):
        cell = _cell(job, row, 32)
        if cell:
            value = data + width * row
            carry, word = False, 0
            for at in range(0, 32, 8):
                word = load_i64(value + at) if at < width else word >> 63
                total = load_i64(cell + at) + word + carry
                carry = is_below(total, word) or (carry and total == word)
                store_i64(cell + at, total)


@kernel
def extreme_rows(count: int, job: Reduction) -> None:
    values, sign = job.values, job.sign
    for row in range(count):
        cell = _cell(job, row, 4)
        if cell:
            best: Any = np.int64(load_i32(cell))
            if best < 0 or (sign and sign * compare_values(values, row, values, best) > 0):
                store_i32(cell, row)
