"""Cuts a leaf column into pages, and turns its masks and offsets into levels, on a CPU.

``steps`` is the table of the chunk's `PathStep`s.
"""

import numpy as np

from spanmem.device.kernels.arguments import Record, Records
from spanmem.device.kernels.intrinsics import kernel, load_u8, store_i8, store_i32
from spanmem.io.parquet.writer.encoding.cpu_values import load_offset
from spanmem.io.parquet.writer.encoding.structs import MAX_DEPTH, TEXT


@kernel
def start_of_row(chunk: Record, steps: Records, row: int) -> tuple[int, int, int]:
    """Return the place for a row's first level, its first item, and the cost of the rows before.

    The place leaves room for the most levels that those rows could have.
    """
    level = item = row
    for step in steps:
        if step.offsets:
            item = load_offset(step.offsets, step.offset_width, item)
            level += item
    has_own_text = chunk.kind == TEXT and not chunk.input_codes
    text_bytes = load_offset(chunk.values, chunk.width, item) if has_own_text else 0
    return level, item, level + item * chunk.item_cost + text_bytes


@kernel
def first_row_of_page(chunk: Record, steps: Records, number: int) -> int:
    """Return the first row that has ``number`` pages' worth of cost before it."""
    low, high = 0, int(chunk.rows)
    if number == chunk.page_count:
        return high
    while low < high:
        middle = (low + high) // 2
        _, _, cost = start_of_row(chunk, steps, middle)
        if cost < number * chunk.page_cost:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def shred_flat_rows(chunk: Record, step: Record, page: Record, rows: int) -> None:
    """Shred a page of a column that is not nested and has a mask, with no branch for each row."""
    mask, definitions, selection = step.mask, chunk.definitions, page.selection
    value_count = 0
    for row in range(page.first_item, page.first_item + rows):
        is_value = load_u8(mask + row) != 0
        store_i8(definitions + row, is_value)
        store_i32(selection + 4 * value_count, row)
        value_count += is_value
    page.level_count = rows
    page.value_count = value_count
    page.has_forbidden_null = value_count < rows and not step.is_nullable


@kernel
def shred_nested_rows(
    chunk: Record, steps: Records, page: Record, first_row: int, end_row: int
) -> None:
    """Walk a page's rows depth first, and store their levels and the items of their values."""
    definitions = chunk.definitions + page.first_level
    repetitions = chunk.repetitions and chunk.repetitions + page.first_level
    selection = page.selection
    items = np.empty(MAX_DEPTH, np.int64)
    ends = np.empty(MAX_DEPTH, np.int64)
    items[0], ends[0] = first_row, end_row
    level_count = value_count = repetition = 0
    depth = 0 if first_row < end_row else -1
    while depth >= 0:
        step, item = steps[depth], items[depth]
        is_null = step.mask != 0 and not load_u8(step.mask + item)
        is_leaf = depth == len(steps) - 1
        if not is_null and not is_leaf:
            first, end = item, item + 1
            if step.offsets:
                first = load_offset(step.offsets, step.offset_width, item)
                end = load_offset(step.offsets, step.offset_width, item + 1)
            if first < end:
                depth += 1
                items[depth], ends[depth] = first, end
                continue

        # This is a value, a null or an empty list.
        definition = step.definition + (0 if is_null else step.is_nullable)
        store_i8(definitions + level_count, definition)
        if repetitions:
            store_i8(repetitions + level_count, repetition)
        level_count += 1
        if is_leaf and not is_null:
            if selection:
                store_i32(selection + 4 * value_count, item)
            value_count += 1
        if is_null and not step.is_nullable:
            page.has_forbidden_null = 1

        while depth >= 0 and items[depth] + 1 == ends[depth]:
            depth -= 1
        if depth >= 0:
            items[depth] += 1
            repetition = steps[depth].repetition
    page.level_count = level_count
    page.value_count = value_count
