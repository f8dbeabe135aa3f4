"""Parses and writes page headers inside the kernels, and computes their checksum.

The parser takes only the usual Thrift forms. Anything else leaves the chunk to pyarrow.
"""

import numpy as np

from spanmem.device.kernels.intrinsics import inlined, kernel, load_i32, load_u8, store_i8
from spanmem.io.parquet.pages.columns import DATA_PAGE, DICTIONARY_PAGE, RLE
from spanmem.io.parquet.pages.integers import put_varint, signed, varint, zigzag
from spanmem.io.parquet.pages.interface import HEADER_FIELDS
from spanmem.table.layout import Ints

# A field's place is its id, plus 16 times that of the struct that it lies in.
KIND, PLAIN_BYTES, STORED_BYTES, CHECKSUM = 1, 2, 3, 4
V1_COUNT, V1_ENCODING, V1_LEVEL_ENCODING = 0x51, 0x52, 0x53
DICTIONARY_COUNT, DICTIONARY_ENCODING = 0x71, 0x72
V2_COUNT, V2_ENCODING, V2_LEVEL_BYTES, V2_REPEAT_BYTES, V2_COMPRESSED = 0x81, 0x84, 0x85, 0x86, 0x87
ABSENT = -1 << 62

_STOP, _TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 0, 1, 2, 4, 5, 6, 8, 12


@kernel
def parse(at: int, end: int, fields: Ints) -> int:
    """Fill ``fields``. Return the address after the header, or beyond ``end``."""
    for place in range(HEADER_FIELDS):
        fields[place] = ABSENT
    depth = path = 0  # the latest id at each depth, in four bits each
    while at < end:
        step, kind = load_u8(at) >> 4, load_u8(at) & 15
        at += 1
        if kind == _STOP:
            if depth == 0:
                return at
            depth, path = depth - 1, path >> 4
            continue
        if step == 0 or (path & 15) + step > 15 or depth > 2:
            break
        path += step
        value = int(kind == _TRUE)
        if kind == _STRUCT:
            depth, path = depth + 1, path << 4
            continue
        if _I16 <= kind <= _I64:
            value, at = varint(at, end)
            value = signed(value)
        elif kind == _BINARY:
            length, at = varint(at, end)
            if not 0 <= length <= end - at:
                break
            at += length
        elif kind > _FALSE:
            break
        if depth < 2:
            fields[path] = value
    return end + 1


@kernel
def put(at: int, kind: int, nbytes: int, stored: int, crc: int, count: int, encoding: int) -> int:
    """Write the header of a dictionary or data page, and return the address after it."""
    for value in (kind, nbytes, stored, crc << 32 >> 32):
        at = _put_next(at, value)
    store_i8(at, (1 if kind == DATA_PAGE else 3) << 4 | _STRUCT)
    at = _put_next(_put_next(at + 1, count), encoding)
    for _ in range(0 if kind == DICTIONARY_PAGE else 2):
        at = _put_next(at, RLE)
    store_i8(at, _STOP)
    store_i8(at + 1, _STOP)
    return at + 2


@inlined
def _put_next(at: int, value: int) -> int:
    store_i8(at, 1 << 4 | _I32)
    return put_varint(at + 1, zigzag(value))


def _crc_tables() -> Ints:
    tables = np.zeros((16, 256), np.int64)
    remainders = np.arange(256)
    for table in tables:
        for _ in range(8):
            remainders = remainders >> 1 ^ 0xEDB88320 * (remainders & 1)
        table[:] = remainders
    return tables


_CRC = _crc_tables().astype(np.uint32)


@kernel
def crc32(at: int, end: int) -> int:
    """Compute zlib's CRC-32, sixteen bytes at a time."""
    crc = 0xFFFF_FFFF
    while end - at >= 16:
        word, crc = load_i32(at) ^ crc, 0
        for byte in range(4, 16):
            crc ^= int(_CRC[15 - byte, load_u8(at + byte)])
        for byte in range(4):
            crc ^= int(_CRC[15 - byte, word >> 8 * byte & 255])
        at += 16
    for place in range(at, end):
        crc = crc >> 8 ^ int(_CRC[0, (crc ^ load_u8(place)) & 255])
    return crc ^ 0xFFFF_FFFF
