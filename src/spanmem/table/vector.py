"""One batch of a column with a flat type, as kernels take it."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory import access
from spanmem.memory.buffer import Buffer
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work
from spanmem.table.batch import Batch
from spanmem.table.form import BYTE_LAYOUTS, Form, Layout, form_of, layout_of
from spanmem.table.hash import Kind, kind_of

BOOL, INT32, INT64, FLOAT64 = pa.bool_(), pa.int32(), pa.int64(), pa.float64()

Span = tuple[Buffer, int]
"""A buffer, and an offset in it."""
Key = tuple[int, int, int, int, int]
"""As in keys.cuh: kind, width, and the addresses of the data, the mask and the text."""


@lru_cache(1024)
def shape_of(type: pa.DataType) -> tuple[int, int]:
    """A flat type's `Kind`, and the width of its data."""
    layout = layout_of(type)
    if layout in BYTE_LAYOUTS:
        return int(Kind.BYTES), 8
    if layout is Layout.FIXED:
        return int(kind_of(type)), type.bit_width // 8
    return int(Kind.SIGNED), 1


def address(work: Work, span: Span | None) -> int:
    return work.read(span[0]) + span[1] if span else 0


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """``type`` is no dictionary, run-end or extension type. For text, ``data`` holds offsets.

    The null type has zeros for its data and its mask. Row numbers are int32, with -1 for none.
    """

    type: pa.DataType
    rows: int
    data: Span
    mask: Span | None = None
    text: Span | None = None
    text_bytes: int = 0

    @classmethod
    def of_array(cls, memory: Manager, values: Array, type: pa.DataType) -> "Vector":
        """A copy of a NumPy or CuPy array."""
        return cls(type, len(values), (access.copy_in(memory, values.view(np.uint8)), 0))

    def key(self, work: Work) -> Key:
        """Valid during ``work``."""
        kind, width = shape_of(self.type)
        mask, text = address(work, self.mask), address(work, self.text)
        return kind, width, address(work, self.data), mask, text

    def retyped(self, type: pa.DataType) -> "Vector":
        return Vector(type, self.rows, self.data, self.mask, self.text, self.text_bytes)

    def masked(self, mask: Span | None) -> "Vector":
        return replace(self, mask=mask)

    def validity(self) -> "Vector | None":
        return self.mask and Vector(BOOL, self.rows, self.mask)

    def part(self, start: int, rows: int) -> "Vector":
        """Of values of one width, with no copy."""
        data = self.data[0], self.data[1] + start * shape_of(self.type)[1]
        return Vector(self.type, rows, data, self.mask and (self.mask[0], self.mask[1] + start))

    def to_numpy(self, memory: Manager, dtype: type[np.generic]) -> Array:
        """A copy of the data."""
        found = np.empty(self.rows, dtype)
        if self.rows:
            memory.activate()
            access.read(memory, memory.hold_in_place(self.data[0]), self.data[1], found.view("u1"))
        return found

    def on_host(self, work: Work, dtype: type[np.generic]) -> Array:
        """The data of a CPU rank, valid during ``work``."""
        nbytes = self.rows * shape_of(self.type)[1]
        return arrays.view(address(work, self.data), nbytes).view(dtype)

    def lowered(self) -> tuple[Form, Batch]:
        form = form_of((self.type,))
        spans = (self.mask, self.data, self.text)[: len(form.widths)]
        buffers = tuple({span[0]: None for span in spans if span})
        strips = [
            (width, buffers.index(span[0]), span[1]) if span else (0, 0, 0)
            for span, width in zip(spans, form.widths.tolist(), strict=True)
        ]
        widths, homes, offsets = np.array(strips, np.int64).reshape(-1, 3).T
        counts = np.array([self.rows, self.text_bytes][: form.level_count])
        return form, Batch(counts, widths, buffers, homes, offsets)


def span_of(batch: Batch, strip: int) -> Span:
    return batch.buffers[batch.homes[strip]], int(batch.offsets[strip])
