"""Finds wide integers, which are those beyond 2**53 that a float64 may round.

pandas turns integers into floats when they meet a null or a float. Wide ones become Python objects
here instead, which keeps every digit and still treats NaN as pandas does.
"""

from collections.abc import Hashable
from typing import Any

import pandas as pd

from spanmem.dask._keys.hash_keys import IndexLevel, values_of

_LARGEST_EXACT = 2**53


def may_be_wide(dtype: Any) -> bool:
    """Tell whether this is a dtype of 64-bit integers."""
    return bool(dtype.kind in "iu" and getattr(dtype, "itemsize", 8) == 8)


def is_wide(values: pd.Series | pd.Index) -> bool:
    """Tell whether the values are integers, of which at least one is wide."""
    if not may_be_wide(values.dtype):
        return False
    largest = values.max()
    if pd.isna(largest):
        return False
    return int(largest) > _LARGEST_EXACT or int(values.min()) < -_LARGEST_EXACT


def wide_names(frame: pd.DataFrame) -> set[Hashable]:
    """Return the names of the columns and index levels that have wide integers."""
    names = {name for name, column in frame.items() if is_wide(column)}
    for position, name in enumerate(frame.index.names):
        if is_wide(values_of(frame, IndexLevel(position))):
            names.add(IndexLevel(position))
            if name not in frame.columns:
                names.add(name)
    return names


def protect_columns(frames: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Return the frames with objects for the wide columns that concatenating them would round."""
    kinds: dict[Hashable, set[str]] = {}
    for frame in frames:
        for name, dtype in frame.dtypes.items():
            kinds.setdefault(name, set()).add(dtype.kind)
    protected = []
    for frame in frames:
        at_risk = [
            name for name, column in frame.items() if len(kinds[name]) > 1 and is_wide(column)
        ]
        protected.append(frame.astype(dict.fromkeys(at_risk, object)) if at_risk else frame)
    return protected
