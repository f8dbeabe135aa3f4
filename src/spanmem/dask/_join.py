"""The join of two frames that hold all the rows of their keys.

Where a key has one name and two dtypes, the dtype that pandas gives it depends on which rows match
and on whether a side is empty. Partitions differ in that, and must still agree.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import make_meta, meta_nonempty
from dask.dataframe.utils import has_known_categories
from pandas.api.types import infer_dtype, is_string_dtype

from spanmem.dask._keys import UNITS, values_of

FILTERS = ("semi", "anti")


@dataclass(frozen=True)
class Join:
    how: str
    left_on: tuple[Hashable, ...]
    right_on: tuple[Hashable, ...]
    suffixes: tuple[str | None, str | None]
    indicator: bool | str

    def meta(self, left: pd.DataFrame, right: pd.DataFrame) -> pd.DataFrame:
        """The result's columns and dtypes, from those of the sides."""
        if self.how in FILTERS:
            return left.reset_index(drop=True)
        left, right = left.copy(), right.copy()
        for name in self._shared(left, right):
            for one, other in ((left, right), (right, left)):
                if _is_unknown(one[name]) and not _is_unknown(other[name]):
                    one[name] = _decoded(other[name]).array
        return make_meta(self._merge(meta_nonempty(left), meta_nonempty(right), None))

    def apply(self, left: pd.DataFrame, right: pd.DataFrame, meta: pd.DataFrame) -> pd.DataFrame:
        if self.how in FILTERS:
            return left[self._matched(left, right) == (self.how == "semi")].reset_index(drop=True)
        result = self._merge(left, right, meta)
        for name in self._shared(left, right):
            found, declared = result[name], meta[name].dtype
            if found.dtype != declared and is_string_dtype(declared):
                found = _decoded(found)
                is_text = found.isna().all() or infer_dtype(found) == "string"
                result[name] = found.astype(declared) if is_text else found
        return result

    def needs(self, column: Hashable, wanted: list[Hashable]) -> bool:
        """The same for both sides, since a column has its suffix only while its namesake stays."""
        names = [column, *(f"{column}{suffix}" for suffix in self.suffixes if suffix)]
        return column in self.left_on + self.right_on or any(name in wanted for name in names)

    def _shared(self, left: pd.DataFrame, right: pd.DataFrame) -> list[Hashable]:
        """The keys that become one column."""
        pairs = zip(self.left_on, self.right_on, strict=True)
        return [one for one, other in pairs if one == other and one in left and one in right]

    def _merge(
        self, left: pd.DataFrame, right: pd.DataFrame, meta: pd.DataFrame | None
    ) -> pd.DataFrame:
        left, right = left.copy(deep=False), right.copy(deep=False)
        for name in self._shared(left, right):
            declared = None if meta is None else meta[name].dtype
            if left[name].dtype != right[name].dtype or _has_categories(left[name]):
                left[name], right[name] = _reconciled(left[name], right[name], declared)
        on: dict[str, Any] = {"left_on": list(self.left_on), "right_on": list(self.right_on)}
        return left.merge(right, self.how, suffixes=self.suffixes, indicator=self.indicator, **on)

    def _matched(self, left: pd.DataFrame, right: pd.DataFrame) -> Any:
        ours, theirs = pd.DataFrame(), pd.DataFrame()
        for side, frame, on in ((ours, left, self.left_on), (theirs, right, self.right_on)):
            for number, name in enumerate(on):
                side[number] = _decoded(pd.Series(values_of(frame, name)).reset_index(drop=True))
        found = ours.assign(row=np.arange(len(left))).merge(theirs.drop_duplicates())
        matched = np.zeros(len(left), bool)
        matched[found["row"].to_numpy()] = True
        return matched


def _reconciled(left: pd.Series, right: pd.Series, declared: Any) -> tuple[pd.Series, pd.Series]:
    """``declared`` is the key's dtype in the result, or None while that is being found."""
    stays_categorical = declared is None or isinstance(declared, pd.CategoricalDtype)
    if stays_categorical and left.dtype == right.dtype:
        return left, right
    if isinstance(declared, pd.CategoricalDtype):
        left, right = left.astype("category"), right.astype("category")
        both = pd.CategoricalDtype(left.cat.categories.union(right.cat.categories))
        return left.astype(both), right.astype(both)
    left, right = _decoded(left), _decoded(right)
    if all(isinstance(side.array, pd.arrays.DatetimeArray) for side in (left, right)):
        unit = max(left.dt.unit, right.dt.unit, key=UNITS.index)
        left = left.dt.as_unit(unit)
        return left, right.astype(left.dtype)
    if all(isinstance(side.dtype, pd.StringDtype) for side in (left, right)):
        return left, right.astype(left.dtype)
    return left, right


def _has_categories(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def _is_unknown(column: pd.Series) -> bool:
    return _has_categories(column) and not has_known_categories(column)


def _decoded(column: pd.Series) -> pd.Series:
    if not _has_categories(column):
        return column
    # Code -1 is no label here, so it becomes a null, in a dtype that can hold one.
    return pd.Series(column.cat.categories).reindex(column.cat.codes).set_axis(column.index)
