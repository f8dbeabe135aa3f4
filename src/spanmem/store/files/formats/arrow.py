"""Converts between Arrow's columns and a store's rows."""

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
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32, DType, as_dtype

ColumnNames = str | Sequence[str]
_UNKNOWN_LENGTH = -1
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.FixedSizeListType,
)


def name_list(names: ColumnNames) -> list[str]:
    """Return a caller's one name, or several names, as a list."""
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"name a column or give a list of names, not {names!r}")
    return list(names)


def _storage_type(type: pa.DataType) -> pa.DataType:
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def _is_list(type: pa.DataType) -> bool:
    return isinstance(type, _LIST_TYPES) and not pa.types.is_map(type)


def _shape_and_dtype(field: pa.Field, where: str) -> tuple[Shape, DType]:
    """Return the lengths of a column's nested lists, and the dtype of their items."""
    type = _storage_type(field.type)
    lengths = []
    while _is_list(type):
        lengths.append(getattr(type, "list_size", _UNKNOWN_LENGTH))
        type = _storage_type(type.value_type)
    if not (pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)):
        raise TypeError(
            f"column {field.name!r} of {where} is {field.type}; choose columns of integers, floats "
            "or booleans, or one of lists of them"
        )
    return tuple(lengths), np.dtype(type.to_pandas_dtype())


def _storage_without_nulls(array: pa.Array, where: str) -> pa.Array:
    if array.null_count:
        raise ValueError(f"{where} has a null; fill the nulls, or filter out their rows")
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def to_numpy(array: pa.Array, where: str) -> HostRows:
    """Return a column of scalars as an array, or raise if it has a null."""
    values: HostRows = _storage_without_nulls(array, where).to_numpy(zero_copy_only=False)
    return values


@dataclass(frozen=True)
class FeatureColumns:
    """The columns that make a store's row: several scalars, or one scalar or list."""

    names: tuple[str, ...]
    row_shape: Shape
    """The lengths of variable lists are unknown until `shaped_like` has seen a row."""
    dtype: DType
    itemsize: int
    """The largest size of a value, among the columns and ``dtype``."""
    where: str
    """Names the files or the dataset, for messages."""
    is_dtype_inferred: bool
    """Whether ``dtype`` was chosen for the user, who then did not ask for any rounding."""

    @classmethod
    def of(cls, schema: pa.Schema, names: ColumnNames, dtype: Any, where: str) -> "FeatureColumns":
        """Check some columns of a schema. With no ``dtype``, the row has their common one."""
        fields = select_columns(schema, name_list(names), where)
        shapes, dtypes = zip(*(_shape_and_dtype(field, where) for field in fields), strict=True)
        for field, shape in zip(fields, shapes, strict=True):
            if shape and len(fields) > 1:
                raise TypeError(
                    f"column {field.name!r} of {where} has lists, so it must be the only column "
                    "of values; name it alone"
                )
        is_list_of_scalars = not shapes[0] and not isinstance(names, str)
        row_dtype = as_dtype(np.result_type(*set(dtypes)) if dtype is None else dtype)
        return cls(
            names=tuple(fields.names),
            row_shape=(len(fields),) if is_list_of_scalars else shapes[0],
            dtype=row_dtype,
            itemsize=max(each.itemsize for each in (row_dtype, *dtypes)),
            where=where,
            is_dtype_inferred=dtype is None,
        )

    @property
    def is_shaped(self) -> bool:
        return _UNKNOWN_LENGTH not in self.row_shape

    @property
    def row_bytes(self) -> int:
        """The most bytes that a row takes while it is converted."""
        return math.prod(self.row_shape) * self.itemsize

    def shaped_like(self, batch: pa.RecordBatch) -> "FeatureColumns":
        """Return these columns with the lengths of the lists in a batch's first row."""
        array = batch[self.names[0]]
        lengths = []
        for known_length in self.row_shape:
            array = _storage_without_nulls(array[:1], self._label(self.names[0]))
            lengths.append(len(array[0]) if len(array) else max(known_length, 0))
            array = array.flatten()
        return replace(self, row_shape=tuple(lengths))

    def no_rows_error(self) -> ValueError:
        return ValueError(
            f"{self._label(self.names[0])} has no rows to tell the length of its lists; make an "
            "empty store instead, or use fixed-size lists"
        )

    def rows(self, batch: pa.RecordBatch) -> HostRows:
        """Return a batch as contiguous rows of ``dtype``."""
        if len(self.names) > 1:
            rows = np.empty((len(batch), len(self.names)), self.dtype)
            for index, name in enumerate(self.names):
                label = self._label(name)
                column = to_numpy(batch[name], label)
                rows[:, index] = cast(column, self.dtype, label, exact=self.is_dtype_inferred)
            return rows

        array = batch[self.names[0]]
        label = self._label(self.names[0])
        if _is_list(_storage_type(array.type)):
            for length in self.row_shape:
                array = _flatten_lists(array, length, label)
        values = cast(to_numpy(array, label), self.dtype, label)
        return values.reshape(len(batch), *self.row_shape)

    def _label(self, name: str) -> str:
        return f"column {name!r} of {self.where}"

    def __str__(self) -> str:
        return f"the columns {list(self.names)} as {self.dtype.name}"


def _flatten_lists(lists: pa.Array, length: int, label: str) -> pa.Array:
    """Return the items of some lists, which must all have this length."""
    lists = _storage_without_nulls(lists, label)
    lengths = pc.list_value_length(lists).to_numpy()
    wrong_lengths = lengths[lengths != length]
    if len(wrong_lengths):
        raise ValueError(
            f"{label} has a list of {length:,} values and one of {wrong_lengths[0]:,}; "
            "all must be of one length"
        )
    return lists.flatten()


def to_record_batch(first_id: int, rows: HostRows, scalar_columns: bool = False) -> pa.RecordBatch:
    """Return rows as the columns "id" and "values", or else as "f0", "f1" and so on."""
    if 0 in rows.shape[1:]:
        raise ValueError(f"rows of shape {rows.shape[1:]} have no values; use save or to_npy")
    if rows.dtype.kind == "c":
        raise TypeError(f"Arrow and Parquet have no {rows.dtype.name}; use save or to_npy")
    if rows.dtype == BFLOAT16:
        rows = rows.astype(FLOAT32)
    if scalar_columns:
        columns = np.ascontiguousarray(rows.reshape(len(rows), math.prod(rows.shape[1:])).T)
        return pa.record_batch({f"f{index}": column for index, column in enumerate(columns)})
    values = pa.array(rows.reshape(-1))
    for length in reversed(rows.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return pa.record_batch({"id": np.arange(first_id, first_id + len(rows)), "values": values})
