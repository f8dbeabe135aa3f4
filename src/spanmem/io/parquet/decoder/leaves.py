"""Maps a column to the leaves that Parquet stores it in, and each leaf to our column buffers.

The kernels take flat values under any structs and at most one list.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from spanmem.io.parquet import enums
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.io.parquet.metadata.footer import ParquetFooter
from spanmem.table import types
from spanmem.table.layout import (
    LIST_LAYOUTS,
    ArrowLayout,
    Ints,
    LayoutNode,
    PhysicalLayout,
    as_large,
    joined_layout,
    physical_layout_of,
    storage_of,
)

NO_BUFFER = -1
CODE_BYTES = 4
"""The size of an entry in the table that maps a column chunk's codes to those of its batch."""

_VALUE_BYTES = {enums.INT32: 4, enums.INT64: 8, enums.INT96: 12, enums.FLOAT: 4, enums.DOUBLE: 8}
_TIME_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


class Unsupported(Exception):
    """The kernels cannot decode a column. The message says why, for a profile."""


class _MaskPath(NamedTuple):
    """A null mask that a leaf's levels give: its own, or that of a list or struct above it."""

    buffer: int
    definition: int
    is_in_list: int


@dataclass(frozen=True)
class LeafPath:
    """How a leaf is stored, and where it goes among the buffers and levels of its column alone.

    The first fields are those of `structs.Leaf`. Of several leaves under one list or struct, only
    the first has its offsets and its mask.
    """

    physical_type: int = 0
    value_bytes: int = 0
    max_definition: int = 0
    max_repetition: int = 0
    slot_definition: int = 0
    list_size: int = 0
    conversion: int = structs.LITTLE_ENDIAN
    nanoseconds_per_unit: int = 1
    decimal_limit: int = 0
    width: int = 0
    values_buffer: int = NO_BUFFER
    offsets_buffer: int = NO_BUFFER
    list_buffer: int = NO_BUFFER
    masks: tuple[_MaskPath, ...] = ()


@dataclass(frozen=True, eq=False)
class PagedColumn:
    """A column that the kernels can decode. ``file_leaves`` has the numbers of its ``paths``.

    A column of ``categories``, which is an Arrow dictionary type, is laid out as plain text until
    `as_codes` replaces it.
    """

    name: str
    layout: PhysicalLayout
    file_leaves: range
    paths: tuple[LeafPath, ...]
    categories: pa.DataType | None = None


_columns_in_use = WeakValueDictionary[Hashable, PagedColumn]()


@lru_cache(1024)
def as_codes(column: PagedColumn, code_type: pa.DataType) -> PagedColumn:
    """Return a text column as integers, which its dictionary's codes are mapped to."""
    layout = physical_layout_of([code_type])
    path = replace(
        column.paths[0],
        value_bytes=CODE_BYTES,
        conversion=structs.LITTLE_ENDIAN,
        width=code_type.byte_width,
        values_buffer=layout.columns[0].data,
        offsets_buffer=NO_BUFFER,
    )
    return replace(column, layout=layout, paths=(path,))


def paged_column(footer: ParquetFooter, index: int) -> PagedColumn:
    """Describe a column of a file's schema, or raise `Unsupported`.

    Files that store a column alike get the same object.
    """
    return footer.derived(("paged column", index), partial(_paged_column, footer, index))


def _paged_column(footer: ParquetFooter, index: int) -> PagedColumn:
    field = footer.schema.field(index)
    categories = None
    if pa.types.is_dictionary(field.type) and as_large(field.type.value_type):
        categories = field.type
        field = field.with_type(field.type.value_type)
    layout = physical_layout_of([field.type])
    file_leaves = footer.leaves_of[index]
    leaves = (footer.leaves[number] for number in file_leaves)
    paths = tuple(_paths(field, layout.columns[0], layout, LeafPath(), leaves))
    described = field.name, layout, file_leaves, paths, categories
    return _columns_in_use.setdefault(described, PagedColumn(*described))


def _paths(
    field: pa.Field,
    node: LayoutNode,
    layout: PhysicalLayout,
    above: LeafPath,
    leaves: Iterator[Any],
) -> Iterator[LeafPath]:
    """Yield the path of each leaf under a field. ``above`` is the path down to the field."""
    path = above
    if field.nullable and node.mask >= 0:
        definition = above.max_definition + 1
        mask = _MaskPath(node.mask, definition, is_in_list=above.max_repetition)
        path = replace(above, max_definition=definition, masks=(*above.masks, mask))
    type = storage_of(field.type)
    if node.arrow_layout in LIST_LAYOUTS:
        if path.max_repetition:
            raise Unsupported("lists within lists")
        list_size = type.list_size if node.arrow_layout is ArrowLayout.FIXED_LIST else 0
        path = replace(
            path,
            max_definition=path.max_definition + 1,
            max_repetition=1,
            slot_definition=path.max_definition + 1,
            list_size=list_size,
            list_buffer=node.data,
        )
    elif node.arrow_layout is not ArrowLayout.STRUCT:
        yield _with_values(path, node, layout, next(leaves))
        return
    for position, child in enumerate(node.children):
        yield from _paths(type.field(position), child, layout, path, leaves)
        path = replace(path, list_buffer=NO_BUFFER, masks=())


