"""Turns an Arrow array into the compressed pages of a column chunk, and finds its extremes.

The values that are not null are first made *words*: a number itself, or the row of a text.
"""

import numpy as np

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i8,
    load_i16,
    load_i32,
    load_i64,
    load_u8,
    load_word,
    store_i8,
    store_i32,
    store_i64,
    store_word,
    swap_bytes,
)
from spanmem.io.parquet.pages import header, snappy
from spanmem.io.parquet.pages.columns import (
    BITS,
    DATA_PAGE,
    DELTA_BINARY_PACKED,
    DICTIONARY_PAGE,
    PLAIN,
    RLE_DICTIONARY,
    TEXT,
)
from spanmem.io.parquet.pages.integers import (
    bit_length,
    put_deltas,
    put_packed,
    put_repeat,
    put_run,
)
from spanmem.io.parquet.pages.interface import (
    FLOATING,
    MAX_ENTRIES,
    PAGE_BYTES,
    PAGE_ROWS,
    UNSIGNED,
)

_MAX_DELTA_BITS = 28  # wider ones save little, and fastparquet misreads them
_MIN_WORD = -1 << 63
_ODD = 0x2545F4914F6CDD1D


@kernel
def encode(chunk: np.void) -> int:
    """Encode the chunk that an `ENCODE_PARAMETERS` describes. Return the address after it."""
    words, present = chunk["words"], _gather(chunk)
    entry_count = _dictionary_encode(chunk, present) if chunk["encoding"] == RLE_DICTIONARY else 0
    if entry_count:
        _find_extremes(chunk, chunk["entries"], entry_count)
        end = _put_plain(chunk, chunk["page"], entry_count, chunk["entries"])
        _put_page(chunk, DICTIONARY_PAGE, end, entry_count, PLAIN)
    else:
        if chunk["encoding"] == RLE_DICTIONARY:
            chunk["encoding"], present = PLAIN, _gather(chunk)
        elif chunk["encoding"] == DELTA_BINARY_PACKED and not _deltas_are_small(words, present):
            chunk["encoding"] = PLAIN
        _find_extremes(chunk, words, present)
    chunk["present"], chunk["data_at"], row = present, chunk["at"], 0
    while row < chunk["rows"]:
        count = present = min(PAGE_ROWS, chunk["rows"] - row)
        offsets = chunk["values"] + 8 * (chunk["first"] + row)
        while chunk["kind"] == TEXT and not entry_count and count > 1:
            if load_word(offsets, count) - load_i64(offsets) <= PAGE_BYTES:
                break
            count = present = count // 2
        at = chunk["page"]
        if chunk["optional"]:
            at, present = _put_levels(chunk, at + 4, row, count)
            store_i32(chunk["page"], at - chunk["page"] - 4)
        if entry_count:
            bits = max(bit_length(entry_count - 1), 1)
            store_i8(at, bits)
            at = put_run(at + 1, bits, present, words)
        elif chunk["encoding"] == DELTA_BINARY_PACKED:
            at = put_deltas(at, chunk["size"], present, words)
        else:
            at = _put_plain(chunk, at, present, words)
        _put_page(chunk, DATA_PAGE, at, count, chunk["encoding"])
        row, words = row + count, words + 8 * present
    return int(chunk["at"])


@inlined
def _bit(bits: int, number: int) -> int:
    return load_u8(bits + (number >> 3)) >> (number & 7) & 1


@kernel
def _put_levels(chunk: np.void, at: int, row: int, count: int) -> tuple[int, int]:
    """Write definition levels. Return the address after them, and how many rows are not null."""
    validity, levels, first, present = chunk["validity"], chunk["levels"], chunk["first"] + row, 0
    if not validity:
        return put_repeat(at, 1, count, 1), count
    for i in range(count):
        store_word(levels, i, _bit(validity, first + i))
        present += _bit(validity, first + i)
    return put_run(at, 1, count, levels), present


@kernel
def _gather(chunk: np.void) -> int:
    """Turn the values that are not null into words, and return their number."""
    kind, width, values, words = chunk["kind"], chunk["width"], chunk["values"], chunk["words"]
    keep = (1 << 8 * width) - 1 if chunk["order"] == UNSIGNED and width < 8 else -1
    first, rows, validity, present = chunk["first"], chunk["rows"], chunk["validity"], 0
    # A loop for each case, since a choice within one costs as much as the rest of it.
    if kind == TEXT:
        for i in range(rows):
            store_word(words, i, first + i)
    elif kind == BITS:
        for i in range(rows):
            store_word(words, i, _bit(values, first + i))
    elif width == 1:
        for i in range(rows):
            store_word(words, i, load_i8(values + first + i) & keep)
    elif width == 2:
        for i in range(rows):
            store_word(words, i, load_i16(values + 2 * (first + i)) & keep)
    elif width == 4:
        for i in range(rows):
            store_word(words, i, load_i32(values + 4 * (first + i)) & keep)
    else:
        for i in range(rows):
            store_word(words, i, load_i64(values + width * (first + i)))
    if not validity:
        return int(rows)
    for i in range(rows):
        store_word(words, present, load_word(words, i))
        present += _bit(validity, first + i)
    return present


@inlined
def _text_at(offsets: int, text: int, row: int) -> tuple[int, int]:
    start = load_word(offsets, row)
    return text + start, load_i64(offsets + 8 * row + 8) - start


@inlined
def _load_prefix(at: int, length: int, text_end: int) -> int:
    """Load up to eight bytes of a text, filled up with zeros."""
    word = 0
    if at + 8 <= text_end:
        word = load_i64(at) & (-1 if length >= 8 else (1 << 8 * length) - 1)
    else:
        for i in range(min(length, 8)):
            word |= load_u8(at + i) << 8 * i
    return word


