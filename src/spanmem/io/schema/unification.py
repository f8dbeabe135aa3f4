"""Unifies the columns of several Parquet or Arrow IPC files by name, and conforms their rows."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.hive import hive_columns, hive_texts
from spanmem.io.schema import column_sets
from spanmem.io.schema.casting import convert_field
from spanmem.io.schema.widening import widest_field
from spanmem.table import schemas
from spanmem.table.interop import pandas_index
from spanmem.table.interop.pandas_index import UNNAMED, PandasRangeIndex
from spanmem.table.layout import as_large, storage_of

_VALUE_BYTES = 16


@dataclass(frozen=True)
class FileColumns:
    """The columns of one file.

    ``index`` is its pandas range index, if that has as many labels as the file has rows.
    ``all_null`` names columns that are known to hold no value, so that their type need not matter.
    """

    label: str
    schema: pa.Schema
    index: PandasRangeIndex | None = None
    all_null: frozenset[str] = frozenset()

    def stores(self, name: str) -> bool:
        """Say whether the file has a column of this name."""
        return bool(self.schema.get_all_field_indices(name))


class SchemaPool:
    """Gives files that are alike one schema object, so that it is kept and unified only once."""

    def __init__(self) -> None:
        self._known: dict[bytes, pa.Schema] = {}

    def intern(self, schema: pa.Schema) -> pa.Schema:
        """Return an equal schema, without the range index that is one file's own."""
        schema = pandas_index.without_range(schema)
        return self._known.setdefault(schema.serialize().to_pybytes(), schema)


@dataclass(frozen=True)
class UnifiedFiles:
    """One table over several files.

    ``schema`` has every column, but only those that are read have been unified. ``indexes`` has
    each file's range index, where it becomes a column. ``folders`` has each file's value for each
    ``name=value`` folder. ``constants`` are those of them that no file stores.
    """

    schema: pa.Schema
    files: list[FileColumns]
    indexes: list[PandasRangeIndex | None]
    folders: dict[str, pa.Array]
    constants: dict[str, pa.Array]

    def stored_columns(self, file: int, names: Sequence[str]) -> list[str]:
        """Return those of the columns ``names`` that must be decoded from a file."""
        return list(filter(self.files[file].stores, names))

    def added_widths(self, file: int, names: Iterable[str]) -> dict[str, int]:
        """Estimate the bytes a row in each of the columns ``names`` that a file does not store."""
        added = itertools.filterfalse(self.files[file].stores, names)
        return {name: _null_bytes(self.schema.field(name).type) for name in added}

    def is_absent(self, file: int, name: str) -> bool:
        """Say whether a column is null in a file, because nothing there gives it a value."""
        index = self.indexes[file]
        is_index = index is not None and index.column == name
        return not (is_index or name in self.folders or self.files[file].stores(name))

    def conform(
        self, record: pa.RecordBatch, file: int, first_row: int, names: Sequence[str]
    ) -> pa.RecordBatch:
        """Turn consecutive rows decoded from a file into the columns ``names`` of the table.

        ``record`` may have further columns. Text may come and go in any of Arrow's layouts.
        """
        own = self.files[file]
        index = self.indexes[file]
        arrays = []
        for name in names:
            field = self.schema.field(name)
            if own.stores(name):
                array = record.column(name)
            elif index is not None and name == index.column:
                array = index.to_array(first_row, len(record))
            elif name in self.folders:
                value = convert_column(self.folders[name][file : file + 1], field, own.label)
                array = pa.repeat(value[0], len(record))
            else:
                array = pa.nulls(len(record))
            arrays.append(convert_column(array, field, own.label))
        return pa.RecordBatch.from_arrays(arrays, list(names))


def unify_files(
    listing: FileListing, files: list[FileColumns], read: Collection[str] | None, given: pa.Schema
) -> UnifiedFiles:
    """Unify the files' columns, or raise if those that are ``read`` do not go together.

    ``read`` is None for all columns. ``given`` has the types that the user chose.
    """
    indexes = indexes_to_keep(files)
    groups = _schema_groups(files, indexes)
    by_name: dict[str, list[tuple[_SchemaGroup, pa.Field]]] = {}
    for group in groups:
        for field in group.schema:
            by_name.setdefault(field.name, []).append((group, field))
    folders = hive_texts(listing.files)
    constants = hive_columns(listing.files, list(by_name))
    fields = {name: found[0][1] for name, found in by_name.items()}
    fields |= {name: pa.field(name, values.type) for name, values in constants.items()}
    if not fields:
        raise ValueError(f"{listing.label} has no columns; a table needs at least one")

    every = pa.schema(fields.values())
    wanted = list(fields) if read is None else list(read)
    for name in [*wanted, *given.names]:
        schemas.find_column(every, name, listing.name)
    _refuse_duplicate_names(groups, set(wanted))
    typed = {field.name: field for field in given}
    _check_one_table(groups, wanted, {*typed, *folders, UNNAMED})

    # The user's types come first. Any other stored column takes the widest of its files' types.
    for name in wanted:
        if name in typed:
            fields[name] = typed[name]
        elif name in by_name:
            may_be_absent = len(by_name[name]) < len(groups)
            fields[name] = _unified_field(by_name[name], may_be_absent)
        if name in typed and name in constants:
            constants[name] = convert_column(folders[name], typed[name], listing.label)
    schema = _with_metadata(list(fields.values()), groups)
    return UnifiedFiles(
        schema=schema,
        files=files,
        indexes=indexes,
        folders=folders | constants,
        constants=constants,
    )