def _with_values(path: LeafPath, node: LayoutNode, layout: PhysicalLayout, leaf: Any) -> LeafPath:
    """Complete the path to a flat type, given pyarrow's description of its leaf."""
    physical_type = enums.PHYSICAL_TYPE_NAMES.index(leaf.physical_type)
    value_bytes = _VALUE_BYTES.get(physical_type, 0)
    if physical_type == enums.FIXED_LEN_BYTE_ARRAY:
        value_bytes = leaf.length
    conversion = _conversion(node, physical_type, value_bytes, leaf)
    levels = leaf.max_definition_level, leaf.max_repetition_level
    if levels != (path.max_definition, path.max_repetition) or levels[0] > structs.MAX_DEFINITION:
        raise Unsupported("unusual nesting")
    path = replace(
        path, physical_type=physical_type, value_bytes=value_bytes, conversion=conversion
    )
    if conversion in (structs.TEXT, structs.FIXED_BYTES):
        text_buffer = node.children[0].data
        return replace(path, width=value_bytes, values_buffer=text_buffer, offsets_buffer=node.data)
    if conversion == structs.JULIAN_TIME:
        path = replace(path, nanoseconds_per_unit=types.nanoseconds_per_unit(node.type))
    width = int(layout.widths[node.data])
    if pa.types.is_decimal(node.type) and width <= 8:
        path = replace(path, decimal_limit=10**node.type.precision)
    return replace(path, width=width, values_buffer=node.data)


def _conversion(node: LayoutNode, physical_type: int, value_bytes: int, leaf: Any) -> int:
    """Return how a leaf's stored values become those of a flat type, or raise `Unsupported`."""
    type = node.type
    is_fixed_bytes = physical_type == enums.FIXED_LEN_BYTE_ARRAY
    is_bytes = physical_type == enums.BYTE_ARRAY
    if as_large(type) and is_bytes:
        return structs.TEXT
    if node.arrow_layout is ArrowLayout.FIXED_BYTES and type.byte_width == value_bytes > 0:
        return structs.FIXED_BYTES
    if node.arrow_layout is ArrowLayout.BOOLEAN and physical_type == enums.BOOLEAN:
        return structs.LITTLE_ENDIAN
    if pa.types.is_decimal(type):
        return structs.BIG_ENDIAN if is_bytes or is_fixed_bytes else structs.LITTLE_ENDIAN
    if pa.types.is_timestamp(type) and physical_type == enums.INT96:
        return structs.JULIAN_TIME
    if node.arrow_layout is ArrowLayout.FIXED and type.byte_width <= value_bytes <= 8:
        has_unit = pa.types.is_timestamp(type) or pa.types.is_time(type)
        if not has_unit or f"timeUnit={_TIME_UNITS.get(type.unit)}" in str(leaf.logical_type):
            return structs.LITTLE_ENDIAN
    raise Unsupported(f"the type {type}")


def _max_category_code(column: PagedColumn) -> int:
    if not column.categories:
        return 0
    _, highest = types.range_of(column.categories.index_type)
    return min(highest, 1 << 31)


class LeafTable:
    """The leaves of the columns of a batch, as arrays with an entry a leaf.

    ``records`` is a table of `structs.Leaf` that lacks only the batch's addresses and sizes.
    The buffers are numbered as in ``layout``. The arrays of masks have an entry a mask.
    It is immutable. Get one from `leaf_table_of`, which shares them between batches.
    """

    def __init__(self, columns: Sequence[PagedColumn]) -> None:
        self.columns = list(columns)
        self.layout = joined_layout(tuple(column.layout for column in columns))
        paths = [path for column in columns for path in column.paths]
        self.file_leaves = np.array([leaf for column in columns for leaf in column.file_leaves])
        leaf_counts = [len(column.paths) for column in columns]
        self.column_of = np.arange(len(columns)).repeat(leaf_counts)
        is_flat_text = [as_large(column.layout.types[0]) is not None for column in columns]
        self.is_flat_text = np.repeat(is_flat_text, leaf_counts)
        self.max_category_codes = np.repeat(list(map(_max_category_code, columns)), leaf_counts)
        """The highest code that a column of categories can hold; 0 for other columns."""
        self.records = np.zeros(len(paths), structs.LEAF)
        for name in structs.Leaf._fields:
            if hasattr(paths[0], name) and name != "masks":
                self.records[name] = [getattr(path, name) for path in paths]

        buffer_counts = np.array([len(column.layout.widths) for column in columns])
        first_buffers = (buffer_counts.cumsum() - buffer_counts)[self.column_of]
        own = np.array([(p.values_buffer, p.offsets_buffer, p.list_buffer) for p in paths]).T
        buffers = np.where(own == NO_BUFFER, NO_BUFFER, own + first_buffers)
        self.values_buffers, self.offsets_buffers, self.list_buffers = buffers

        masks = [(leaf, *mask) for leaf, path in enumerate(paths) for mask in path.masks]
        table = np.array(masks, np.int64).reshape(-1, 4).T
        self.mask_leaves, own_buffers, self.mask_definitions, self.mask_is_in_list = table
        self.mask_buffers = own_buffers + first_buffers[self.mask_leaves]

    def __len__(self) -> int:
        return len(self.records)

    def decoded_bytes(self, leaf_of: Ints, values: Ints, plain_bytes: Ints) -> Ints:
        """Estimate the decoded size of chunks or pages. Text from a dictionary may be far more."""
        records = self.records
        is_text = records["conversion"] == structs.TEXT
        has_offsets = self.offsets_buffers != NO_BUFFER
        slot_bytes = records["width"] + 4 * has_offsets + (records["max_definition"] > 0)
        sizes: Ints = values * slot_bytes[leaf_of] + plain_bytes * is_text[leaf_of]
        return sizes

    def column_name(self, leaf: int) -> str:
        return self.columns[int(self.column_of[leaf])].name


@lru_cache(16)
def leaf_table_of(columns: tuple[PagedColumn, ...]) -> LeafTable:
    """Return the leaves of some columns, which are told apart by their identity."""
    return LeafTable(columns)
