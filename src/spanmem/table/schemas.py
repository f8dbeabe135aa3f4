"""The one schema of tables that are brought together."""

from collections import Counter

import pyarrow as pa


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