@inlined
def _sort_prefix(offsets: int, text: int, text_end: int, row: int) -> int:
    """Return a number that orders texts as their first eight bytes do."""
    at, length = _text_at(offsets, text, row)
    head: int = swap_bytes(_load_prefix(at, length, text_end)) ^ _MIN_WORD
    return head


@inlined
def _compare(offsets: int, text: int, text_end: int, row: int, other: int) -> int:
    (at, length), (theirs, their_length) = (
        _text_at(offsets, text, row),
        _text_at(offsets, text, other),
    )
    for i in range(0, min(length, their_length), 8):
        ours = swap_bytes(_load_prefix(at + i, length - i, text_end)) ^ _MIN_WORD
        word = swap_bytes(_load_prefix(theirs + i, their_length - i, text_end)) ^ _MIN_WORD
        if ours != word:
            return -1 if ours < word else 1
    return length - their_length


@inlined
def _digest(offsets: int, text: int, text_end: int, row: int) -> tuple[int, int]:
    """Return a text's hash and length. Under eight bytes the hash is exact, and else negative."""
    at, length = _text_at(offsets, text, row)
    digest = _load_prefix(at, length, text_end)
    for place in range(8, length, 8):
        digest = (digest ^ digest >> 29) * _ODD + _load_prefix(at + place, length - place, text_end)
    return digest | length << 56 if length < 8 else digest + length | _MIN_WORD, length


@kernel
def _dictionary_encode(chunk: np.void, count: int) -> int:
    """Replace the words with codes. Return the number of entries, or 0 if they outgrow a page."""
    words, entries, slots = chunk["words"], chunk["entries"], chunk["slots"]
    offsets, text, text_end = chunk["values"], chunk["text"], chunk["text_end"]
    digests, is_text, entry_count, nbytes = entries + 8 * MAX_ENTRIES, chunk["kind"] == TEXT, 0, 0
    for i in range(count):
        word = load_word(words, i)
        digest, length = _digest(offsets, text, text_end, word) if is_text else (word, 0)
        start = (digest ^ digest >> 32) * _ODD >> 46
        for turn in range(start, start + 2 * MAX_ENTRIES):
            slot = slots + 4 * (turn & 2 * MAX_ENTRIES - 1)
            code = load_i32(slot) - 1
            if code < 0:
                break
            if load_word(digests, code) == digest and (
                length < 8 or not _compare(offsets, text, text_end, word, load_word(entries, code))
            ):
                break
        if code < 0:
            code, entry_count, nbytes = entry_count, entry_count + 1, nbytes + 8 + length
            if nbytes > PAGE_BYTES:
                return 0
            store_i32(slot, entry_count)
            store_word(entries, code, word)
            store_word(digests, code, digest)
        store_word(words, i, code)
    return entry_count


@kernel
def _deltas_are_small(words: int, count: int) -> bool:
    low = high = 0
    for i in range(1, count):
        step = load_word(words, i) - load_word(words, i - 1)
        low, high = min(low, step), max(high, step)
    return (high - low) >> _MAX_DELTA_BITS == 0


@kernel
def _find_extremes(chunk: np.void, words: int, count: int) -> None:
    """Record the least and the greatest word. NaNs count only where there is nothing else."""
    offsets, text, text_end = chunk["values"], chunk["text"], chunk["text_end"]
    least = greatest = load_i64(words)
    if chunk["kind"] == TEXT:
        low = high = _sort_prefix(offsets, text, text_end, least)
        for i in range(count):
            row = load_word(words, i)
            head = _sort_prefix(offsets, text, text_end, row)
            if head <= low and _compare(offsets, text, text_end, row, least) < 0:
                least, low = row, head
            if head >= high and _compare(offsets, text, text_end, row, greatest) > 0:
                greatest, high = row, head
    else:
        floating, flip = chunk["order"] == FLOATING, _MIN_WORD * (chunk["order"] == UNSIGNED)
        size = (1 << 8 * chunk["size"] - 1) - 1 if floating else 0
        infinity = 0x7F80_0000 if chunk["size"] == 4 else 0x7FF << 52
        low, high = ~_MIN_WORD, _MIN_WORD
        for i in range(count):
            word = load_word(words, i)
            key, counts = word ^ flip ^ word >> 63 & size, word & size <= infinity
            low = min(low, key if counts else ~_MIN_WORD)
            high = max(high, key if counts else _MIN_WORD)
        if low <= high:
            least, greatest = low ^ flip ^ low >> 63 & size, high ^ flip ^ high >> 63 & size
    chunk["least"], chunk["greatest"] = least, greatest


@kernel
def _put_plain(chunk: np.void, at: int, count: int, words: int) -> int:
    if chunk["kind"] == BITS:
        return put_packed(at, 1, count, words)
    offsets, text, text_end, size = chunk["values"], chunk["text"], chunk["text_end"], chunk["size"]
    for i in range(count):
        if size:
            store_i64(at, load_word(words, i))
            at += size
            continue
        start, length = _text_at(offsets, text, load_word(words, i))
        store_i32(at, length)
        if length <= 48 <= text_end - start:
            copy_bytes(at + 4, start, 48)
        else:
            copy_bytes(at + 4, start, length)
        at += 4 + length
    return at


@kernel
def _put_page(chunk: np.void, kind: int, end: int, count: int, encoding: int) -> None:
    page, compressed = chunk["page"], chunk["compressed"]
    stored = snappy.compress(page, end, compressed, chunk["table"]) - compressed
    crc = header.crc32(compressed, compressed + stored)
    at = header.put(chunk["at"], kind, end - page, stored, crc, count, encoding)
    copy_bytes(at, compressed, stored)
    chunk["plain_bytes"] += at - chunk["at"] + end - page
    chunk["at"] = at + stored
