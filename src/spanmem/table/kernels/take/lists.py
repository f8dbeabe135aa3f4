"""Compaction and prefix sums: which rows are selected, and where taken lists begin and end."""

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import MemoryBlock
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import DeviceScalars, allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import (
    INT32,
    INT64,
    ColumnDescriptor,
    FlatColumn,
    address,
    width_of,
)
from spanmem.table.kernels.offsets import NO_OFFSETS, Offsets

KERNELS = KernelModule(__file__)
TILE = 4096  # as in kernels.cu


def selection_vector(runtime: Runtime, flags: FlatColumn, wanted: bool = True) -> FlatColumn | None:
    """Return the numbers of the rows whose flags are set, or unless ``wanted`` of the others.

    Gives None if that is every row. A boolean is set if it is true, and an int32 row number if it
    is not negative. A null is not set. This waits for the count.
    """
    selected, _ = run_operator(runtime, lambda work: _select(work, flags, wanted, False))
    return selected


def found_pairs(runtime: Runtime, rows: FlatColumn) -> tuple[FlatColumn | None, FlatColumn]:
    """Return the `selection_vector` of int32 row numbers, and the numbers that it selects."""
    return run_operator(runtime, lambda work: _select(work, rows, True, True))


def _select(
    work: Work, flags: FlatColumn, wanted: bool, with_values: bool
) -> tuple[FlatColumn | None, FlatColumn]:
    select = _select_on_gpu if work.gpu else _select_on_cpu
    count, block = select(work, flags, wanted, with_values)
    if block is None:
        return None, flags
    buffer = work.make_spillable(block)
    return FlatColumn(INT32, count, (buffer, 0)), FlatColumn(INT32, count, (buffer, 4 * count))


# These two return how many rows are selected and, unless that is all of them, a block with their
# numbers. With ``with_values``, the selected flags follow the numbers.


def _select_on_gpu(
    work: Work, flags: FlatColumn, wanted: bool, with_values: bool
) -> tuple[int, MemoryBlock | None]:
    descriptor, rows = flags.descriptor(work), flags.rows
    tile_totals = work.allocate(8 * -(-rows // TILE)).address
    total = DeviceScalars(work)
    KERNELS.run(work, "count_selected", rows, descriptor, wanted, tile_totals, tile=TILE)
    _scan_tile_totals(work, rows, tile_totals, total.address)
    (count,) = total.read()
    if count == rows:
        return count, None
    block = work.allocate(4 * count * (1 + with_values))
    if count:
        values = block.address + 4 * count if with_values else 0
        arguments = descriptor, wanted, tile_totals, block.address, values
        KERNELS.run(work, "list_selected", rows, *arguments, tile=TILE)
    return count, block


def _select_on_cpu(
    work: Work, flags: FlatColumn, wanted: bool, with_values: bool
) -> tuple[int, MemoryBlock | None]:
    if width_of(flags.type) == 4:
        values = flags.on_host(work, np.int32)
        selected = values >= 0
    else:
        values = selected = flags.on_host(work, np.bool_)
    if valid := flags.validity():
        selected = selected & valid.on_host(work, np.bool_)
    if not wanted:
        selected = ~selected
    count = int(np.count_nonzero(selected))
    if count == flags.rows:
        return count, None
    block = work.allocate(4 * count * (1 + with_values))
    result = arrays.view(block.address, block.nbytes).view(np.int32)
    rows = np.flatnonzero(selected)
    result[:count] = rows
    if with_values:
        result[count:] = values[rows]
    return count, block


def _scan_tile_totals(work: Work, count: int, tile_totals: int, total: int) -> None:
    scan_totals(work, -(-count // TILE), tile_totals, total)


def scan_totals(work: Work, tiles: int, tile_totals: int, total: int) -> None:
    """On a GPU, turn int64 totals into the sums before each. Their sum goes to ``total``."""
    KERNELS.run(work, "scan_totals", tiles, tile_totals, total, threads=1024, grid=(1, 1))


def write_taken_offsets(
    work: Work,
    count: int,
    index: ColumnDescriptor,
    missing: int,
    source: Offsets,
    target: Offsets,
    total: int,
) -> None:
    """Write the offsets that ``count`` lists, at least one, have once they are taken.

    ``source`` has the lists' old offsets. With `NO_OFFSETS`, the index holds their lengths. Their
    total length goes to the address ``total``, and is right even if ``target`` is too narrow.
    """
    if work.gpu is None:
        KERNELS.run(work, "sum_lists", count, index, missing, source, target, total)
        return
    tile_totals = work.allocate(8 * -(-count // TILE)).address
    arguments = index, missing, source, target, tile_totals
    KERNELS.run(work, "measure_lists", count, *arguments, tile=TILE)
    _scan_tile_totals(work, count, tile_totals, total)
    KERNELS.run(work, "sum_lengths", count, tile_totals, target, tile=TILE)


def _describe(work: Work, offsets: FlatColumn) -> Offsets:
    return Offsets(data=address(work, offsets.data), width=offsets.width)


def taken_offsets(
    runtime: Runtime, index: FlatColumn, offsets: FlatColumn | None
) -> tuple[FlatColumn, int]:
    """Return the offsets of the lists at ``index`` once they are taken, and their total length.

    With no ``offsets``, the index holds the lengths themselves. This waits for the total.
    """

    def operation(work: Work) -> tuple[FlatColumn, int]:
        total = DeviceScalars(work)
        if index.rows:
            block = work.allocate(8 * (index.rows + 1))
            source = _describe(work, offsets) if offsets else NO_OFFSETS
            target = Offsets(data=block.address, width=8)
            descriptor = index.descriptor(work)
            write_taken_offsets(work, index.rows, descriptor, -1, source, target, total.address)
        else:
            block = allocate_filled(work, 8)
        taken = FlatColumn(INT64, index.rows + 1, (work.make_spillable(block), 0))
        return taken, total.read()[0]

    return run_operator(runtime, operation)


def taken_elements(
    runtime: Runtime,
    index: FlatColumn,
    offsets: FlatColumn,
    taken: FlatColumn,
    first: int,
    count: int,
) -> tuple[FlatColumn, FlatColumn]:
    """Locate ``count`` elements of the lists at ``index``, from element ``first`` on.

    Returns for each its list's position in ``index``, and its own position in the source.
    ``taken`` comes from `taken_offsets`.
    """

    def operation(work: Work) -> tuple[FlatColumn, FlatColumn]:
        lists = index.descriptor(work), -1, _describe(work, offsets), _describe(work, taken)
        in_source = work.allocate(8 * count)
        in_index = work.allocate(4 * count)
        results = in_source.address, in_index.address
        KERNELS.run(work, "list_elements", count, first, *lists, index.rows, *results, tile=TILE)
        return (
            FlatColumn(INT32, count, (work.make_spillable(in_index), 0)),
            FlatColumn(INT64, count, (work.make_spillable(in_source), 0)),
        )

    return run_operator(runtime, operation)
