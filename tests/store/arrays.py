"""Rows for tests, and arrays of each library that a device has."""

import ml_dtypes
import numpy as np

from spanmem.device import arrays

LAYOUTS = ["continuous", "chunked", "distributed", "hierarchy"]
LOCATIONS = ["cuda", "cpu", "disk"]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def noise(shape, dtype, seed=0):
    """Any bits at all, NaNs too."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    data = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    return data.view(dtype)[..., 0]


def table(rows, width, dtype=np.float32):
    return np.arange(1, rows * width + 1).reshape(rows, width).astype(dtype)


def on(ctx, array):
    """On the rank's device, in that device's own library."""
    return arrays.namespace(ctx.runtime.gpu).asarray(array)


def host(array):
    if arrays.is_tensor(array):
        return array.detach().cpu().numpy()
    return array.get() if arrays.on_device(array) else array


def same_bits(found, wanted):
    found = host(found)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert found.tobytes() == wanted.tobytes()


def gathered(values, ids):
    rows = values[np.where((ids < 0) | (ids >= len(values)), 0, ids)]
    rows[(ids < 0) | (ids >= len(values))] = 0
    return rows


def fill(ctx, x, values):
    """Each rank brings rows that others mostly hold."""
    import spanmem as sm

    ids = np.arange(ctx.rank, len(values), ctx.size)
    x.scatter(ids, values[ids])
    sm.barrier(ctx)
    return x
