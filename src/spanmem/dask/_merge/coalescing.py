"""Makes one column of a left and a right key, in a dtype that all partitions agree on."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.dataframe.utils import has_known_categories
from pandas.api.types import infer_dtype, is_object_dtype, is_string_dtype

from spanmem.dask._keys.hash_keys import values_of
from spanmem.dask._keys.wide_integers import is_wide, may_be_wide
from spanmem.dask._merge.matching import OBJECT, common_dtype, decoded, is_categorical
from spanmem.dask._merge.sides import PandasJoinSide, series_of


class SideKey(NamedTuple):
    """A column or index level of one side of a join."""

    side: PandasJoinSide
    name: Hashable


def fill_from_key(
    name: Hashable, left: SideKey, right: SideKey, meta: pd.DataFrame | None
) -> pd.Series:
    """Return the column of this name, with the other side's key in the rows that its side lacks."""
    own, other = (left, right) if name in left.side.frame.columns else (right, left)
    if own.name != name:
        # The column only shares a key's name, so that key cannot stand in for all of its values.
        other = SideKey(replace(other.side, complete=False), other.name)
    return coalesce_keys(SideKey(own.side, name), other, meta, name)


def coalesce_keys(
    first: SideKey, second: SideKey, meta: pd.DataFrame | None, name: Hashable
) -> pd.Series:
    """Return the first side's key, and the second's in the rows that the first side lacks.

    ``name`` is where the result lies in ``meta``, which is None while that is being computed.
    """
    declared = None if meta is None else values_of(meta, name).dtype
    ours = series_of(first.side.frame, first.name)
    theirs = series_of(second.side.frame, second.name)
    ours, theirs = _reconcile_categories(ours, theirs, declared)
    dtype = common_dtype(ours, theirs)
    if first.side.complete:
        result = ours.take(first.side.rows)
        if dtype.kind == "M":
            result = result.astype(dtype)
    elif second.side.complete:
        result = theirs.take(second.side.rows)
        may_round = dtype.kind == "f" and (may_be_wide(ours.dtype) or may_be_wide(theirs.dtype))
        if not may_round and not is_object_dtype(dtype):
            result = result.astype(dtype)
    else:
        wide_anywhere = first.name in first.side.wide or second.name in second.side.wide
        if dtype.kind == "f" and (wide_anywhere or is_wide(ours) or is_wide(theirs)):
            dtype = OBJECT
        both = pd.concat([ours.astype(dtype), theirs.astype(dtype)], ignore_index=True)
        rows = np.where(first.side.rows >= 0, first.side.rows, len(ours) + second.side.rows)
        result = both.take(rows)
    return _as_declared_text(result, declared).reset_index(drop=True)


def _reconcile_categories(
    first: pd.Series, second: pd.Series, declared: Any
) -> tuple[pd.Series, pd.Series]:
    """Return two keys with the same categories, or else with none.

    ``declared`` is their dtype in the result, or None while that is being found.
    """
    if declared is None:
        if first.dtype == second.dtype:
            return first, second
        # Categories that Dask does not know are taken to be of the other key's dtype.
        if _has_unknown_categories(first):
            first = second
        elif _has_unknown_categories(second):
            second = first
    elif isinstance(declared, pd.CategoricalDtype):
        first, second = first.astype("category"), second.astype("category")
        if first.dtype == second.dtype:
            return first, second
        both = pd.CategoricalDtype(first.cat.categories.union(second.cat.categories))
        return first.astype(both), second.astype(both)
    return decoded(first), decoded(second)


def _has_unknown_categories(values: pd.Series) -> bool:
    return is_categorical(values) and not has_known_categories(values)


def _as_declared_text(values: pd.Series, declared: Any) -> pd.Series:
    """Give text the dtype that was declared for it, which decoded categories may not have."""
    if declared is None or values.dtype == declared or not is_string_dtype(declared):
        return values
    is_text = values.isna().all() or infer_dtype(values) == "string"
    return values.astype(declared) if is_text else values
