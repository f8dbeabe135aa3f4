"""Converts pandas partitions to Arrow tables and back, without changing a value."""

from collections import Counter
from collections.abc import Collection, Hashable

import pandas as pd
import pyarrow as pa

from spanmem.dask._keys.hash_keys import IndexLevel, values_of

# pandas registers its Arrow types on first use. Before that, a table that arrives loses them.
pa.array(pd.Series([], dtype="period[D]"))


def level_names(meta: pd.DataFrame) -> dict[int, Hashable]:
    """Return the names of the index levels that become columns, by their positions.

    A level of integers with no name only numbers the rows, and is left out. Any other level with no
    name gets the one that pyarrow gives it.
    """
    names = {}
    for position, name in enumerate(meta.index.names):
        if name is not None:
            names[position] = name
        elif values_of(meta, IndexLevel(position)).dtype.kind not in "iu":
            names[position] = f"__index_level_{position}__"
    return names


def check_names(meta: pd.DataFrame) -> None:
    """Raise unless the frame's columns and index levels have distinct names as strings."""
    levels = [name for name in level_names(meta).values() if name not in meta.columns]
    counts = Counter(str(name) for name in (*levels, *meta.columns))
    for name, count in counts.items():
        if count > 1:
            raise ValueError(f"several columns are named {name!r}; rename all but one")
    if not counts:
        raise ValueError("the dataframe has no columns; give it at least one")


def to_table(frame: pd.DataFrame, levels: dict[int, Hashable]) -> pa.Table:
    """Convert a partition, with the index ``levels`` as its first columns."""
    columns = {}
    for position, name in levels.items():
        labels = values_of(frame, IndexLevel(position))
        if name not in frame.columns:
            columns[str(name)] = _to_array(name, labels)
        elif not labels.equals(pd.Index(frame[name])):
            raise ValueError(
                f"the index and a column are both named {name!r}, but differ; rename one, or drop "
                "the index with reset_index(drop=True)"
            )
    for name, values in frame.items():
        columns[str(name)] = _to_array(name, values)
    return pa.table(columns)


def _to_array(name: Hashable, values: pd.Series | pd.Index) -> pa.Array | pa.ChunkedArray:
    try:
        try:
            array = pa.array(values, from_pandas=True)
        except OverflowError:
            array = pa.array(values, pa.uint64(), from_pandas=True)
        if pd.api.types.is_object_dtype(values.dtype):
            _check_unchanged(values, array)
    except (TypeError, OverflowError, pa.ArrowException) as error:
        raise TypeError(
            f"column {name!r}, of type {values.dtype}, has no Arrow type ({error}); "
            "convert it or drop it"
        ) from None
    return array


def _check_unchanged(objects: pd.Series | pd.Index, array: pa.Array | pa.ChunkedArray) -> None:
    """Raise if Arrow has fitted objects to their type by dropping a time, nanoseconds or a zone."""
    if pa.types.is_temporal(array.type) or pa.types.is_binary(array.type):
        for given, kept in zip(objects, array.to_pylist(), strict=True):
            if kept is not None and kept != given:
                raise TypeError(f"{given!r} would become {kept!r}")


def common_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """Return a schema that fits all partitions.

    Theirs may differ, since objects and categories get their types from their values.
    """
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(f"the partitions' types differ ({error}); use astype first") from None


def cast_exactly(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a partition the types that all have in common, or raise if that changes a value."""
    columns = []
    for field in schema:
        column = table[field.name]
        try:
            if pa.types.is_decimal(column.type) and pa.types.is_floating(field.type):
                raise pa.ArrowInvalid("decimals would be rounded")
            columns.append(column.cast(field.type))
        except pa.ArrowException as error:
            raise TypeError(
                f"the partitions' types differ, and column {field.name!r} cannot go from "
                f"{column.type} to {field.type} ({error}); use astype first"
            ) from None
    return pa.table(columns, schema=schema)


def loses_nulls(type: pa.DataType) -> bool:
    """Tell whether this type's NumPy dtype cannot hold a null."""
    return bool(pa.types.is_integer(type) or pa.types.is_boolean(type))


def to_frame(table: pa.Table, with_nulls: Collection[str], first_row: int = 0) -> pd.DataFrame:
    """Convert a table to a partition whose rows are numbered from ``first_row``.

    Its dtypes follow from the schema and ``with_nulls`` alone, so all partitions agree.
    """
    columns = {name: _to_series(table[name], name in with_nulls) for name in table.column_names}
    frame = pd.DataFrame(columns, copy=False)
    frame.index = pd.RangeIndex(first_row, first_row + len(frame))
    return frame


def _to_series(column: pa.ChunkedArray, has_nulls: bool) -> pd.Series:
    type = column.type
    if pa.types.is_string_view(type) or pa.types.is_binary_view(type):
        type = pa.large_string() if pa.types.is_string_view(type) else pa.large_binary()
        column = column.cast(type)
    if has_nulls:
        integer_name = str(type).replace("uint", "UInt").replace("int", "Int")
        dtype = pd.api.types.pandas_dtype("boolean" if pa.types.is_boolean(type) else integer_name)
        return column.to_pandas(types_mapper={type: dtype}.get)
    if _has_pandas_dtype(type):
        # A copy, since a view would hold the rank's memory for as long as Dask keeps it.
        return column.to_pandas().copy()
    return pd.Series(pd.arrays.ArrowExtensionArray(column))


def _has_pandas_dtype(type: pa.DataType) -> bool:
    """Tell whether pandas holds this type exactly in a dtype other than ``ArrowDtype``."""
    return bool(
        type in (pa.string(), pa.large_string())
        or loses_nulls(type)
        or pa.types.is_floating(type)
        or pa.types.is_timestamp(type)
        or pa.types.is_duration(type)
        or pa.types.is_dictionary(type)
        or str(getattr(type, "extension_name", "")).startswith("pandas.")
    )
