"""Partitions as Arrow tables, and tables as partitions."""

from collections.abc import Collection, Hashable

import pandas as pd
import pyarrow as pa

_is = pa.types
# pandas registers its Arrow types on first use. Before that, a table that arrives loses them.
pa.array(pd.Series([], dtype="period[D]"))


def column_names(meta: pd.DataFrame) -> list[str]:
    """Named index levels come first, unless a column has that name."""
    names = [str(name) for name in (*_kept_levels(meta), *meta.columns)]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"several columns are named {twice[0]!r}; rename all but one")
    if not names:
        raise ValueError("the dataframe has no columns; give it at least one")
    return names


def to_table(frame: pd.DataFrame) -> pa.Table:
    levels = [(name, frame.index.get_level_values(name)) for name in _kept_levels(frame)]
    columns = {}
    for name, values in (*levels, *frame.items()):
        try:
            columns[str(name)] = pa.array(values, from_pandas=True)
        except (TypeError, pa.ArrowException) as error:
            raise TypeError(
                f"column {name!r}, of type {values.dtype}, has no Arrow type ({error}); "
                "convert it or drop it"
            ) from None
    return pa.table(columns)


def common_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """Objects and categories get their types from their values, which differ by partition."""
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(f"the partitions' types differ ({error}); use astype first") from None


def loses_nulls(type: pa.DataType) -> bool:
    """Whether its NumPy dtype cannot hold one."""
    return bool(_is.is_integer(type) or _is.is_boolean(type))


def to_frame(table: pa.Table, with_nulls: Collection[str]) -> pd.DataFrame:
    """Its dtypes follow from the schema and ``with_nulls`` alone, so all partitions agree."""
    return pd.DataFrame(
        {name: _to_series(table[name], name in with_nulls) for name in table.column_names},
        copy=False,
    )


def _to_series(column: pa.ChunkedArray, has_nulls: bool) -> pd.Series:
    type = column.type
    if _is.is_string_view(type) or _is.is_binary_view(type):
        type = pa.large_string() if _is.is_string_view(type) else pa.large_binary()
        column = column.cast(type)
    if has_nulls:
        nullable = str(type).replace("uint", "UInt").replace("int", "Int")
        dtype = pd.api.types.pandas_dtype("boolean" if _is.is_boolean(type) else nullable)
        return column.to_pandas(types_mapper={type: dtype}.get)
    native = (loses_nulls, _is.is_floating, _is.is_timestamp, _is.is_duration, _is.is_dictionary)
    text = type in (pa.string(), pa.large_string())
    if text or any(test(type) for test in native) or _is_pandas(type):
        # A copy, since a view would hold the rank's memory for as long as Dask keeps it.
        return column.to_pandas().copy()
    return pd.Series(pd.arrays.ArrowExtensionArray(column))


def _is_pandas(type: pa.DataType) -> bool:
    return str(getattr(type, "extension_name", "")).startswith("pandas.")


def _kept_levels(frame: pd.DataFrame) -> list[Hashable]:
    return [name for name in frame.index.names if name is not None and name not in frame.columns]
