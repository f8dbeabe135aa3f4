"""Decodes a page's stored values into their slots on a CPU, as values.cuh does.

Each step is a loop of its own over an array of words, since a choice within a loop would cost as
much as the rest of it.
"""

import numpy as np

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i8,
    load_i32,
    load_i64,
    load_u8,
    load_word,
    records_at,
    store_i8,
    store_i32,
    store_i64,
    store_word,
    swap_bytes,
)
from spanmem.io.parquet import enums
from spanmem.io.parquet.decoder.kernels.cpu_byte_arrays import (
    expand_shared_prefixes,
    load_view,
    measure_shared_prefixes,
    view_delta_lengths,
    view_plain,
)
from spanmem.io.parquet.decoder.kernels.cpu_integers import (
    decode_deltas,
    decode_hybrid,
    load_packed,
    sign_extended,
    store_number,
)
from spanmem.io.parquet.decoder.kernels.structs import (
    BAD_CODE,
    BAD_VALUES,
    BIG_ENDIAN,
    HOLDS_CODES,
    JULIAN_TIME,
    LITTLE_ENDIAN,
    PAGE,
    TEXT,
    WIDE_DECIMAL,
)

_EPOCH_DAY = 2_440_588
_DAY_NANOSECONDS = 86_400 * 10**9
_SHORT_TEXT_BYTES = 32  # no more than the slack


@kernel
def measure_values(page: Record, leaf: Record) -> bool:
    """Check that a page has room for its values, and make the views of its byte arrays."""
    count, encoding = page.present, page.encoding
    is_checked_later = encoding == enums.RLE or encoding == enums.DELTA_BINARY_PACKED
    if not count or page.traits & HOLDS_CODES or is_checked_later:
        return True
    if encoding == enums.DELTA_LENGTH_BYTE_ARRAY:
        return view_delta_lengths(page)
    if encoding == enums.DELTA_BYTE_ARRAY:
        return measure_shared_prefixes(page)
    if encoding == enums.BYTE_STREAM_SPLIT:
        page.expanded_bytes = page.data_bytes
        return bool(count * leaf.value_bytes == page.data_bytes)
    if leaf.physical_type == enums.BYTE_ARRAY:
        return view_plain(page)
    nbytes = (count + 7) // 8 if leaf.physical_type == enums.BOOLEAN else count * leaf.value_bytes
    return bool(nbytes <= page.data_bytes)


@kernel
def write_values(page: Record, leaf: Record, words: int) -> None:
    """Decode the values of a page that `measure_values` has passed, or set its fault."""
    if page.traits & HOLDS_CODES:
        dictionary = records_at(page.first_of_chunk, 1, PAGE)[0]
        entry_count = dictionary.values if dictionary.kind == enums.DICTIONARY_PAGE else 0
        if _decode_codes(page, entry_count, words):
            _put_stored(page, leaf, dictionary.data, dictionary.views, words)
        return
    if leaf.physical_type == enums.BOOLEAN or page.encoding == enums.DELTA_BINARY_PACKED:
        if _decode_numbers(page, leaf, words):
            _put_numbers(page, leaf, words)
        else:
            page.fault = BAD_VALUES
        return

    data = page.data
    if page.encoding == enums.DELTA_BYTE_ARRAY:
        expand_shared_prefixes(page)
        data = page.expanded
    elif page.encoding == enums.BYTE_STREAM_SPLIT:
        _join_byte_streams(data, page.present, leaf.value_bytes, page.expanded)
        data = page.expanded
    is_as_stored = leaf.conversion == LITTLE_ENDIAN and leaf.width == leaf.value_bytes
    if is_as_stored and not (page.views or page.slot_numbers):
        copy_bytes(leaf.values + page.first_slot * leaf.width, data, page.present * leaf.width)
        return
    for i in range(page.present):
        store_word(words, i, i)
    _put_stored(page, leaf, data, page.views, words)


@kernel
def _decode_codes(page: Record, entry_count: int, words: int) -> bool:
    bits, end = load_u8(page.data), page.data + page.data_bytes
    if bits > 32 or not decode_hybrid(page.data + 1, end, bits, page.present, words):
        page.fault = BAD_VALUES
        return False
    highest = 0
    for i in range(page.present):
        highest = max(highest, load_word(words, i))
    if highest >= entry_count:
        page.fault = BAD_CODE
        return False
    return True


@kernel
def _decode_numbers(page: Record, leaf: Record, words: int) -> bool:
    """Decode booleans or deltas, which have no bytes of their own in the page."""
    data, count, end = page.data, page.present, page.data + page.data_bytes
    if page.encoding == enums.RLE:  # Booleans, after the length of their runs.
        runs_end = data + 4 + (load_i32(data) & 0xFFFF_FFFF)
        return bool(runs_end <= end and decode_hybrid(data + 4, runs_end, 1, count, words))
    if page.encoding == enums.PLAIN:
        for i in range(count):
            store_word(words, i, load_packed(data, 1, i))
        return True
    if decode_deltas(data, end, count, words) > end:
        return False
    value_bytes = leaf.value_bytes
    for i in range(count):
        store_word(words, i, sign_extended(load_word(words, i), value_bytes))
    return True


@kernel
def _join_byte_streams(streams: int, count: int, value_bytes: int, target: int) -> None:
    """BYTE_STREAM_SPLIT has the first bytes of all values, then the second, and so on."""
    for byte in range(value_bytes):
        for i in range(count):
            store_i8(target + i * value_bytes + byte, load_i8(streams + byte * count + i))


@inlined
def _slot_of(slot_numbers: int, first_slot: int, index: int) -> int:
    """Return a stored value's slot, or -1 if its row is not kept."""
    return int(load_i32(slot_numbers + 4 * index)) if slot_numbers else first_slot + index


