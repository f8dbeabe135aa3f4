"""Finds the rows of two frames whose keys are equal, exactly, whatever the keys' dtypes.

pandas compares int64 with uint64 or with floats as float64, so it matches values that differ. Here
it only ever sees two keys of one dtype, which holds the values of both.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_object_dtype, is_string_dtype

from spanmem.dask._keys.hash_keys import UNITS
from spanmem.dask._keys.wide_integers import is_wide

Rows = NDArray[np.intp]
"""For each row of a join, its position in one side, or -1 if it has none there."""

OBJECT = np.dtype(object)


def matching_rows(
    left_keys: Sequence[pd.Series], right_keys: Sequence[pd.Series], how: str
) -> tuple[Rows, Rows]:
    """Return the left and right rows of a join. Inner and left joins keep the left's order."""
    left, right = _comparable_frames(left_keys, right_keys)
    left["left"] = np.arange(len(left))
    right["right"] = np.arange(len(right))
    pairs = left.merge(right, how)
    if how == "inner" and not pairs["left"].is_monotonic_increasing:
        pairs = pairs.sort_values("left", kind="stable")
    left_rows = pairs["left"].fillna(-1).to_numpy(np.intp)
    right_rows = pairs["right"].fillna(-1).to_numpy(np.intp)
    return left_rows, right_rows


def has_match(left_keys: Sequence[pd.Series], right_keys: Sequence[pd.Series]) -> NDArray[np.bool_]:
    """Return a mask of the left rows whose keys are among the right's."""
    left, right = _comparable_frames(left_keys, right_keys)
    left["left"] = np.arange(len(left))
    matched = np.zeros(len(left), bool)
    matching = left.merge(right.drop_duplicates())
    matched[matching["left"].to_numpy()] = True
    return matched


def common_dtype(left: pd.Series, right: pd.Series) -> Any:
    """Return the dtype for the values of two keys together. It may round wide integers."""
    if left.dtype == right.dtype:
        return left.dtype
    sides = (left, right)
    if all(side.dtype.kind in "iuf" for side in sides):
        return pd.concat([left.iloc[:0], right.iloc[:0]]).dtype
    for times in (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray):
        if all(isinstance(side.array, times) for side in sides):
            finer_unit = max(left.dt.unit, right.dt.unit, key=UNITS.index)
            return left.iloc[:0].dt.as_unit(finer_unit).dtype
    if all(is_string_dtype(side.dtype) and not is_object_dtype(side.dtype) for side in sides):
        return left.dtype
    return OBJECT


def is_categorical(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def decoded(values: pd.Series) -> pd.Series:
    """Return the values that categories stand for. Any other series is returned as it is."""
    if not is_categorical(values):
        return values
    categories = pd.Series(values.cat.categories)
    if is_wide(categories) and values.hasnans:
        categories = categories.astype(object)
    # Code -1 is no label here, so it becomes a null, in a dtype that can hold one.
    return categories.reindex(values.cat.codes).set_axis(values.index)


def _comparable_frames(
    left_keys: Sequence[pd.Series], right_keys: Sequence[pd.Series]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    left, right = {}, {}
    for number, pair in enumerate(zip(left_keys, right_keys, strict=True)):
        left[f"key {number}"], right[f"key {number}"] = _comparable(*pair)
    return pd.DataFrame(left, copy=False), pd.DataFrame(right, copy=False)


def _comparable(left: pd.Series, right: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return two keys in one dtype, in which just the same values are equal."""
    if left.dtype != right.dtype:
        left, right = decoded(left), decoded(right)
    dtype = common_dtype(left, right)
    if dtype.kind == "f" and (is_wide(left) or is_wide(right)):
        dtype = _dtype_for_wide_integers(left, right)
    elif dtype.kind == "f":
        dtype = np.dtype(np.float64)  # other dtypes tell NaN from null, or -0.0 from 0.0
    left, right = left.astype(dtype), right.astype(dtype)
    if not is_object_dtype(dtype) and not isinstance(dtype, pd.ArrowDtype):
        return left, right
    # pandas' merge guesses a dtype for objects, and rounds Arrow integers that have nulls. Codes
    # are exact, as Python's comparison of any two numbers is, and every kind of null gets -1.
    codes, _ = pd.factorize(pd.concat([left, right]))
    return pd.Series(codes[: len(left)]), pd.Series(codes[len(left) :])


def _dtype_for_wide_integers(left: pd.Series, right: pd.Series) -> Any:
    """Return an integer dtype that holds both keys if there is one, since objects are slow."""
    if "f" in (left.dtype.kind, right.dtype.kind):
        return OBJECT
    signed, unsigned = (left, right) if left.dtype.kind == "i" else (right, left)
    if not (signed < 0).any():
        return pd.UInt64Dtype()
    if not unsigned.count() or int(unsigned.max()) < 2**63:
        return pd.Int64Dtype()
    return OBJECT
