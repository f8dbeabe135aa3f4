"""Reads a Parquet file's footer, and checks it against itself and the file's size.

Several of pyarrow's accessors for a column chunk end the process when its metadata is damaged:
``RowGroupMetaData.column``, ``compression`` and ``statistics``. So the chunks' fields are read here
first. Once a file has passed, the first two are safe on it. The third is never used.
"""

import pickle
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from spanmem.io.filesystems.paths import InputFile, reporting_damage
from spanmem.io.listing.manifest import manifest_mismatch_error
from spanmem.io.parquet.enums import BYTE_ARRAY, LZ4_RAW, PHYSICAL_TYPE_NAMES, UNCOMPRESSED
from spanmem.io.parquet.metadata.file_metadata import (
    FileMetadata,
    columns_mismatch_error,
    parse_file_metadata,
)
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, read_footer_bytes
from spanmem.io.parquet.metadata.footer_cache import FooterCache
from spanmem.io.parquet.thrift.reader import ABSENT, LENGTH_MASK, MalformedThrift, binaries_of

_Value = TypeVar("_Value")
_LEAF_BYTES = 2048  # in pyarrow's two schemas

FooterKey = tuple[bytes, int, str]
"""A digest of a footer's bytes, the size of its file, and the unit of its 96-bit timestamps."""


@dataclass(frozen=True)
class ParquetFooter:
    """A footer that has been checked.

    ``leaves`` describes the leaf columns, and ``leaves_of`` has the numbers of those that each
    column of ``schema`` is stored in. ``rows`` has the rows of each row group. ``has_type_order``
    says, for each leaf, whether the file states that its bounds follow its type's order.

    ``chunks`` has each field of the column chunks, by its name in parquet.thrift, as a read-only
    matrix of row groups by leaves. A field that a chunk lacks is `ABSENT`, as is an empty
    ``file_path``, and a binary or a list is its extent in ``message``. ``chunks["start"]`` is the
    position of each chunk's first byte in the file.
    """

    label: str
    key: FooterKey
    message: bytes
    schema: pa.Schema
    leaves: list[Any]
    leaves_of: list[range]
    rows: list[int]
    chunks: dict[str, NDArray[np.int64]]
    created_by: str
    has_type_order: list[bool]
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def derived(self, name: Hashable, compute: Callable[[], _Value]) -> _Value:
        """Return what ``compute`` finds from this footer alone, and keep it under a name."""
        if name not in self.memo:
            self.memo[name] = compute()
        value: _Value = self.memo[name]
        return value

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        """The whole footer as pyarrow parses it, which is slow and large. May be `DamagedData`."""
        with reporting_damage(self.label, "Parquet"):
            return pq.read_metadata(pa.BufferReader(self.message))


@dataclass(frozen=True)
class _CachedFooter:
    """A checked footer. If it has extension types, which come and go, its schema is read anew."""

    metadata: FileMetadata
    footer: ParquetFooter
    has_extensions: bool

    @property
    def nbytes(self) -> int:
        # The message counts twice, to leave room for what is derived from it.
        own_bytes = 2 * len(self.footer.message) + _LEAF_BYTES * len(self.footer.leaves)
        return self.metadata.nbytes + own_bytes

    def for_file(self, label: str) -> ParquetFooter:
        if self.has_extensions:
            return _with_schema(self.metadata, label, self.footer.message, self.footer.key)
        return replace(self.footer, label=label)


_CHECKED_FOOTERS = FooterCache[_CachedFooter](max_bytes=64 << 20)  # about 150,000 column chunks


def recall_footer(file: InputFile, key: FooterKey) -> ParquetFooter:
    """Return a footer that was read before. If it must be read again, it must be the same."""
    if cached := _CHECKED_FOOTERS.get(key):
        return cached.for_file(file.label)
    return read_footer_again(file, key)


def read_footer_again(
    file: InputFile, key: FooterKey, opened: pa.NativeFile | None = None
) -> ParquetFooter:
    """Do as `read_footer`, and raise if the file has changed since its footer had this key."""
    _, _, int96_unit = key
    footer = read_footer(file, int96_unit, opened)
    if footer.key != key:
        raise file.changed()
    return footer


def read_footer(
    file: InputFile, int96_unit: str = "ns", opened: pa.NativeFile | None = None
) -> ParquetFooter:
    """Read a file's footer in one or two requests. Raise `DamagedData` if it is not sound.

    A file that is ``opened`` already is left open. The bytes are read every time, but those that
    were checked lately are not parsed and checked again.
    """
    with reporting_damage(file.label, "Parquet"):
        with file.open() if opened is None else nullcontext(opened) as source:
            message = read_footer_bytes(source)
        if file.footer_checksum is not None and file.footer_checksum != footer_checksum(message):
            fault = "is damaged, or is not the file that was written under that name"
            raise manifest_mismatch_error(file.label, fault)
        try:
            footer = _checked_footer(file, message, int96_unit)
        except MalformedThrift:
            raise pa.ArrowInvalid("its footer is malformed") from None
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


def decoded_bytes(leaf: Any, values: int, uncompressed_bytes: int) -> int:
    """Estimate a column chunk's decoded size from what the footer states.

    Numbers take up to 8 bytes decoded, and the view or offset of a text up to 16.
    """
    if leaf.physical_type == "BYTE_ARRAY":
        return 16 * values + uncompressed_bytes
    return values * max(int(leaf.length), 16 if leaf.precision > 0 else 8)


