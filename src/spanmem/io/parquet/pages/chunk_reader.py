"""Walks the pages of column chunks, and leaves their values in Arrow's layouts.

A page's values are first made *words*: a number itself, or the address of a text or wide decimal.
"""

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    kernel,
    load_i32,
    load_i64,
    load_u8,
    load_word,
    store_i8,
    store_i16,
    store_i32,
    store_i64,
    store_word,
    swap_bytes,
)
from spanmem.io.parquet.pages import header, snappy
from spanmem.io.parquet.pages.columns import (
    BIG_ENDIAN,
    BITS,
    DATA_PAGE,
    DATA_PAGE_V2,
    DELTA_BINARY_PACKED,
    DICTIONARY_PAGE,
    LITTLE_ENDIAN,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    TEXT,
)
from spanmem.io.parquet.pages.integers import decode_deltas, decode_rle, unpack
from spanmem.table.layout import Ints


@kernel
def decode(chunks: NDArray[np.void], fields: Ints, words: int, entries: int) -> int:
    """Decode an array of `DECODE_PARAMETERS`, and return how many chunks succeeded in a row.

    ``fields`` has `HEADER_FIELDS` words. ``words`` and ``entries`` each have one for each row of
    the longest chunk.
    """
    done = 0
    while done < len(chunks) and _decode_chunk(chunks[done], fields, words, entries):
        done += 1
    return done


@kernel
def _decode_chunk(chunk: np.void, fields: Ints, words: int, entries: int) -> bool:
    """Decode the pages of one column chunk. Return False if any is unusual or damaged."""
    at, scratch, done, entry_count = chunk["start"], chunk["scratch"], 0, 0
    while done < chunk["rows"]:
        at = header.parse(at, chunk["end"], fields)
        kind, stored = fields[header.KIND], fields[header.STORED_BYTES]
        nbytes, crc = fields[header.PLAIN_BYTES], fields[header.CHECKSUM]
        if not (0 <= stored <= chunk["end"] - at and 0 <= nbytes <= chunk["scratch_end"] - scratch):
            return False
        if crc != header.ABSENT and header.crc32(at, at + stored) != crc & 0xFFFF_FFFF:
            return False
        levels, compressed = 0, chunk["snappy"] != 0
        if kind == DATA_PAGE_V2:
            count, encoding = fields[header.V2_COUNT], fields[header.V2_ENCODING]
            levels = fields[header.V2_LEVEL_BYTES]
            compressed &= fields[header.V2_COMPRESSED] != 0
            if fields[header.V2_REPEAT_BYTES] or not 0 <= levels <= min(stored, nbytes):
                return False
        elif kind == DATA_PAGE:
            count, encoding = fields[header.V1_COUNT], fields[header.V1_ENCODING]
        elif kind == DICTIONARY_PAGE and not (done or entry_count):
            count, encoding = fields[header.DICTIONARY_COUNT], fields[header.DICTIONARY_ENCODING]
        else:
            return False
        if not 0 <= count <= chunk["rows"] - done or not (compressed or stored == nbytes):
            return False
        copy_bytes(scratch, at, levels if compressed else nbytes)
        if compressed and not snappy.decompress(
            at + levels, at + stored, scratch + levels, nbytes - levels
        ):
            return False
        page, end, at = scratch, scratch + nbytes, at + stored
        if chunk["kind"] == TEXT or chunk["size"] > 8:
            scratch = end
        if kind == DICTIONARY_PAGE:
            entry_count = count
            if encoding not in (PLAIN, PLAIN_DICTIONARY) or not _decode_plain(
                chunk, page, end, count, entries
            ):
                return False
            continue
        present = count
        if chunk["mask"]:
            if kind == DATA_PAGE:
                levels, page = load_i32(page), page + 4
                if fields[header.V1_LEVEL_ENCODING] != RLE or not 0 <= levels <= end - page:
                    return False
            if not decode_rle(page, page + levels, 1, count, words):
                return False
            present = _store_mask(words, count, chunk["mask"] + done)
        if present and not _decode_values(
            chunk, encoding, page + levels, end, present, words, entries, entry_count
        ):
            return False
        if present < count:
            _spread(words, present, count, chunk["mask"] + done)
        _store(chunk, words, done, count)
        done += count
    return True


