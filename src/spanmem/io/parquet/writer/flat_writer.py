"""Writes a file of flat columns. Its footer is pyarrow's for an empty one, with our row groups."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem import __version__
from spanmem.io.parquet.metadata.footer_bytes import new_file_id
from spanmem.io.parquet.pages import interface
from spanmem.io.parquet.pages.columns import (
    BITS,
    DELTA_BINARY_PACKED,
    PLAIN,
    RLE,
    RLE_DICTIONARY,
    TEXT,
    PageColumn,
    flat_columns,
)
from spanmem.io.parquet.pages.interface import MOST_ENTRIES, PAGE_BYTES, PAGE_ROWS, TO_ENCODE
from spanmem.io.parquet.thrift import writer as thrift
from spanmem.io.parquet.thrift.writer import ThriftI64, struct
from spanmem.io.parquet.writer.encodings import empty_file
from spanmem.table.layout import as_large

_MAGIC = b"PAR1"
_NO_ROWS = thrift.fields({3: ThriftI64(0), 4: []}, after=2)
_PHYSICAL = {"BOOLEAN": 0, "INT32": 1, "INT64": 2, "FLOAT": 4, "DOUBLE": 5, "BYTE_ARRAY": 6}
_ENCODINGS = {None: RLE_DICTIONARY, "PLAIN": PLAIN, "DELTA_BINARY_PACKED": DELTA_BINARY_PACKED}
_SNAPPY = 1
_MOST_ROWS = 1 << 20  # in a row group, which bounds the scratch space
_LONGEST_EXTREME_BYTES = 4096
_LONGEST_TEXT_BYTES = 1 << 30
_SPARE_BYTES = 256


class FlatParquetWriter:
    """Like a ``ParquetWriter`` for tables whose text has the large types."""

    def __init__(self, sink: pa.NativeFile, empty: bytes, encodings: dict[str, str]) -> None:
        """Use `open`."""
        metadata = pq.read_metadata(pa.BufferReader(empty))
        self._sink, self._encodings, self._leaves = sink, encodings, list(metadata.schema)
        self._columns = flat_columns(metadata, metadata.schema.to_arrow_schema().names) or []
        theirs = thrift.fields({6: metadata.created_by.encode()}, after=5)
        head, _, tail = empty[-8 - metadata.serialized_size : -8].rpartition(theirs)
        ours = thrift.fields({6: f"spanmem version {__version__}".encode()}, after=5)
        self._around = (head + ours + tail).split(_NO_ROWS) if head else []
        self._groups: list[thrift.EncodedStruct] = []
        self._rows, self._position = 0, len(_MAGIC)

    @classmethod
    def open(cls, sink: pa.NativeFile, schema: pa.Schema, options: dict[str, Any]) -> Self | None:
        """With pyarrow's ``options``. None, with nothing written, unless the kernels can do it."""
        empty = empty_file(schema, new_file_id(), **options)
        writer = cls(sink, empty, options.get("column_encoding", {}))
        types = [column.type for column in writer._columns]
        if types != [as_large(type) or type for type in schema.types] or len(writer._around) != 2:
            return None
        if any(leaf.physical_type not in _PHYSICAL for leaf in writer._leaves):
            return None
        sink.write(_MAGIC)
        return writer

    def write_table(self, table: pa.Table, row_group_size: int) -> None:
        groups = -(-len(table) // min(row_group_size, _MOST_ROWS))
        for group in range(groups):
            self._write_group(
                table[len(table) * group // groups : len(table) * (group + 1) // groups]
            )

    def _write_group(self, table: pa.Table) -> None:
        start, chunks, plain_bytes = self._position, [], 0
        for column, values in zip(self._columns, table.columns, strict=True):
            whole = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
            chunk, nbytes = self._write_chunk(column, whole)
            chunks.append(chunk)
            plain_bytes += nbytes
        sizes = {5: ThriftI64(start), 6: ThriftI64(self._position - start)}
        self._groups.append(
            struct({1: chunks, 2: ThriftI64(plain_bytes), 3: ThriftI64(len(table)), **sizes})
        )
        self._rows += len(table)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            rows = thrift.fields({3: ThriftI64(self._rows), 4: self._groups}, after=2)
            footer = rows.join(self._around)
            self._sink.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _write_chunk(self, column: PageColumn, array: pa.Array) -> tuple[thrift.EncodedStruct, int]:
        """Gives its ColumnChunk, and its bytes before compression."""
        if array.null_count and not column.optional:
            raise ValueError(f"column {column.name!r} has nulls, but is declared not nullable")
        encoding = _ENCODINGS[self._encodings.get(column.name)]
        found, pages, data_at = _encode(column, array, PLAIN if column.kind == BITS else encoding)
        start, coded = self._position, found["encoding"] == RLE_DICTIONARY
        self._sink.write(pages)
        self._position += len(pages)
        least, greatest = _extremes(column, array, found)
        metadata = {
            1: _PHYSICAL[self._leaves[column.leaf].physical_type],
            2: [*[PLAIN] * coded, RLE, found["encoding"]],
            3: [column.name.encode()],
            4: _SNAPPY,
            5: ThriftI64(len(array)),
            6: ThriftI64(found["plain_bytes"]),
            7: ThriftI64(len(pages)),
            9: ThriftI64(start + data_at),
            11: ThriftI64(start) if coded else None,
            12: struct({3: ThriftI64(array.null_count), 5: greatest, 6: least}),
        }
        return struct({2: ThriftI64(0), 3: struct(metadata)}), found["plain_bytes"]


def _encode(column: PageColumn, array: pa.Array, encoding: int) -> tuple[dict[str, int], Any, int]:
    """What the kernel left in its record, the pages, and where in them the first of data is."""
    rows, text_bytes, longest = len(array), 0, 0
    addresses = [buffer.address if buffer else 0 for buffer in (*array.buffers(), None)]
    text_end = addresses[2]
    if column.kind == TEXT:
        offsets = np.frombuffer(array.buffers()[1], np.int64, rows + 1, 8 * array.offset)
        text_end, text_bytes = text_end + int(offsets[-1]), int(offsets[-1] - offsets[0])
        longest = int(np.diff(offsets).max())
        if longest > _LONGEST_TEXT_BYTES:
            raise ValueError(f"column {column.name!r} has a value too long for Parquet; split it")
    # A value takes at most nine bytes besides its text. Halving cuts a page into at most 17.
    page = max(PAGE_BYTES, longest) + 9 * PAGE_ROWS + _SPARE_BYTES
    pages = 3 + rows // PAGE_ROWS + 32 * text_bytes // PAGE_BYTES
    stored = interface.most_squeezed_bytes(9 * rows + text_bytes + PAGE_BYTES)
    rooms = {
        "slots": 8 * MOST_ENTRIES * (encoding == RLE_DICTIONARY),
        "entries": 16 * MOST_ENTRIES * (encoding == RLE_DICTIONARY),
        "words": 8 * rows + 8,
        "levels": 8 * PAGE_ROWS,
        "table": interface.SNAPPY_TABLE_BYTES,
        "page": page,
        "squeezed": interface.most_squeezed_bytes(page) + _SPARE_BYTES,
        "at": stored + pages * (interface.MOST_HEADER_BYTES + _SPARE_BYTES),
    }
    scratch, record = pa.allocate_buffer(sum(rooms.values())), np.zeros(1, TO_ENCODE)
    np.frombuffer(scratch, np.uint8, rooms["slots"])[:] = 0
    starts = scratch.address + np.cumsum([0, *rooms.values()])
    order = interface.UNSIGNED * pa.types.is_unsigned_integer(column.type)
    order += interface.FLOATING * pa.types.is_floating(column.type)
    given = dict(zip(rooms, starts.tolist(), strict=False))
    given |= {
        "rows": rows,
        "first": array.offset,
        "validity": addresses[0] * bool(array.null_count),
    }
    given |= {"values": addresses[1], "text": addresses[2], "text_end": text_end}
    given |= {"optional": column.optional, "kind": column.kind, "size": column.size}
    given |= {"width": column.width, "order": order, "encoding": encoding}
    names = TO_ENCODE.names or ()
    record[0] = tuple(given.get(name, 0) for name in names)
    end = interface.WRITER.cpu.encode(record[0])
    found = dict(zip(names, record[0].tolist(), strict=True))
    written = scratch[given["at"] - scratch.address : end - scratch.address]
    return found, written, found["data_at"] - given["at"]


def _extremes(column: PageColumn, array: pa.Array, found: dict[str, int]) -> list[bytes | None]:
    """The least and the greatest value, as statistics hold them."""
    words = found["least"], found["greatest"]
    if not found["present"]:
        return [None, None]
    if column.kind == TEXT:
        texts = [array[row - array.offset].as_buffer() for row in words]
        fits = max(map(len, texts)) <= _LONGEST_EXTREME_BYTES
        return [text.to_pybytes() if fits else None for text in texts]
    values = np.array(words).astype(f"i{column.size or 1}")
    if pa.types.is_floating(column.type):
        values = values.view(f"f{column.size}")
        if np.isnan(values).any():
            return [None, None]
        values = np.where(values == 0, np.array([-0.0, 0.0], values.dtype), values)
    return [value.tobytes() for value in values]
