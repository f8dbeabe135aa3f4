"""`shuffle` and `merge`: their arguments checked, and their graphs built."""

from collections.abc import Sequence
from typing import Any

import dask.dataframe as dd
import pandas as pd

from spanmem.collectives.ownership import MOST_PARTITIONS
from spanmem.config import whole_number
from spanmem.dask._expressions import merged, meta_of, shuffled
from spanmem.dask._join import FILTERS, Join
from spanmem.dask._keys import Key, common_type, find_keys, values_of

_HOWS = {how: how for how in ("inner", "left", "right", "outer", *FILTERS)}
_HOWS |= {"full": "outer", "leftsemi": "semi", "leftanti": "anti"}


def shuffle(ddf: dd.DataFrame, on: Any, npartitions: int | None = None) -> dd.DataFrame:
    """Bring the rows whose ``on`` columns are equal into one partition, lazily.

    A key's partition is that of spanmem's hash. Rows keep their order within it, and their index
    and dtypes. ``npartitions`` defaults to the input's.
    """
    keys = find_keys(checked_meta(ddf, "ddf"), on, "the dataframe")
    return shuffled(ddf, keys, _count(npartitions, ddf))


def merge(
    left: dd.DataFrame | pd.DataFrame,
    right: dd.DataFrame | pd.DataFrame,
    on: Any = None,
    how: str = "inner",
    *,
    left_on: Any = None,
    right_on: Any = None,
    suffixes: Sequence[str | None] = ("_x", "_y"),
    indicator: bool | str = False,
    npartitions: int | None = None,
) -> dd.DataFrame:
    """The rows of ``pandas.merge``, lazily and in no set order. So a null key matches a null key.

    ``how`` is "inner", "left", "right", "outer" (or "full"), or "semi" or "anti" for the left rows
    that have a match or have none. ``npartitions`` defaults to that of the side with more.
    """
    if not isinstance(how, str) or how not in _HOWS:
        raise ValueError(f"how must be one of {', '.join(_HOWS)}, not {how!r}")
    how = _HOWS[how]
    if not isinstance(suffixes, tuple | list) or len(suffixes) != 2:
        raise TypeError(f"suffixes must be a pair such as ('_x', '_y'), not {suffixes!r}")
    if indicator and how in FILTERS:
        raise ValueError(f"a {how} join gives only left rows, so it takes no indicator")
    first, second = _as_dask(left), _as_dask(right)
    metas = checked_meta(first, "left"), checked_meta(second, "right")
    left_keys, right_keys = _paired_keys(*metas, *_names(*metas, on, left_on, right_on))
    names = (tuple(key.name for key in keys) for keys in (left_keys, right_keys))
    join = Join(how, next(names), next(names), (suffixes[0], suffixes[1]), indicator)
    if how in FILTERS:
        second = second[[name for name in metas[1].columns if name in join.right_on]]
    count = _count(npartitions, first, second)
    # A lone partition can meet each of the others as they are, unless its unmatched rows are kept.
    lone_left = first.npartitions == 1 and how in ("inner", "right")
    lone_right = second.npartitions == 1 and how not in ("right", "outer")
    if npartitions is not None or not (lone_left or lone_right or count == 1):
        first, second = shuffled(first, left_keys, count), shuffled(second, right_keys, count)
    return merged(first, second, join)


def checked_meta(frame: Any, name: str) -> pd.DataFrame:
    if not isinstance(frame, dd.DataFrame):
        raise TypeError(
            f"{name} must be a Dask dataframe, not a {type(frame).__name__}; make one with "
            "dask.dataframe.from_pandas, or with to_frame() of a series"
        )
    if not isinstance(meta := meta_of(frame), pd.DataFrame):
        raise TypeError(
            f"{name} has partitions of {type(meta).__module__}, not of pandas; convert it with "
            "to_backend('pandas')"
        )
    return meta


def _as_dask(frame: Any) -> Any:
    return dd.from_pandas(frame, 1, sort=False) if isinstance(frame, pd.DataFrame) else frame


def _count(given: int | None, *frames: dd.DataFrame) -> int:
    if given is None:
        return int(max(frame.npartitions for frame in frames))
    return whole_number("npartitions", given, 1, MOST_PARTITIONS)


def _names(
    left: pd.DataFrame, right: pd.DataFrame, on: Any, left_on: Any, right_on: Any
) -> tuple[Any, Any]:
    if left_on is not None or right_on is not None:
        if on is not None or left_on is None or right_on is None:
            raise ValueError("name the keys either with on, or with both left_on and right_on")
        return left_on, right_on
    if on is None and not (on := [name for name in left.columns if name in right.columns]):
        raise ValueError("the dataframes share no column; name the keys with left_on and right_on")
    return on, on


def _paired_keys(
    left: pd.DataFrame, right: pd.DataFrame, left_on: Any, right_on: Any
) -> tuple[list[Key], list[Key]]:
    ours = find_keys(left, left_on, "the left dataframe")
    theirs = find_keys(right, right_on, "the right dataframe")
    if len(ours) != len(theirs):
        raise ValueError(
            f"left_on names {len(ours)} columns and right_on {len(theirs)}; give as many of each"
        )
    for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if (type := common_type(one.type, other.type)) is None:
            raise TypeError(
                f"cannot compare the left key {one.name!r}, of type "
                f"{values_of(left, one.name).dtype}, with the right key {other.name!r}, of type "
                f"{values_of(right, other.name).dtype}; convert one with astype"
            )
        ours[index], theirs[index] = Key(one.name, type), Key(other.name, type)
    return ours, theirs
