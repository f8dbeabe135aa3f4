"""A schema's columns by name, and the one schema of tables that are brought together."""

from collections import Counter

import pyarrow as pa

from spanmem.table.interop import pandas_index

_UNNAMED_INDEX_CURE = (
    ". It is an unnamed pandas index: name each frame's index with rename_axis, or drop it with "
    "reset_index(drop=True)"
)


def find_column(schema: pa.Schema, name: str, where: str = "the table") -> int:
    """Return the place of the one column of this name, or raise a KeyError that lists the names."""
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
    """Say how two schemas' names or types differ. Nullability and metadata do not count."""
    for a, b, has, lacks in (
        (first, second, first_name, second_name),
        (second, first, second_name, first_name),
    ):
        others = set(b.names)
        for name in a.names:
            if name not in others:
                cure = _UNNAMED_INDEX_CURE if name == pandas_index.UNNAMED else ""
                return f"column {name!r} is in {has} but not in {lacks}{cure}"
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
    """Return ``first``, with a column nullable if it is in either. Raises if they differ."""
    if first.equals(second):
        return first
    if found := difference(first, second, first_name, second_name):
        raise ValueError(f"the schemas disagree: {found}")
    fields = [a.with_nullable(a.nullable or b.nullable) for a, b in zip(first, second, strict=True)]
    return pa.schema(fields, first.metadata)


def with_distinct_names(schema: pa.Schema) -> pa.Schema:
    """Return the schema, or raise if two of its columns share a name."""
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise ValueError(f"{count} columns would be named {name!r}; rename all but one")
    return schema
