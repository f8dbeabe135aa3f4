"""The CPU kernels for string views. kernels.cu describes a view."""

import numpy as np

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    kernel,
    load_i8,
    load_i32,
    load_i64,
    store_i8,
    store_i64,
)

_INLINE = 12
_MASKS = np.array([(1 << 8 * nbytes) - 1 for nbytes in range(8)] + [-1])


@kernel
def flatten_views(count: int, views: int, buffers: int, offsets: int, text: int) -> None:
    end = load_i64(offsets + 8 * count)
    for row in range(count):
        start = load_i64(offsets + 8 * row)
        length = load_i64(offsets + 8 * row + 8) - start
        view = views + 16 * row
        if length > _INLINE:
            source = load_i64(buffers + 8 * load_i32(view + 8)) + load_i32(view + 12)
            copy_bytes(text + start, source, length)
        elif start + _INLINE <= end:
            copy_bytes(text + start, view + 4, _INLINE)  # the next rows overwrite the excess
        else:
            copy_bytes(text + start, view + 4, length)


@kernel
def build_views(count: int, offsets: int, text: int, views: int) -> None:
    end = load_i32(offsets + 4 * count)
    for row in range(count):
        start = np.int64(load_i32(offsets + 4 * row))
        length = load_i32(offsets + 4 * row + 4) - start
        view = views + 16 * row
        if start + _INLINE <= end:
            # Whole words, masked: a branch on the length would be mispredicted.
            head = load_i32(text + start) & _MASKS[min(length, 4)]
            tail = load_i64(text + start + 4) & _MASKS[max(min(length, _INLINE) - 4, 0)]
            store_i64(view, length | head << 32)
            store_i64(view + 8, start << 32 if length > _INLINE else tail)
        else:
            store_i64(view, length)
            store_i64(view + 8, 0)
            for i in range(length):
                store_i8(view + 4 + i, load_i8(text + start + i))
