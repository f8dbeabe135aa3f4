"""One column of one batch, with a type that is not nested: what most kernels take and give."""

import enum
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, arrow_layout_of, value_width

BOOL = pa.bool_()
INT32 = pa.int32()
INT64 = pa.int64()
FLOAT64 = pa.float64()

BufferOffset = tuple[Buffer, int]
"""A spillable buffer, and a byte offset in it."""


class ValueKind(enum.IntEnum):
    """How kernels read, hash and compare a column's values. hash/keys.cuh has the same numbers."""

    NULL = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    WIDE = 4
    """A signed integer of 16 or 32 bytes."""
    BYTES = 5
    CODES = 6
    """Dictionary codes. The descriptor's ``extra`` holds the digests of the dictionary's values."""


class ColumnDescriptor(NamedTuple):
    """A column as kernels read it: the struct of hash/keys.cuh. An address of 0 means none."""

    kind: int = int(ValueKind.NULL)
    """A `ValueKind` as a plain int, since Numba would compile each kernel again for an enum."""
    width: int = 0
    """The bytes that ``data`` takes for each row."""
    data: int = 0
    """The address of the values, of a dictionary's codes, or of the offsets into the text."""
    mask: int = 0
    """The address of the null mask."""
    extra: int = 0
    """The address of the text, or of the digests of a dictionary's values."""


DESCRIPTOR_BYTES = 8 * len(ColumnDescriptor._fields)


def kind_of(type: pa.DataType) -> ValueKind:
    """Return the kind of a fixed-width type."""
    if pa.types.is_floating(type):
        return ValueKind.FLOAT
    if pa.types.is_unsigned_integer(type):
        return ValueKind.UNSIGNED
    return ValueKind.WIDE if value_width(type) > 8 else ValueKind.SIGNED


@lru_cache(1024)
def kind_and_width(type: pa.DataType) -> tuple[int, int]:
    """Return a flat type's `ValueKind`, and its `width_of`."""
    arrow_layout = arrow_layout_of(type)
    if arrow_layout in BYTE_LAYOUTS:
        return int(ValueKind.BYTES), 4
    if arrow_layout is ArrowLayout.FIXED:
        return int(kind_of(type)), value_width(type)
    return int(ValueKind.SIGNED), 1


def width_of(type: pa.DataType) -> int:
    """Return the bytes that a flat type's ``data`` takes for each row, unless offsets are wide."""
    return kind_and_width(type)[1]


def address(work: Work, location: BufferOffset | None) -> int:
    """Bring a buffer to the compute tier, and return an address that is valid during ``work``.

    None gives 0.
    """
    if location is None:
        return 0
    buffer, offset = location
    return work.read(buffer) + offset


@dataclass(frozen=True, slots=True, eq=False)
class FlatColumn:
    """A FlatColumn holds numbers, times, booleans or text in spillable buffers, which it may share.

    ``type`` is never a dictionary, run-end or extension type. For text, ``data`` holds offsets into
    ``text``, of ``offset_width`` bytes each. ``mask`` has a byte for each row, which is 0 for a
    null, and is None if no row is null. The null type has zeros for both its data and its mask.

    Operators pass row numbers as int32 columns, with -1 for no row.
    """

    type: pa.DataType
    rows: int
    data: BufferOffset
    mask: BufferOffset | None = None
    text: BufferOffset | None = None
    text_bytes: int = 0
    offset_width: int = 4

    @classmethod
    def from_array(cls, runtime: Runtime, values: Array, type: pa.DataType) -> "FlatColumn":
        """Copy a NumPy or CuPy array."""
        buffer = buffer_access.copy_in(runtime, values.view(np.uint8))
        return cls(type, len(values), (buffer, 0))

    @property
    def width(self) -> int:
        """The bytes that ``data`` takes for each row."""
        return self.offset_width if self.text else width_of(self.type)

    def descriptor(self, work: Work) -> ColumnDescriptor:
        """Describe the column to a kernel. The addresses are valid during ``work``."""
        kind, width = kind_and_width(self.type)
        if self.text:
            width = self.offset_width
        mask = address(work, self.mask)
        text = address(work, self.text)
        data = address(work, self.data)
        return ColumnDescriptor(kind=kind, width=width, data=data, mask=mask, extra=text)

    def with_type(self, type: pa.DataType) -> "FlatColumn":
        """Reinterpret the same bytes as another type."""
        return self._with(type, self.mask)

    def with_mask(self, mask: BufferOffset | None) -> "FlatColumn":
        """Return the same values with another null mask, or with none."""
        return self._with(self.type, mask)

    def _with(self, type: pa.DataType, mask: BufferOffset | None) -> "FlatColumn":
        text = self.text, self.text_bytes, self.offset_width
        return FlatColumn(type, self.rows, self.data, mask, *text)

    def validity(self) -> "FlatColumn | None":
        """Return the null mask as a boolean column, or None if there is no mask."""
        return self.mask and FlatColumn(BOOL, self.rows, self.mask)

    def slice(self, start: int, rows: int) -> "FlatColumn":
        """View some rows. A slice of text is only for kernels, as its offsets do not start at 0."""
        buffer, offset = self.data
        data = buffer, offset + start * self.width
        mask = self.mask and (self.mask[0], self.mask[1] + start)
        text = self.text, self.text_bytes, self.offset_width
        return FlatColumn(self.type, rows, data, mask, *text)

    def to_numpy(self, runtime: Runtime, dtype: type[np.generic]) -> Array:
        """Copy ``rows`` values of ``dtype`` to the host, ignoring the mask. This blocks."""
        values = np.empty(self.rows, dtype)
        if self.rows:
            runtime.activate()
            buffer, offset = self.data
            pin = runtime.memory.pin_in_place(buffer)
            buffer_access.read_into(runtime, pin, offset, values.view(np.uint8))
        return values

    def on_host(self, work: Work, dtype: type[np.generic]) -> Array:
        """View the data as a NumPy array that is valid during ``work``. Only for a CPU rank."""
        nbytes = self.rows * width_of(self.type)
        return arrays.view(address(work, self.data), nbytes).view(dtype)
