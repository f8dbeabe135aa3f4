"""Between Arrow's columns and a store's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.scan.reading import select_columns
from spanmem.store.files.formats.casting import cast
from spanmem.store.files.types import HostRows, Shape
from spanmem.store.kernels.dtypes import as_dtype

Names = str | Sequence[str]
_UNKNOWN = -1


def listed(names: Names) -> list[str]:
    if not isinstance(names, str | Sequence) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"name a column or give a list of names, not {names!r}")
    return [names] if isinstance(names, str) else list(names)


def _storage(type: pa.DataType) -> pa.DataType:
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def _is_list(type: pa.DataType) -> bool:
    kinds = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType
    return isinstance(type, (*kinds, pa.FixedSizeListType)) and not pa.types.is_map(type)


def _levels(field: pa.Field, where: str) -> tuple[Shape, np.dtype[Any]]:
    """The lengths of a column's nested lists, and the dtype of their items."""
    type, lengths = _storage(field.type), []
    while _is_list(type):
        lengths.append(getattr(type, "list_size", _UNKNOWN))
        type = _storage(type.value_type)
    if not (pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)):
        raise TypeError(
            f"column {field.name!r} of {where} is {field.type}; choose columns of integers, floats "
            "or booleans, or one of lists of them"
        )
    return tuple(lengths), np.dtype(type.to_pandas_dtype())


def _plain(array: pa.Array, where: str) -> pa.Array:
    if array.null_count:
        raise ValueError(f"{where} has a null; fill the nulls, or filter out their rows")
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def numbers(array: pa.Array, where: str) -> HostRows:
    found: HostRows = _plain(array, where).to_numpy(zero_copy_only=False)
    return found


@dataclass(frozen=True)
class FeatureColumns:
    """The columns that make a row. The lengths of variable lists come from `shaped_like`."""

    names: tuple[str, ...]
    row_shape: Shape
    dtype: np.dtype[Any]
    itemsize: int
    """The largest among the columns and ``dtype``."""
    where: str
    promoted: bool
    """Whether ``dtype`` was chosen for the user, who then did not ask for any rounding."""

    @classmethod
    def of(cls, schema: pa.Schema, names: Names, dtype: Any, where: str) -> "FeatureColumns":
        fields = select_columns(schema, listed(names), where)
        shapes, dtypes = zip(*(_levels(field, where) for field in fields), strict=True)
        for field, shape in zip(fields, shapes, strict=True):
            if shape and len(fields) > 1:
                raise TypeError(
                    f"column {field.name!r} of {where} has lists, so it must be the only column "
                    "of values; name it alone"
                )
        row_shape = shapes[0] if shapes[0] or isinstance(names, str) else (len(fields),)
        promoted = dtype is None
        dtype = as_dtype(np.result_type(*set(dtypes)) if promoted else dtype)
        itemsize = max(each.itemsize for each in (dtype, *dtypes))
        return cls(tuple(fields.names), row_shape, dtype, itemsize, where, promoted)

    @property
    def is_shaped(self) -> bool:
        return _UNKNOWN not in self.row_shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.itemsize

    def shaped_like(self, record: pa.RecordBatch) -> "FeatureColumns":
        array, lengths = record[self.names[0]], []
        for known in self.row_shape:
            array = _plain(array[:1], self._label(self.names[0]))
            lengths.append(len(array[0]) if len(array) else max(known, 0))
            array = array.flatten()
        return replace(self, row_shape=tuple(lengths))

    def without_rows(self) -> ValueError:
        return ValueError(
            f"{self._label(self.names[0])} has no rows to tell the length of its lists; make an "
            "empty store instead, or use fixed-size lists"
        )

    def rows(self, record: pa.RecordBatch) -> HostRows:
        if len(self.names) > 1:
            found = np.empty((len(record), len(self.names)), self.dtype)
            for index, name in enumerate(self.names):
                label = self._label(name)
                column = numbers(record[name], label)
                found[:, index] = cast(column, self.dtype, label, exact=self.promoted)
            return found
        array, label = record[self.names[0]], self._label(self.names[0])
        for length in self.row_shape if _is_list(_storage(array.type)) else ():
            array = _plain(array, label)
            lengths = pc.list_value_length(array).to_numpy()
            if (ragged := lengths != length).any():
                raise ValueError(
                    f"{label} has a list of {length:,} values and one of {lengths[ragged][0]:,}; "
                    "all must be of one length"
                )
            array = array.flatten()
        return cast(numbers(array, label), self.dtype, label).reshape(len(record), *self.row_shape)

    def _label(self, name: str) -> str:
        return f"column {name!r} of {self.where}"

    def __str__(self) -> str:
        return f"the columns {list(self.names)} as {self.dtype.name}"


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c":
        raise TypeError(f"Arrow and Parquet have no {dtype.name}; use save or to_npy")
    return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype


def to_record(start: int, rows: HostRows, scalar_columns: bool = False) -> pa.RecordBatch:
    if 0 in rows.shape[1:]:
        raise ValueError(f"rows of shape {rows.shape[1:]} have no values; use save or to_npy")
    rows = rows.astype(stored_dtype(rows.dtype), copy=False)
    if scalar_columns:
        columns = np.ascontiguousarray(rows.reshape(len(rows), math.prod(rows.shape[1:])).T)
        return pa.record_batch({f"f{index}": column for index, column in enumerate(columns)})
    values = pa.array(rows.reshape(-1))
    for length in reversed(rows.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return pa.record_batch({"id": np.arange(start, start + len(rows)), "values": values})
