"""Parses a footer's FileMetaData into a matrix for each field of its column chunks.

A footer may describe a million column chunks, so they are read in bulk. Nothing says where one
begins, but they all begin alike. So every place that looks like a start is read as one, and a row
group takes those results if its list of chunks starts at such a place, and each chunk ends where
the next begins. That makes them what reading in order would give. Any other row group is read in
order.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.io.parquet.metadata.footer_bytes import TRAILER_BYTES, with_trailer
from spanmem.io.parquet.thrift.bulk_reader import FAILED, BulkThriftReader, Positions
from spanmem.io.parquet.thrift.reader import (
    ABSENT,
    BINARY,
    I32,
    I64,
    LENGTH_MASK,
    LIST,
    STRUCT,
    MalformedThrift,
    Selection,
    ThriftReader,
)

BULK_FROM_BYTES = 8 << 10
"""The smallest footer that repays NumPy's cost for each call."""

# The ids are those of parquet.thrift.
_FILE_ROWS, _ROW_GROUPS, _CREATED_BY, _COLUMN_ORDERS = (3, I64), (4, LIST), (6, BINARY), (7, LIST)
_GROUP_COLUMNS, _GROUP_ROWS = (1, LIST), (3, I64)
_METADATA = [(3, STRUCT)]
_STATISTICS = [*_METADATA, (12, STRUCT)]
_SIZE_STATISTICS = [*_METADATA, (16, STRUCT)]
_CHUNK_FIELDS = {
    "file_path": [(1, BINARY)],
    "crypto_metadata": [(8, STRUCT)],
    "type": [*_METADATA, (1, I32)],
    "path_in_schema": [*_METADATA, (3, LIST)],
    "codec": [*_METADATA, (4, I32)],
    "num_values": [*_METADATA, (5, I64)],
    "total_uncompressed_size": [*_METADATA, (6, I64)],
    "total_compressed_size": [*_METADATA, (7, I64)],
    "data_page_offset": [*_METADATA, (9, I64)],
    "dictionary_page_offset": [*_METADATA, (11, I64)],
    "max": [*_STATISTICS, (1, BINARY)],
    "min": [*_STATISTICS, (2, BINARY)],
    "null_count": [*_STATISTICS, (3, I64)],
    "max_value": [*_STATISTICS, (5, BINARY)],
    "min_value": [*_STATISTICS, (6, BINARY)],
    "unencoded_byte_array_data_bytes": [*_SIZE_STATISTICS, (1, I64)],
    "repetition_level_histogram": [*_SIZE_STATISTICS, (2, LIST)],
    "definition_level_histogram": [*_SIZE_STATISTICS, (3, LIST)],
}
_CHUNK = Selection.of(_CHUNK_FIELDS)
_COLUMN_ORDER = Selection.of({"TYPE_ORDER": [(1, STRUCT)]})
_NO_STRUCTS = bytes([STRUCT])  # as a list


@dataclass(frozen=True)
class FileMetadata:
    """What a footer states, before any check.

    ``without_row_groups`` is a footer with all but those, from which pyarrow reads the schema.
    ``rows`` has the rows of each row group, and ``stated_rows`` those of the file.
    ``chunks`` is as in `ParquetFooter`. ``type_orders`` says, for each entry of the column orders,
    whether it is the order of the column's type.
    """

    without_row_groups: bytes
    stated_rows: int
    rows: list[int]
    chunks: dict[str, NDArray[np.int64]]
    created_by: str
    type_orders: list[bool]

    @property
    def nbytes(self) -> int:
        """About how much memory this holds."""
        python_bytes = 4096 + 40 * len(self.rows) + 8 * len(self.type_orders)
        matrix_bytes = sum(matrix.nbytes for matrix in self.chunks.values())
        return python_bytes + matrix_bytes + len(self.without_row_groups) + len(self.created_by)


def parse_file_metadata(footer: bytes) -> FileMetadata:
    """Parse a footer that ends with its trailer. Raise `MalformedThrift` or `ArrowInvalid`."""
    message = footer[:-TRAILER_BYTES]
    reader = ThriftReader(message)
    stated_rows, created_by = ABSENT, b""
    type_orders: list[bool] = []
    row_groups = None
    for field in reader.fields():
        if field == _ROW_GROUPS:
            before = message[: reader.position]
            row_groups = _read_row_groups(reader, _ChunkReader(message))
            after = message[reader.position :]
        elif field == _FILE_ROWS:
            stated_rows = reader.integer()
        elif field == _CREATED_BY:
            created_by = reader.binary()
        elif field == _COLUMN_ORDERS:
            type_orders = [bool(reader.struct(_COLUMN_ORDER)) for _ in range(reader.struct_count())]
        else:
            reader.skip(field[1])
    if row_groups is None:
        raise MalformedThrift
    return FileMetadata(
        without_row_groups=with_trailer(before + _NO_STRUCTS + after),
        stated_rows=stated_rows,
        rows=[group.rows for group in row_groups],
        chunks=_matrices(row_groups),
        created_by=created_by.decode(errors="replace"),
        type_orders=type_orders,
    )


