"""Decodes Parquet's pages on a CPU. kernels.cu has the same kernels, and says what each does."""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import inlined, kernel, load_word, records_at, store_i32
from spanmem.io.parquet.decoder.kernels.cpu_headers import list_window
from spanmem.io.parquet.decoder.kernels.cpu_levels import measure_levels, write_levels
from spanmem.io.parquet.decoder.kernels.cpu_values import (
    check_digits,
    measure_values,
    write_text,
    write_values,
)
from spanmem.io.parquet.decoder.kernels.structs import (
    BAD_LEVELS,
    BAD_VALUES,
    CHUNK_WINDOW,
    FIXED_BYTES,
    LEAF,
    PAGE,
)
from spanmem.io.parquet.enums import DICTIONARY_PAGE

_PAGE_BYTES = PAGE.itemsize


@inlined
def _leaf_of(page: Record) -> Record:
    return records_at(page.leaf, 1, LEAF)[0]


@kernel
def list_pages(count: int, windows: int) -> None:
    for window in records_at(windows, count, CHUNK_WINDOW):
        list_window(window)


@kernel
def measure_pages(count: int, pages: int) -> None:
    for page in records_at(pages, count, PAGE):
        leaf = _leaf_of(page)
        if page.kind != DICTIONARY_PAGE and not measure_levels(page, leaf):
            page.fault = BAD_LEVELS
        elif not measure_values(page, leaf):
            page.fault = BAD_VALUES


@kernel
def decode_pages(count: int, pages: int, words: int) -> None:
    """``words`` is scratch space, with a word for each stored value of the largest page."""
    for page in records_at(pages, count, PAGE):
        if page.kind == DICTIONARY_PAGE:
            continue
        leaf = _leaf_of(page)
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
def copy_text(count: int, numbers: int, pages: int) -> None:
    for i in range(count):
        page = records_at(pages + load_word(numbers, i) * _PAGE_BYTES, 1, PAGE)[0]
        write_text(page, _leaf_of(page))
