"""The Numba twins of kernels.cu, where a ``Job`` is described. Arrow's sums wrap silently."""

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
from spanmem.table.kernels.compare import compare_values, exact_at, is_below, is_null
from spanmem.table.kernels.hash.cpu import float_digest, signed_at


@inlined
def _cell(job: Any, row: int, width: int) -> Any:
    """The address of the row's cell, or 0 for a null."""
    if is_null(job[:5], row):
        return 0
    group = load_i32(job[5] + 4 * row) + 0 if job[5] else 0
    if job[9]:
        store_i8(job[9] + group, 1)
    return job[8] + width * group


@kernel
def count_values(count: int, job: Any) -> None:
    for row in range(count):
        cell = _cell(job, row, 8)
        if cell:
            store_i64(cell, load_i64(cell) + (load_i64(job[2] + 8 * row) if job[2] else 1))


@kernel
def sum_reals(count: int, job: Any) -> None:
    for row in range(count):
        cell = _cell(job, row, 8)
        if cell:
            bits = signed_at(job[2], job[1], row)
            value = np.int64(bits if job[1] == 8 else float_digest(bits, job[1])).view(np.float64)
            store_f64(cell, load_f64(cell) + value)


@kernel
def sum_128(count: int, job: Any) -> None:
    for row in range(count):
        cell = _cell(job, row, 16)
        if cell:
            low, high = exact_at(job[:5], row)
            total = load_i64(cell) + low
            store_i64(cell, total)
            store_i64(cell + 8, load_i64(cell + 8) + high + is_below(total, low))


@kernel
def sum_256(count: int, job: Any) -> None:
    for row in range(count):
        cell = _cell(job, row, 32)
        if cell:
            value, carry, word = job[2] + job[1] * row, False, 0
            for at in range(0, 32, 8):
                word = load_i64(value + at) if at < job[1] else word >> 63
                total = load_i64(cell + at) + word + carry
                carry = is_below(total, word) or (carry and total == word)
                store_i64(cell + at, total)


@kernel
def extreme_rows(count: int, job: Any) -> None:
    for row in range(count):
        cell = _cell(job, row, 4)
        if cell:
            best, sign = load_i32(cell) + 0, job[10]
            if best < 0 or (sign and sign * compare_values(job[:5], row, job[:5], best) > 0):
                store_i32(cell, row)
