"""Converts what a file holds to a store's dtype, and refuses to change a value."""

from typing import Any

import numpy as np

from spanmem.device.arrays import Array, any_true
from spanmem.store.kernels.dtypes import DType


def constructor_dtype(given: Any, found: DType) -> Any:
    """Return the caller's own dtype if there is one, since a store made with torch's reports it."""
    return found if given is None else given


def check_castable(source: DType, dtype: DType, where: str) -> None:
    if source.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{where} is complex, which {dtype.name} cannot hold; give a complex dtype")


def cast(values: Array, dtype: DType, where: str, *, exact: bool = False) -> Array:
    """Convert a NumPy or CuPy array to a contiguous one of ``dtype``, and change no value.

    Rounding to a float is allowed, unless the values are integers and must be ``exact``.
    """
    with np.errstate(all="ignore"):
        result = values.astype(dtype, order="C", copy=False)
        if np.can_cast(values.dtype, dtype, "equiv"):
            return result
        if dtype.kind in "biu":
            changed = result != values
            if values.dtype.kind not in "biu":
                # The largest int64 compares equal to 2.0**63.
                value_bits = 8 * dtype.itemsize - (1 if dtype.kind == "i" else 0)
                changed |= values >= np.float64(2.0**value_bits)
        else:
            changed = np.isinf(result) & np.isfinite(values)
            if exact and values.dtype.kind in "iu":
                too_large = result >= float(np.iinfo(values.dtype).max + 1)
                changed |= too_large | (result.astype(values.dtype) != values)
    if any_true(changed):
        value = values[np.unravel_index(int(changed.argmax()), changed.shape)]
        raise ValueError(f"{where} has {value}, which {dtype.name} cannot hold; give another dtype")
    return result
