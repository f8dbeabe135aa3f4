"""Maps a schema to the one physical layout that operators know: column buffers on levels.

A *level* is a count. Level 0 counts rows, and each list or string opens a child level that counts
its elements. A *column buffer* is a flat array with a value of 1, 2, 4, 8, 16 or 32 bytes for each
item of its level. A column buffer of offsets has one value more, starts at 0, and points into its
child level. Unlike Arrow's, booleans and null masks take a byte a value, and decimals of up to 18
digits take at most 8 bytes. Offsets are int32 whatever the type, and int64 only where a level
outgrows those. So operators that only move rows need not know about types: only interop/ does.

For example, the columns (int32, string) have five column buffers. On level 0 lie the integers' mask
and values, and the strings' mask and offsets. On level 1 lie the strings' bytes.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]
BUFFER_ALIGNMENT = 32  # a sector of device memory
MAX_NARROW_OFFSET = (1 << 31) - 1
"""The most items that a level may have if the offsets into it are int32."""
ENTRY_TYPE = pa.large_binary()
"""The type of the dictionary of a coded column of any text type."""
_MAX_DIGITS_IN_A_WORD = 18


class ArrowLayout(enum.Enum):
    """The ways in which the Arrow format lays a type out."""

    NULL = enum.auto()
    BOOLEAN = enum.auto()
    FIXED = enum.auto()
    DICTIONARY = enum.auto()
    BYTES = enum.auto()
    BYTES_VIEW = enum.auto()
    FIXED_BYTES = enum.auto()
    LIST = enum.auto()
    LIST_VIEW = enum.auto()
    FIXED_LIST = enum.auto()
    STRUCT = enum.auto()
    SPARSE_UNION = enum.auto()
    DENSE_UNION = enum.auto()
    RUN_ENDS = enum.auto()


def _is_sparse_union(type: pa.DataType) -> bool:
    return bool(pa.types.is_union(type) and type.mode == "sparse")


# The first entry with a test that passes gives a type's layout.
_LAYOUT_TESTS = (
    (ArrowLayout.NULL, (pa.types.is_null,)),
    (ArrowLayout.BOOLEAN, (pa.types.is_boolean,)),
    (ArrowLayout.FIXED, (pa.types.is_primitive, pa.types.is_decimal)),
    (ArrowLayout.BYTES, (pa.types.is_string, pa.types.is_binary)),
    (ArrowLayout.BYTES, (pa.types.is_large_string, pa.types.is_large_binary)),
    (ArrowLayout.BYTES_VIEW, (pa.types.is_string_view, pa.types.is_binary_view)),
    (ArrowLayout.FIXED_BYTES, (pa.types.is_fixed_size_binary,)),
    (ArrowLayout.DICTIONARY, (pa.types.is_dictionary,)),
    (ArrowLayout.LIST, (pa.types.is_list, pa.types.is_large_list, pa.types.is_map)),
    (ArrowLayout.LIST_VIEW, (pa.types.is_list_view, pa.types.is_large_list_view)),
    (ArrowLayout.FIXED_LIST, (pa.types.is_fixed_size_list,)),
    (ArrowLayout.STRUCT, (pa.types.is_struct,)),
    (ArrowLayout.SPARSE_UNION, (_is_sparse_union,)),
    (ArrowLayout.DENSE_UNION, (pa.types.is_union,)),
    (ArrowLayout.RUN_ENDS, (pa.types.is_run_end_encoded,)),
)
_LARGE_OFFSET_TESTS = (
    pa.types.is_large_string,
    pa.types.is_large_binary,
    pa.types.is_large_list,
    pa.types.is_large_list_view,
)
BYTE_LAYOUTS = (ArrowLayout.BYTES, ArrowLayout.BYTES_VIEW, ArrowLayout.FIXED_BYTES)
LIST_LAYOUTS = (ArrowLayout.LIST, ArrowLayout.LIST_VIEW, ArrowLayout.FIXED_LIST)
_LAYOUTS_WITHOUT_MASK = (
    ArrowLayout.NULL,
    ArrowLayout.SPARSE_UNION,
    ArrowLayout.DENSE_UNION,
    ArrowLayout.RUN_ENDS,
)
_layouts_by_type_id: dict[int, ArrowLayout] = {}


def arrow_layout_of(type: pa.DataType) -> ArrowLayout:
    """Return how Arrow lays out a type, which must not be an extension type."""
    if type.id in _layouts_by_type_id:
        return _layouts_by_type_id[type.id]
    for layout, tests in _LAYOUT_TESTS:
        if any(test(type) for test in tests):
            return _layouts_by_type_id.setdefault(type.id, layout)
    raise TypeError(f"the Arrow type {type} is newer than this spanmem; cast it to another")


def value_width(type: pa.DataType) -> int:
    """Return the bytes that a column buffer takes for a fixed-width value or a dictionary code."""
    if pa.types.is_decimal(type) and type.precision <= _MAX_DIGITS_IN_A_WORD:
        return min(int(type.byte_width), 8)
    return max(int(type.bit_width) // 8, 1)


def offset_width(items: int) -> int:
    """Return the bytes that each offset needs, to point into a level of so many items."""
    return 4 if items <= MAX_NARROW_OFFSET else 8


def as_large(type: pa.DataType) -> pa.DataType | None:
    """Return the variant of a string or binary type with 64-bit offsets; None for other types."""
    if pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type):
        return pa.large_string()
    if pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_binary_view(type):
        return pa.large_binary()
    return None


def storage_of(type: pa.DataType) -> pa.DataType:
    """Return the type that an extension type is stored as. Other types pass unchanged."""
    while isinstance(type, pa.BaseExtensionType):
        type = type.storage_type
    return type


@dataclass(frozen=True, slots=True)
class LayoutNode:
    """A LayoutNode says which column buffers hold a column, or a child of a nested column.

    ``mask`` and ``data`` are indices of column buffers, or -1 where the type has none. ``data``
    holds values, dictionary codes or offsets. ``dictionary`` is an index into
    `PhysicalLayout.dictionaries`.

    Text is stored as a list of bytes, and each child of a dense union as a list of at most one
    value. A run-end encoded column is stored decoded, as its one child. Coded text has the node of
    a dictionary type.
    """

    type: pa.DataType
    arrow_layout: ArrowLayout
    level: int
    mask: int = -1
    data: int = -1
    children: tuple["LayoutNode", ...] = ()
    dictionary: int = -1

    @property
    def offset_dtype(self) -> Any:
        """The dtype of the type's offsets in Arrow. Ours do not depend on the type."""
        is_large = any(test(self.type) for test in _LARGE_OFFSET_TESTS)
        return np.int64 if is_large else np.int32

    def without_run_ends(self) -> "LayoutNode":
        """Return the node that holds the values of a run-end encoded column, or else this one."""
        node = self
        while node.arrow_layout is ArrowLayout.RUN_ENDS:
            node = node.children[0]
        return node


