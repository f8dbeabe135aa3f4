"""Maps a schema to Parquet's leaf columns, for the types that the encoding kernels can write."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.io.parquet import enums
from spanmem.io.parquet.writer.encoding import structs
from spanmem.table.layout import (
    LIST_LAYOUTS,
    ArrowLayout,
    LayoutNode,
    PhysicalLayout,
    arrow_layout_of,
    as_large,
    storage_of,
)

_PLAIN_SIZES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "BYTE_ARRAY": 0}
_UNORDERED_LOGICAL_TYPES = ("Geometry", "Geography", "Variant")


class NeedsPyarrow(Exception):
    """The kernels cannot write some file. The message says why."""


@dataclass(frozen=True)
class LeafColumn:
    """One of a file's columns of flat values, and the way to it from a column of the table."""

    name: str
    """The name of the table's column."""
    path: tuple[str, ...]
    """The names of the groups above it in the file, and its own."""
    indices: tuple[int, ...]
    """The index of the table's column, and then of each child on the way down."""
    nullable: tuple[bool, ...]
    """Whether each of those may be null."""
    max_definition: int
    max_repetition: int
    physical_type: int
    kind: int
    size: int
    """The bytes of a value in the plain encoding, or 0 for text."""
    cast_type: pa.DataType | None
    """The type that the table's column must be cast to first, if Parquet lacks its own."""

    def nodes_in(self, layout: PhysicalLayout) -> list[LayoutNode]:
        """Return a layout's nodes from the table's column down to this leaf."""
        nodes = [layout.columns[self.indices[0]]]
        for index in self.indices[1:]:
            nodes.append(nodes[-1].children[index])
        return nodes

    def too_long_error(self) -> ValueError:
        return ValueError(f"column {self.name!r} has a value too long for Parquet; split it")


@dataclass(frozen=True)
class _FieldPath:
    """A field at any depth of a schema, with the fields of `LeafColumn` that lead to it."""

    type: pa.DataType
    path: tuple[str, ...]
    indices: tuple[int, ...]
    nullable: tuple[bool, ...]
    list_count: int

    def child(
        self, field: pa.Field, index: int, *names: str, is_list: bool = False
    ) -> "_FieldPath":
        return _FieldPath(
            type=storage_of(field.type),
            path=(*self.path, *names),
            indices=(*self.indices, index),
            nullable=(*self.nullable, field.nullable),
            list_count=self.list_count + is_list,
        )


def leaf_columns(schema: pa.Schema, stored: pq.ParquetSchema) -> list[LeafColumn]:
    """Describe the leaves of a schema, which pyarrow stores as ``stored``.

    Raises `NeedsPyarrow` unless the kernels can write all of them.
    """
    if not len(schema):
        raise NeedsPyarrow("the table has no columns")
    root = _FieldPath(pa.struct(schema), path=(), indices=(), nullable=(), list_count=0)
    leaves: list[LeafColumn] = []
    for field in _flat_fields(root):
        leaf = _describe(field, stored.column(len(leaves)))
        if leaf is None:
            column = schema[field.indices[0]]
            raise NeedsPyarrow(f"column {column.name!r} is {column.type}")
        leaves.append(leaf)
    return leaves


def _flat_fields(field: _FieldPath) -> Iterator[_FieldPath]:
    """Yield the fields within one, in the file's order, that the kernels do not descend into."""
    layout = arrow_layout_of(field.type)
    if layout is ArrowLayout.STRUCT:
        for index, child in enumerate(field.type):
            yield from _flat_fields(field.child(child, index, child.name))
    elif layout in LIST_LAYOUTS:
        names = ("key_value",) if pa.types.is_map(field.type) else ("list", "element")
        yield from _flat_fields(field.child(field.type.field(0), 0, *names, is_list=True))
    else:
        yield field


def _describe(field: _FieldPath, stored: pq.ColumnSchema) -> LeafColumn | None:
    """Return None unless the kernels can write a field, just as the file's schema has it."""
    cast_type = _stand_in_for(field.type) if len(field.indices) == 1 else None
    kind = _kind_of(cast_type or field.type, stored.physical_type)
    max_definition = sum(field.nullable) + field.list_count
    expected = ".".join(field.path), max_definition, field.list_count
    if (
        kind is None
        or len(field.indices) > structs.MAX_DEPTH
        or expected != (stored.path, stored.max_definition_level, stored.max_repetition_level)
        or str(stored.logical_type).startswith(_UNORDERED_LOGICAL_TYPES)
    ):
        return None
    return LeafColumn(
        name=field.path[0],
        path=field.path,
        indices=field.indices,
        nullable=field.nullable,
        max_definition=max_definition,
        max_repetition=field.list_count,
        physical_type=enums.PHYSICAL_TYPE_NAMES.index(stored.physical_type),
        kind=kind,
        size=_PLAIN_SIZES.get(stored.physical_type, stored.length),
        cast_type=cast_type,
    )


def _stand_in_for(type: pa.DataType) -> pa.DataType | None:
    """Return the type whose values a file has for one that Parquet lacks. For others, None."""
    if pa.types.is_timestamp(type) and type.unit == "s":
        return pa.timestamp("ms", type.tz)
    stand_ins = {pa.time32("s"): pa.time32("ms"), pa.date64(): pa.date32(), pa.null(): pa.int32()}
    return stand_ins.get(type)


def _kind_of(type: pa.DataType, physical_type: str) -> int | None:
    """Return a type's kind of value, or None if Parquet stores other numbers than Arrow does."""
    kinds = pa.types
    if as_large(type):
        return structs.TEXT
    if kinds.is_fixed_size_binary(type):
        return structs.FIXED_TEXT
    if kinds.is_boolean(type):
        return structs.BOOLEAN
    if kinds.is_floating(type):
        return structs.FLOATING
    if kinds.is_unsigned_integer(type):
        return structs.UNSIGNED
    if kinds.is_decimal(type):
        return structs.SIGNED if physical_type in ("INT32", "INT64") else structs.WIDE_DECIMAL
    if kinds.is_timestamp(type) or kinds.is_time(type):
        return None if type.unit == "s" else structs.SIGNED
    is_signed = kinds.is_signed_integer(type) or kinds.is_date32(type) or kinds.is_duration(type)
    return structs.SIGNED if is_signed else None
