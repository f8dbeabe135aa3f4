"""Checks the arguments of `shuffle` and `merge`, and builds their expressions."""

from collections.abc import Hashable, Sequence
from typing import Any

import dask.config
import dask.dataframe as dd
import pandas as pd

from spanmem.config import whole_number
from spanmem.dask._expressions.dask_internals import meta_of
from spanmem.dask._expressions.merge import merged
from spanmem.dask._expressions.shuffle import shuffled
from spanmem.dask._keys.hash_keys import HashKey, IndexLevel, common_type, find_keys, values_of
from spanmem.dask._merge.join import FILTERING_JOINS, PandasJoin
from spanmem.shuffle.ownership import MAX_PARTITIONS

_HOWS = {how: how for how in ("inner", "left", "right", "outer", *FILTERING_JOINS)}
_HOWS |= {"full": "outer", "leftsemi": "semi", "leftanti": "anti"}


def shuffle(ddf: dd.DataFrame, on: Any, npartitions: int | None = None) -> dd.DataFrame:
    """Bring the rows whose ``on`` columns are equal into one partition, lazily.

    A key's partition is that of spanmem's hash. Rows keep their order within it, and their index
    and dtypes. ``npartitions`` defaults to the input's.
    """
    keys = find_keys(checked_meta(ddf, "ddf"), on, "the dataframe")
    return shuffled(ddf, keys, _checked_count(npartitions) or ddf.npartitions)


def merge(
    left: dd.DataFrame | dd.Series | pd.DataFrame | pd.Series,
    right: dd.DataFrame | dd.Series | pd.DataFrame | pd.Series,
    on: Any = None,
    how: str = "inner",
    *,
    left_on: Any = None,
    right_on: Any = None,
    left_index: bool = False,
    right_index: bool = False,
    suffixes: Sequence[str | None] = ("_x", "_y"),
    indicator: bool | str = False,
    npartitions: int | None = None,
) -> dd.DataFrame:
    """Give the rows of ``pandas.merge``, lazily and in no set order.

    Keys match if their values are exactly equal, and a null matches a null. ``how`` is "inner",
    "left", "right", "outer" (or "full"), or "semi" or "anti" for the left rows that have a match or
    have none. ``npartitions`` defaults to that of the side with more.

    The index is pandas' too, except that rows which pandas would number from 0 get increasing
    numbers with gaps between the partitions.
    """
    if not isinstance(how, str) or how not in _HOWS:
        raise ValueError(f"how must be one of {', '.join(_HOWS)}, not {how!r}")
    how = _HOWS[how]
    if not isinstance(suffixes, tuple | list) or len(suffixes) != 2:
        raise TypeError(f"suffixes must be a pair such as ('_x', '_y'), not {suffixes!r}")
    if indicator and how in FILTERING_JOINS:
        raise ValueError(f"a {how} join gives only left rows, so it takes no indicator")

    left_frame = _as_dask_frame(left, "left")
    right_frame = _as_dask_frame(right, "right")
    left_meta = checked_meta(left_frame, "left")
    right_meta = checked_meta(right_frame, "right")
    if on is not None:
        if left_on is not None or right_on is not None or left_index or right_index:
            raise ValueError("name the keys either with on, or for each side, but not both ways")
        left_on = right_on = on
    elif left_on is None and right_on is None and not left_index and not right_index:
        left_on = right_on = _shared_columns(left_meta, right_meta)
    left_keys = _side_keys(left_meta, left_on, left_index, "left")
    right_keys = _side_keys(right_meta, right_on, right_index, "right")
    if left_index and right_index:
        _check_same_levels(left_meta.index, right_meta.index)
    left_keys, right_keys = _paired_keys(left_meta, right_meta, left_keys, right_keys)

    join = PandasJoin(
        how=how,
        left_on=tuple(key.name for key in left_keys),
        right_on=tuple(key.name for key in right_keys),
        suffixes=(suffixes[0], suffixes[1]),
        indicator=_indicator_name(indicator, [*left_meta.columns, *right_meta.columns]),
    )
    if how in FILTERING_JOINS:
        right_frame = right_frame[[name for name in right_meta.columns if name in join.right_on]]
    return merged(left_frame, right_frame, join, left_keys, right_keys, _checked_count(npartitions))


