"""Writes a Parquet file of flat columns with the page kernels.

The footer is the one that pyarrow writes for an empty file, with our row groups put in. The numbers
in the dicts are the field ids of parquet.thrift.
"""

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
from spanmem.io.parquet.pages.interface import ENCODE_PARAMETERS, MAX_ENTRIES, PAGE_BYTES, PAGE_ROWS
from spanmem.io.parquet.thrift.writer import EncodedStruct, ThriftI64, fields, struct
from spanmem.io.parquet.writer.encodings import empty_file
from spanmem.table.layout import as_large

_MAGIC = b"PAR1"
_NO_ROWS = fields({3: ThriftI64(0), 4: []}, after=2)
_PHYSICAL = {"BOOLEAN": 0, "INT32": 1, "INT64": 2, "FLOAT": 4, "DOUBLE": 5, "BYTE_ARRAY": 6}
_ENCODINGS = {None: RLE_DICTIONARY, "PLAIN": PLAIN, "DELTA_BINARY_PACKED": DELTA_BINARY_PACKED}
_SNAPPY = 1
_MAX_ROWS = 1 << 20  # in a row group, which bounds the scratch space
_LONGEST_EXTREME_BYTES = 4096
_LONGEST_TEXT_BYTES = 1 << 30
_SPARE_BYTES = 256


