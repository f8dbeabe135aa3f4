"""Finds a schema's columns by name, and compares and merges the schemas of tables."""

from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from spanmem.table.interop import pandas_index
from spanmem.table.layout import PhysicalLayout
from spanmem.table.types import is_flat

_UNNAMED_INDEX_REMEDY = (
    ". It is an unnamed pandas index: name each frame's index with rename_axis, or drop it with "
    "reset_index(drop=True)"
)


def find_column(schema: pa.Schema, name: str, where: str = "the table") -> int:
    """Return the position of the one column of this name, or raise a helpful KeyError."""
    if not isinstance(name, str):
        raise TypeError(f"a column is named by a string, not by {name!r}")
    found: list[int] = schema.get_all_field_indices(name)
    if not found:
        raise KeyError(f"no column {name!r} in {where}; it has {', '.join(schema.names)}")
    if len(found) > 1:
        raise KeyError(f"{len(found)} columns in {where} are named {name!r}; rename all but one")
    return found[0]


def find_keys(
    schema: pa.Schema, layout: PhysicalLayout, on: str | Sequence[str], where: str = "the table"
) -> tuple[int, ...]:
    """Return the positions of the key columns that ``on`` names. Raises if one cannot be a key."""
    if not isinstance(on, Iterable):
        raise TypeError(f"a key is a column's name or a list of them, not {on!r}")
    names = [on] if isinstance(on, str) else list(on)
    if not names:
        raise ValueError("there is no key; name at least one column")
    positions = tuple(find_column(schema, name, where) for name in names)
    for name, position in zip(names, positions, strict=True):
        if not is_flat(layout.types[position]):
            raise TypeError(
                f"column {name!r} cannot be a key because its type, {schema[position].type}, is "
                "nested; use columns of flat types"
            )
    return positions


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
                remedy = _UNNAMED_INDEX_REMEDY if name == pandas_index.UNNAMED else ""
                return f"column {name!r} is in {has} but not in {lacks}{remedy}"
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
