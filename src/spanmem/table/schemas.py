"""A schema's columns by name, and the one schema of tables that are brought together."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection
from typing import Any

import pyarrow as pa


def find_column(schema: pa.Schema, name: str, where: str = "the table") -> int:
    if not isinstance(name, str):
        raise TypeError(f"a column is named by a string, not by {name!r}")
    found: list[int] = schema.get_all_field_indices(name)
    if not found:
        raise KeyError(f"no column {name!r} in {where}; it has {', '.join(schema.names)}")
    if len(found) > 1:
        raise KeyError(f"{len(found)} columns in {where} are named {name!r}; rename all but one")
    return found[0]


def difference(
    first: pa.Schema, second: pa.Schema, first_name: str, second_name: str
) -> str | None:
    """How two schemas' names or types differ, in words. Nullability and metadata do not count."""
    for a, b, has, lacks in (
        (first, second, first_name, second_name),
        (second, first, second_name, first_name),
    ):
        for name in a.names:
            if name not in b.names:
                return f"column {name!r} is in {has} but not in {lacks}"
    if first.names != second.names:
        return (
            f"the columns are {', '.join(first.names)} in {first_name} "
            f"but {', '.join(second.names)} in {second_name}"
        )
    for a, b in zip(first, second, strict=True):
        if a.type != b.type:
            return f"column {a.name!r} is {a.type} in {first_name} but {b.type} in {second_name}"
    return None


def merge(first: pa.Schema, second: pa.Schema, first_name: str, second_name: str) -> pa.Schema:
    """``first``, with a column nullable if it is in either. Raises if they differ."""
    if first.equals(second):
        return first
    if found := difference(first, second, first_name, second_name):
        raise ValueError(f"the schemas disagree: {found}")
    fields = [a.with_nullable(a.nullable or b.nullable) for a, b in zip(first, second, strict=True)]
    return pa.schema(fields, first.metadata)


def with_distinct_names(schema: pa.Schema) -> pa.Schema:
    """Raises if two columns share a name."""
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise ValueError(f"{count} columns would be named {name!r}; rename all but one")
    return schema


def without_dtypes(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    """pandas would cast columns that have changed to the dtypes that its metadata remembers."""
    if not names or not (stated := _pandas_metadata(schema)):
        return schema
    columns = [c for c in stated["columns"] if c.get("field_name", c["name"]) not in names]
    indexes = [i for i in stated["index_columns"] if isinstance(i, dict) or i not in names]
    return _restated(schema, stated | {"columns": columns, "index_columns": indexes})


def without_row_labels(schema: pa.Schema) -> pa.Schema:
    """pandas keeps a range index as metadata, which would label the wrong rows once they move."""
    if not (stated := _pandas_metadata(schema)):
        return schema
    indexes = [index for index in stated["index_columns"] if not isinstance(index, dict)]
    return _restated(schema, stated | {"index_columns": indexes})


def _pandas_metadata(schema: pa.Schema) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        stated = schema.pandas_metadata
        if isinstance(stated, dict) and {"columns", "index_columns"} <= stated.keys():
            return stated
    return None


def _restated(schema: pa.Schema, stated: dict[str, Any]) -> pa.Schema:
    if stated == schema.pandas_metadata:
        return schema
    return schema.with_metadata({**schema.metadata, b"pandas": json.dumps(stated).encode()})
