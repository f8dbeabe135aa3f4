"""Reads and writes offsets inside CPU kernels, as offsets.cuh does inside CUDA ones."""

from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import inlined, load_i32, load_i64, store_i32, store_i64
from spanmem.table.kernels.offsets import Offsets


@inlined
def offset_at(offsets: Offsets, item: int) -> Any:
    if offsets.width == 4:
        return np.int64(load_i32(offsets.data + 4 * item))
    return load_i64(offsets.data + 8 * item)


@inlined
def length_at(offsets: Offsets, item: int) -> Any:
    """Return the number of elements in a list."""
    return offset_at(offsets, item + 1) - offset_at(offsets, item)


@inlined
def store_offset(offsets: Offsets, item: int, value: int) -> None:
    if offsets.width == 4:
        store_i32(offsets.data + 4 * item, value)
    else:
        store_i64(offsets.data + 8 * item, value)
