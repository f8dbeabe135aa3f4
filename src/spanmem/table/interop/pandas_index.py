"""Keeps a pandas index with its rows, and pandas' schema metadata true.

pandas stores an evenly spaced integer index as three numbers in the schema's metadata, and not as
a column. Those label rows by position, so they are wrong once rows are moved, dropped or split.
Such a range therefore becomes a column where rows come in. The exception is the default index,
the unnamed 0, 1, 2 and so on, which says nothing about its rows.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

_Rows = TypeVar("_Rows", pa.Table, pa.RecordBatch)
UNNAMED = "__index_level_0__"
_TEXT_LABELS = ("unicode", "string")


@dataclass(frozen=True)
class PandasRangeIndex:
    """An index that is stored as a range. ``column`` is the name that it takes as a column."""

    name: str | None
    column: str
    labels: range

    def to_array(self, first_row: int, rows: int) -> pa.Array:
        """Return the labels of ``rows`` consecutive rows."""
        own = self.labels[first_row : first_row + rows]
        return pa.array(own.start + own.step * np.arange(rows, dtype=np.int64))

    def added_to(self, schema: pa.Schema) -> pa.Schema:
        """Return the schema that pandas would have given, had it stored this index as a column."""
        field = pa.field(self.column, pa.int64())
        stated = _metadata_of(schema) or {"columns": []}
        columns = [*stated["columns"], _entry_for(field, self.name)]
        stated = stated | {"columns": columns, "index_columns": [self.column]}
        return _with_metadata(schema.append(field), stated)


def stated_range(schema: pa.Schema) -> PandasRangeIndex | None:
    """Return the range index that a schema's metadata states, if any.

    The metadata outlives a slice or a filter. So the range is true only if it has as many labels
    as there are rows, which the caller must check.
    """
    stated = _metadata_of(schema)
    match stated and stated["index_columns"]:
        case [{"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)} as own]:
            if step == 0 or max(abs(start), abs(stop)) > 1 << 63:
                return None
            name = None if own.get("name") is None else str(own["name"])
            column = UNNAMED if name is None or name in schema.names else name
            if column not in schema.names:
                return PandasRangeIndex(name, column, range(start, stop, step))
    return None


def is_default(indexes: Sequence[PandasRangeIndex | None]) -> bool:
    """Say whether the range indexes of a table's consecutive parts merely number its rows.

    They do if none has a name, and each counts up from 0 or from where the one before it ended.
    """
    following = 0
    for index in filter(None, indexes):
        rows = len(index.labels)
        if index.name is not None:
            return False
        if index.labels == range(following, following + rows):
            following += rows
        elif index.labels == range(rows):
            following = rows
        else:
            return False
    return True


def with_index_column(table: _Rows, even_default: bool = False) -> _Rows:
    """Return a table whose range index is a last column, which pandas reads as the index again.

    The default index adds no column unless ``even_default``. Where a table comes in parts, ask
    `is_default` about all of them and pass the opposite, so that all parts get the same columns.
    """
    index = stated_range(table.schema)
    if index is None or len(index.labels) != len(table):
        return table.replace_schema_metadata(without_range(table.schema).metadata)
    if is_default([index]) and not even_default:
        return table
    columns = [*table.columns, index.to_array(0, len(table))]
    return type(table).from_arrays(columns, schema=index.added_to(table.schema))


def index_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns that pandas reads as the index."""
    stated = _metadata_of(schema)
    return [name for name in stated["index_columns"] if isinstance(name, str)] if stated else []


def without_range(schema: pa.Schema) -> pa.Schema:
    """Return the schema with no range index in its metadata."""
    stated = _metadata_of(schema)
    if stated is None:
        return schema
    return _with_metadata(schema, stated | {"index_columns": index_columns(schema)})


def restated(
    schema: pa.Schema, replaced: Collection[str] = (), converted: Collection[str] = ()
) -> pa.Schema:
    """Return the schema with pandas' metadata cut down to what is still true of its columns.

    pandas casts each column to the dtype that the metadata remembers, and each column's name to
    the type that the names once had, and fails if it cannot. ``replaced`` columns hold other values
    than they did. ``converted`` ones hold the same values in another type, so an index stays one.
    """
    stated = _metadata_of(schema)
    if stated is None:
        return schema
    kept = set(schema.names) - set(replaced)
    converted = set(converted)
    entries = {}
    for entry in stated["columns"]:
        name = entry.get("field_name", entry["name"])
        if name in kept:
            entries[name] = _converted(entry, schema.field(name)) if name in converted else entry
    indexes = [
        index for index in stated["index_columns"] if isinstance(index, dict) or index in entries
    ]
    stated = stated | {"columns": list(entries.values()), "index_columns": indexes}
    levels = stated.get("column_indexes") or []
    names_are_text = len(levels) == 1 and levels[0].get("pandas_type") in _TEXT_LABELS
    if len(entries) < len(schema) and not names_are_text:
        stated["column_indexes"] = []
    return _with_metadata(schema, stated)


def _converted(entry: dict[str, Any], field: pa.Field) -> dict[str, Any]:
    """Describe a column anew. A nullable integer stays one, or pandas would round it to floats."""
    new = _entry_for(field, entry["name"])
    was_nullable = str(entry.get("numpy_type")).startswith(("Int", "UInt"))
    if was_nullable and pa.types.is_integer(field.type):
        prefix = "Int" if pa.types.is_signed_integer(field.type) else "UInt"
        new["numpy_type"] = f"{prefix}{field.type.bit_width}"
    return new


def _entry_for(field: pa.Field, name: str | None) -> dict[str, Any]:
    """Describe a column so that pandas gives it the dtype that it would with no metadata."""
    is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
    dtype = np.dtype(field.type.to_pandas_dtype()).name if is_number else "object"
    return {
        "name": name,
        "field_name": field.name,
        "pandas_type": dtype,
        "numpy_type": dtype,
        "metadata": None,
    }


def _metadata_of(schema: pa.Schema) -> dict[str, Any] | None:
    """Return pandas' metadata, or None if there is none or it is not of the documented form."""
    try:
        stated: dict[str, Any] = schema.pandas_metadata
        is_sound = (
            all(isinstance(e.get("field_name", e["name"]), str | None) for e in stated["columns"])
            and all(isinstance(index, str | dict) for index in stated["index_columns"])
            and all(isinstance(level, dict) for level in stated.get("column_indexes") or [])
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return stated if is_sound else None


def _with_metadata(schema: pa.Schema, stated: dict[str, Any]) -> pa.Schema:
    if stated == _metadata_of(schema):
        return schema
    others = schema.metadata or {}
    return schema.with_metadata({**others, b"pandas": json.dumps(stated).encode()})
