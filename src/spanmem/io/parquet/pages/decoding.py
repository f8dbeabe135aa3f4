"""Reads row groups whole, and gives the kernels that decode them their memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.io.parquet.pages import interface
from spanmem.io.parquet.pages.columns import BITS, TEXT, PageColumn
from spanmem.io.parquet.pages.interface import HEADER_FIELDS, SLACK_BYTES

_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "DELTA_BINARY_PACKED"}
_GAP_BYTES = 64 << 10  # between two chunks that are read at once
_READ_BYTES = 8 << 20  # in one call, since a file that is implemented in Python makes a copy


def decode(
    source: pa.NativeFile, groups: Sequence[Any], columns: Sequence[PageColumn], max_bytes: int
) -> pa.RecordBatch | None:
    """Decode some columns of whole row groups, given by their metadata, into one batch.

    Return None if that takes more than ``max_bytes`` of memory, or if the kernels decline a page.
    """
    if (found := _locate(groups, columns, source.size())) is None:
        return None
    counts = np.array([group.num_rows for group in groups])
    starts, stored, plain, snappy = found
    properties = np.array([(c.kind, c.size, c.width, c.optional) for c in columns])
    kinds, sizes, widths, optional = properties.T
    is_text, rows = kinds == TEXT, int(counts.sum())
    stays = np.broadcast_to(is_text | (sizes > 8), plain.shape)
    page_sizes = (plain + SLACK_BYTES) * stays
    # One after another: the pages that stay, the page that the others share, words and entries,
    # each column's text addresses, and each column's mask.
    parts = [
        page_sizes.sum(),
        (plain * ~stays).max() + SLACK_BYTES,
        8 * counts.max(),
        8 * counts.max(),
    ]
    bounds = np.cumsum([0, *parts, *(8 * rows * is_text), *(rows * optional)])
    ranges = _merge_ranges(starts.ravel(), stored.ravel())
    max_bytes -= int(bounds[-1] + (rows * widths).sum()) + sum(end - start for start, end in ranges)
    if max_bytes < 0:
        return None
    scratch, (data, addresses) = pa.allocate_buffer(int(bounds[-1])), _read(source, ranges, starts)
    values = [pa.allocate_buffer((rows + (c.kind == TEXT)) * c.width) for c in columns]
    outputs = np.array([buffer.address for buffer in values])
    text_addresses, masks = (scratch.address + bounds[4:-1]).reshape(2, -1)
    offsets = {i: np.frombuffer(values[i], np.int64) for i in np.flatnonzero(is_text).tolist()}
    for own in offsets.values():
        own[0] = 0

    table, before = (
        np.empty(plain.shape, interface.DECODE_PARAMETERS),
        (counts.cumsum() - counts)[:, None],
    )
    table["start"], table["end"] = addresses, addresses + stored
    apart = page_sizes.cumsum().reshape(page_sizes.shape) - page_sizes
    table["scratch"] = scratch.address + np.where(stays, apart, bounds[1])
    table["scratch_end"] = table["scratch"] + plain
    table["rows"], table["snappy"], table["kind"], table["size"] = (
        counts[:, None],
        snappy,
        kinds,
        sizes,
    )
    table["values"], table["width"] = outputs + before * widths, widths
    table["mask"], table["text_addresses"] = (
        (masks + before) * optional,
        text_addresses + 8 * before,
    )
    fields, shared = np.empty(HEADER_FIELDS, np.int64), (scratch.address + bounds[2:4]).tolist()
    if interface.READER.cpu.decode(table.reshape(-1), fields, *shared) < table.size:
        return None
    del data

    lengths = {i: int(own[-1]) for i, own in offsets.items()}
    if sum(lengths.values()) > max_bytes:
        return None
    texts = {i: pa.allocate_buffer(length + SLACK_BYTES) for i, length in lengths.items()}
    for i, text in texts.items():
        interface.READER.cpu.join_text(
            int(text_addresses[i]), values[i].address, text.address, rows
        )
    arrays = []
    for i, column in enumerate(columns):
        mask = np.frombuffer(scratch, np.uint8, rows * column.optional, masks[i] - scratch.address)
        buffers = [None if mask.all() else _bits(mask), values[i]]
        if column.kind == BITS:
            buffers[1] = _bits(np.frombuffer(values[i], np.uint8))
        buffers += [texts[i][: lengths[i]]] if i in texts else []
        arrays.append(pa.Array.from_buffers(column.type, rows, buffers))
    return pa.RecordBatch.from_arrays(arrays, [column.name for column in columns])


def _bits(flags: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _locate(groups: Sequence[Any], columns: Sequence[PageColumn], file_bytes: int) -> Any:
    """Return each chunk's start, stored bytes, plain bytes and compression, by group and column."""
    found = []
    for group in groups:
        for column in columns:
            chunk = group.column(column.leaf)
            start, codec = chunk.data_page_offset, chunk.compression
            if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
                start = chunk.dictionary_page_offset
            stored, plain = chunk.total_compressed_size, chunk.total_uncompressed_size
            usual = (
                codec in ("SNAPPY", "UNCOMPRESSED")
                and not set(chunk.encodings) - _ENCODINGS - {"BIT_PACKED"}
                and not chunk.file_path
                and 0 < chunk.num_values == group.num_rows < 1 << 31
                and 0 < start < start + stored <= file_bytes
                and 0 < plain < 1 << 31
            )
            if not usual:
                return None
            found.append((start, stored, plain, codec == "SNAPPY"))
    return np.array(found).T.reshape(4, len(groups), len(columns))


def _merge_ranges(starts: Any, sizes: Any) -> list[list[int]]:
    """Return ranges of the file that cover the chunks, joined across small gaps."""
    ranges: list[list[int]] = []
    for start, end in sorted(zip(starts.tolist(), (starts + sizes).tolist(), strict=True)):
        if ranges and start <= ranges[-1][1] + _GAP_BYTES:
            ranges[-1][1] = max(ranges[-1][1], end)
        else:
            ranges.append([start, end])
    return ranges


def _read(source: pa.NativeFile, ranges: list[list[int]], starts: Any) -> tuple[pa.Buffer, Any]:
    """Read ranges into one buffer. Return it, and the address in it of each of ``starts``."""
    firsts, ends = np.array(ranges).T
    offsets = np.append(0, (ends - firsts).cumsum())
    data = pa.allocate_buffer(int(offsets[-1]) + SLACK_BYTES)
    for (start, end), offset in zip(ranges, offsets.tolist(), strict=False):
        source.seek(start)
        while start < end:
            wanted = min(end - start, _READ_BYTES)
            if not (count := source.readinto(memoryview(data)[offset : offset + wanted])):
                raise OSError("the file ends within a column")
            start, offset = start + count, offset + count
    run = firsts.searchsorted(starts, "right") - 1
    return data, data.address + offsets[run] + starts - firsts[run]