def checked_meta(frame: Any, name: str) -> pd.DataFrame:
    """Return an empty frame like the argument ``name``, which must be a Dask frame of pandas."""
    if not isinstance(frame, dd.DataFrame):
        raise TypeError(
            f"{name} must be a Dask dataframe, not a {type(frame).__name__}; make one with "
            "dask.dataframe.from_pandas, or with to_frame() of a series"
        )
    meta = meta_of(frame)
    if not isinstance(meta, pd.DataFrame):
        raise TypeError(
            f"{name} has partitions of {type(meta).__module__}, not of pandas; convert it with "
            "to_backend('pandas')"
        )
    return meta


def _as_dask_frame(frame: Any, side: str) -> Any:
    """Convert a series or a pandas frame. Anything else is left for `checked_meta` to judge."""
    if isinstance(frame, pd.Series | dd.Series):
        if frame.name is None:
            raise ValueError(f"{side} is a series with no name; give it one with rename")
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        return frame
    # from_pandas refuses some indexes, and by default Dask turns objects of every kind into text.
    with dask.config.set({"dataframe.convert-string": False}):
        meta = frame.iloc[:0]
        return dd.from_map(_unchanged, [frame.copy()], meta=meta, enforce_metadata=False)


def _unchanged(frame: pd.DataFrame) -> pd.DataFrame:
    return frame


def _checked_count(npartitions: int | None) -> int | None:
    if npartitions is None:
        return None
    return whole_number("npartitions", npartitions, 1, MAX_PARTITIONS)


def _shared_columns(left: pd.DataFrame, right: pd.DataFrame) -> list[Hashable]:
    shared = [name for name in left.columns if name in right.columns]
    if not shared:
        raise ValueError("the dataframes share no column; name the keys with left_on and right_on")
    return shared


def _side_keys(meta: pd.DataFrame, on: Any, use_index: bool, side: str) -> list[HashKey]:
    """Return one side's keys, from its ``left_on`` and ``left_index`` or their counterparts."""
    if not pd.api.types.is_bool(use_index):
        raise TypeError(f"{side}_index must be True or False, not {use_index!r}")
    if use_index:
        if on is not None:
            raise ValueError(f"give either {side}_on or {side}_index, not both")
        on = [IndexLevel(position) for position in range(meta.index.nlevels)]
    elif on is None:
        raise ValueError(
            f"the {side} dataframe has no key; give both left_on and right_on, or {side}_index=True"
        )
    keys = find_keys(meta, on, f"the {side} dataframe")
    for key in keys:
        if key.name in meta.columns and key.name in meta.index.names:
            raise ValueError(
                f"{key.name!r} is both a column and an index level of the {side} dataframe; "
                "rename one, or drop the index with reset_index(drop=True)"
            )
    return keys


def _check_same_levels(left: pd.Index, right: pd.Index) -> None:
    """Refuse indexes whose levels pandas would pair by name rather than by position."""
    if max(left.nlevels, right.nlevels) > 1 and list(left.names) != list(right.names):
        raise ValueError(
            f"the left index has the levels {list(left.names)} and the right {list(right.names)}; "
            "call reset_index() on both, and name the keys with on"
        )


def _paired_keys(
    left: pd.DataFrame, right: pd.DataFrame, left_keys: list[HashKey], right_keys: list[HashKey]
) -> tuple[list[HashKey], list[HashKey]]:
    """Return both sides' keys, with one type to hash each pair as."""
    if len(left_keys) != len(right_keys):
        left_has = _describe_count(left_keys, "left")
        right_has = _describe_count(right_keys, "right")
        raise ValueError(f"{left_has} and {right_has}; give as many of each")
    paired_left, paired_right = [], []
    for one, other in zip(left_keys, right_keys, strict=True):
        type = common_type(one.type, other.type)
        if type is None:
            raise TypeError(
                f"cannot compare the left key {one.name!r}, of type "
                f"{values_of(left, one.name).dtype}, with the right key {other.name!r}, of type "
                f"{values_of(right, other.name).dtype}; convert one with astype"
            )
        paired_left.append(HashKey(one.name, type))
        paired_right.append(HashKey(other.name, type))
    return paired_left, paired_right


def _describe_count(keys: list[HashKey], side: str) -> str:
    if isinstance(keys[0].name, IndexLevel):
        return f"the {side} index has {len(keys)} levels"
    return f"left_on names {len(keys)} columns" if side == "left" else f"right_on {len(keys)}"


def _indicator_name(indicator: bool | str, columns: list[Hashable]) -> str | None:
    if not isinstance(indicator, bool | str):
        raise TypeError(f"indicator must be True, False or a column's name, not {indicator!r}")
    if not indicator:
        return None
    name = "_merge" if indicator is True else indicator
    if name in columns:
        raise ValueError(f"there is a column {name!r} already; give indicator another name")
    return name