@kernel
def _store_mask(words: int, count: int, mask: int) -> int:
    present = 0
    for i in range(count):
        store_i8(mask + i, load_word(words, i))
        present += load_word(words, i)
    return present


@kernel
def _spread(words: int, present: int, count: int, mask: int) -> None:
    """Move each word to its row, and put 0 in those that are null."""
    for i in range(count - 1, -1, -1):
        valid = load_u8(mask + i)
        present -= valid
        store_word(words, i, load_word(words, present) & -valid)


@kernel
def _decode_values(
    chunk: np.void,
    encoding: int,
    at: int,
    end: int,
    count: int,
    words: int,
    entries: int,
    entry_count: int,
) -> bool:
    if encoding == PLAIN:
        return _decode_plain(chunk, at, end, count, words)
    if encoding == DELTA_BINARY_PACKED and chunk["kind"] == LITTLE_ENDIAN:
        return decode_deltas(at, end, chunk["size"], count, words)
    if encoding == RLE and chunk["kind"] == BITS:
        return 0 <= load_i32(at) <= end - at - 4 and decode_rle(at + 4, end, 1, count, words)
    if encoding not in (RLE_DICTIONARY, PLAIN_DICTIONARY) or not decode_rle(
        at + 1, end, load_u8(at), count, words
    ):
        return False
    for i in range(count):
        code = load_word(words, i)
        if code >= entry_count:
            return False
        store_word(words, i, load_word(entries, code))
    return True


@kernel
def _decode_plain(chunk: np.void, at: int, end: int, count: int, words: int) -> bool:
    kind, size = chunk["kind"], chunk["size"]
    if kind == TEXT:
        for i in range(count):
            length = int(load_i32(at))
            if not 0 <= length <= end - at - 4:
                return False
            store_word(words, i, at + 4)
            at += 4 + length
        return True
    if ((count + 7) // 8 if kind == BITS else count * size) > end - at:
        return False
    if kind == BITS:
        unpack(at, 1, count, words)
    elif size > 8:
        for i in range(count):
            store_word(words, i, at + size * i)
    elif kind == BIG_ENDIAN:
        for i in range(count):
            store_word(words, i, swap_bytes(load_i64(at + size * i)) >> 64 - 8 * size)
    elif size == 4:
        for i in range(count):
            store_word(words, i, load_i32(at + 4 * i))
    else:
        copy_bytes(words, at, 8 * count)
    return True


@kernel
def _store(chunk: np.void, words: int, first: int, count: int) -> None:
    """Write words into the column's Arrow buffers, from row ``first`` on."""
    width, size = chunk["width"], chunk["size"]
    values = chunk["values"] + width * first
    if chunk["kind"] == TEXT:
        offset = load_i64(values)
        copy_bytes(chunk["text_addresses"] + 8 * first, words, 8 * count)
        for i in range(count):
            address = load_word(words, i)
            offset += load_i32(address - 4) if address else 0
            store_i64(values + 8 * i + 8, offset)
    elif width == 1:
        for i in range(count):
            store_i8(values + i, load_word(words, i))
    elif width == 2:
        for i in range(count):
            store_i16(values + 2 * i, load_word(words, i))
    elif width == 4:
        for i in range(count):
            store_i32(values + 4 * i, load_word(words, i))
    elif width == 8:
        copy_bytes(values, words, 8 * count)
    else:
        for i in range(count):
            low = load_word(words, i)
            high = low >> 63
            if size > 8 and low:
                high = swap_bytes(load_i64(low)) >> 128 - 8 * size
                low = swap_bytes(load_i64(low + size - 8))
            store_i64(values + 16 * i, low)
            store_i64(values + 16 * i + 8, high)


@kernel
def join_text(addresses: int, offsets: int, text: int, rows: int) -> int:
    """Copy each row's text from its address to its offset in ``text``."""
    for i in range(rows):
        start, address = load_word(offsets, i), load_word(addresses, i)
        length = load_i64(offsets + 8 * i + 8) - start
        if length > 32:
            copy_bytes(text + start, address, length)
        elif address:
            copy_bytes(text + start, address, 32)  # the next rows overwrite the excess
    return rows
