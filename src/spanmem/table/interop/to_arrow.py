"""Batches back into Arrow's layouts. The same code runs on NumPy and CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.memory.buffer import Buffer
from spanmem.table.batch_data import BatchData
from spanmem.table.interop import c_data
from spanmem.table.interop.c_data import ArrayExport
from spanmem.table.kernels import string_views
from spanmem.table.layout import ArrowLayout, LayoutNode, PhysicalLayout

_FLAT = (ArrowLayout.FIXED, ArrowLayout.BYTES)


def export_batch(
    form: PhysicalLayout, batch: BatchData, fetch: Callable[[Buffer], Array], gpu: Gpu | None
) -> ArrayExport:
    """A batch as a struct array. ``fetch`` gives a buffer's bytes, on ``gpu`` or else the host."""
    restorer = _ArrowExporter(form, batch, fetch, gpu)
    return ArrayExport(batch.rows, 0, [None], tuple(map(restorer.export, form.columns)))


def to_record_batch(
    form: PhysicalLayout, batch: BatchData, fetch: Callable[[Buffer], Array], schema: pa.Schema
) -> pa.RecordBatch:
    """Return a batch as pyarrow's, over the host memory that ``fetch`` gives for each buffer.

    Flat columns are handed over directly, which is ten times faster than the C data interface.
    """
    restorer = _ArrowExporter(form, batch, fetch, None)
    others = [i for i, node in enumerate(form.columns) if node.arrow_layout not in _FLAT]
    exports = tuple(restorer.export(form.columns[i]) for i in others)
    if len(others) == len(form.columns):
        return c_data.to_record_batch(ArrayExport(batch.rows, 0, [None], exports), schema)
    rest = pa.schema([schema[i] for i in others])
    exported = iter(
        c_data.to_record_batch(ArrayExport(batch.rows, 0, [None], exports), rest).columns
    )
    columns = [
        restorer.flat_array(node, type) if node.arrow_layout in _FLAT else next(exported)
        for node, type in zip(form.columns, schema.types, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class _ArrowExporter:
    def __init__(
        self,
        form: PhysicalLayout,
        batch: BatchData,
        fetch: Callable[[Buffer], Array],
        gpu: Gpu | None,
    ) -> None:
        self._form, self._batch, self._fetch, self._gpu = form, batch, fetch, gpu
        self._xp, self._rows = arrays.namespace(gpu), batch.rows
        data = [fetch(buffer) for buffer in batch.buffers]
        sizes = form.sizes(batch.counts, batch.widths).tolist()
        self._strips: list[Array] = [
            data[home][offset : offset + size] if size else self._xp.empty(0, np.uint8)
            for home, offset, size in zip(
                batch.buffer_indices.tolist(), batch.byte_offsets.tolist(), sizes, strict=True
            )
        ]

    def export(self, node: LayoutNode) -> ArrayExport:
        xp, length = self._xp, int(self._batch.counts[node.level])
        nulls, buffers = 0, list[Array | None]()
        if node.mask >= 0:
            mask = self._strips[node.mask]
            nulls = len(mask) - int(xp.count_nonzero(mask)) if len(mask) else 0
            buffers.append(self._bits(mask) if nulls else None)
        data: Array = self._strips[node.data] if node.data >= 0 else None
        children, dictionary = node.children, None
        match node.arrow_layout:
            case ArrowLayout.NULL:
                nulls = length
            case ArrowLayout.BOOLEAN:
                buffers.append(self._bits(data))
            case ArrowLayout.FIXED | ArrowLayout.SPARSE_UNION:
                buffers.append(data)
            case ArrowLayout.DICTIONARY:
                buffers.append(data)
                form = self._form.dictionaries[node.dictionary]
                values = self._batch.dictionaries[node.dictionary]
                dictionary = export_batch(form, values, self._fetch, self._gpu).children[0]
            case ArrowLayout.BYTES | ArrowLayout.FIXED_BYTES | ArrowLayout.BYTES_VIEW:
                buffers += self._text(node)
                children = ()
            case ArrowLayout.LIST:
                buffers.append(self._offsets(node, node.offset_dtype))
            case ArrowLayout.LIST_VIEW:
                offsets = self._offsets(node, node.offset_dtype)
                buffers += [offsets, offsets[1:] - offsets[:-1]]
            case ArrowLayout.DENSE_UNION:
                places = xp.zeros(length, np.int32)
                for code, slot in zip(node.type.type_codes, node.children, strict=True):
                    places += self._offsets(slot, np.int32)[:-1] * (data.view(np.int8) == code)
                buffers += [data, places]
                children = tuple(slot.children[0] for slot in node.children)
            case ArrowLayout.RUN_ENDS:
                dtype = np.dtype(f"i{node.type.run_end_type.byte_width}")
                _check_range(node, length, dtype)
                ends = ArrayExport(length, 0, [None, xp.arange(1, length + 1).astype(dtype)])
                return ArrayExport(length, 0, [], (ends, self.export(node.children[0])))
        return ArrayExport(length, nulls, buffers, tuple(map(self.export, children)), dictionary)

    def flat_array(self, node: LayoutNode, type: pa.DataType) -> pa.Array:
        """Return a column of fixed-width values or of text, which lies on the host."""
        mask = self._strips[node.mask]
        validity = None
        if mask.size and np.count_nonzero(mask) < mask.size:
            validity = pa.py_buffer(self._bits(mask))
        parts = self._text(node) if node.children else [self._strips[node.data]]
        return pa.Array.from_buffers(type, self._rows, [validity, *map(pa.py_buffer, parts)])

    def _bits(self, flags: Array) -> Array:
        return self._xp.packbits(flags, bitorder="little") if len(flags) else flags

    def _text(self, node: LayoutNode) -> list[Array]:
        text = self._strips[node.children[0].data]
        if node.arrow_layout is ArrowLayout.FIXED_BYTES:
            return [text]
        if node.arrow_layout is ArrowLayout.BYTES:
            return [self._offsets(node, node.offset_dtype), text]
        _check_range(node, len(text), np.int32)
        entries = string_views.build(self._gpu, self._offsets(node, np.int64), text)
        return [entries, text, self._xp.asarray([len(text)], np.int64)]

    def _offsets(self, node: LayoutNode, dtype: Any) -> Array:
        _check_range(node, int(self._batch.counts[node.children[0].level]), dtype)
        return self._strips[node.data].view(np.int64).astype(dtype, copy=False)


def _check_range(node: LayoutNode, count: int, dtype: Any) -> None:
    if count >= 1 << (8 * np.dtype(dtype).itemsize - 1):
        raise OverflowError(
            f"one array of {node.type} cannot hold {count:,} elements; "
            "take the table as a stream, or use a larger type"
        )
