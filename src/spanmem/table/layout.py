"""Lowers a schema to the one physical layout that operators know: strips on levels.

A *level* is a count. Level 0 counts rows, and each list or string opens a level that counts its
elements. A *strip* is an array with a value of 1, 2, 4, 8, 16 or 32 bytes for each item of its
level. A strip of offsets has one more, starts at 0, and points into the level that it opens.
Booleans and null masks take a byte a value. Only the borders, `lower` and `restore`, know types.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]
BUFFER_ALIGNMENT = 32  # a sector of device memory


class ArrowLayout(enum.Enum):
    """How Arrow lays a type out."""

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


_is = pa.types
_LAYOUTS = (
    (ArrowLayout.NULL, (_is.is_null,)),
    (ArrowLayout.BOOLEAN, (_is.is_boolean,)),
    (ArrowLayout.FIXED, (_is.is_primitive, _is.is_decimal)),
    (ArrowLayout.BYTES, (_is.is_string, _is.is_binary, _is.is_large_string, _is.is_large_binary)),
    (ArrowLayout.BYTES_VIEW, (_is.is_string_view, _is.is_binary_view)),
    (ArrowLayout.FIXED_BYTES, (_is.is_fixed_size_binary,)),
    (ArrowLayout.DICTIONARY, (_is.is_dictionary,)),
    (ArrowLayout.LIST, (_is.is_list, _is.is_large_list, _is.is_map)),
    (ArrowLayout.LIST_VIEW, (_is.is_list_view, _is.is_large_list_view)),
    (ArrowLayout.FIXED_LIST, (_is.is_fixed_size_list,)),
    (ArrowLayout.STRUCT, (_is.is_struct,)),
    (ArrowLayout.SPARSE_UNION, (lambda t: _is.is_union(t) and t.mode == "sparse",)),
    (ArrowLayout.DENSE_UNION, (_is.is_union,)),
    (ArrowLayout.RUN_ENDS, (_is.is_run_end_encoded,)),
)
_LARGE = (_is.is_large_string, _is.is_large_binary, _is.is_large_list, _is.is_large_list_view)
BYTE_LAYOUTS = (ArrowLayout.BYTES, ArrowLayout.BYTES_VIEW, ArrowLayout.FIXED_BYTES)
LIST_LAYOUTS = (ArrowLayout.LIST, ArrowLayout.LIST_VIEW, ArrowLayout.FIXED_LIST)
_UNMASKED = (
    ArrowLayout.NULL,
    ArrowLayout.SPARSE_UNION,
    ArrowLayout.DENSE_UNION,
    ArrowLayout.RUN_ENDS,
)


def arrow_layout_of(type: pa.DataType) -> ArrowLayout:
    for layout, tests in _LAYOUTS:
        if any(test(type) for test in tests):
            return layout
    raise TypeError(f"the Arrow type {type} is newer than this spanmem; cast it to another")


def as_large(type: pa.DataType) -> pa.DataType | None:
    """For text and bytes, the type that Arrow lays out as we do."""
    if _is.is_string(type) or _is.is_large_string(type) or _is.is_string_view(type):
        return pa.large_string()
    if _is.is_binary(type) or _is.is_large_binary(type) or _is.is_binary_view(type):
        return pa.large_binary()
    return None


def storage_of(type: pa.DataType) -> pa.DataType:
    while isinstance(type, pa.BaseExtensionType):
        type = type.storage_type
    return type


@dataclass(frozen=True, slots=True)
class LayoutNode:
    """A type's strips, by number; -1 where it has none.

    ``data`` holds values, codes or offsets. Text is a list of bytes, and each child of a dense
    union is a list of at most one value. ``dictionary`` is a number in `PhysicalLayout.dictionaries`.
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
        """Of Arrow's offsets. Ours are always int64."""
        return np.int64 if any(test(self.type) for test in _LARGE) else np.int32


