"""Joins two pandas frames that hold all the rows of their keys.

The result is laid out as by `pandas.merge`. But pandas lets the index and the keys' dtypes depend
on which rows match and on whether a side is empty. Partitions differ in that and must still agree,
so the result is put together here.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.utils import has_known_categories
from pandas.api.types import infer_dtype, is_object_dtype, is_string_dtype

from spanmem.dask._keys.hash_keys import IndexLevel, values_of
from spanmem.dask._keys.wide_integers import is_wide, may_be_wide
from spanmem.dask._merge.matching import (
    OBJECT,
    Rows,
    common_dtype,
    decoded,
    has_match,
    is_categorical,
    matching_rows,
)

FILTERS = ("semi", "anti")

LABELS_PER_PARTITION = 10**10
"""Numbered rows start at a multiple of this in each partition, so that no two share a label.

Dask aligns by label whatever it cannot prove to be aligned already. Consecutive numbers would make
each partition wait for the lengths of all before it.
"""


@dataclass(frozen=True)
class _PandasJoinSide:
    """One input of a join, and the rows that the result takes from it."""

    frame: pd.DataFrame
    rows: Rows
    complete: bool
    """Whether, in this kind of join, every row of the result has a row of this side."""
    wide: Collection[Hashable]
    """The columns and levels that have wide integers in any partition of this side."""
    gaps_anywhere: bool
    """Whether a row in some partition of the result is known to have no row of this side."""

    def columns(self, without: Collection[Hashable] = ()) -> pd.DataFrame:
        frame = self.frame.drop(columns=[name for name in without if name in self.frame.columns])
        frame = frame.reset_index(drop=True)
        if not self._has_gaps():
            return frame.take(self.rows).reset_index(drop=True)
        at_risk = [name for name, dtype in frame.dtypes.items() if self._would_round(name, dtype)]
        if at_risk:
            frame = frame.astype(dict.fromkeys(at_risk, object))
        return self._with_nulls(frame).reset_index(drop=True)

    def level(self, position: int) -> pd.Series:
        values = _series(self.frame, IndexLevel(position))
        if not self._has_gaps():
            return values.reindex(self.rows)
        if self._would_round(IndexLevel(position), values.dtype):
            values = values.astype(object)
        return self._with_nulls(values)

    def _has_gaps(self) -> bool:
        return not self.complete and (self.gaps_anywhere or bool((self.rows < 0).any()))

    def _with_nulls(self, values: Any) -> Any:
        """Take the rows, in dtypes that hold a null even if this partition gets none."""
        return values.reindex(np.append(self.rows, -1)).iloc[:-1]

    def _would_round(self, name: Hashable, dtype: Any) -> bool:
        return name in self.wide and isinstance(dtype, np.dtype) and dtype.kind in "iu"


@dataclass(frozen=True)
class PandasJoin:
    """The arguments of a merge. A side that is joined on its index has `IndexLevel`s as its keys."""

    how: str
    left_on: tuple[Hashable, ...]
    right_on: tuple[Hashable, ...]
    suffixes: tuple[str | None, str | None]
    indicator: Hashable | None
    """The name of the column that tells which sides a row came from."""

    @property
    def left_index(self) -> bool:
        return isinstance(self.left_on[0], IndexLevel)

    @property
    def right_index(self) -> bool:
        return isinstance(self.right_on[0], IndexLevel)

    @property
    def left_is_complete(self) -> bool:
        """Whether every row of the result has a left row."""
        return self.how not in ("right", "outer")

    @property
    def right_is_complete(self) -> bool:
        """Whether no row of the result has nulls in place of a right row."""
        return self.how not in ("left", "outer")

    def needs(self, column: Hashable, wanted: list[Hashable]) -> bool:
        """Tell whether a side must keep this column for the result to have the ``wanted`` ones.

        The answer holds for both sides, since a column has its suffix only beside its namesake.
        """
        names = [column, *(f"{column}{suffix}" for suffix in self.suffixes if suffix)]
        return column in self.left_on + self.right_on or any(name in wanted for name in names)

    def intact_keys(self, left: pd.DataFrame, right: pd.DataFrame) -> list[tuple[Hashable, ...]]:
        """Return the names of each side's keys, if the result has their values in every row."""
        if self.how in FILTERS or self.left_on == self.right_on:
            return [self.left_on]
        pairs = zip(self.left_on, self.right_on, strict=True)
        shared = [one for one, other in pairs if one == other]
        suffixed = [name for name in left.columns if name in right.columns and name not in shared]
        sides = [(self.left_on, self.left_is_complete), (self.right_on, self.right_is_complete)]
        return [on for on, complete in sides if complete and not set(on) & set(suffixed)]

    def gaps_change_dtypes(self, left: pd.DataFrame, right: pd.DataFrame) -> bool:
        """Tell whether the result's dtypes depend on whether some row has no match."""
        gaps = ("left", "right")
        plain, with_gaps = self.apply(left, right), self.apply(left, right, gaps=gaps)
        return _dtypes_of(plain) != _dtypes_of(with_gaps)

    def sides_with_gaps(self, left_keys: pd.DataFrame, right_keys: pd.DataFrame) -> set[str]:
        """Return the sides that lack a row for one of the other's keys, where that gives nulls."""
        left = [_series(left_keys, name) for name in left_keys.columns]
        right = [_series(right_keys, name) for name in right_keys.columns]
        found = set()
        if not self.left_is_complete and not has_match(right, left).all():
            found.add("left")
        if not self.right_is_complete and not has_match(left, right).all():
            found.add("right")
        return found

    def apply(
        self,
        left: pd.DataFrame,
        right: pd.DataFrame,
        meta: pd.DataFrame | None = None,
        partition: int = 0,
        left_wide: Collection[Hashable] = (),
        right_wide: Collection[Hashable] = (),
        gaps: Collection[str] = (),
    ) -> pd.DataFrame:
        """Return one partition of the result.

        ``meta`` is what this returns for the sides' empty frames. ``left_wide`` and ``right_wide``
        are the `wide_names` of all of a side's partitions. ``gaps`` are the `sides_with_gaps`
        of all partitions.
        """
        left_keys = [_series(left, name) for name in self.left_on]
        right_keys = [_series(right, name) for name in self.right_on]
        if self.how in FILTERS:
            kept = left[has_match(left_keys, right_keys) == (self.how == "semi")]
            if self.right_index or any(name not in left.columns for name in self.left_on):
                return kept
            return kept.set_axis(_numbered(partition, len(kept)))
        left_rows, right_rows = matching_rows(left_keys, right_keys, self.how)
        left_side = _PandasJoinSide(
            left, left_rows, self.left_is_complete, left_wide, "left" in gaps
        )
        right_side = _PandasJoinSide(
            right, right_rows, self.right_is_complete, right_wide, "right" in gaps
        )
        result = self._columns(left_side, right_side)
        levels = self._inherited_levels(left_side, right_side)
        self._unite_keys(left_side, right_side, result, levels, meta)
        result.index = _index_of(levels) if levels else _numbered(partition, len(result))
        return result

    def _columns(self, left: _PandasJoinSide, right: _PandasJoinSide) -> pd.DataFrame:
        """Return the columns of both sides, with their suffixes, and then the indicator."""
        pairs = zip(self.left_on, self.right_on, strict=True)
        shared = [one for one, other in pairs if one == other and not isinstance(one, IndexLevel)]
        # Both have the same range as their index, so pandas only sets them side by side.
        result = left.columns().merge(
            right.columns(shared), left_index=True, right_index=True, suffixes=self.suffixes
        )
        if self.indicator is not None:
            codes = np.select([right.rows < 0, left.rows < 0], [0, 1], 2)
            origins = ["left_only", "right_only", "both"]
            result[self.indicator] = pd.Categorical.from_codes(codes, origins)
        return result

    def _inherited_levels(self, left: _PandasJoinSide, right: _PandasJoinSide) -> list[pd.Series]:
        """Return the index of the side that is joined on columns, if the other is on its index."""
        if self.left_index == self.right_index:
            return []
        side = left if self.right_index else right
        return [side.level(position) for position in range(side.frame.index.nlevels)]

    def _unite_keys(
        self,
        left: _PandasJoinSide,
        right: _PandasJoinSide,
        result: pd.DataFrame,
        levels: list[pd.Series],
        meta: pd.DataFrame | None,
    ) -> None:
        """Put each pair of keys that pandas makes one into ``result`` or into ``levels``."""
        inherited = [level.name for level in levels]
        pairs = zip(self.left_on, self.right_on, strict=True)
        for number, (left_name, right_name) in enumerate(pairs):
            # pandas leaves two keys apart only if their names are different strings.
            both_strings = isinstance(left_name, str) and isinstance(right_name, str)
            if both_strings and left_name != right_name:
                continue
            keys = ((left, left_name), (right, right_name))
            if self.left_index and self.right_index:
                names = (right if self.how == "right" else left).frame.index.names
                levels.append(_united(*keys, meta, IndexLevel(number)).rename(names[number]))
                continue
            name = right_name if self.left_index else left_name
            if name in result.columns:
                result[name] = _filled(name, *keys, meta)
            elif name in inherited:
                levels[inherited.index(name)] = _united(*keys, meta, name).rename(name)
            elif left_name == right_name and name not in (*left.frame, *right.frame):
                levels.append(_united(*keys, meta, name).rename(name))
            else:
                name = name or f"key_{number}"
                # pandas inserts it at its number, and only then moves keys to the index.
                position = number - (0 if inherited else len(levels))
                result.insert(position, name, _united(*keys, meta, name))


