"""Joins two pandas frames that hold all the rows of their keys.

The result is laid out as by `pandas.merge`. But pandas lets the index and the keys' dtypes depend
on which rows match and on whether a side is empty. Partitions differ in that and must still agree,
so the result is put together here.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_object_dtype

from spanmem.dask._keys.hash_keys import IndexLevel, values_of
from spanmem.dask._merge.coalescing import SideKey, coalesce_keys, fill_from_key
from spanmem.dask._merge.matching import has_match, matching_rows
from spanmem.dask._merge.sides import PandasJoinSide, series_of

FILTERING_JOINS = ("semi", "anti")
"""The kinds of join that only choose among the left rows."""

_LABELS_PER_PARTITION = 10**10
"""Numbered rows start at a multiple of this in each partition, so that no two share a label.

Dask aligns by label whatever it cannot prove to be aligned already. Consecutive numbers would make
each partition wait for the lengths of all before it.
"""


@dataclass(frozen=True)
class PandasJoin:
    """The arguments of a merge, and the join that they describe.

    A side that is joined on its index has `IndexLevel` objects as its keys.
    """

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
        if self.how in FILTERING_JOINS or self.left_on == self.right_on:
            return [self.left_on]
        pairs = zip(self.left_on, self.right_on, strict=True)
        shared = [one for one, other in pairs if one == other]
        suffixed = [name for name in left.columns if name in right.columns and name not in shared]
        intact = []
        if self.left_is_complete and set(self.left_on).isdisjoint(suffixed):
            intact.append(self.left_on)
        if self.right_is_complete and set(self.right_on).isdisjoint(suffixed):
            intact.append(self.right_on)
        return intact

    def gaps_change_dtypes(self, left: pd.DataFrame, right: pd.DataFrame) -> bool:
        """Tell whether the result's dtypes depend on whether some row has no match."""
        without_gaps = self.apply(left, right)
        with_gaps = self.apply(left, right, gaps=("left", "right"))
        return _dtypes_of(without_gaps) != _dtypes_of(with_gaps)

    def sides_with_gaps(self, left_keys: pd.DataFrame, right_keys: pd.DataFrame) -> set[str]:
        """Return the sides that lack a row for one of the other's keys, where that gives nulls."""
        left = [series_of(left_keys, name) for name in left_keys.columns]
        right = [series_of(right_keys, name) for name in right_keys.columns]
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
        left_keys = [series_of(left, name) for name in self.left_on]
        right_keys = [series_of(right, name) for name in self.right_on]
        if self.how in FILTERING_JOINS:
            matched = has_match(left_keys, right_keys)
            kept = left[matched if self.how == "semi" else ~matched]
            if self.right_index or any(name not in left.columns for name in self.left_on):
                return kept
            return kept.set_axis(_row_labels(partition, len(kept)))
        left_rows, right_rows = matching_rows(left_keys, right_keys, self.how)
        left_side = PandasJoinSide(
            left,
            left_rows,
            complete=self.left_is_complete,
            wide=left_wide,
            gaps_anywhere="left" in gaps,
        )
        right_side = PandasJoinSide(
            right,
            right_rows,
            complete=self.right_is_complete,
            wide=right_wide,
            gaps_anywhere="right" in gaps,
        )
        result = self._columns(left_side, right_side)
        levels = self._inherited_levels(left_side, right_side)
        self._add_coalesced_keys(left_side, right_side, result, levels, meta)
        result.index = _index_of(levels) if levels else _row_labels(partition, len(result))
        return result

    def _columns(self, left: PandasJoinSide, right: PandasJoinSide) -> pd.DataFrame:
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

    def _inherited_levels(self, left: PandasJoinSide, right: PandasJoinSide) -> list[pd.Series]:
        """Return the index of the side that is joined on columns, if the other is on its index."""
        if self.left_index == self.right_index:
            return []
        side = left if self.right_index else right
        return [side.level(position) for position in range(side.frame.index.nlevels)]

    def _add_coalesced_keys(
        self,
        left: PandasJoinSide,
        right: PandasJoinSide,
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
            keys = SideKey(left, left_name), SideKey(right, right_name)
            if self.left_index and self.right_index:
                naming_side = right if self.how == "right" else left
                names = naming_side.frame.index.names
                levels.append(coalesce_keys(*keys, meta, IndexLevel(number)).rename(names[number]))
                continue
            name = right_name if self.left_index else left_name
            if name in result.columns:
                result[name] = fill_from_key(name, *keys, meta)
            elif name in inherited:
                levels[inherited.index(name)] = coalesce_keys(*keys, meta, name).rename(name)
            elif left_name == right_name and name not in (*left.frame, *right.frame):
                levels.append(coalesce_keys(*keys, meta, name).rename(name))
            else:
                name = name or f"key_{number}"
                # pandas inserts it at its number, and only then moves keys to the index.
                position = number - (0 if inherited else len(levels))
                result.insert(position, name, coalesce_keys(*keys, meta, name))


def distinct_keys(frame: pd.DataFrame, names: tuple[Hashable, ...]) -> pd.DataFrame:
    """Return the distinct values of these columns or levels, in columns named by their position."""
    keys = pd.DataFrame({number: series_of(frame, name) for number, name in enumerate(names)})
    if any(is_object_dtype(dtype) for dtype in keys.dtypes):  # pandas cannot hash all objects
        return keys
    return keys.drop_duplicates(ignore_index=True)


def _dtypes_of(frame: pd.DataFrame) -> list[Any]:
    levels = (values_of(frame, IndexLevel(position)) for position in range(frame.index.nlevels))
    return [*frame.dtypes, *(level.dtype for level in levels)]


def _row_labels(partition: int, rows: int) -> pd.RangeIndex:
    """Return the index of a partition whose rows pandas would number from 0."""
    first = partition * _LABELS_PER_PARTITION
    return pd.RangeIndex(first, first + rows)


def _index_of(levels: list[pd.Series]) -> pd.Index:
    indexes = [pd.Index(level, dtype=level.dtype) for level in levels]
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)
