"""Lists and checks the pages of a column chunk on a CPU, as listing.cuh does."""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import inlined, kernel, records_at
from spanmem.io.parquet import enums
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.io.parquet.decoder.kernels.cpu_headers import parse_header
from spanmem.io.parquet.decoder.kernels.cpu_planning import level_bytes_of, scratch_sizes_of
from spanmem.io.parquet.decoder.kernels.structs import PAGE_HEADER

_MAX_SIZE = (1 << 31) - 1


@kernel
def list_window(window: Record, leaf: Record) -> None:
    """List pages until the window's values are found, or a header is cut off or has a fault."""
    headers = records_at(window.headers, window.capacity, PAGE_HEADER)
    end = window.data + window.nbytes
    while window.values_left > 0 and window.listed_bytes < window.nbytes:
        # If there are too many pages, the host asks again, so the last header may be overwritten.
        header = headers[min(window.page_count, window.capacity - 1)]
        body = parse_header(window.data + window.listed_bytes, end, header)
        is_data = header.kind == enums.DATA_PAGE or header.kind == enums.DATA_PAGE_V2
        is_known = is_data or header.kind == enums.DICTIONARY_PAGE
        if body > end or not _is_size(header.stored_bytes):
            return
        if is_known and not _is_size(header.values):
            return
        header.position = body - window.data
        window.listed_bytes = header.position + header.stored_bytes
        if not is_known or (is_data and not header.values):
            continue
        window.fault = _check_header(header, window, leaf)
        if window.fault:
            return
        _add_page(header, window, leaf)


@inlined
def _is_size(value: int) -> bool:
    return 0 <= value <= _MAX_SIZE


@inlined
def _max_ratio(codec: int) -> int:
    """Return the most bytes that a stored byte can stand for."""
    if codec == enums.SNAPPY:
        return 22
    if codec == enums.GZIP:
        return 1032
    return 32768 if codec == enums.ZSTD else 1


@inlined
def _suits_type(encoding: int, type: int) -> bool:
    """Say whether the format allows an encoding for a type. One newer than ours may be valid."""
    if encoding == enums.RLE:
        return type == enums.BOOLEAN
    if encoding == enums.DELTA_BINARY_PACKED:
        return type in (enums.INT32, enums.INT64)
    if encoding == enums.DELTA_LENGTH_BYTE_ARRAY:
        return type == enums.BYTE_ARRAY
    if encoding == enums.DELTA_BYTE_ARRAY:
        return type in (enums.BYTE_ARRAY, enums.FIXED_LEN_BYTE_ARRAY)
    if encoding == enums.BYTE_STREAM_SPLIT:
        return type not in (enums.BOOLEAN, enums.INT96, enums.BYTE_ARRAY)
    is_for_all_types = encoding in (enums.PLAIN, enums.PLAIN_DICTIONARY, enums.RLE_DICTIONARY)
    return is_for_all_types or encoding > enums.BYTE_STREAM_SPLIT


@kernel
def _check_header(header: Record, window: Record, leaf: Record) -> int:
    """Return the fault that a page's header shows, if any."""
    stored_bytes, plain_bytes = header.stored_bytes, header.plain_bytes
    if header.position + stored_bytes > window.chunk_bytes:
        return structs.CUT_OFF
    if header.encoding < 0 or plain_bytes < 0:
        return structs.BAD_HEADER
    if not (_is_size(header.repetition_bytes) and _is_size(header.definition_bytes)):
        return structs.BAD_HEADER
    max_level_bytes = min(stored_bytes, plain_bytes) if header.kind == enums.DATA_PAGE_V2 else 0
    if level_bytes_of(header) > max_level_bytes:
        return structs.BAD_HEADER
    if plain_bytes > min(window.max_plain_bytes, stored_bytes * _max_ratio(window.codec)):
        return structs.BAD_SIZE
    if not _suits_type(header.encoding, leaf.physical_type):
        return structs.BAD_ENCODING
    if header.kind != enums.DICTIONARY_PAGE:
        return structs.NO_FAULT

    is_first = window.earlier_pages + window.page_count == 0
    is_plain = header.encoding == enums.PLAIN or header.encoding == enums.PLAIN_DICTIONARY
    min_entry_bytes = 4 if leaf.physical_type == enums.BYTE_ARRAY else leaf.value_bytes
    is_sound = is_first and is_plain and header.values * min_entry_bytes <= plain_bytes
    return structs.NO_FAULT if is_sound else structs.BAD_DICTIONARY


@kernel
def _traits_of(header: Record, window: Record, leaf: Record) -> int:
    is_coded = header.encoding == enums.RLE_DICTIONARY or header.encoding == enums.PLAIN_DICTIONARY
    traits = structs.HOLDS_CODES if is_coded else structs.HOLDS_VALUES
    if header.kind == enums.DICTIONARY_PAGE:
        traits = structs.IS_DICTIONARY
    elif window.values_left == window.chunk_values:
        traits |= structs.IS_FIRST_DATA_PAGE
    if header.checksum >= 0:
        traits |= structs.HAS_CHECKSUM

    is_unusual = header.encoding > enums.BYTE_STREAM_SPLIT
    is_unusual |= traits & structs.HOLDS_CODES > 0 and leaf.physical_type == enums.BOOLEAN
    # The levels' other encoding, BIT_PACKED, is deprecated.
    is_unusual |= leaf.max_repetition > 0 and header.repetition_encoding != enums.RLE
    is_unusual |= leaf.max_definition > 0 and header.definition_encoding != enums.RLE
    # Arrow 2 and earlier compressed V2 pages that they marked as not compressed.
    is_unusual |= not header.is_compressed and header.stored_bytes != header.plain_bytes
    return traits | structs.IS_UNUSUAL if is_unusual else traits


@kernel
def _add_page(header: Record, window: Record, leaf: Record) -> None:
    """Complete a sound page's header, and add the page to its window's totals."""
    if header.stored_bytes == level_bytes_of(header) or window.codec == enums.UNCOMPRESSED:
        header.is_compressed = 0
    header.traits = _traits_of(header, window, leaf)
    data_room, repetition_room, definition_room, view_room = scratch_sizes_of(header, leaf)
    header.scratch_bytes = data_room + repetition_room + definition_room + view_room

    window.page_count += 1
    window.scratch_bytes += header.scratch_bytes
    window.traits |= header.traits
    if header.kind == enums.DICTIONARY_PAGE:
        window.dictionary_entries = header.values
        window.dictionary_bytes = header.plain_bytes
    else:
        window.values_left -= header.values
