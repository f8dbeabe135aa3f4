"""Gives CSV and JSON Lines the columns that their ``name=value`` folders spell."""

import pyarrow as pa

from spanmem.io.filesystems.paths import InputFile
from spanmem.io.listing.hive import hive_columns
from spanmem.io.schema.column_sets import ColumnSets
from spanmem.io.text.conversion import (
    TextConversion,
    convert,
    describe_misfit,
    first_misfit,
    with_type,
)


def folder_columns(
    files: list[InputFile], sets: ColumnSets, given: pa.Schema
) -> dict[str, pa.Array]:
    """Return the `hive_columns` that the files do not hold, each in its type in ``given``."""
    constants = hive_columns(files, [])
    for name in list(constants):
        lacking = [label for names, label in sets.items() if name not in names]
        if lacking and len(lacking) < len(sets):
            raise ValueError(
                f"{name!r} is in the names of folders, and a column of some files but not of "
                f"{lacking[0]}; read the files that have it apart from the others"
            )
        if sets and not lacking:
            del constants[name]
    for name in constants.keys() & set(given.names):
        texts = constants[name].cast(pa.string())
        conversion = TextConversion(given.field(name).type)
        try:
            values = convert(texts, conversion)
        except ValueError:
            index = first_misfit(texts, conversion)
            words = describe_misfit(texts[index].as_py(), name, conversion)
            raise ValueError(f"in the folders of {files[index].label}, {words}") from None
        constants[name] = with_type(values, given.field(name))
    return constants
