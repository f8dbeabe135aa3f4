"""Converts decimals between Arrow's 16 or 32 bytes and the 8 that hold up to 18 digits.

The arrays are NumPy's or CuPy's, and ``xp`` is their library.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device.arrays import Array


def narrow(type: pa.DataType, wide: Array, valid: Array | None, target: Array) -> None:
    """Write the lowest word of each row of ``wide`` to ``target``. Both are arrays of bytes.

    Raises `ValueError` if a value that is ``valid`` has more digits than its type allows.
    """
    words = wide.view(np.int64)
    values = target.view(np.int64)
    values[:] = words[:, 0]
    limit = 10**type.precision
    overflows = (values <= -limit) | (values >= limit)
    signs = values >> 63
    for word in range(1, words.shape[1]):
        overflows |= words[:, word] != signs
    if valid is not None:
        overflows &= valid.view(np.bool_)
    if overflows.any():
        raise ValueError(
            f"a column of {type} has a value of more than {type.precision} digits; "
            "give it a type with a higher precision"
        )


def widened(xp: Any, type: pa.DataType, stored: Array) -> Array:
    """Return the bytes that Arrow has for one decimal or more that are stored in 8 bytes each."""
    values = stored.view(np.int64)
    nbytes = len(values) * type.byte_width
    if xp is np:  # Arrow's pool reuses memory, where NumPy would fault fresh pages in.
        wide = np.frombuffer(pa.allocate_buffer(nbytes), np.uint8)
    else:
        wide = xp.empty(nbytes, np.uint8)
    words = wide.view(np.int64).reshape(len(values), -1)
    words[:, 0] = values
    xp.right_shift(values[:, None], 63, out=words[:, 1:])
    return wide
