"""Converts pandas keys to Arrow arrays, in which values that pandas finds equal hash alike."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.utils import UNKNOWN_CATEGORIES

from spanmem.dask._keys.objects import digest_objects

UNITS = ("s", "ms", "us", "ns")
"""The units of time, from coarse to fine."""
OBJECTS = pa.null()
"""The `HashKey.type` of Python objects, which are hashed as `digest_objects` does."""


@dataclass(frozen=True)
class IndexLevel:
    """An index level, used in place of a column's name because a level may have no name."""

    position: int

    def __repr__(self) -> str:
        return f"<index level {self.position}>"


@dataclass(frozen=True)
class HashKey:
    """A column or an index level, and the type that its values are hashed as.

    The type is fixed when the graph is built, because partitions may not have the dtypes that
    their dataframe declares: after a left join, some have floats for its integers. It is None for
    categories that Dask does not know, which are hashed as they come.
    """

    name: Hashable
    type: pa.DataType | None

    def array(self, frame: pd.DataFrame) -> pa.Array | pa.ChunkedArray:
        """Return the values to hash for one partition."""
        try:
            return _hashable(values_of(frame, self.name), self.type)
        except (TypeError, pa.ArrowException) as error:
            raise TypeError(f"column {self.name!r} cannot be a key: {error}") from None


def values_of(frame: pd.DataFrame, name: Hashable) -> pd.Series | pd.Index:
    """Return the column of this name, or else the index level."""
    if isinstance(name, IndexLevel):
        return _level_values(frame.index, name.position)
    if name in frame.columns:
        return frame[name]
    return frame.index.get_level_values(name)


def _level_values(index: pd.Index, position: int) -> pd.Index:
    if not isinstance(index, pd.MultiIndex):
        return index
    # pandas would take the number for a name if a level had that name.
    unnamed = index.set_names([None] * index.nlevels)
    return unnamed.get_level_values(position).rename(index.names[position])


def find_keys(meta: pd.DataFrame, on: Any, where: str) -> list[HashKey]:
    """Return the keys that ``on`` names. ``where`` describes the frame in error messages.

    ``on`` is a name or a list of names. A tuple is one name only if a column has it.
    """
    is_tuple_name = isinstance(on, tuple) and on in meta.columns
    is_several = pd.api.types.is_list_like(on) and not is_tuple_name
    if hasattr(on, "dask"):
        raise TypeError("a key is a column's name, not a Dask collection; assign it to a column")
    names = list(on) if is_several else [on]
    if not names:
        raise ValueError("there is no key; name at least one column")
    known = [*meta.columns, *(name for name in meta.index.names if name is not None)]
    keys = []
    for name in names:
        if not isinstance(name, Hashable):
            raise TypeError(f"a key is a column's name, not a {type(name).__name__}")
        if name not in known and not isinstance(name, IndexLevel):
            raise KeyError(f"no column {name!r} in {where}; it has {', '.join(map(str, known))}")
        count = list(meta.columns).count(name)
        if count > 1:
            raise KeyError(f"{count} columns in {where} are named {name!r}; rename all but one")
        dtype = values_of(meta, name).dtype
        try:
            keys.append(HashKey(name, _declared_type(dtype)))
        except (TypeError, pa.ArrowException):
            raise TypeError(
                f"column {name!r} of {where} cannot be a key because of its type, {dtype}; "
                "use numbers, text, times or categories of those"
            ) from None
    return keys


def common_type(left: pa.DataType | None, right: pa.DataType | None) -> pa.DataType | None:
    """Return the type to hash both sides of a join as, or None if they cannot be compared.

    It may make different values alike, as a coarser unit does, but never equal ones different.
    """
    if left is None or right is None:
        return next((type for type in (left, right) if type is not None), OBJECTS)

    def both(*tests: Any) -> bool:
        return all(any(test(type) for test in tests) for type in (left, right))

    if both(pa.types.is_integer, pa.types.is_boolean):
        return pa.int64()
    if both(pa.types.is_integer, pa.types.is_boolean, pa.types.is_floating):
        return pa.float64()
    if both(pa.types.is_integer, pa.types.is_decimal):
        return pa.decimal256(76, max(getattr(type, "scale", 0) for type in (left, right)))
    if both(pa.types.is_timestamp) and (left.tz is None) != (right.tz is None):
        return None
    if both(pa.types.is_timestamp) or both(pa.types.is_duration) or both(pa.types.is_time):
        return min(left, right, key=lambda type: UNITS.index(type.unit))
    if both(pa.types.is_date):
        return left
    if both(pa.types.is_null, _is_text) or both(pa.types.is_null, _is_bytes):
        return OBJECTS
    return left if left == right else None


