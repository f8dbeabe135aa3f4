"""Encodes the Thrift headers of many pages at once."""

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet import enums
from spanmem.io.parquet.writer.encoding.structs import NONE
from spanmem.table.layout import Ints

# A field begins with a byte that has the step from the last field's id, and the field's type.
_NEXT_I32 = 1 << 4 | 5
_DATA_PAGE_HEADER = 1 << 4 | 12
_DICTIONARY_PAGE_HEADER = 3 << 4 | 12
_STOP = 0
_VARINT_SHIFTS = 7 * np.arange(5)


def page_headers(
    pages: Records, stored_sizes: Ints, checksums: Ints
) -> tuple[NDArray[np.uint8], Ints]:
    """Return the headers of some `OutputPage`s end to end, and the size of each."""
    is_data = pages["number"] != NONE
    # Every byte that is not part of an integer is below 128, and so is its own varint.
    fields = [
        *_next_i32(np.where(is_data, enums.DATA_PAGE, enums.DICTIONARY_PAGE)),  # type
        *_next_i32(pages["nbytes"]),  # uncompressed_page_size
        *_next_i32(stored_sizes),  # compressed_page_size
        *_next_i32(checksums.astype(np.int32).astype(np.int64)),  # crc
        np.where(is_data, _DATA_PAGE_HEADER, _DICTIONARY_PAGE_HEADER),
        *_next_i32(np.where(is_data, pages["level_count"], pages["value_count"])),  # num_values
        *_next_i32(pages["encoding"]),
    ]
    level_encodings = [*_next_i32(enums.RLE), *_next_i32(enums.RLE)]
    varints = np.empty((len(pages), len(fields) + len(level_encodings) + 2), np.int64)
    for column, values in enumerate([*fields, *level_encodings, _STOP, _STOP]):
        varints[:, column] = values

    remainders = varints[..., None] >> _VARINT_SHIFTS
    is_used = remainders > 0
    is_used[..., 0] = True
    is_used[~is_data, len(fields) : -2] = False  # A dictionary page has no levels.
    digits = remainders & 127 | (remainders > 127) << 7
    return digits[is_used].astype(np.uint8), is_used.sum(axis=(1, 2))


def _next_i32(values: Ints | int) -> tuple[int, Ints | int]:
    """Return the two varints of an i32 field whose id is one more than the last."""
    return _NEXT_I32, values << 1 ^ values >> 63
