"""Decodes repetition and definition levels on a CPU, as levels.cuh does."""

import numpy as np

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    leading_zeros,
    load_i32,
    load_i64,
    load_u8,
    records_at,
    store_i8,
    store_i32,
)
from spanmem.io.parquet.decoder.kernels.cpu_integers import load_packed, read_run
from spanmem.io.parquet.decoder.kernels.structs import BAD_LIST_SIZE, NULL_MASK
from spanmem.io.parquet.enums import DATA_PAGE

_EIGHT_REPETITIONS = 0x0101_0101_0101_0101


@kernel
def measure_levels(page: Record, leaf: Record) -> bool:
    """Expand a data page's levels, and count its rows, slots and values. False means damage."""
    repetitions, repetitions_end = _next_levels(page, page.repetition_bytes, leaf.max_repetition)
    definitions, definitions_end = _next_levels(page, page.definition_bytes, leaf.max_definition)
    if page.data_bytes < 0:
        return False
    if leaf.max_repetition and not _expand(
        repetitions, repetitions_end, leaf.max_repetition, page.values, page.repetitions
    ):
        return False
    if not leaf.max_definition or _is_one_run(definitions, definitions_end, page, leaf):
        page.definitions = 0
    elif not _expand(
        definitions, definitions_end, leaf.max_definition, page.values, page.definitions
    ):
        return False
    page.continues_row = _level_at(page.repetitions, 0, 0)
    page.rows = page.values - (_sum_bytes(page.repetitions, page.values) if page.repetitions else 0)
    is_all_kept = page.first_kept_row <= -page.continues_row and page.rows <= page.end_kept_row
    if page.definitions or (leaf.max_repetition and not is_all_kept):
        return _count_levels(page, leaf)
    page.present = page.kept_slots = page.values
    if not is_all_kept:
        page.kept_slots = min(page.end_kept_row, page.values) - max(page.first_kept_row, 0)
    page.kept_present = page.kept_slots
    page.kept_definitions = 1 << leaf.max_definition
    return True


@kernel
def _sum_bytes(at: int, count: int) -> int:
    total = 0
    for byte in records_at(at, count, np.uint8):
        total += byte
    return total


@kernel
def _next_levels(page: Record, v2_bytes: int, max_level: int) -> tuple[int, int]:
    """Take the next stream of levels off a page, and return its start and end.

    In a V1 page its length comes before it. If that is too long, ``data_bytes`` becomes negative.
    """
    if page.kind != DATA_PAGE:
        page.stored_levels += v2_bytes
        return page.stored_levels - v2_bytes, page.stored_levels
    if not max_level or page.data_bytes < 0:
        return 0, 0
    start = page.data + 4
    nbytes = 4 + (load_i32(page.data) & 0xFFFF_FFFF)
    page.data += nbytes
    page.data_bytes -= nbytes
    return start, page.data


@inlined
def _bits_for(max_level: int) -> int:
    bits: int = 64 - leading_zeros(max_level)
    return bits


@inlined
def _is_one_run(at: int, end: int, page: Record, leaf: Record) -> bool:
    """Say whether a page's definition levels are one run of the highest."""
    length, repeated, _ = read_run(at, end, _bits_for(leaf.max_definition), page.values)
    return bool(length == page.values and repeated == leaf.max_definition)


@kernel
def _expand(at: int, end: int, max_level: int, count: int, levels: int) -> bool:
    """Decode levels into a byte each. Say whether they are all there, and in range."""
    bits, highest = _bits_for(max_level), 0
    while count:
        length, repeated, at = read_run(at, end, bits, count)
        if not length:
            return False
        if repeated < 0:
            for i in range(length):
                level = load_packed(at, bits, i)
                store_i8(levels + i, level)
                highest = max(highest, level)
            at += (length * bits + 7) // 8
        else:
            for i in range(length):
                store_i8(levels + i, repeated)
            highest = max(highest, repeated)
        count -= length
        levels += length
    return highest <= max_level


