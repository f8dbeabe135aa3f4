"""The CPU's twins of the kernels in kernels.cu. Each goes through its pages in order."""

import numpy as np

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_i32,
    load_word,
    records_at,
    store_i32,
    store_word,
)
from spanmem.io.parquet.enums import DELTA_BINARY_PACKED, RLE_DICTIONARY
from spanmem.io.parquet.writer.encoding.cpu_dictionary import has_overflowed, insert_page
from spanmem.io.parquet.writer.encoding.cpu_integers import (
    measure_deltas,
    put_codes,
    put_deltas,
    put_levels,
)
from spanmem.io.parquet.writer.encoding.cpu_shredding import (
    first_row_of_page,
    shred_flat_rows,
    shred_nested_rows,
    start_of_row,
)
from spanmem.io.parquet.writer.encoding.cpu_statistics import extreme_items
from spanmem.io.parquet.writer.encoding.cpu_values import bytes_of, item_of, put_plain, put_value
from spanmem.io.parquet.writer.encoding.structs import (
    BOOLEAN,
    CHUNK_DTYPE,
    FEW_ENTRIES,
    MAX_EXTREME_BYTES,
    NONE,
    PAGE_DTYPE,
    SIGNED,
    STEP_DTYPE,
    TEXT,
    TILE_VALUES,
    UNSIGNED,
    Words,
)


@inlined
def _chunk_of(page: Record, chunks: int) -> Record:
    chunk: Record = records_at(chunks, page.chunk + 1, CHUNK_DTYPE)[-1]
    return chunk


@inlined
def _new_tile() -> Words:
    return np.empty(TILE_VALUES + 1, np.int64)


@kernel
def shred_pages(count: int, pages: int, chunks: int) -> None:
    for page in records_at(pages, count, PAGE_DTYPE):
        chunk = _chunk_of(page, chunks)
        steps = records_at(chunk.steps, chunk.depth, STEP_DTYPE)
        if page.number == 0:
            store_word(chunk.counters, 0, 0)
            store_word(chunk.counters, 1, 0)
            slot_pairs = chunk.slots
            for pair in range(chunk.max_entries):
                store_word(slot_pairs, pair, 0)

        first_row = first_row_of_page(chunk, steps, page.number)
        end_row = first_row_of_page(chunk, steps, page.number + 1)
        first_level, first_item, _ = start_of_row(chunk, steps, first_row)
        page.first_level = first_level
        page.first_item = first_item
        page.selection = chunk.selection and chunk.selection + 4 * first_item
        if not chunk.definitions:
            page.level_count = page.value_count = end_row - first_row
        elif len(steps) == 1:
            shred_flat_rows(chunk, steps[0], page, end_row - first_row)
        else:
            shred_nested_rows(chunk, steps, page, first_row, end_row)


@kernel
def build_dictionaries(count: int, pages: int, chunks: int) -> None:
    tile = _new_tile()
    for page in records_at(pages, count, PAGE_DTYPE):
        chunk = _chunk_of(page, chunks)
        if chunk.max_entries and not has_overflowed(chunk):
            insert_page(chunk, page, tile)


@kernel
def measure_pages(count: int, pages: int, chunks: int) -> None:
    tile = _new_tile()
    for page in records_at(pages, count, PAGE_DTYPE):
        chunk = _chunk_of(page, chunks)
        chunk.entry_count = 0 if has_overflowed(chunk) else load_word(chunk.counters, 0)
        chunk.entry_bytes = load_word(chunk.counters, 1)
        if 0 < chunk.entry_count <= FEW_ENTRIES:
            continue

        kind, value_count = chunk.kind, page.value_count
        plain_bytes = (value_count + 7) // 8 if kind == BOOLEAN else value_count * chunk.size
        if kind == TEXT:
            for value in range(value_count):
                _, length = bytes_of(chunk, item_of(page.selection, page.first_item, value))
                plain_bytes += 4 + length
        page.plain_bytes = plain_bytes
        is_integer = kind in (SIGNED, UNSIGNED)
        page.delta_bytes = measure_deltas(chunk, page, tile) if is_integer else NONE


@kernel
def encode_pages(count: int, pages: int, chunks: int) -> None:
    tile = _new_tile()
    for page in records_at(pages, count, PAGE_DTYPE):
        chunk = _chunk_of(page, chunks)
        at = page.target
        if page.number != NONE:
            at = put_levels(at, page, chunk.repetitions, chunk.max_repetition, tile)
            at = put_levels(at, page, chunk.definitions, chunk.max_definition, tile)
        if page.encoding == RLE_DICTIONARY:
            at = put_codes(chunk, page, at, tile)
        elif page.encoding == DELTA_BINARY_PACKED:
            at = put_deltas(chunk, page, at, tile)
        else:
            at = put_plain(chunk, page, at, tile)
        page.nbytes = at - page.target


@kernel
def find_extremes(count: int, pages: int, chunks: int) -> None:
    tile = _new_tile()
    for page in records_at(pages, count, PAGE_DTYPE):
        least = greatest = NONE
        if page.encoding != RLE_DICTIONARY:
            least, greatest = extreme_items(_chunk_of(page, chunks), page, tile)
        store_i32(page.candidates, least)
        store_i32(page.candidates + 4, greatest)


@kernel
def put_statistics(count: int, chunks: int) -> None:
    tile = _new_tile()
    spare_pages = np.zeros(1, PAGE_DTYPE)
    for chunk in records_at(chunks, count, CHUNK_DTYPE):
        finalists = spare_pages[0]  # It lists the candidates that are not NONE.
        finalists.selection = chunk.candidates
        finalists.value_count = 0
        for candidate in range(chunk.candidate_count):
            item = load_i32(chunk.candidates + 4 * candidate)
            store_i32(finalists.selection + 4 * finalists.value_count, item)
            finalists.value_count += item != NONE
        least, greatest = extreme_items(chunk, finalists, tile)
        if least == NONE:
            continue
        least_bytes = bytes_of(chunk, least)[1] if chunk.kind == TEXT else chunk.size
        greatest_bytes = bytes_of(chunk, greatest)[1] if chunk.kind == TEXT else chunk.size
        if max(least_bytes, greatest_bytes) <= MAX_EXTREME_BYTES:
            put_value(chunk, least, chunk.least)
            put_value(chunk, greatest, chunk.greatest)
            chunk.least_bytes = least_bytes
            chunk.greatest_bytes = greatest_bytes