def _is_text(type: pa.DataType) -> bool:
    return type in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(type: pa.DataType) -> bool:
    plain = type in (pa.binary(), pa.large_binary(), pa.binary_view())
    return plain or bool(pa.types.is_fixed_size_binary(type))


def _declared_type(dtype: Any) -> pa.DataType | None:
    """Return the `HashKey.type` for a dtype, or raise `TypeError` if it cannot be a key."""
    if isinstance(dtype, pd.CategoricalDtype):
        unknown = dtype.categories is None or UNKNOWN_CATEGORIES in dtype.categories
        return None if unknown else _declared_type(dtype.categories.dtype)
    if isinstance(dtype, pd.SparseDtype | pd.IntervalDtype):
        return _declared_type(dtype.subtype)
    if pd.api.types.is_object_dtype(dtype):
        return OBJECTS
    type = pa.array(pd.Series([], dtype=dtype)).type
    type = type.value_type if pa.types.is_dictionary(type) else type
    if pa.types.is_nested(getattr(type, "storage_type", type)):
        raise TypeError(type)
    return type


def _hashable(values: Any, type: pa.DataType | None) -> pa.Array | pa.ChunkedArray:
    """Return an array whose values hash as they would if they had this `HashKey.type`."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = values.array.codes
        categories = _hashable(dtype.categories, type)
        if isinstance(categories, pa.ChunkedArray):
            categories = categories.combine_chunks()
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories)
    if isinstance(dtype, pd.SparseDtype):
        return _hashable(pd.Series(values.array.to_dense()), type)
    if isinstance(dtype, pd.IntervalDtype):
        return _hashable(values.array.left, type)
    if pd.api.types.is_object_dtype(dtype):
        if pd.api.types.infer_dtype(values) in ("string", "bytes"):
            return pa.array(values, pa.large_binary(), from_pandas=True)
        if type is None or type == OBJECTS or pa.types.is_integer(type):
            return digest_objects(values)
        if pa.types.is_floating(type):
            values = pd.Series(values).astype("Float64")
    array = pa.array(values, from_pandas=True)
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_floating(array.type) and not isinstance(dtype, np.dtype):
        # These dtypes can hold a NaN that is not null.
        array = pa.array(array.to_numpy(zero_copy_only=False), from_pandas=True)
    return array if type is None or array.type == type else _recast(array, type)


def _recast(array: Any, type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Convert an array whose type is not the key's, so that equal values still hash alike."""
    found = array.type
    if pa.types.is_floating(type):
        return array.cast(pa.float64(), safe=False)
    if pa.types.is_decimal(type):
        return array.cast(type, safe=False)
    if pa.types.is_floating(found):
        return _whole_where_possible(array.cast(pa.float64()))
    if pa.types.is_temporal(found) and pa.types.is_temporal(type):
        return array.cast(type, safe=False)
    if pa.types.is_timestamp(found):
        return array.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_duration(found):
        return array.cast(pa.duration("us"), safe=False)
    return array


def _whole_where_possible(floats: Any) -> pa.Array:
    """Return floats as integers to hash: a whole number as itself, and any other as its bits."""
    values = floats.to_numpy(zero_copy_only=False)
    whole = (values == np.trunc(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    wrapped = np.where(whole, np.where(values < 2.0**63, values, values - 2.0**64), 0)
    digests = np.where(whole, wrapped.astype(np.int64), values.view(np.int64))
    return pa.array(digests, mask=np.isnan(values))
