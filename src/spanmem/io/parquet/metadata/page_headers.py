"""The pages of a column chunk, from their headers. The footer does not give their sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.io.parquet.pages.columns import (
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
)
from spanmem.io.parquet.thrift.reader import Struct, ThriftReader, TruncatedThrift

_USUAL_HEADER_BYTES = 1 << 10
_MAX_HEADER_BYTES = 16 << 20  # pyarrow's limit too
_PADDING_BYTES = 100  # early parquet-mr left a dictionary's header out of its chunk's size
_DETAILS = {DATA_PAGE: 5, DICTIONARY_PAGE: 7, DATA_PAGE_V2: 8}  # field ids in a page header


@dataclass(frozen=True)
class PageHeader:
    """A dictionary or data page, whose ``stored_bytes`` lie in the file from ``start`` on.

    ``values`` counts nulls too. A page of version 2 begins with ``level_bytes`` that are never
    compressed.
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
    return start, min(start + chunk.total_compressed_size + _PADDING_BYTES, file_bytes)


def walk_pages(source: pa.NativeFile, chunk: Any) -> Iterator[PageHeader]:
    """Read the header of each page of a column chunk. Raise unless their values add up."""
    position, end = byte_range(chunk, source.size())
    missing = chunk.num_values
    while missing > 0:
        header, start = _read_header(source, position, end)
        page = _describe(header, start)
        position = start + header[3]
        if position > end:
            raise pa.ArrowInvalid(f"a page of {chunk.path_in_schema!r} ends beyond its column")
        if page:
            yield page
            missing -= 0 if page.is_dictionary else page.values
    if missing:
        raise pa.ArrowInvalid(f"{chunk.path_in_schema!r} has more values than its footer states")


def _read_header(source: pa.NativeFile, position: int, end: int) -> tuple[Struct, int]:
    """Return a header and the position after it. Statistics can make one long."""
    nbytes = _USUAL_HEADER_BYTES
    while True:
        reader = ThriftReader(source.read_at(min(nbytes, end - position), position))
        try:
            return reader.struct(), position + reader.position
        except TruncatedThrift:
            if nbytes >= min(end - position, _MAX_HEADER_BYTES):
                raise pa.ArrowInvalid("a page header is cut off") from None
            nbytes *= 16


def _describe(header: Struct, start: int) -> PageHeader | None:
    """Return None for the kinds of page that readers pass over."""
    kind, plain_bytes, stored_bytes = (_count(header, field) for field in (1, 2, 3))
    if kind not in _DETAILS:
        return None
    details, checksum = header.get(_DETAILS[kind]), header.get(4)
    checksum = checksum & 0xFFFF_FFFF if isinstance(checksum, int) else None
    common = (kind, start, stored_bytes, plain_bytes, checksum, _count(details, 1))
    if kind == DICTIONARY_PAGE:
        return PageHeader(*common, encoding=_count(details, 2))
    if kind == DATA_PAGE:
        return PageHeader(*common, encoding=_count(details, 2), level_encoding=_count(details, 3))
    level_bytes = _count(details, 5) + _count(details, 6)
    if level_bytes > min(stored_bytes, plain_bytes):
        raise pa.ArrowInvalid("a page's levels are longer than the page")
    compressed = details.get(7, True) if isinstance(details, dict) else True
    return PageHeader(*common, _count(details, 4), level_bytes=level_bytes, compressed=compressed)


def _count(struct: Any, field: int) -> int:
    value = struct.get(field) if isinstance(struct, dict) else None
    if not isinstance(value, int) or not 0 <= value < 1 << 31:
        raise pa.ArrowInvalid("a page header lacks a field")
    return value
