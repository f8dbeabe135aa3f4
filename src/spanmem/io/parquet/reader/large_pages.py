"""Decodes a text column whose pages are very large, holding only one of them.

pyarrow holds a page as stored, the same decompressed, and a further copy if it is a dictionary.
Its writer, given long texts, makes dictionary pages of 1,024 values, however large those are.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.io.parquet.compression import snappy_blocks
from spanmem.io.parquet.enums import DATA_PAGE, PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY
from spanmem.io.parquet.metadata.page_headers import PageHeader
from spanmem.io.parquet.thrift.writer import varint
from spanmem.table.layout import Ints

Bytes = NDArray[np.uint8]

PIECE_BYTES = 2 << 20
"""The bytes of a page that are read from the file at a time."""
_MIN_VALUE_BYTES = 256  # the average in the largest page, since Python steps through the values
_BYTES_A_VALUE = 64  # for the arrays of levels, codes and offsets
# The codecs that decompress a piece at a time, and those that need a page whole.
_STREAMED = {"ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli"}
_WHOLE = {"SNAPPY": "snappy", "LZ4": "lz4_raw"}
_LENGTH = struct.Struct("<I")


def can_decode(pages: Sequence[PageHeader], codec: str) -> bool:
    """Say whether this module suits the pages of a flat column of text or bytes."""
    largest = max(pages, key=lambda page: page.plain_bytes)
    return (
        (codec == "UNCOMPRESSED" or codec in _STREAMED or codec in _WHOLE)
        and all(page.encoding in (PLAIN, RLE_DICTIONARY, PLAIN_DICTIONARY) for page in pages)
        and all(page.level_encoding == RLE for page in pages)
        and largest.plain_bytes >= _MIN_VALUE_BYTES * largest.values
    )


def held_bytes(pages: Sequence[PageHeader], codec: str) -> int:
    """Return the most memory that `decode` holds at once, apart from the batch."""

    def held_by(page: PageHeader) -> int:
        stored = page.stored_bytes if codec == "LZ4" else min(page.stored_bytes, 2 * PIECE_BYTES)
        return stored + page.plain_bytes + _BYTES_A_VALUE * page.values

    codes = max((held_by(page) for page in pages if page.holds_codes), default=0)
    return max(held_by(page) + (codes if page.is_dictionary else 0) for page in pages)


def decode(
    source: pa.NativeFile, pages: Sequence[PageHeader], codec: str, optional: bool, batch_bytes: int
) -> Iterator[pa.LargeBinaryArray]:
    """Yield a column chunk's values in arrays of about ``batch_bytes``, each a copy."""
    dictionary = None
    for page in pages:
        if page.is_dictionary:
            continue
        if not page.holds_codes:
            dictionary = None  # the writer has fallen back to plain values
        elif dictionary is None:
            if not pages[0].is_dictionary:
                raise pa.ArrowInvalid("a column has codes, but no dictionary")
            dictionary = _PlainValues(_read(source, pages[0], codec), pages[0].values)
        yield from _decode_page(_read(source, page, codec), page, optional, dictionary, batch_bytes)


class _ByteCursor:
    """Reads varints and slices from some bytes, and raises `ArrowInvalid` beyond their end."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self.position = 0

    def take(self, nbytes: int) -> bytes | memoryview:
        start = self.position
        self.position += nbytes
        if self.position > len(self._data):
            raise pa.ArrowInvalid("a value is cut off")
        return self._data[start : self.position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise pa.ArrowInvalid("a varint has more than ten bytes")


class _PlainValues:
    """Indexes PLAIN-encoded byte arrays, each of which follows its length, without a copy."""

    def __init__(self, data: Bytes, count: int) -> None:
        if _LENGTH.size * count > len(data):
            raise pa.ArrowInvalid("a page has fewer values than its header states")
        # An array of twice as many items: the lengths' own bytes, and the values, in turn.
        offsets = np.zeros(2 * count + 1, np.int64)
        offsets[2::2] = np.fromiter(self._ends(data, count), np.int64, count)
        offsets[1::2] = offsets[:-1:2] + _LENGTH.size
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        self._items = pa.Array.from_buffers(pa.large_binary(), 2 * count, buffers)
        self.lengths: Ints = np.diff(offsets)[1::2]

    @staticmethod
    def _ends(data: Bytes, count: int) -> Iterator[int]:
        view, position, size = data.data, 0, len(data)
        for _ in range(count):
            start = position + _LENGTH.size
            length = _LENGTH.unpack_from(view, position)[0] if start <= size else 0
            position = start + length
            if position > size:
                raise pa.ArrowInvalid("a value ends beyond its page")
            yield position

    def take(self, indices: Ints, valid: NDArray[np.bool_]) -> pa.LargeBinaryArray:
        return self._items.take(pa.array(2 * indices + 1, mask=~valid))


def _decode_page(
    data: Bytes, page: PageHeader, optional: bool, dictionary: _PlainValues | None, batch_bytes: int
) -> Iterator[pa.LargeBinaryArray]:
    """Yield a data page's values, in arrays of about ``batch_bytes``."""
    start, end = 0, page.level_bytes
    if optional and page.kind == DATA_PAGE:
        start = _LENGTH.size
        end = start + int.from_bytes(data[:start].tobytes(), "little")
    valid = np.ones(page.values, np.bool_)
    if optional:
        valid = _decode_rle(data[start:end], 1, page.values) == 1
    count, body = int(valid.sum()), data[end:]

    indices = np.zeros(page.values, np.int64)
    if dictionary is None or not count:
        values = _PlainValues(body, count)
        indices[valid] = np.arange(count)
    else:
        values = dictionary
        indices[valid] = _decode_rle(body[1:], int(body[:1].sum()), count)
        if indices.max() >= len(values.lengths):
            raise pa.ArrowInvalid("a code lies outside its dictionary")

    sizes = np.full(page.values, 8)
    sizes[valid] += values.lengths[indices[valid]]
    starts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // batch_bytes, prepend=-1))
    for first, last in pairwise([*starts.tolist(), page.values]):
        yield values.take(indices[first:last], valid[first:last])


