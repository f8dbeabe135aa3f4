"""Decodes Parquet's pages on a CPU. kernels.cu has the same kernels, and says what each does."""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i32,
    records_at,
    store_i32,
    store_word,
)
from spanmem.io.parquet.decoder.kernels.cpu_levels import measure_levels, write_levels
from spanmem.io.parquet.decoder.kernels.cpu_listing import list_window
from spanmem.io.parquet.decoder.kernels.cpu_planning import (
    describe_range,
    slot_number_bytes,
    sum_leaf,
    take_scratch,
)
from spanmem.io.parquet.decoder.kernels.cpu_values import (
    check_digits,
    measure_values,
    write_text,
    write_values,
)
from spanmem.io.parquet.decoder.kernels.structs import (
    BAD_LEVELS,
    BAD_VALUES,
    BEGINS_IN_LIST,
    CHUNK_WINDOW,
    CODED_DICTIONARY,
    FIXED_BYTES,
    IS_FIRST_DATA_PAGE,
    LEAF,
    LEAF_TOTALS,
    PAGE,
    PAGE_RANGE,
    TEXT,
    VIEW_BYTES,
)
from spanmem.io.parquet.enums import DICTIONARY_PAGE


@inlined
def _leaf_at(address: int) -> Record:
    return records_at(address, 1, LEAF)[0]


@kernel
def list_pages(count: int, windows: int) -> None:
    for window in records_at(windows, count, CHUNK_WINDOW):
        list_window(window, _leaf_at(window.leaf))


@kernel
def describe_pages(count: int, ranges: int, stored_pages: int, pages: int) -> None:
    for page_range in records_at(ranges, count, PAGE_RANGE):
        describe_range(page_range, _leaf_at(page_range.leaf), stored_pages, pages)


@kernel
def measure_pages(count: int, pages: int) -> None:
    for page in records_at(pages, count, PAGE):
        leaf = _leaf_at(page.leaf)
        if page.kind != DICTIONARY_PAGE and not measure_levels(page, leaf):
            page.fault = BAD_LEVELS
        elif page.traits & IS_FIRST_DATA_PAGE and page.continues_row:
            page.fault = BEGINS_IN_LIST
        elif not measure_values(page, leaf):
            page.fault = BAD_VALUES


@kernel
def sum_pages(count: int, all_totals: int) -> None:
    for totals in records_at(all_totals, count, LEAF_TOTALS):
        sum_leaf(totals)


@kernel
def copy_entries(count: int, dictionaries: int) -> None:
    for dictionary in records_at(dictionaries, count, CODED_DICTIONARY):
        page = records_at(dictionary.page, 1, PAGE)[0]
        if page.fault:
            continue
        copy_bytes(dictionary.text, page.data, page.data_bytes)
        for entry in range(page.values):
            view = page.views + VIEW_BYTES * entry
            start = dictionary.text_offset + load_i32(view)
            store_word(dictionary.bounds, 2 * entry, start)
            store_word(dictionary.bounds, 2 * entry + 1, start + load_i32(view + 4))


@kernel
def recode_entries(count: int, dictionaries: int) -> None:
    for dictionary in records_at(dictionaries, count, CODED_DICTIONARY):
        if dictionary.new_codes:
            page = records_at(dictionary.page, 1, PAGE)[0]
            copy_bytes(page.views, dictionary.new_codes, 4 * page.values)
            page.data, page.views = page.views, 0


@kernel
def decode_pages(count: int, pages: int, words: int) -> None:
    """``words`` is scratch space, with a word for each stored value of the largest page."""
    for page in records_at(pages, count, PAGE):
        if page.kind == DICTIONARY_PAGE:
            continue
        leaf = _leaf_at(page.leaf)
        scratch = leaf.scratch + page.scratch_offset
        page.slot_numbers, page.expanded = take_scratch(scratch, slot_number_bytes(page))
        if page.slot_numbers or leaf.mask_count or leaf.max_repetition:
            write_levels(page, leaf)
        if page.present:
            write_values(page, leaf, words)
        if leaf.decimal_limit and not page.fault:
            check_digits(page, leaf)
        if leaf.offsets and page.first_slot == 0:
            store_i32(leaf.offsets, 0)
        if leaf.conversion == FIXED_BYTES:
            for slot in range(page.first_slot, page.first_slot + page.kept_slots):
                store_i32(leaf.offsets + 4 * (slot + 1), (slot + 1) * leaf.width)


@kernel
def copy_text(count: int, pages: int) -> None:
    for page in records_at(pages, count, PAGE):
        leaf = _leaf_at(page.leaf)
        if page.kept_slots and leaf.conversion == TEXT:
            write_text(page, leaf)