@kernel
def _put_numbers(page: Record, leaf: Record, words: int) -> None:
    values, width, count = leaf.values, leaf.width, page.present
    slot_numbers, first_slot = page.slot_numbers, page.first_slot
    if width == 8 and not slot_numbers:
        copy_bytes(values + 8 * first_slot, words, 8 * count)
    elif width == 4 and not slot_numbers:
        for i in range(count):
            store_i32(values + 4 * (first_slot + i), load_word(words, i))
    elif width == 1 and not slot_numbers:
        for i in range(count):
            store_i8(values + first_slot + i, load_word(words, i))
    else:
        for i in range(count):
            slot = _slot_of(slot_numbers, first_slot, i)
            if slot >= 0:
                store_number(values, width, slot, load_word(words, i))


@kernel
def _put_stored(page: Record, leaf: Record, base: int, views: int, items: int) -> None:
    """Put some ``items`` of the values at ``base``, found by ``views`` or at equal distances."""
    size, slot_numbers, first_slot = leaf.value_bytes, page.slot_numbers, page.first_slot
    if leaf.conversion == TEXT:
        _put_texts(page, leaf, base, views, items)
        return
    if leaf.conversion == LITTLE_ENDIAN and not views:
        for i in range(page.present):
            store_word(items, i, sign_extended(load_i64(base + size * load_word(items, i)), size))
        _put_numbers(page, leaf, items)
        return
    for i in range(page.present):
        slot, item = _slot_of(slot_numbers, first_slot, i), load_word(items, i)
        if slot >= 0:
            start, length = load_view(views, item) if views else (item * size, size)
            _put_bytes(page, leaf, slot, base + start, length)


@kernel
def _put_texts(page: Record, leaf: Record, base: int, views: int, items: int) -> None:
    """Note each text's address, and put its length where its end will be."""
    sources, offsets = leaf.text_sources, leaf.offsets
    slot_numbers, first_slot, text_bytes = page.slot_numbers, page.first_slot, 0
    for i in range(page.present):
        slot = _slot_of(slot_numbers, first_slot, i)
        if slot >= 0:
            start, length = load_view(views, load_word(items, i))
            store_word(sources, slot, base + start)
            store_i32(offsets + 4 * (slot + 1), length)
            text_bytes += length
    page.text_bytes = text_bytes


@inlined
def _put_bytes(page: Record, leaf: Record, slot: int, at: int, length: int) -> None:
    if not length or (leaf.value_bytes and length != leaf.value_bytes):
        page.fault = BAD_VALUES
    elif leaf.conversion == LITTLE_ENDIAN:
        store_number(leaf.values, leaf.width, slot, sign_extended(load_i64(at), length))
    elif leaf.conversion == BIG_ENDIAN:
        _put_decimal(page, leaf, slot, at, length)
    elif leaf.conversion == JULIAN_TIME:  # The nanoseconds of a day, and its Julian number.
        unit = leaf.nanoseconds_per_unit
        days = (load_i32(at + 8) & 0xFFFF_FFFF) - _EPOCH_DAY
        time_of_day = np.int64(np.uint64(load_i64(at)) // np.uint64(unit))
        store_word(leaf.values, slot, days * (_DAY_NANOSECONDS // unit) + time_of_day)
    else:
        copy_bytes(leaf.values + slot * length, at, length)


@inlined
def _big_endian_word(at: int, length: int, word: int) -> int:
    """Return a word, counted from the least significant, of a big-endian number."""
    end = length - 8 * word
    count = min(end, 8)
    if end <= 0:
        return int(load_i8(at)) >> 63
    return int(swap_bytes(load_i64(at + end - count))) >> 64 - 8 * count


@inlined
def _put_decimal(page: Record, leaf: Record, slot: int, at: int, length: int) -> None:
    width = leaf.width
    for i in range(length - width):  # What does not fit the slot may only repeat the sign.
        if load_i8(at + i) != load_i8(at + length - width) >> 7:
            page.fault = WIDE_DECIMAL
    if width <= 8:
        store_number(leaf.values, width, slot, _big_endian_word(at, length, 0))
    else:
        for word in range(width // 8):
            store_i64(leaf.values + slot * width + 8 * word, _big_endian_word(at, length, word))


@kernel
def check_digits(page: Record, leaf: Record) -> None:
    """Set a page's fault if one of the decimals that it has written is too large for its type."""
    values, least, greatest = leaf.values + page.first_slot * leaf.width, 0, 0
    is_narrow = leaf.width == 4
    for i in range(page.kept_slots):
        number = load_i32(values + 4 * i) if is_narrow else load_word(values, i)
        least, greatest = min(least, number), max(greatest, number)
    if least <= -leaf.decimal_limit or greatest >= leaf.decimal_limit:
        page.fault = WIDE_DECIMAL


@kernel
def write_text(page: Record, leaf: Record) -> None:
    """Turn the lengths of a page's texts into offsets, and copy the texts there."""
    text, sources, offsets = leaf.values, leaf.text_sources, leaf.offsets
    offset, end = page.first_text_byte, page.first_text_byte + page.text_bytes
    for slot in range(page.first_slot, page.first_slot + page.kept_slots):
        length = load_i32(offsets + 4 * (slot + 1))
        if 0 < length <= _SHORT_TEXT_BYTES <= end - offset:
            # A constant size is fast, and the next texts overwrite the excess.
            copy_bytes(text + offset, load_word(sources, slot), _SHORT_TEXT_BYTES)
        elif length:
            copy_bytes(text + offset, load_word(sources, slot), length)
        offset += length
        store_i32(offsets + 4 * (slot + 1), offset)