def columns_mismatch_error() -> pa.ArrowInvalid:
    """Return the error for a row group with too many or too few column chunks."""
    return pa.ArrowInvalid("its row groups do not have the columns of its schema")


@dataclass(frozen=True)
class _RowGroup:
    """A row group, whose ``chunks`` have a row for each field and a column for each leaf."""

    rows: int
    chunks: NDArray[np.int64]


class _ChunkReader:
    """Reads the lists of column chunks in one message."""

    def __init__(self, message: bytes) -> None:
        self._starts: Positions = np.empty(0, np.int64)
        if len(message) < BULK_FROM_BYTES:
            return
        bulk = BulkThriftReader(message)
        self._starts = _likely_chunk_starts(bulk)
        self._found = bulk.structs(self._starts, _CHUNK_FIELDS)
        is_followed = self._found.ends[:-1] == self._starts[1:]
        # The last of each run of candidates that follow each other without a gap.
        self._run_ends = [*np.flatnonzero(~is_followed).tolist(), len(self._starts) - 1]

    def read(self, reader: ThriftReader) -> NDArray[np.int64]:
        """Read the list at the reader's position, as the chunks of a `_RowGroup`."""
        count = reader.struct_count()
        first = int(self._starts.searchsorted(reader.position))
        if self._is_run(reader.position, first, count):
            reader.position = int(self._found.ends[first + count - 1])
            return self._found.values[:, first : first + count]
        chunks = [_read_chunk(reader) for _ in range(count)]
        return np.array(chunks, np.int64).reshape(count, len(_CHUNK_FIELDS)).T

    def _is_run(self, position: int, first: int, count: int) -> bool:
        """Say whether the ``count`` structs from ``position`` are the candidates from ``first``."""
        if not count or first == len(self._starts) or self._starts[first] != position:
            return False
        last = first + count - 1
        run_end = self._run_ends[bisect_left(self._run_ends, first)]
        return last <= run_end and self._found.ends[last] != FAILED


def _likely_chunk_starts(bulk: BulkThriftReader) -> Positions:
    """Find where a ``file_offset`` is followed by ``meta_data``, its type and its encodings."""
    starts = bulk.find(_field_header(2, I64))
    _, after = bulk.varints(starts + 1)
    is_likely = bulk.bytes_at(after) == _field_header(1, STRUCT)
    is_likely &= bulk.bytes_at(after + 1) == _field_header(1, I32)
    is_likely &= bulk.bytes_at(after + 3) == _field_header(1, LIST)
    likely: Positions = starts[is_likely]
    return likely


def _field_header(id_step: int, kind: int) -> int:
    return id_step << 4 | kind


def _read_chunk(reader: ThriftReader) -> list[int]:
    found = reader.struct(_CHUNK)
    if "type" not in found:  # which also keeps a run of zeros from becoming millions of chunks
        raise MalformedThrift
    return [found.get(name, ABSENT) for name in _CHUNK_FIELDS]


def _read_row_groups(reader: ThriftReader, chunk_reader: _ChunkReader) -> list[_RowGroup]:
    groups = []
    for _ in range(reader.struct_count()):
        rows, chunks = None, None
        for field in reader.fields():
            if field == _GROUP_COLUMNS:
                chunks = chunk_reader.read(reader)
            elif field == _GROUP_ROWS:
                rows = reader.integer()
            else:
                reader.skip(field[1])
        if rows is None or chunks is None:
            raise MalformedThrift
        groups.append(_RowGroup(rows, chunks))
    return groups


def _matrices(groups: list[_RowGroup]) -> dict[str, NDArray[np.int64]]:
    """Return each field as a read-only matrix of row groups by leaves."""
    if len({group.chunks.shape for group in groups}) > 1:
        raise columns_mismatch_error()
    if groups:
        fields = np.stack([group.chunks for group in groups], axis=1)
    else:
        fields = np.empty((len(_CHUNK_FIELDS), 0, 0), np.int64)
    chunks = dict(zip(_CHUNK_FIELDS, np.ascontiguousarray(fields), strict=True))

    is_empty_path = (chunks["file_path"] & LENGTH_MASK) == 0
    chunks["file_path"][is_empty_path] = ABSENT
    # Some writers give a dictionary's offset as 0 where there is none.
    data, dictionary = chunks["data_page_offset"], chunks["dictionary_page_offset"]
    chunks["start"] = np.where((dictionary > 0) & (dictionary < data), dictionary, data)
    for matrix in chunks.values():
        matrix.flags.writeable = False
    return chunks
