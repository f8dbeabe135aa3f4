"""Gives CSV and JSON Lines the columns that their ``name=value`` folders spell."""

import pyarrow as pa

from spanmem.io.filesystems.paths import InputFile
from spanmem.io.listing.hive import hive_columns
from spanmem.io.schema.column_sets import ColumnSets
from spanmem.io.text.conversion import (
    TextConversion,
    convert,
    describe_invalid,
    first_invalid,
    with_type,
)


def folder_columns(
    files: list[InputFile], column_sets: ColumnSets, given: pa.Schema
) -> dict[str, pa.Array]:
    """Return the `hive_columns` that the files do not hold, each with a value for each file.

    A column has its type in ``given``, if that names it. Raises if only some files hold a column.
    """
    columns = hive_columns(files, [])
    for name in list(columns):
        lacking = [label for names, label in column_sets.items() if name not in names]
        if lacking and len(lacking) < len(column_sets):
            raise ValueError(
                f"{name!r} is in the names of folders, and a column of some files but not of "
                f"{lacking[0]}; read the files that have it apart from the others"
            )
        if column_sets and not lacking:
            del columns[name]
    for name in columns.keys() & set(given.names):
        columns[name] = _with_given_type(columns[name], given.field(name), files)
    return columns


def _with_given_type(values: pa.Array, field: pa.Field, files: list[InputFile]) -> pa.Array:
    texts = values.cast(pa.string())
    conversion = TextConversion(field.type)
    try:
        converted = convert(texts, conversion)
    except ValueError:
        index = first_invalid(texts, conversion)
        message = describe_invalid(texts[index].as_py(), field.name, conversion)
        raise ValueError(f"in the folders of {files[index].label}, {message}") from None
    return with_type(converted, field)