class PhysicalLayout:
    """The strips of a list of column types. Arrays here have an entry for each strip."""

    def __init__(self, types: Sequence[pa.DataType]) -> None:
        self.types = tuple(map(storage_of, types))
        self.level_count = 1
        self.dictionaries: list[PhysicalLayout] = []
        self.arrow_layouts: set[ArrowLayout] = set()
        self.can_concat = True
        """False if a type cannot hold the rows of two batches in one array."""
        self._strips: list[tuple[int, int, int]] = []
        self._masks: dict[int, int] = {}
        self._starts = [(0, 1, 0)]
        self._alone: dict[int, PhysicalLayout] = {}
        self.columns: list[LayoutNode] = []
        for type in types:
            self.columns.append(self._add(type, 0))
            self._starts.append((len(self._strips), self.level_count, len(self.dictionaries)))
        table = np.array(self._strips, np.int64).reshape(-1, 3)
        self.levels: Ints = table[:, 0].copy()
        self.widths: Ints = table[:, 1].copy()
        self.child_levels: Ints = table[:, 2].copy()
        """The level that a strip of offsets points into; 0 for other strips."""
        self.is_offsets: Ints = (self.child_levels > 0).astype(np.int64)
        self.masks: Ints = np.array([self._masks.get(s, -1) for s in range(len(table))], np.int64)
        """The null mask of a strip of values or codes; -1 for other strips."""

    def sizes(self, counts: Ints, widths: Ints) -> Ints:
        """The bytes of each strip, for one row of level counts or for many."""
        return (counts[..., self.levels] + self.is_offsets) * widths

    def pack(self, counts: Ints, widths: Ints) -> tuple[Ints, Ints]:
        """Where each strip starts when they lie one after another, and the bytes of them all."""
        sizes = (self.sizes(counts, widths) + (BUFFER_ALIGNMENT - 1)) & -BUFFER_ALIGNMENT
        return sizes.cumsum(-1) - sizes, sizes.sum(-1)

    def of_column(self, column: int) -> "PhysicalLayout":
        if column not in self._alone:
            self._alone[column] = physical_layout_of([self.types[column]])
        return self._alone[column]

    def extent_of(self, columns: range) -> tuple[slice, slice, slice]:
        """Return the strips, the opened levels and the dictionaries of neighbouring columns."""
        s0, l0, d0 = self._starts[columns.start]
        s1, l1, d1 = self._starts[columns.stop]
        return slice(s0, s1), slice(l0, l1), slice(d0, d1)

    def _strip(self, level: int, width: int, opens: int = 0) -> int:
        self._strips.append((level, width, opens))
        return len(self._strips) - 1

    def _offsets(self, level: int) -> tuple[int, int]:
        self.level_count += 1
        return self._strip(level, 8, self.level_count - 1), self.level_count - 1

    def _add(self, type: pa.DataType, level: int) -> LayoutNode:
        type = storage_of(type)
        layout = arrow_layout_of(type)
        self.arrow_layouts.add(layout)
        mask = -1 if layout in _UNMASKED else self._strip(level, 1)
        data = dictionary = -1
        children = []
        if layout in (ArrowLayout.BOOLEAN, ArrowLayout.FIXED, ArrowLayout.DICTIONARY):
            data = self._strip(level, max(type.bit_width // 8, 1))
            self._masks[data] = mask
            if layout is ArrowLayout.DICTIONARY:
                dictionary = len(self.dictionaries)
                self.dictionaries.append(PhysicalLayout([type.value_type]))
        elif layout in BYTE_LAYOUTS:
            data, inner = self._offsets(level)
            children = [
                LayoutNode(pa.uint8(), ArrowLayout.FIXED, inner, data=self._strip(inner, 1))
            ]
        elif layout in LIST_LAYOUTS:
            data, inner = self._offsets(level)
            children = [self._add(type.field(0).type, inner)]
        elif layout is ArrowLayout.RUN_ENDS:
            self.can_concat &= type.run_end_type != pa.int16()
            children = [self._add(type.value_type, level)]
        elif layout is ArrowLayout.DENSE_UNION:
            data = self._strip(level, 1)
            for field in type:
                offsets, inner = self._offsets(level)
                child = self._add(field.type, inner)
                children.append(
                    LayoutNode(type, ArrowLayout.LIST, level, data=offsets, children=(child,))
                )
        elif layout is not ArrowLayout.NULL:
            data = self._strip(level, 1) if layout is ArrowLayout.SPARSE_UNION else -1
            children = [self._add(field.type, level) for field in type]
        return LayoutNode(type, layout, level, mask, data, tuple(children), dictionary)


_known_form = lru_cache(1024)(PhysicalLayout)


def physical_layout_of(types: Iterable[pa.DataType]) -> PhysicalLayout:
    """A `PhysicalLayout` that is shared with others who ask for the same types."""
    listed = tuple(types)
    if any(issubclass(kind, pa.BaseExtensionType) for kind in set(map(type, listed))):
        listed = tuple(map(storage_of, listed))
    return _known_form(listed)


@lru_cache(1024)
def joined_layout(forms: tuple[PhysicalLayout, ...]) -> PhysicalLayout:
    """`physical_layout_of` their types, which take far longer to look up."""
    return physical_layout_of(type for form in forms for type in form.types)


@lru_cache(1024)
def selected_layout(
    form: PhysicalLayout, columns: tuple[int, ...]
) -> tuple[PhysicalLayout, tuple[range, ...]]:
    """Return the form of some columns, and those columns as runs of neighbours."""
    runs: list[range] = []
    for column in columns:
        if runs and runs[-1].stop == column:
            runs[-1] = range(runs[-1].start, column + 1)
        else:
            runs.append(range(column, column + 1))
    return joined_layout(tuple(map(form.of_column, columns))), tuple(runs)
