"""Turns the columns of a scan or a dataset into a store's rows, on the rank's device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device.arrays import Array
from spanmem.io.scan.reading import select_columns
from spanmem.store.files.formats.casting import cast
from spanmem.store.files.formats.column_arrays import ColumnArrays, column_label
from spanmem.store.files.types import Shape
from spanmem.store.kernels.dtypes import DType, as_dtype
from spanmem.table.layout import storage_of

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


def _is_list(type: pa.DataType) -> bool:
    return isinstance(type, _LIST_TYPES) and not pa.types.is_map(type)


def _shape_and_dtype(field: pa.Field, where: str) -> tuple[Shape, DType]:
    """Return the lengths of a column's nested lists, and the dtype of their items."""
    type = storage_of(field.type)
    lengths = []
    while _is_list(type):
        lengths.append(getattr(type, "list_size", _UNKNOWN_LENGTH))
        type = storage_of(type.value_type)
    if not (pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)):
        raise TypeError(
            f"column {field.name!r} of {where} is {field.type}; choose columns of integers, floats "
            "or booleans, or one of lists of them"
        )
    return tuple(lengths), np.dtype(type.to_pandas_dtype())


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

    def shaped_like(self, batch: ColumnArrays) -> "FeatureColumns":
        """Return these columns with the lengths of the lists in a batch's first row."""
        return replace(self, row_shape=batch.first_lengths(self.names[0]))

    def no_rows_error(self) -> ValueError:
        return ValueError(
            f"{column_label(self.names[0], self.where)} has no rows to tell the length of its "
            "lists; make an empty store instead, or use fixed-size lists"
        )

    def rows(self, batch: ColumnArrays) -> Array:
        """Return a batch as contiguous rows of ``dtype``, which may be a view of the batch."""
        with batch.arrays_in_budget():
            if len(self.names) == 1:
                (name,) = self.names
                values = cast(batch.values(name, self.row_shape), self.dtype, batch.label(name))
                return values.reshape(len(batch), *self.row_shape)
            rows = batch.namespace.empty((len(batch), len(self.names)), self.dtype)
            for index, name in enumerate(self.names):
                label, column = batch.label(name), batch.values(name)
                rows[:, index] = cast(column, self.dtype, label, exact=self.is_dtype_inferred)
            return rows

    def __str__(self) -> str:
        return f"the columns {list(self.names)} as {self.dtype.name}"
