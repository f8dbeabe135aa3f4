"""Reads a Parquet file's footer, and checks it against itself and the file's size.

Several of pyarrow's accessors for a column chunk end the process when its metadata is damaged:
``RowGroupMetaData.column``, ``compression`` and ``statistics``. So the chunks' fields are read here
first. Once a file has passed, the first two are safe on it. The third is never used.
"""

import pickle
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spanmem.io.filesystems.paths import InputFile, reporting_damage
from spanmem.io.listing.manifest import manifest_mismatch_error
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, read_footer_bytes
from spanmem.io.parquet.thrift.reader import ABSENT, BINARY, I32, I64, LIST, STRUCT, gather

_CODECS = 8
_UNCOMPRESSED = 0
_PHYSICAL_TYPES = (
    "BOOLEAN",
    "INT32",
    "INT64",
    "INT96",
    "FLOAT",
    "DOUBLE",
    "BYTE_ARRAY",
    "FIXED_LEN_BYTE_ARRAY",
)

# The ids are those of parquet.thrift.
_CHUNKS = [(4, LIST), (1, LIST)]
_METADATA = [(3, STRUCT)]
_STATISTICS = [*_METADATA, (12, STRUCT)]
_SIZE_STATISTICS = [*_METADATA, (16, STRUCT)]
_CHUNK_FIELDS = {
    "crypto_metadata": [(8, STRUCT)],
    "type": [*_METADATA, (1, I32)],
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
_COLUMN_ORDERS = [(7, LIST)]


@dataclass(frozen=True)
class ParquetFooter:
    """A footer that has been checked.

    ``leaves`` describes the leaf columns, and ``leaves_of`` has the numbers of those that each
    column of ``schema`` is stored in. ``rows`` has the rows of each row group. ``chunks`` has each
    field of the column chunks, by its name in parquet.thrift, as a matrix of row groups by leaves.
    """

    message: bytes
    metadata: pq.FileMetaData
    schema: pa.Schema
    leaves: list[Any]
    leaves_of: list[range]
    rows: list[int]
    chunks: dict[str, NDArray[np.int64]]

    @cached_property
    def has_type_order(self) -> NDArray[np.bool_]:
        """Say, for each leaf, whether the file states that its bounds follow its type's order."""
        fields = {"TYPE_ORDER": [(1, STRUCT)]}
        orders = gather(self.message, _COLUMN_ORDERS, len(self.leaves), fields)
        if orders is None:
            return np.zeros(len(self.leaves), np.bool_)
        is_stated: NDArray[np.bool_] = orders["TYPE_ORDER"] != ABSENT
        return is_stated


def read_footer(
    file: InputFile, int96_unit: str = "ns", opened: pa.NativeFile | None = None
) -> ParquetFooter:
    """Read a file's footer in one or two requests. Raise `DamagedData` if it is not sound.

    A file that is ``opened`` already is left open.
    """
    with reporting_damage(file.label, "Parquet"):
        with file.open() if opened is None else nullcontext(opened) as source:
            message = read_footer_bytes(source)
        if file.footer_checksum not in (None, footer_checksum(message)):
            fault = "is damaged, or is not the file that was written under that name"
            raise manifest_mismatch_error(file.label, fault)
        try:
            footer = _parse(message, int96_unit)
            if (footer.chunks["crypto_metadata"] != ABSENT).any():
                raise pa.ArrowInvalid("it has encrypted columns, which spanmem cannot read")
            _check_rows(footer)
            _check_chunks(footer)
            _check_offsets(footer, file.size - len(message))
            _check_names(footer)
        except UnicodeDecodeError:
            raise pa.ArrowInvalid("a name in its footer is not UTF-8") from None
    rows = sum(footer.rows)
    if file.listed_rows not in (None, rows):
        fault = f"has {rows:,} rows, but was written with {file.listed_rows:,}"
        raise manifest_mismatch_error(file.label, fault)
    return footer


def leaf_counts(type: pa.DataType) -> list[int]:
    """Return a 1 for each leaf column that stores a type, and a 0 for each empty struct in it."""
    if isinstance(type, pa.BaseExtensionType):
        return leaf_counts(type.storage_type)
    if not pa.types.is_nested(type):
        return [1]
    children = (type.field(i).type for i in range(type.num_fields))
    return [count for child in children for count in leaf_counts(child)] or [0]


def _parse(message: bytes, int96_unit: str) -> ParquetFooter:
    parsed = pq.ParquetFile(pa.BufferReader(message), coerce_int96_timestamp_unit=int96_unit)
    metadata, schema = parsed.metadata, parsed.schema_arrow
    pickle.dumps(schema)  # which decodes every name and zone, at any depth
    stored = parsed.schema
    leaves = [stored.column(i) for i in range(metadata.num_columns)]
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    starts = [0, *accumulate(sum(leaf_counts(field.type)) for field in schema)]
    fields = gather(message, _CHUNKS, len(groups) * len(leaves), _CHUNK_FIELDS)
    counts = {starts[-1], *(group.num_columns for group in groups)}
    if fields is None or counts != {len(leaves)}:
        raise pa.ArrowInvalid("its row groups do not have the columns of its schema")
    return ParquetFooter(
        message=message,
        metadata=metadata,
        schema=schema,
        leaves=leaves,
        leaves_of=[range(start, end) for start, end in pairwise(starts)],
        rows=[group.num_rows for group in groups],
        chunks={name: values.reshape(len(groups), len(leaves)) for name, values in fields.items()},
    )


def _check_rows(footer: ParquetFooter) -> None:
    """Check that the file, its row groups and their column chunks agree on the number of rows."""
    stated, total = footer.metadata.num_rows, sum(footer.rows)
    # Early versions of parquet-rs left the file's own count at 0.
    if stated not in (0, total) or min(footer.rows, default=0) < 0:
        raise pa.ArrowInvalid(f"it states {stated:,} rows, but its row groups have {total:,}")
    rows = np.array(footer.rows, np.int64)[:, None]
    values = footer.chunks["num_values"]
    is_repeated = np.array([leaf.max_repetition_level > 0 for leaf in footer.leaves], np.bool_)
    is_sound = (values == rows) | (is_repeated & (values > rows) & (rows > 0))
    _require(footer, is_sound, "has another number of values than its row group has rows")


def _check_chunks(footer: ParquetFooter) -> None:
    """Check each column chunk's type, codec, sizes and size statistics against the schema."""
    chunks, leaves = footer.chunks, footer.leaves
    if any(leaf.physical_type not in _PHYSICAL_TYPES for leaf in leaves):
        raise pa.ArrowInvalid("a column of its schema has an unknown type")
    types = np.array([_PHYSICAL_TYPES.index(leaf.physical_type) for leaf in leaves], np.int64)
    _require(footer, chunks["type"] == types, "has another type than in the schema")
    _require(footer, (chunks["codec"] >= 0) & (chunks["codec"] < _CODECS), "has an unknown codec")
    is_compressed = chunks["codec"] != _UNCOMPRESSED
    if is_compressed.any():  # some writers of plain files state the two sizes loosely
        is_as_stored = chunks["total_uncompressed_size"] == chunks["total_compressed_size"]
        _require(footer, is_compressed | is_as_stored, "has lost its codec")
    _require(footer, chunks["total_uncompressed_size"] >= 0, "has a negative size")
    is_text = types == _PHYSICAL_TYPES.index("BYTE_ARRAY")
    is_sound = is_text | (chunks["unencoded_byte_array_data_bytes"] == ABSENT)
    for name, max_levels in (
        ("repetition_level_histogram", [leaf.max_repetition_level for leaf in leaves]),
        ("definition_level_histogram", [leaf.max_definition_level for leaf in leaves]),
    ):
        is_sound &= (chunks[name] <= 0) | (chunks[name] == np.array(max_levels, np.int64) + 1)
    _require(footer, is_sound, "has size statistics that do not fit its type")


def _check_offsets(footer: ParquetFooter, data_bytes: int) -> None:
    """Check that each column chunk lies within the file's data, and begins at its own byte."""
    data = footer.chunks["data_page_offset"]
    dictionary = footer.chunks["dictionary_page_offset"]
    starts = np.where((dictionary > 0) & (dictionary < data), dictionary, data)
    sizes = footer.chunks["total_compressed_size"]
    is_empty = footer.chunks["num_values"] == 0
    is_inside = (starts > 0) & (sizes > 0) & (sizes <= data_bytes - starts)
    _require(footer, is_empty | is_inside, "lies outside the file's data")
    ordered = np.sort(starts[~is_empty])
    if (ordered[1:] == ordered[:-1]).any():
        raise pa.ArrowInvalid("two of its column chunks begin at the same byte")


def _check_names(footer: ParquetFooter) -> None:
    """Check the schema's names against the first row group's, or a column might seem absent.

    Names within lists are not checked, since writers differ on them.
    """
    paths = [leaf.path for leaf in footer.leaves]
    if not footer.rows:
        return
    group = footer.metadata.row_group(0)
    for number, leaf in enumerate(footer.leaves):
        if not leaf.max_repetition_level and group.column(number).path_in_schema != paths[number]:
            raise pa.ArrowInvalid(f"column {paths[number]!r} has another name in row group 0")


def _require(footer: ParquetFooter, is_sound: NDArray[np.bool_], fault: str) -> None:
    """Raise for the first column chunk that is not sound, naming it."""
    if not is_sound.all():
        group, leaf = np.argwhere(~is_sound)[0]
        raise pa.ArrowInvalid(f"column {footer.leaves[leaf].path!r} in row group {group} {fault}")