@inlined
def _level_at(levels: int, index: int, otherwise: int) -> int:
    return load_u8(levels + index) if levels else otherwise


@kernel
def _count_levels(page: Record, leaf: Record) -> bool:
    repetitions, definitions = page.repetitions, page.definitions
    first_kept_row, end_kept_row = page.first_kept_row, page.end_kept_row
    max_definition, slot_definition = leaf.max_definition, leaf.slot_definition
    list_size = leaf.list_size
    rows = present = kept_present = kept_slots = kept_definitions = 0
    is_sound = True
    for i in range(page.values):
        definition = _level_at(definitions, i, max_definition)
        starts_row = _level_at(repetitions, i, 0) == 0
        takes_slot = definition >= slot_definition
        is_sound &= starts_row | takes_slot
        rows += starts_row
        present += definition == max_definition
        if first_kept_row < rows <= end_kept_row:
            kept_present += definition == max_definition
            kept_slots += 1 if takes_slot else list_size
            kept_definitions |= 1 << definition
    page.present = present
    page.kept_present = kept_present
    page.kept_slots = kept_slots
    page.kept_definitions = kept_definitions
    return is_sound


@kernel
def write_levels(page: Record, leaf: Record) -> None:
    """Write a page's part of its leaf's null masks and list offsets, and its values' slots."""
    if leaf.list_offsets:
        store_i32(leaf.list_offsets + 4 * leaf.rows, leaf.slots)
    if page.definitions or page.slot_numbers or leaf.mask_count:
        _write_any_levels(page, leaf)
    else:
        _write_full_lists(page, leaf)


@inlined
def _start_list(page: Record, leaf: Record, row: int, slot: int) -> None:
    if leaf.list_offsets:
        store_i32(leaf.list_offsets + 4 * row, slot)
    if leaf.list_size and slot != row * leaf.list_size:
        page.fault = BAD_LIST_SIZE


@kernel
def _write_full_lists(page: Record, leaf: Record) -> None:
    """Write the offsets of lists in which each value takes a slot, as those of embeddings do."""
    repetitions, row, i = page.repetitions, page.first_row, 0
    while i < page.values:
        if load_i64(repetitions + i) == _EIGHT_REPETITIONS:
            i += 8
            continue
        if not load_u8(repetitions + i):
            _start_list(page, leaf, row, page.first_slot + i)
            row += 1
        i += 1


@kernel
def _write_any_levels(page: Record, leaf: Record) -> None:
    masks = records_at(leaf.masks, leaf.mask_count, NULL_MASK)
    repetitions, definitions, slot_numbers = page.repetitions, page.definitions, page.slot_numbers
    first_kept_row, end_kept_row = page.first_kept_row, page.end_kept_row
    max_definition, slot_definition = leaf.max_definition, leaf.slot_definition
    list_size = leaf.list_size
    row_shift = page.first_row - max(first_kept_row, 0)
    page_row, slot, stored_index = -1, page.first_slot, 0
    for i in range(page.values):
        definition = _level_at(definitions, i, max_definition)
        starts_row = _level_at(repetitions, i, 0) == 0
        page_row += starts_row
        is_kept = first_kept_row <= page_row < end_kept_row
        if slot_numbers:  # A null's entry is overwritten by the next value's, or lies in the slack.
            store_i32(slot_numbers + 4 * stored_index, slot if is_kept else -1)
            stored_index += definition == max_definition
        if not is_kept:
            continue
        row, takes_slot = page_row + row_shift, definition >= slot_definition
        for mask in masks:
            if takes_slot if mask.is_in_list else starts_row:
                item = slot if mask.is_in_list else row
                store_i8(mask.mask + item, definition >= mask.definition)
        if repetitions and starts_row:
            _start_list(page, leaf, row, slot)
        slot += 1 if takes_slot else list_size