def _decode_rle(data: Bytes, bits: int, count: int) -> Ints:
    """Decode Parquet's hybrid of run lengths and bit packing."""
    if bits > 32:
        raise pa.ArrowInvalid(f"a page has codes of {bits} bits")
    reader = _ByteCursor(data.data)
    numbers = np.empty(count, np.int64)
    done = 0
    while done < count:
        header = reader.varint()
        is_packed = header & 1
        length = min((header >> 1) * (8 if is_packed else 1), count - done)
        if is_packed:
            packed = np.frombuffer(reader.take((length * bits + 7) // 8), np.uint8)
            digits = np.unpackbits(packed, count=length * bits, bitorder="little")
            run: Any = digits.reshape(length, bits) @ (1 << np.arange(bits))
        else:
            run = int.from_bytes(reader.take((bits + 7) // 8), "little")
        numbers[done : done + length] = run
        done += length
    return numbers


def _read(source: pa.NativeFile, page: PageHeader, codec: str) -> Bytes:
    """Return a page, decompressed. Unless the codec needs it, the stored form is never whole."""
    if page.checksum is not None:
        _verify(source, page)
    start, nbytes = page.start + page.level_bytes, page.stored_bytes - page.level_bytes
    is_compressed = page.compressed and codec != "UNCOMPRESSED" and nbytes > 0
    if not is_compressed and page.stored_bytes != page.plain_bytes:
        raise pa.ArrowInvalid("a page that is not compressed states two sizes")
    data = np.empty(page.plain_bytes, np.uint8)
    levels, rest = data[: page.level_bytes], data[page.level_bytes :]
    _fill(levels, source.get_stream(page.start, page.level_bytes))
    stored = source.get_stream(start, nbytes)
    if not is_compressed:
        _fill(rest, stored)
    elif codec in _STREAMED:
        _fill(rest, pa.CompressedInputStream(stored, _STREAMED[codec]))
    elif not (codec == "SNAPPY" and nbytes > PIECE_BYTES and _fill_from_snappy(rest, stored)):
        whole = source.get_stream(start, nbytes).read_buffer(nbytes)
        if codec == "SNAPPY" and _ByteCursor(whole[:10].to_pybytes()).varint() != len(rest):
            raise pa.ArrowInvalid("a page states two sizes")
        plain = np.frombuffer(pa.Codec(_WHOLE[codec]).decompress(whole, len(rest)), np.uint8)
        del whole
        if not len(levels):
            return plain
        rest[:] = plain
    return data


def _verify(source: pa.NativeFile, page: PageHeader) -> None:
    """Check a page's checksum, reading it a piece at a time."""
    stored, checksum = source.get_stream(page.start, page.stored_bytes), 0
    while piece := stored.read(PIECE_BYTES):
        checksum = zlib.crc32(piece, checksum)
    if checksum != page.checksum:
        raise pa.ArrowInvalid("a page's checksum is wrong")


def _fill(target: Bytes, stream: pa.NativeFile) -> None:
    while len(target):
        count = stream.readinto(target[:PIECE_BYTES])
        if not count:
            raise pa.ArrowInvalid("a page is shorter than its header states")
        target = target[count:]


def _fill_from_snappy(target: Bytes, stored: pa.NativeFile) -> bool:
    """Decompress a piece at a time, or return False if the stream cannot be so divided."""
    pending = stored.read(PIECE_BYTES)
    head = _ByteCursor(pending)
    if head.varint() != len(target):
        raise pa.ArrowInvalid("a page states two sizes")
    pending = pending[head.position :]
    while len(target):
        pending += stored.read(PIECE_BYTES - len(pending))
        used, made = snappy_blocks.whole_blocks(pending, len(target), PIECE_BYTES)
        if not made:
            return False
        try:
            piece = pa.Codec("snappy").decompress(varint(made) + pending[:used], made)
        except OSError:
            return False
        target[:made] = np.frombuffer(piece, np.uint8)
        target, pending = target[made:], pending[used:]
    return True
