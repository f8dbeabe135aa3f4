"""Converts record batches to Arrow's layouts. The same code runs on NumPy and CuPy."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.table.interop import c_data, decimals
from spanmem.table.interop.c_data import ArrayExport
from spanmem.table.kernels import string_views
from spanmem.table.layout import ArrowLayout, LayoutNode
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch

FetchBuffer = Callable[[Buffer], Array]
"""Gives a buffer's bytes as an array, which keeps them alive."""

# pyarrow takes these directly, which is ten times faster than through the C data interface.
_HANDED_OVER_DIRECTLY = (ArrowLayout.FIXED, ArrowLayout.BYTES)


def arrow_batches(
    batches: Iterable[RecordBatch], schema: pa.Schema, *, lending: bool = True
) -> Iterator[pa.RecordBatch]:
    """Yield batches as pyarrow's, in host memory that the caller may keep.

    Each is made when it is asked for. ``lending`` is as for `buffer_access.to_host_array`.
    """

    def convert(batch: RecordBatch) -> pa.RecordBatch:
        fetch = partial(buffer_access.to_host_array, batch.runtime, lending=lending)
        return to_arrow_batch(batch, fetch, schema)

    return (convert(batch) for batch in exportable_batches(batches))


def exportable_batches(batches: Iterable[RecordBatch]) -> Iterator[RecordBatch]:
    """Decode coded text, and halve batches until Arrow's offsets and run ends can count them.

    On a GPU they are compacted too, so that no other data crosses the bus with them.
    """
    for batch in batches:
        max_items = (1 << 31 if batch.layout.can_concat else 1 << 15) - 1
        half = batch.rows // 2
        if batch.layout.code_widths:
            pieces = batch.slices(max_bytes=batch.runtime.batch_bytes) if half else [batch]
            yield from exportable_batches(piece.decoded() for piece in pieces)
        elif half and batch.counts.max() > max_items:
            halves = (0, half), (half, batch.rows - half)
            yield from exportable_batches(batch.slice(start, rows) for start, rows in halves)
        else:
            yield compact(batch) if batch.runtime.gpu else batch


def export_batch(batch: RecordBatch, fetch: FetchBuffer, gpu: Gpu | None) -> ArrayExport:
    """Describe a batch with no coded text as a struct array.

    ``fetch`` gives arrays on ``gpu``, or else on the host.
    """
    exporter = _ArrowExporter(batch, fetch, gpu)
    return ArrayExport.of_columns(batch.rows, map(exporter.export, batch.layout.columns))


