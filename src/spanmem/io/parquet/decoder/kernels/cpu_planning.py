"""Gives pages their scratch space and their places in a batch on a CPU, as planning.cuh does."""

import numpy as np

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import inlined, kernel, records_at
from spanmem.io.parquet import enums
from spanmem.io.parquet.compression.structs import SLACK_BYTES, SOUND, STORED_PAGE
from spanmem.io.parquet.decoder.kernels.structs import (
    BAD_ROW_COUNT,
    HOLDS_CODES,
    NO_FAULT,
    PAGE,
    PAGE_HEADER,
    VIEW_BYTES,
)

_PAGE_BYTES = PAGE.itemsize
_STORED_PAGE_BYTES = STORED_PAGE.itemsize


@inlined
def _padded(nbytes: int) -> int:
    """Return the room for a part of the scratch space, with slack after it, and aligned."""
    return (nbytes + SLACK_BYTES + 15) & -16 if nbytes else 0


@inlined
def level_bytes_of(header: Record) -> int:
    """Return the size of the levels with which a V2 page begins, outside its compressed part."""
    nbytes: int = header.repetition_bytes + header.definition_bytes
    return nbytes


@kernel
def scratch_sizes_of(header: Record, leaf: Record) -> tuple[int, int, int, int]:
    """Return the room for a page decompressed, for its two kinds of level, and for its views."""
    level_room = 0 if header.kind == enums.DICTIONARY_PAGE else _padded(header.values)
    has_views = leaf.physical_type == enums.BYTE_ARRAY and not header.traits & HOLDS_CODES
    views_a_value = 2 if header.encoding == enums.DELTA_BYTE_ARRAY else int(has_views)
    data_bytes = max(header.plain_bytes - level_bytes_of(header), 1)
    return (
        _padded(data_bytes) if header.is_compressed else 0,
        level_room if leaf.max_repetition else 0,
        level_room if leaf.max_definition else 0,
        _padded(header.values * views_a_value * VIEW_BYTES),
    )


@inlined
def take_scratch(scratch: int, nbytes: int) -> tuple[int, int]:
    """Return the address of the next ``nbytes`` of scratch space, or 0 for none, and the rest's."""
    return (scratch if nbytes else 0), scratch + nbytes


@kernel
def describe_range(page_range: Record, leaf: Record, stored_pages: int, pages: int) -> None:
    """Write the rows of a range's pages in the batch's two tables."""
    headers = records_at(page_range.headers, page_range.page_count, PAGE_HEADER)
    scratch = page_range.scratch
    for i in range(page_range.page_count):
        header, number = headers[i], page_range.first_page + i
        data_room, repetition_room, definition_room, view_room = scratch_sizes_of(header, leaf)
        stored = records_at(stored_pages + number * _STORED_PAGE_BYTES, 1, STORED_PAGE)[0]
        stored.stored = page_range.origin + header.position
        stored.stored_bytes = header.stored_bytes
        stored.level_bytes = level_bytes_of(header)
        stored.checksum = header.checksum
        stored.codec = page_range.codec if header.is_compressed else enums.UNCOMPRESSED
        stored.target, scratch = take_scratch(scratch, data_room)
        stored.target_bytes = header.plain_bytes - stored.level_bytes
        stored.verdict = SOUND

        words = records_at(pages + number * _PAGE_BYTES, _PAGE_BYTES // 8, np.int64)
        for word in range(len(words)):
            words[word] = 0
        page = records_at(pages + number * _PAGE_BYTES, 1, PAGE)[0]
        page.leaf = page_range.leaf
        page.kind = header.kind
        page.encoding = header.encoding
        page.values = header.values
        page.data = stored.target or stored.stored + stored.level_bytes
        page.data_bytes = stored.target_bytes
        page.stored_levels = stored.stored
        page.repetition_bytes = header.repetition_bytes
        page.definition_bytes = header.definition_bytes
        page.first_kept_row = page_range.first_kept_row
        page.end_kept_row = page_range.end_kept_row
        page.repetitions, scratch = take_scratch(scratch, repetition_room)
        page.definitions, scratch = take_scratch(scratch, definition_room)
        page.views, scratch = take_scratch(scratch, view_room)
        page.traits = header.traits
        page.first_of_chunk = pages + page_range.first_page_of_chunk * _PAGE_BYTES
        page.end_row = page_range.end_row if i == page_range.page_count - 1 else -1
        page.present = header.values if header.kind == enums.DICTIONARY_PAGE else 0


@inlined
def slot_number_bytes(page: Record) -> int:
    """Return the room for a measured page's slot numbers, or 0 if its values fill the slots."""
    fills_slots = page.present == page.kept_present and page.present == page.kept_slots
    return 0 if page.kind == enums.DICTIONARY_PAGE or fills_slots else _padded(4 * page.present)


@kernel
def sum_leaf(totals: Record) -> None:
    """Tell each measured page of a leaf where its output begins, and sum them."""
    totals.fault = NO_FAULT
    totals.slots = totals.definitions = totals.max_present = 0
    totals.expanded_bytes = totals.scratch_bytes = totals.text_bytes = rows = 0
    pages = records_at(totals.pages, totals.page_count, PAGE)
    for number in range(totals.page_count):
        page = pages[number]
        page.first_row = rows
        page.first_slot = totals.slots
        page.scratch_offset = totals.scratch_bytes
        page.first_text_byte = totals.text_bytes
        rows += max(min(page.rows, page.end_kept_row) - max(page.first_kept_row, 0), 0)
        totals.slots += page.kept_slots
        totals.scratch_bytes += slot_number_bytes(page) + _padded(page.expanded_bytes)
        totals.text_bytes += page.text_bytes
        totals.expanded_bytes += page.expanded_bytes
        totals.definitions |= page.kept_definitions
        if page.kind != enums.DICTIONARY_PAGE:
            totals.max_present = max(totals.max_present, page.present)
        if not page.fault and page.end_row >= 0 and rows != page.end_row:
            page.fault = BAD_ROW_COUNT
        if page.fault and not totals.fault:
            totals.fault, totals.faulty_page = page.fault, number
