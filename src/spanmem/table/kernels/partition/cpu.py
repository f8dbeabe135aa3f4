"""The partition on a CPU: count, lay out, and move each column buffer through a cursor a slot."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from spanmem.device import arrays
from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    kernel,
    load_i8,
    store_i8,
)
from spanmem.memory.block import MemoryBlock
from spanmem.runtime.work import Work
from spanmem.table.flat_column import ColumnDescriptor
from spanmem.table.kernels.compare import descriptor_at
from spanmem.table.kernels.hash.cpu import digest_rows, fold, shift_right
from spanmem.table.kernels.levels import levels_of
from spanmem.table.kernels.offsets import Offsets
from spanmem.table.kernels.offsets_cpu import length_at, offset_at, store_offset
from spanmem.table.kernels.partition.plan import PartitionRoute, piece_bounds
from spanmem.table.layout import Ints, PhysicalLayout

Slots = NDArray[np.uint16]
_NO_LOOKUP = np.zeros(0, np.uint16)


def scatter(
    work: Work,
    layout: PhysicalLayout,
    counts: Ints,
    widths: Ints,
    sources: Ints,
    keys: Sequence[ColumnDescriptor],
    route: PartitionRoute,
) -> tuple[MemoryBlock, Ints]:
    """Partition a batch. The rank's cores move different column buffers at once."""
    source_of, width_of = sources.tolist(), widths.tolist()
    levels = levels_of(layout, widths)
    offsets_of = {
        i: Offsets(data=source_of[i], width=width_of[i]) for level in levels for i in level.lists
    }

    # Give every item a slot, and count each level's items by slot.
    totals = np.zeros((layout.level_count, route.slots), np.int64)
    slots_by_level = {
        level.number: work.host_array(int(counts[level.number]), np.uint16) for level in levels
    }
    assign(keys, route, slots_by_level[0], totals[0])
    for level in levels:
        slots = slots_by_level[level.number]
        if level.parent >= 0:
            parent_slots = slots_by_level[layout.levels[level.parent]]
            _inherit(offsets_of[level.parent], parent_slots, slots)
        for offsets in level.lists:
            _count_elements(offsets_of[offsets], slots, totals[layout.child_levels[offsets]])

    # Lay the pieces out. A cursor is the address where a slot's next value goes.
    piece_counts = np.ascontiguousarray(totals.T)
    bounds = piece_bounds(layout, piece_counts, widths)
    block = work.allocate(int(bounds[-1]))
    offsets_in_piece, _ = layout.pack(piece_counts, widths)
    starts = block.address + bounds[:-1, None] + offsets_in_piece
    cursors = np.ascontiguousarray(starts.T)

    moves: list[Callable[[], None]] = []
    for level in levels:
        slots = slots_by_level[level.number]
        for i in level.values:
            moves.append(partial(move_values, source_of[i], width_of[i], slots, cursors[i]))
        for offsets in level.lists:
            lists = offsets_of[offsets]
            moves.append(partial(_move_offsets, lists, slots, cursors[offsets], totals[0]))
            for i in level.leaves[offsets]:
                move = partial(_move_runs, lists, source_of[i], width_of[i], slots, cursors[i])
                moves.append(move)
    work.runtime.cores.run(moves, block.nbytes)
    return block, piece_counts


def assign(
    keys: Sequence[ColumnDescriptor], route: PartitionRoute, slots: Slots, totals: Ints
) -> None:
    """Give each row its slot, and add to each slot's count of rows."""
    lookup = _NO_LOOKUP if route.lookup is None else route.lookup
    key_table = np.array(keys, np.int64)
    _assign(
        keys=arrays.address_of(key_table),
        key_count=len(keys),
        partitions=route.partitions,
        first=route.first,
        step=route.step,
        seed=route.seed,
        lookup=lookup,
        slots=slots,
        totals=totals,
    )


@kernel
def _assign(
    keys: int,
    key_count: int,
    partitions: int,
    first: int,
    step: int,
    seed: int,
    lookup: Slots,
    slots: Slots,
    totals: Ints,
) -> None:
    hashes, digests = np.empty(1024, np.int64), np.empty(1024, np.int64)
    for start in range(0, len(slots), len(hashes)):
        count = min(len(hashes), len(slots) - start)
        hashes[:] = seed
        for k in range(key_count):
            digest_rows(descriptor_at(keys, k), start, digests[:count])
            for i in range(count):
                hashes[i] = fold(hashes[i], digests[i])
        for i in range(count):
            slot = ((shift_right(hashes[i], 32) * partitions) >> 32) - first
            if not partitions:
                slot = digests[i]
            if len(lookup):
                slot = lookup[slot]
            elif step > 1:
                slot //= step
            slots[start + i] = slot
            totals[slot] += 1


@kernel
def _inherit(offsets: Offsets, parents: Slots, slots: Slots) -> None:
    """Give each element of a list the slot of that list."""
    for row in range(len(parents)):
        for item in range(offset_at(offsets, row), offset_at(offsets, row + 1)):
            slots[item] = parents[row]


@kernel
def _count_elements(offsets: Offsets, slots: Slots, totals: Ints) -> None:
    for row in range(len(slots)):
        totals[slots[row]] += length_at(offsets, row)


@kernel
def _move_fixed(source: int, width: int, slots: Slots, cursors: Ints) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        cursor = cursors[slot]
        cursors[slot] = cursor + width
        copy_bytes(cursor, source + width * row, width)


@kernel
def move_values(source: int, width: int, slots: Slots, cursors: Ints) -> None:
    """Copy each value to its slot's address in ``cursors``, and advance that address."""
    # With a constant width the copy compiles to one load and one store.
    if width == 8:
        _move_fixed(source, 8, slots, cursors)
    elif width == 4:
        _move_fixed(source, 4, slots, cursors)
    elif width == 16:
        _move_fixed(source, 16, slots, cursors)
    elif width == 1:
        _move_fixed(source, 1, slots, cursors)
    elif width == 2:
        _move_fixed(source, 2, slots, cursors)
    else:
        _move_fixed(source, 32, slots, cursors)


@kernel
def _move_offsets(offsets: Offsets, slots: Slots, cursors: Ints, rows: Ints) -> None:
    """Write the offsets of each piece's lists. ``rows`` has each piece's number of rows."""
    width = offsets.width
    ends = np.zeros(len(cursors), np.int64)
    for slot in range(len(cursors)):
        if rows[slot]:
            store_offset(Offsets(data=cursors[slot], width=width), 0, 0)
    for row in range(len(slots)):
        slot = slots[row]
        end = ends[slot] + length_at(offsets, row)
        cursor = cursors[slot] + width
        ends[slot], cursors[slot] = end, cursor
        store_offset(Offsets(data=cursor, width=width), 0, end)


@kernel
def _move_runs(offsets: Offsets, source: int, width: int, slots: Slots, cursors: Ints) -> None:
    """Copy the elements of each list, in one run, to its slot."""
    for row in range(len(slots)):
        slot = slots[row]
        start = offset_at(offsets, row) * width
        nbytes = length_at(offsets, row) * width
        cursor = cursors[slot]
        cursors[slot] = cursor + nbytes
        if nbytes == 1:
            store_i8(cursor, load_i8(source + start))
        else:
            copy_bytes(cursor, source + start, nbytes)