class PhysicalLayout:
    """A PhysicalLayout lists the column buffers and levels that store columns of some types.

    It is immutable. Get one from `physical_layout_of`, which shares them. Its arrays have an entry
    for each column buffer.
    """

    def __init__(self, types: Sequence[pa.DataType], code_widths: tuple[int, ...] = ()) -> None:
        self.types = tuple(map(storage_of, types))
        self.code_widths = code_widths
        """For each column the bytes of a code if it is coded text, or else 0. Empty if none is.

        A schema's layout has none. See coded_text.py.
        """
        self.level_count = 1
        self.dictionaries: list[PhysicalLayout] = []
        """The one-column layout of each dictionary's values."""
        self.arrow_layouts: set[ArrowLayout] = set()
        """The Arrow layouts that occur in any column, at any depth."""
        self.can_concat = True
        """False if a type cannot hold the rows of two batches in one array."""
        self.columns: list[LayoutNode] = []

        self._column_buffers: list[tuple[int, int, int]] = []  # level, width and child level
        self._mask_of: dict[int, int] = {}
        self._column_starts = [(0, 1, 0)]  # each column's first buffer, child level and dictionary
        self._column_layouts: dict[int, PhysicalLayout] = {}
        for type, code_width in zip_longest(types, code_widths):
            if code_width:
                type = pa.dictionary(pa.type_for_alias(f"uint{8 * code_width}"), ENTRY_TYPE)
            self.columns.append(self._add_node(type, level=0))
            ends = len(self._column_buffers), self.level_count, len(self.dictionaries)
            self._column_starts.append(ends)

        table = np.array(self._column_buffers, np.int64).reshape(-1, 3)
        self.levels: Ints = table[:, 0].copy()
        """The level that each column buffer lies on."""
        self.widths: Ints = table[:, 1].copy()
        """The bytes of one value. A batch's own `RecordBatch.widths` may differ."""
        self.child_levels: Ints = table[:, 2].copy()
        """The level that offsets point into; 0 for other column buffers."""
        self.is_offsets: Ints = (self.child_levels > 0).astype(np.int64)
        masks = [self._mask_of.get(index, -1) for index in range(len(table))]
        self.masks: Ints = np.array(masks, np.int64)
        """The index of the null mask of values or codes; -1 for other column buffers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return physical_layout_of, (self.types, self.code_widths)

    def sizes(self, counts: Ints, widths: Ints) -> Ints:
        """Return the bytes of each column buffer, for one row of level counts or for many."""
        return (counts[..., self.levels] + self.is_offsets) * widths

    def pack(self, counts: Ints, widths: Ints) -> tuple[Ints, Ints]:
        """Return each column buffer's offset when they lie one after another, and their total size.

        This is the *packed* arrangement, in which rows are sent and spilled.
        """
        sizes = (self.sizes(counts, widths) + (BUFFER_ALIGNMENT - 1)) & -BUFFER_ALIGNMENT
        return sizes.cumsum(-1) - sizes, sizes.sum(-1)

    def concat_widths(self, counts: Ints, widths: Ints) -> Ints:
        """Return the widths of several inputs put end to end. Each has a row in both arguments.

        There is a mask wherever any input has one, and offsets are wide if any are or must be.
        """
        joined: Ints = widths.max(0)
        is_long = counts.sum(0) > MAX_NARROW_OFFSET
        if is_long.any():
            joined[is_long[self.child_levels] & (self.is_offsets > 0)] = 8
        return joined

    def of_column(self, column: int) -> "PhysicalLayout":
        """Return the layout of one column by itself."""
        if column not in self._column_layouts:
            own = slice(column, column + 1)
            layout = physical_layout_of(self.types[own], self.code_widths[own])
            self._column_layouts[column] = layout
        return self._column_layouts[column]

    def with_codes(self, code_widths: tuple[int, ...]) -> "PhysicalLayout":
        """Return the layout of the same types with these `code_widths`."""
        return self if code_widths == self.code_widths else _recoded_layout(self, code_widths)

    def extent_of(self, columns: range) -> tuple[slice, slice, slice]:
        """Return the column buffers, child levels and dictionaries of neighbouring columns."""
        first_buffer, first_level, first_dictionary = self._column_starts[columns.start]
        end_buffer, end_level, end_dictionary = self._column_starts[columns.stop]
        return (
            slice(first_buffer, end_buffer),
            slice(first_level, end_level),
            slice(first_dictionary, end_dictionary),
        )

    def _add_buffer(self, level: int, width: int, child_level: int = 0) -> int:
        self._column_buffers.append((level, width, child_level))
        return len(self._column_buffers) - 1

    def _add_offsets(self, level: int) -> tuple[int, int]:
        """Add a column buffer of offsets. Return its index and its new child level."""
        child_level = self.level_count
        self.level_count += 1
        return self._add_buffer(level, 4, child_level), child_level

    def _add_node(self, type: pa.DataType, level: int) -> LayoutNode:
        type = storage_of(type)
        arrow_layout = arrow_layout_of(type)
        self.arrow_layouts.add(arrow_layout)
        mask = -1 if arrow_layout in _LAYOUTS_WITHOUT_MASK else self._add_buffer(level, 1)
        data = dictionary = -1
        children = []
        if arrow_layout in (ArrowLayout.BOOLEAN, ArrowLayout.FIXED, ArrowLayout.DICTIONARY):
            data = self._add_buffer(level, value_width(type))
            self._mask_of[data] = mask
            if arrow_layout is ArrowLayout.DICTIONARY:
                dictionary = len(self.dictionaries)
                self.dictionaries.append(physical_layout_of([type.value_type]))
        elif arrow_layout in BYTE_LAYOUTS:
            data, child_level = self._add_offsets(level)
            text = self._add_buffer(child_level, 1)
            children = [LayoutNode(pa.uint8(), ArrowLayout.FIXED, child_level, data=text)]
        elif arrow_layout in LIST_LAYOUTS:
            data, child_level = self._add_offsets(level)
            children = [self._add_node(type.field(0).type, child_level)]
        elif arrow_layout is ArrowLayout.RUN_ENDS:
            self.can_concat &= type.run_end_type != pa.int16()
            children = [self._add_node(type.value_type, level)]
        elif arrow_layout is ArrowLayout.DENSE_UNION:
            data = self._add_buffer(level, 1)
            for field in type:
                offsets, child_level = self._add_offsets(level)
                values = self._add_node(field.type, child_level)
                child = LayoutNode(type, ArrowLayout.LIST, level, data=offsets, children=(values,))
                children.append(child)
        elif arrow_layout in (ArrowLayout.STRUCT, ArrowLayout.SPARSE_UNION):
            if arrow_layout is ArrowLayout.SPARSE_UNION:
                data = self._add_buffer(level, 1)
            children = [self._add_node(field.type, level) for field in type]
        return LayoutNode(
            type=type,
            arrow_layout=arrow_layout,
            level=level,
            mask=mask,
            data=data,
            children=tuple(children),
            dictionary=dictionary,
        )


_cached_layout = lru_cache(1024)(PhysicalLayout)


def physical_layout_of(
    types: Iterable[pa.DataType], code_widths: tuple[int, ...] = ()
) -> PhysicalLayout:
    """Return the layout of some column types, shared with others who ask for the same."""
    listed = tuple(types)
    # An extension type may not be hashable. Testing the few classes is faster for wide tables.
    classes = set(map(type, listed))
    if any(issubclass(cls, pa.BaseExtensionType) for cls in classes):
        listed = tuple(map(storage_of, listed))
    return _cached_layout(listed, code_widths if any(code_widths) else ())


@lru_cache(1024)
def _recoded_layout(layout: PhysicalLayout, code_widths: tuple[int, ...]) -> PhysicalLayout:
    return physical_layout_of(layout.types, code_widths)


@lru_cache(1024)
def joined_layout(layouts: tuple[PhysicalLayout, ...]) -> PhysicalLayout:
    """Return the layout of several layouts' columns side by side.

    It is cached by layout, because types take far longer to look up.
    """
    types: list[pa.DataType] = []
    code_widths: list[int] = []
    for layout in layouts:
        types += layout.types
        code_widths += layout.code_widths or [0] * len(layout.types)
    return physical_layout_of(types, tuple(code_widths))


@lru_cache(1024)
def selected_layout(
    layout: PhysicalLayout, columns: tuple[int, ...]
) -> tuple[PhysicalLayout, tuple[range, ...]]:
    """Return the layout of some columns, and those columns as runs of neighbours."""
    runs: list[range] = []
    for column in columns:
        if runs and runs[-1].stop == column:
            runs[-1] = range(runs[-1].start, column + 1)
        else:
            runs.append(range(column, column + 1))
    return joined_layout(tuple(map(layout.of_column, columns))), tuple(runs)
