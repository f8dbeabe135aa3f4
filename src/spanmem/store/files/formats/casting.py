"""Converts what a file holds to a store's dtype."""

from typing import Any

import numpy as np

from spanmem.store.files.types import HostRows


def as_given(dtype: Any, found: np.dtype[Any]) -> Any:
    """For a constructor, since a store that is made with a torch dtype reports one."""
    return found if dtype is None else dtype


def check_castable(source: np.dtype[Any], dtype: np.dtype[Any], where: str) -> None:
    if source.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{where} is complex, which {dtype.name} cannot hold; give a complex dtype")


def cast(values: HostRows, dtype: np.dtype[Any], where: str, *, exact: bool = False) -> HostRows:
    """Convert values to a contiguous array of ``dtype``, or raise if that would change one.

    Rounding to a float is allowed, unless the values are integers and must be ``exact``.
    """
    with np.errstate(all="ignore"):
        result = values.astype(dtype, order="C", copy=False)
        if np.can_cast(values.dtype, dtype, "equiv"):
            return result
        if dtype.kind in "biu":
            lost = result != values
            if values.dtype.kind not in "biu":
                # The largest int64 compares equal to 2.0**63.
                lost |= values >= np.float64(2.0 ** (8 * dtype.itemsize - (dtype.kind == "i")))
        else:
            lost = np.isinf(result) & np.isfinite(values)
            if exact and values.dtype.kind in "iu":
                too_large = result >= float(np.iinfo(values.dtype).max + 1)
                lost |= too_large | (result.astype(values.dtype) != values)
    if lost.any():
        value = values[np.unravel_index(lost.argmax(), lost.shape)]
        raise ValueError(f"{where} has {value}, which {dtype.name} cannot hold; give another dtype")
    return result