def indexes_to_keep(files: Sequence[FileColumns]) -> list[PandasRangeIndex | None]:
    """Return each file's range index if it must become a column, and otherwise None.

    A default index becomes one only where other files have labels for the same column.
    """
    indexes = [file.index for file in files]
    unnamed = [index for index in indexes if index and index.name is None]
    if pandas_index.is_default(unnamed) and not any(file.stores(UNNAMED) for file in files):
        return [index if index and index.name is not None else None for index in indexes]
    return indexes


@dataclass
class _SchemaGroup:
    """The columns of the files that share a schema and an index. ``label`` names the first."""

    label: str
    schema: pa.Schema
    all_null: frozenset[str]


def _schema_groups(
    files: list[FileColumns], indexes: list[PandasRangeIndex | None]
) -> list[_SchemaGroup]:
    found: dict[object, _SchemaGroup] = {}
    for file, index in zip(files, indexes, strict=True):
        key = id(file.schema), index and (index.name, index.column)
        if key not in found:
            schema = index.added_to(file.schema) if index else file.schema
            found[key] = _SchemaGroup(file.label, schema, file.all_null)
        found[key].all_null &= file.all_null
    return list(found.values())


def _refuse_duplicate_names(groups: list[_SchemaGroup], wanted: set[str]) -> None:
    for group in groups:
        schemas.with_distinct_names(pa.schema(f for f in group.schema if f.name in wanted))


def _check_one_table(groups: list[_SchemaGroup], wanted: list[str], optional: set[str]) -> None:
    names_by_file: dict[frozenset[str], str] = {}
    for group in groups:
        names_by_file.setdefault(frozenset(group.schema.names), group.label)
    column_sets.check_same_case(names_by_file, wanted, optional)
    column_sets.check_some_file_has_all(names_by_file, wanted, optional)


def _unified_field(found: list[tuple[_SchemaGroup, pa.Field]], may_be_absent: bool) -> pa.Field:
    """Return the field that holds a column of every group, or raise if there is none."""
    first = found[0][1]
    if len(found) == 1 and not may_be_absent:
        return first
    unified = widest_field([field for _, field in found], may_be_absent)
    if unified is not None:
        return unified
    # Writers make up a type for a column of nulls: pandas float64, and DuckDB int32.
    found = [pair for pair in found if first.name not in pair[0].all_null] or found[:1]
    unified = widest_field([field for _, field in found], may_be_absent=True)
    if unified is not None:
        return unified
    first_group, first = found[0]
    others = [pair for pair in found if pair[1].type != first.type]
    clashing = (pair for pair in others if widest_field([first, pair[1]]) is None)
    group, other = next(clashing, others[-1])
    raise ValueError(
        f"the schemas disagree: column {first.name!r} is {first.type} in {first_group.label} but "
        f"{other.type} in {group.label}, and no type is sure to hold both. Choose one with "
        "schema=, or leave the column out with columns="
    )


def _with_metadata(fields: list[pa.Field], groups: list[_SchemaGroup]) -> pa.Schema:
    """Take the metadata of the first file that has a pandas index, or else of the first file."""
    sources = [group.schema for group in groups]
    source = next(filter(pandas_index.index_columns, sources), sources[0])
    stored = {field.name: field.type for field in source}
    everywhere = set(stored).intersection(*(schema.names for schema in sources))
    changed = [f.name for f in fields if f.name not in everywhere or f.type != stored[f.name]]
    return pandas_index.restated(pa.schema(fields, source.metadata), converted=changed)


def _null_bytes(type: pa.DataType) -> int:
    """Return the bytes that a null takes: those of a value, such as a whole embedding."""
    type = storage_of(type)
    if pa.types.is_fixed_size_list(type):
        return int(type.list_size * _null_bytes(type.value_type))
    if pa.types.is_struct(type):
        return 1 + sum(_null_bytes(field.type) for field in type)
    return int(type.byte_width) if pa.types.is_fixed_size_binary(type) else _VALUE_BYTES


def convert_column(array: pa.Array, field: pa.Field, label: str) -> pa.Array:
    """Give a column of the file ``label`` a field's type, or raise if that would lose a value."""
    target = field
    large = as_large(field.type) if array.type != field.type else None
    if large:  # Text is stored alike in all of Arrow's layouts, so it need not change its own.
        target = field.with_type(array.type if as_large(array.type) == large else large)
    try:
        return convert_field(array, target)
    except MemoryError:
        raise
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"column {field.name!r} of {label} cannot be read as {field.type} without loss "
            f"({reason}); give it another type with schema="
        ) from None