def wide_names(frame: pd.DataFrame) -> set[Hashable]:
    """Return the names of the columns and index levels that have wide integers."""
    names = {name for name, column in frame.items() if is_wide(column)}
    for position, name in enumerate(frame.index.names):
        if is_wide(values_of(frame, IndexLevel(position))):
            names.add(IndexLevel(position))
            if name not in frame.columns:
                names.add(name)
    return names


def distinct_keys(frame: pd.DataFrame, names: tuple[Hashable, ...]) -> pd.DataFrame:
    """Return the distinct values of these columns or levels, in columns named by their position."""
    keys = pd.DataFrame({number: _series(frame, name) for number, name in enumerate(names)})
    if any(is_object_dtype(dtype) for dtype in keys.dtypes):  # pandas cannot hash all objects
        return keys
    return keys.drop_duplicates(ignore_index=True)


def _dtypes_of(frame: pd.DataFrame) -> list[Any]:
    levels = (values_of(frame, IndexLevel(position)) for position in range(frame.index.nlevels))
    return [*frame.dtypes, *(level.dtype for level in levels)]


def _series(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return a column or an index level, labelled by position."""
    values = values_of(frame, name)
    return pd.Series(values, dtype=values.dtype, copy=False).reset_index(drop=True)


def _numbered(partition: int, rows: int) -> pd.RangeIndex:
    first = partition * LABELS_PER_PARTITION
    return pd.RangeIndex(first, first + rows)


def _index_of(levels: list[pd.Series]) -> pd.Index:
    indexes = [pd.Index(level, dtype=level.dtype) for level in levels]
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)


def _filled(
    name: Hashable,
    left_key: tuple[_PandasJoinSide, Hashable],
    right_key: tuple[_PandasJoinSide, Hashable],
    meta: pd.DataFrame | None,
) -> pd.Series:
    """Return the column of this name, with the other side's key in the rows that its side lacks."""
    keys = (left_key, right_key) if name in left_key[0].frame.columns else (right_key, left_key)
    (own, own_key), (other, other_key) = keys
    if own_key != name:
        # The column only shares a key's name, so that key cannot stand in for all of its values.
        other = replace(other, complete=False)
    return _united((own, name), (other, other_key), meta, name)


def _united(
    first: tuple[_PandasJoinSide, Hashable],
    second: tuple[_PandasJoinSide, Hashable],
    meta: pd.DataFrame | None,
    name: Hashable,
) -> pd.Series:
    """Return the first side's key, and the second's in the rows that the first side lacks."""
    (first_side, first_name), (second_side, second_name) = first, second
    declared = None if meta is None else values_of(meta, name).dtype
    ours, theirs = _reconciled(
        _series(first_side.frame, first_name), _series(second_side.frame, second_name), declared
    )
    dtype = common_dtype(ours, theirs)
    may_round = dtype.kind == "f" and (may_be_wide(ours.dtype) or may_be_wide(theirs.dtype))
    if first_side.complete:
        united = ours.take(first_side.rows)
        if dtype.kind == "M":
            united = united.astype(dtype)
    elif second_side.complete:
        united = theirs.take(second_side.rows)
        if not may_round and not is_object_dtype(dtype):
            united = united.astype(dtype)
    else:
        wide_anywhere = first_name in first_side.wide or second_name in second_side.wide
        if dtype.kind == "f" and (wide_anywhere or is_wide(ours) or is_wide(theirs)):
            dtype = OBJECT
        both = pd.concat([ours.astype(dtype), theirs.astype(dtype)], ignore_index=True)
        rows = np.where(first_side.rows >= 0, first_side.rows, len(ours) + second_side.rows)
        united = both.take(rows)
    return _as_declared_text(united, declared).reset_index(drop=True)


def _reconciled(first: pd.Series, second: pd.Series, declared: Any) -> tuple[pd.Series, pd.Series]:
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