def _checked_footer(file: InputFile, message: bytes, int96_unit: str) -> ParquetFooter:
    key = (xxh3_128_digest(message), file.size, int96_unit)
    if cached := _CHECKED_FOOTERS.get(key):
        return cached.for_file(file.label)
    if message.endswith(b"PARE"):
        raise pa.ArrowInvalid("it is encrypted, which spanmem cannot read")
    metadata = parse_file_metadata(message)
    footer = _with_schema(metadata, file.label, message, key)
    if (footer.chunks["crypto_metadata"] != ABSENT).any():
        raise pa.ArrowInvalid("it has encrypted columns, which spanmem cannot read")
    _check_rows(footer, metadata.stated_rows)
    _check_chunks(footer)
    _check_offsets(footer, file.size - len(message))
    _check_names(footer)
    has_extensions = b"ARROW:extension:" in footer.schema.serialize().to_pybytes()
    _CHECKED_FOOTERS.add(key, _CachedFooter(metadata, footer, has_extensions))
    return replace(footer)  # a copy, so that the cache never holds pyarrow's `metadata`


def _with_schema(
    metadata: FileMetadata, label: str, message: bytes, key: FooterKey
) -> ParquetFooter:
    """Have pyarrow read the schema."""
    _, _, int96_unit = key
    source = pa.BufferReader(metadata.without_row_groups)
    parsed = pq.ParquetFile(source, coerce_int96_timestamp_unit=int96_unit)
    schema, stored = parsed.schema_arrow, parsed.schema
    pickle.dumps(schema)  # which decodes every name and zone, at any depth
    leaves = [stored.column(i) for i in range(len(stored))]
    starts = [0, *accumulate(sum(leaf_counts(type)) for type in schema.types)]
    shape = (len(metadata.rows), len(leaves))
    if starts[-1] != len(leaves) or (metadata.rows and metadata.chunks["type"].shape != shape):
        raise columns_mismatch_error()
    has_orders = len(metadata.type_orders) == len(leaves)
    return ParquetFooter(
        label=label,
        key=key,
        message=message,
        schema=schema,
        leaves=leaves,
        leaves_of=[range(start, end) for start, end in pairwise(starts)],
        rows=list(metadata.rows),
        chunks={name: matrix.reshape(shape) for name, matrix in metadata.chunks.items()},
        created_by=metadata.created_by,
        has_type_order=list(metadata.type_orders) if has_orders else [False] * len(leaves),
    )


def _check_rows(footer: ParquetFooter, stated: int) -> None:
    """Check that the file, its row groups and their column chunks agree on the number of rows."""
    total = sum(footer.rows)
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
    if any(leaf.physical_type not in PHYSICAL_TYPE_NAMES for leaf in leaves):
        raise pa.ArrowInvalid("a column of its schema has an unknown type")
    types = np.array([PHYSICAL_TYPE_NAMES.index(leaf.physical_type) for leaf in leaves], np.int64)
    _require(footer, chunks["type"] == types, "has another type than in the schema")
    _require(footer, (chunks["codec"] >= 0) & (chunks["codec"] <= LZ4_RAW), "has an unknown codec")
    is_compressed = chunks["codec"] != UNCOMPRESSED
    if is_compressed.any():  # some writers of plain files state the two sizes loosely
        is_as_stored = chunks["total_uncompressed_size"] == chunks["total_compressed_size"]
        _require(footer, is_compressed | is_as_stored, "has lost its codec")
    _require(footer, chunks["total_uncompressed_size"] >= 0, "has a negative size")
    is_text = types == BYTE_ARRAY
    is_sound = is_text | (chunks["unencoded_byte_array_data_bytes"] == ABSENT)
    for name, max_levels in (
        ("repetition_level_histogram", [leaf.max_repetition_level for leaf in leaves]),
        ("definition_level_histogram", [leaf.max_definition_level for leaf in leaves]),
    ):
        lengths = np.where(chunks[name] == ABSENT, 0, chunks[name] & LENGTH_MASK)
        is_sound &= (lengths == 0) | (lengths == np.array(max_levels, np.int64) + 1)
    _require(footer, is_sound, "has size statistics that do not fit its type")


def _check_offsets(footer: ParquetFooter, data_bytes: int) -> None:
    """Check that each column chunk lies within the file's data, and begins at its own byte."""
    starts = footer.chunks["start"]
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
    extents = footer.chunks["path_in_schema"][0].tolist()
    for leaf, path, extent in zip(footer.leaves, paths, extents, strict=True):
        stated = b".".join(binaries_of(footer.message, extent))
        if not leaf.max_repetition_level and stated != path.encode():
            raise pa.ArrowInvalid(f"column {path!r} has another name in row group 0")


def _require(footer: ParquetFooter, is_sound: NDArray[np.bool_], fault: str) -> None:
    """Raise for the first column chunk that is not sound, naming it."""
    if not is_sound.all():
        group, leaf = np.argwhere(~is_sound)[0]
        raise pa.ArrowInvalid(f"column {footer.leaves[leaf].path!r} in row group {group} {fault}")
