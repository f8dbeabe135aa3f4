"""Lists the pages of a column chunk from their headers, since the footer lacks their sizes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.io.parquet.enums import (
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
)
from spanmem.io.parquet.thrift.reader import (
    FALSE,
    I32,
    STRUCT,
    MalformedThrift,
    Selection,
    ThriftReader,
)

_USUAL_HEADER_BYTES = 1 << 10
_MAX_HEADER_BYTES = 16 << 20  # pyarrow's limit too
PADDING_BYTES = 100  # early parquet-mr left a dictionary's header out of its chunk's size

# The ids are those of parquet.thrift.
_V1, _DICTIONARY, _V2 = (5, STRUCT), (7, STRUCT), (8, STRUCT)
_HEADER = Selection.of(
    {
        "type": [(1, I32)],
        "uncompressed_page_size": [(2, I32)],
        "compressed_page_size": [(3, I32)],
        "crc": [(4, I32)],
        "v1.num_values": [_V1, (1, I32)],
        "v1.encoding": [_V1, (2, I32)],
        "v1.definition_level_encoding": [_V1, (3, I32)],
        "dictionary.num_values": [_DICTIONARY, (1, I32)],
        "dictionary.encoding": [_DICTIONARY, (2, I32)],
        "v2.num_values": [_V2, (1, I32)],
        "v2.encoding": [_V2, (4, I32)],
        "v2.definition_levels_byte_length": [_V2, (5, I32)],
        "v2.repetition_levels_byte_length": [_V2, (6, I32)],
        "v2.is_uncompressed": [_V2, (7, FALSE)],
    }
)
_PREFIXES = {DATA_PAGE: "v1", DICTIONARY_PAGE: "dictionary", DATA_PAGE_V2: "v2"}


@dataclass(frozen=True)
class PageHeader:
    """Describes a dictionary or data page, whose ``stored_bytes`` begin at ``start`` in the file.

    ``plain_bytes`` is its size decompressed, and ``values`` counts nulls too. A page of version 2
    begins with ``level_bytes`` that are never compressed.
    """

    kind: int
    start: int
    stored_bytes: int
    plain_bytes: int
    checksum: int | None
    values: int
    encoding: int
    level_encoding: int = RLE
    level_bytes: int = 0
    compressed: bool = True

    @property
    def is_dictionary(self) -> bool:
        return self.kind == DICTIONARY_PAGE

    @property
    def holds_codes(self) -> bool:
        return not self.is_dictionary and self.encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY)


def byte_range(chunk: Any, file_bytes: int) -> tuple[int, int]:
    """Return the start and end of all that a reader may read for a column chunk."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, min(start + chunk.total_compressed_size + PADDING_BYTES, file_bytes)


def walk_pages(source: pa.NativeFile, chunk: Any) -> Iterator[PageHeader]:
    """Read the header of each page of a column chunk. Raise unless their values add up."""
    position, end = byte_range(chunk, source.size())
    missing = chunk.num_values
    while missing > 0:
        header, start = _read_header(source, position, end)
        page = _describe(header, start)
        position = start + header["compressed_page_size"]
        if position > end:
            raise pa.ArrowInvalid(f"a page of {chunk.path_in_schema!r} ends beyond its column")
        if page:
            yield page
            missing -= 0 if page.is_dictionary else page.values
    if missing:
        raise pa.ArrowInvalid(f"{chunk.path_in_schema!r} has more values than its footer states")


def _read_header(source: pa.NativeFile, position: int, end: int) -> tuple[dict[str, int], int]:
    """Return a header's fields and the position after it. Statistics can make one long."""
    nbytes = _USUAL_HEADER_BYTES
    while True:
        reader = ThriftReader(source.read_at(min(nbytes, end - position), position))
        with suppress(MalformedThrift):
            header = reader.struct(_HEADER)
            return header, position + reader.position
        if nbytes >= min(end - position, _MAX_HEADER_BYTES):
            raise pa.ArrowInvalid("a page header is malformed or cut off")
        nbytes *= 16


def _describe(header: dict[str, int], start: int) -> PageHeader | None:
    """Check a header's fields. Return None for the kinds of page that readers pass over."""
    kind = _required(header, "type")
    plain_bytes = _required(header, "uncompressed_page_size")
    stored_bytes = _required(header, "compressed_page_size")
    if kind not in _PREFIXES:
        return None
    level_encoding, level_bytes = RLE, 0
    if kind == DATA_PAGE:
        level_encoding = _required(header, "v1.definition_level_encoding")
    elif kind == DATA_PAGE_V2:
        level_bytes = _required(header, "v2.definition_levels_byte_length")
        level_bytes += _required(header, "v2.repetition_levels_byte_length")
        if level_bytes > min(stored_bytes, plain_bytes):
            raise pa.ArrowInvalid("a page's levels are longer than the page")
    return PageHeader(
        kind=kind,
        start=start,
        stored_bytes=stored_bytes,
        plain_bytes=plain_bytes,
        checksum=header["crc"] & 0xFFFF_FFFF if "crc" in header else None,
        values=_required(header, f"{_PREFIXES[kind]}.num_values"),
        encoding=_required(header, f"{_PREFIXES[kind]}.encoding"),
        level_encoding=level_encoding,
        level_bytes=level_bytes,
        compressed=not (kind == DATA_PAGE_V2 and "v2.is_uncompressed" in header),
    )


def _required(header: dict[str, int], field: str) -> int:
    value = header.get(field, -1)
    if not 0 <= value < 1 << 31:
        raise pa.ArrowInvalid("a page header lacks a field")
    return value