class FlatParquetWriter:
    """Stands in for pyarrow's ``ParquetWriter``, for flat tables whose text has the large types.

    Make one with `open`. Leaving it as a context manager writes the footer.
    """

    def __init__(
        self,
        sink: pa.NativeFile,
        columns: list[PageColumn],
        physical_types: list[int],
        encodings: dict[str, str],
        footer_parts: list[bytes],
    ) -> None:
        self._sink = sink
        self._columns = columns
        self._physical_types = physical_types
        self._encodings = encodings
        self._footer_parts = footer_parts
        self._groups: list[EncodedStruct] = []
        self._rows = 0
        self._position = len(_MAGIC)

    @classmethod
    def open(cls, sink: pa.NativeFile, schema: pa.Schema, options: dict[str, Any]) -> Self | None:
        """Begin a file with pyarrow's ``options``.

        Return None, with nothing written, unless the kernels can encode every column.
        """
        empty = empty_file(schema, new_file_id(), **options)
        metadata = pq.read_metadata(pa.BufferReader(empty))
        columns = flat_columns(metadata, metadata.schema.to_arrow_schema().names) or []
        if [column.type for column in columns] != [as_large(type) or type for type in schema.types]:
            return None
        footer_parts = _split_footer(empty, metadata)
        leaves = list(metadata.schema)
        if len(footer_parts) != 2 or any(leaf.physical_type not in _PHYSICAL for leaf in leaves):
            return None
        physical_types = [_PHYSICAL[leaf.physical_type] for leaf in leaves]
        sink.write(_MAGIC)
        return cls(sink, columns, physical_types, options.get("column_encoding", {}), footer_parts)

    def write_table(self, table: pa.Table, row_group_size: int) -> None:
        """Write a table as row groups of even size."""
        groups = -(-len(table) // min(row_group_size, _MAX_ROWS))
        for group in range(groups):
            start = len(table) * group // groups
            end = len(table) * (group + 1) // groups
            self._write_group(table[start:end])

    def _write_group(self, table: pa.Table) -> None:
        start, chunks, plain_bytes = self._position, [], 0
        for column, values in zip(self._columns, table.columns, strict=True):
            whole = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
            chunk, nbytes = self._write_chunk(column, whole)
            chunks.append(chunk)
            plain_bytes += nbytes
        row_group = {
            1: chunks,  # columns
            2: ThriftI64(plain_bytes),  # total_byte_size
            3: ThriftI64(len(table)),  # num_rows
            5: ThriftI64(start),  # file_offset
            6: ThriftI64(self._position - start),  # total_compressed_size
        }
        self._groups.append(struct(row_group))
        self._rows += len(table)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            rows = fields({3: ThriftI64(self._rows), 4: self._groups}, after=2)
            footer = rows.join(self._footer_parts)
            self._sink.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _write_chunk(self, column: PageColumn, array: pa.Array) -> tuple[EncodedStruct, int]:
        """Write a column chunk. Return its ``ColumnChunk`` struct, and its uncompressed size."""
        if array.null_count and not column.optional:
            raise ValueError(f"column {column.name!r} has nulls, but is declared not nullable")
        encoding = _ENCODINGS[self._encodings.get(column.name)]
        found, pages, data_at = _encode(column, array, PLAIN if column.kind == BITS else encoding)
        start, coded = self._position, found["encoding"] == RLE_DICTIONARY
        self._sink.write(pages)
        self._position += len(pages)
        least, greatest = _min_and_max(column, array, found)
        metadata = {
            1: self._physical_types[column.leaf],  # type
            2: [*[PLAIN] * coded, RLE, found["encoding"]],  # encodings
            3: [column.name.encode()],  # path_in_schema
            4: _SNAPPY,  # codec
            5: ThriftI64(len(array)),  # num_values
            6: ThriftI64(found["plain_bytes"]),  # total_uncompressed_size
            7: ThriftI64(len(pages)),  # total_compressed_size
            9: ThriftI64(start + data_at),  # data_page_offset
            11: ThriftI64(start) if coded else None,  # dictionary_page_offset
            12: struct({3: ThriftI64(array.null_count), 5: greatest, 6: least}),  # statistics
        }
        return struct({2: ThriftI64(0), 3: struct(metadata)}), found["plain_bytes"]


def _split_footer(empty: bytes, metadata: pq.FileMetaData) -> list[bytes]:
    """Return the parts of an empty file's footer before and after its rows, with us as its writer.

    There are not two parts if the footer is not laid out as expected.
    """
    footer = empty[-8 - metadata.serialized_size : -8]
    their_name = fields({6: metadata.created_by.encode()}, after=5)
    our_name = fields({6: f"spanmem version {__version__}".encode()}, after=5)
    head, _, tail = footer.rpartition(their_name)
    return (head + our_name + tail).split(_NO_ROWS) if head else []


def _encode(column: PageColumn, array: pa.Array, encoding: int) -> tuple[dict[str, int], Any, int]:
    """Run the kernel. Return its record, the pages, and the offset of the first data page."""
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
    stored = interface.max_compressed_bytes(9 * rows + text_bytes + PAGE_BYTES)
    dictionary_entries = MAX_ENTRIES if encoding == RLE_DICTIONARY else 0
    scratch_sizes = {
        "slots": 8 * dictionary_entries,
        "entries": 16 * dictionary_entries,
        "words": 8 * rows + 8,
        "levels": 8 * PAGE_ROWS,
        "table": interface.SNAPPY_TABLE_BYTES,
        "page": page,
        "compressed": interface.max_compressed_bytes(page) + _SPARE_BYTES,
        "at": stored + pages * (interface.MAX_HEADER_BYTES + _SPARE_BYTES),
    }
    scratch = pa.allocate_buffer(sum(scratch_sizes.values()))
    record = np.zeros(1, ENCODE_PARAMETERS)
    np.frombuffer(scratch, np.uint8, scratch_sizes["slots"])[:] = 0
    starts = scratch.address + np.cumsum([0, *scratch_sizes.values()])
    if pa.types.is_unsigned_integer(column.type):
        order = interface.UNSIGNED
    elif pa.types.is_floating(column.type):
        order = interface.FLOATING
    else:
        order = interface.SIGNED
    given = dict(zip(scratch_sizes, starts.tolist(), strict=False))
    given |= {
        "rows": rows,
        "first": array.offset,
        "validity": addresses[0] if array.null_count else 0,
        "values": addresses[1],
        "text": addresses[2],
        "text_end": text_end,
        "optional": column.optional,
        "kind": column.kind,
        "size": column.size,
        "width": column.width,
        "order": order,
        "encoding": encoding,
    }
    names = ENCODE_PARAMETERS.names or ()
    record[0] = tuple(given.get(name, 0) for name in names)
    end = interface.WRITER.cpu.encode(record[0])
    found = dict(zip(names, record[0].tolist(), strict=True))
    written = scratch[given["at"] - scratch.address : end - scratch.address]
    return found, written, found["data_at"] - given["at"]


def _min_and_max(column: PageColumn, array: pa.Array, found: dict[str, int]) -> list[bytes | None]:
    """Return the least and the greatest value, encoded as statistics hold them."""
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