def to_arrow_batch(batch: RecordBatch, fetch: FetchBuffer, schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch as pyarrow's, over the host memory that ``fetch`` gives for each buffer."""
    nodes = batch.layout.columns
    exporter = _ArrowExporter(batch, fetch, None)
    others = [i for i, node in enumerate(nodes) if node.arrow_layout not in _HANDED_OVER_DIRECTLY]
    export = ArrayExport.of_columns(batch.rows, (exporter.export(nodes[i]) for i in others))
    if len(others) == len(nodes):
        return c_data.to_record_batch(export, schema)

    exported = iter(c_data.to_record_batch(export, pa.schema([schema[i] for i in others])).columns)
    columns = []
    for node, type in zip(nodes, schema.types, strict=True):
        if node.arrow_layout in _HANDED_OVER_DIRECTLY:
            columns.append(exporter.flat_array(node, type))
        else:
            columns.append(next(exported))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class _ArrowExporter:
    """An _ArrowExporter turns one batch's column buffers into Arrow's, as views if possible."""

    def __init__(self, batch: RecordBatch, fetch: FetchBuffer, gpu: Gpu | None) -> None:
        self._batch = batch
        self._rows = batch.rows
        self._fetch = fetch
        self._gpu = gpu
        self._xp = arrays.namespace(gpu)
        data = [fetch(buffer) for buffer in batch.buffers]
        sizes = batch.layout.sizes(batch.counts, batch.widths).tolist()
        places = zip(batch.buffer_indices.tolist(), batch.byte_offsets.tolist(), sizes, strict=True)
        self._column_buffers: list[Array] = [
            data[index][offset : offset + size] if size else self._xp.empty(0, np.uint8)
            for index, offset, size in places
        ]

    def export(self, node: LayoutNode) -> ArrayExport:
        """Describe a node and its children as an Arrow array."""
        xp = self._xp
        length = int(self._batch.counts[node.level])
        null_count = 0
        buffers: list[Array | None] = []
        if node.mask >= 0:
            mask = self._column_buffers[node.mask]
            if len(mask):
                null_count = len(mask) - int(xp.count_nonzero(mask))
            buffers.append(self._pack_bits(mask) if null_count else None)
        data: Array = self._column_buffers[node.data] if node.data >= 0 else None
        children = node.children
        dictionary = None
        match node.arrow_layout:
            case ArrowLayout.NULL:
                null_count = length
            case ArrowLayout.BOOLEAN:
                buffers.append(self._pack_bits(data))
            case ArrowLayout.FIXED:
                buffers.append(self._values(node))
            case ArrowLayout.SPARSE_UNION:
                buffers.append(data)
            case ArrowLayout.DICTIONARY:
                buffers.append(data)
                values = self._batch.dictionaries[node.dictionary]
                (dictionary,) = export_batch(values, self._fetch, self._gpu).children
            case ArrowLayout.BYTES | ArrowLayout.FIXED_BYTES | ArrowLayout.BYTES_VIEW:
                buffers += self._text_buffers(node)
                children = ()
            case ArrowLayout.LIST:
                buffers.append(self._offsets(node, node.offset_dtype))
            case ArrowLayout.LIST_VIEW:
                offsets = self._offsets(node, node.offset_dtype)
                buffers += [offsets, offsets[1:] - offsets[:-1]]
            case ArrowLayout.DENSE_UNION:
                positions = xp.zeros(length, np.int32)
                for code, variant in zip(node.type.type_codes, node.children, strict=True):
                    is_variant = data.view(np.int8) == code
                    positions += self._offsets(variant, np.int32)[:-1] * is_variant
                buffers += [data, positions]
                children = tuple(variant.children[0] for variant in node.children)
            case ArrowLayout.RUN_ENDS:
                # The values are stored decoded, so every run has one row.
                dtype = np.dtype(f"i{node.type.run_end_type.byte_width}")
                _check_range(node, length, dtype)
                ends = xp.arange(1, length + 1).astype(dtype)
                run_ends = ArrayExport(length, null_count=0, buffers=[None, ends])
                decoded = self.export(node.children[0])
                return ArrayExport(length, null_count=0, buffers=[], children=(run_ends, decoded))
        return ArrayExport(
            length=length,
            null_count=null_count,
            buffers=buffers,
            children=tuple(map(self.export, children)),
            dictionary=dictionary,
        )

    def flat_array(self, node: LayoutNode, type: pa.DataType) -> pa.Array:
        """Return a column of fixed-width values or of text, which lies on the host."""
        mask = self._column_buffers[node.mask]
        validity = None
        if mask.size and np.count_nonzero(mask) < mask.size:
            validity = pa.py_buffer(self._pack_bits(mask))
        parts = self._text_buffers(node) if node.children else [self._values(node)]
        return pa.Array.from_buffers(type, self._rows, [validity, *map(pa.py_buffer, parts)])

    def _pack_bits(self, flags: Array) -> Array:
        return self._xp.packbits(flags, bitorder="little") if len(flags) else flags

    def _values(self, node: LayoutNode) -> Array:
        stored = self._column_buffers[node.data]
        if len(stored) and self._batch.widths[node.data] < node.type.byte_width:
            return decimals.widened(self._xp, node.type, stored)
        return stored

    def _text_buffers(self, node: LayoutNode) -> list[Array]:
        text = self._column_buffers[node.children[0].data]
        if node.arrow_layout is ArrowLayout.FIXED_BYTES:
            return [text]
        if node.arrow_layout is ArrowLayout.BYTES:
            return [self._offsets(node, node.offset_dtype), text]
        views = string_views.build(self._gpu, self._offsets(node, np.int32), text)
        buffer_sizes = self._xp.asarray([len(text)], np.int64)
        return [views, text, buffer_sizes]

    def _offsets(self, node: LayoutNode, dtype: Any) -> Array:
        _check_range(node, int(self._batch.counts[node.children[0].level]), dtype)
        stored = self._column_buffers[node.data].view(f"i{self._batch.widths[node.data]}")
        return stored.astype(dtype, copy=False)


def _check_range(node: LayoutNode, count: int, dtype: Any) -> None:
    if count >= 1 << (8 * np.dtype(dtype).itemsize - 1):
        raise OverflowError(
            f"one array of {node.type} cannot hold {count:,} elements; "
            "take the table as a stream, or use a larger type"
        )
