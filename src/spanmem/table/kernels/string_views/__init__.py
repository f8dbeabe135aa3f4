"""Converts between Arrow's 16-byte string views and offsets into bytes.

The arrays are CuPy's, on its current stream, if ``gpu`` is given, and else NumPy's.
"""

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.device.kernels.module import CurrentStream, KernelModule

_KERNELS = KernelModule(__file__)


def _run(gpu: Gpu | None, name: str, count: int, *operands: Array) -> None:
    _KERNELS.run(CurrentStream(gpu), name, count, *map(arrays.address_of, operands))


def flatten(gpu: Gpu | None, views: Array, buffers: Array, offsets: Array, text: Array) -> None:
    """Copy each view's bytes to its place in ``text``. Addresses and offsets are int64."""
    _run(gpu, "flatten_views", len(views), views, buffers, offsets, text)


def build(gpu: Gpu | None, offsets: Array, text: Array) -> Array:
    """Make the views of strings at int32 offsets in ``text``, which becomes their one buffer."""
    views = arrays.namespace(gpu).empty((len(offsets) - 1, 4), np.int32)
    _run(gpu, "build_views", len(views), offsets, text, views)
    return views
