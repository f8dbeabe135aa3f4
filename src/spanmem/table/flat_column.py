"""One batch of a column with a flat type, as kernels take it."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.batch_data import BatchData
from spanmem.table.kernels.hash import ValueKind, kind_of
from spanmem.table.layout import (
    BYTE_LAYOUTS,
    ArrowLayout,
    PhysicalLayout,
    arrow_layout_of,
    physical_layout_of,
)

BOOL, INT32, INT64, FLOAT64 = pa.bool_(), pa.int32(), pa.int64(), pa.float64()

BufferOffset = tuple[Buffer, int]
"""A buffer, and an offset in it."""
ColumnDescriptor = tuple[int, int, int, int, int]
"""As in keys.cuh: kind, width, and the addresses of the data, the mask and the text."""


@lru_cache(1024)
def kind_and_width(type: pa.DataType) -> tuple[int, int]:
    """A flat type's `ValueKind`, and the width of its data."""
    layout = arrow_layout_of(type)
    if layout in BYTE_LAYOUTS:
        return int(ValueKind.BYTES), 8
    if layout is ArrowLayout.FIXED:
        return int(kind_of(type)), type.bit_width // 8
    return int(ValueKind.SIGNED), 1


def address(work: Work, span: BufferOffset | None) -> int:
    return work.read(span[0]) + span[1] if span else 0


@dataclass(frozen=True, slots=True, eq=False)
class FlatColumn:
    """``type`` is no dictionary, run-end or extension type. For text, ``data`` holds offsets.

    The null type has zeros for its data and its mask. Row numbers are int32, with -1 for none.
    """

    type: pa.DataType
    rows: int
    data: BufferOffset
    mask: BufferOffset | None = None
    text: BufferOffset | None = None
    text_bytes: int = 0

    @classmethod
    def from_array(cls, runtime: Runtime, values: Array, type: pa.DataType) -> "FlatColumn":
        """A copy of a NumPy or CuPy array."""
        return cls(type, len(values), (buffer_access.copy_in(runtime, values.view(np.uint8)), 0))

    def descriptor(self, work: Work) -> ColumnDescriptor:
        """Valid during ``work``."""
        kind, width = kind_and_width(self.type)
        mask, text = address(work, self.mask), address(work, self.text)
        return kind, width, address(work, self.data), mask, text

    def with_type(self, type: pa.DataType) -> "FlatColumn":
        return FlatColumn(type, self.rows, self.data, self.mask, self.text, self.text_bytes)

    def with_mask(self, mask: BufferOffset | None) -> "FlatColumn":
        return replace(self, mask=mask)

    def validity(self) -> "FlatColumn | None":
        return self.mask and FlatColumn(BOOL, self.rows, self.mask)

    def slice(self, start: int, rows: int) -> "FlatColumn":
        """Of values of one width, with no copy."""
        data = self.data[0], self.data[1] + start * kind_and_width(self.type)[1]
        return FlatColumn(self.type, rows, data, self.mask and (self.mask[0], self.mask[1] + start))

    def to_numpy(self, runtime: Runtime, dtype: type[np.generic]) -> Array:
        """A copy of the data."""
        found = np.empty(self.rows, dtype)
        if self.rows:
            runtime.activate()
            buffer_access.read_into(
                runtime, runtime.memory.pin_in_place(self.data[0]), self.data[1], found.view("u1")
            )
        return found

    def on_host(self, work: Work, dtype: type[np.generic]) -> Array:
        """The data of a CPU rank, valid during ``work``."""
        nbytes = self.rows * kind_and_width(self.type)[1]
        return arrays.view(address(work, self.data), nbytes).view(dtype)

    def lowered(self) -> tuple[PhysicalLayout, BatchData]:
        form = physical_layout_of((self.type,))
        spans = (self.mask, self.data, self.text)[: len(form.widths)]
        buffers = tuple({span[0]: None for span in spans if span})
        strips = [
            (width, buffers.index(span[0]), span[1]) if span else (0, 0, 0)
            for span, width in zip(spans, form.widths.tolist(), strict=True)
        ]
        widths, homes, offsets = np.array(strips, np.int64).reshape(-1, 3).T
        counts = np.array([self.rows, self.text_bytes][: form.level_count])
        return form, BatchData(counts, widths, buffers, homes, offsets)


def span_of(batch: BatchData, strip: int) -> BufferOffset:
    return batch.buffers[batch.buffer_indices[strip]], int(batch.byte_offsets[strip])
