"""Compaction and prefix sums: which rows are chosen, and where taken lists begin and end."""

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import DeviceScalars, allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT32, INT64, ColumnDescriptor, FlatColumn, address

KERNELS = KernelModule(__file__)
TILE = 4096  # as in kernels.cu


def selection_vector(runtime: Runtime, flags: FlatColumn, wanted: bool = True) -> FlatColumn | None:
    """The rows whose flags are set, or unless ``wanted`` the others; None if that is all of them.

    A boolean is set if it is true, and a row number if there is one. This waits for the count.
    """
    return run_operator(runtime, lambda work: _chosen(work, flags, wanted, copies=False))[0]


def found_pairs(runtime: Runtime, rows: FlatColumn) -> tuple[FlatColumn | None, FlatColumn]:
    """`selection_vector` for row numbers, and those numbers."""
    return run_operator(runtime, lambda work: _chosen(work, rows, True, copies=True))


def _chosen(
    work: Work, flags: FlatColumn, wanted: bool, copies: bool
) -> tuple[FlatColumn | None, FlatColumn]:
    key, rows = flags.descriptor(work), flags.rows
    if work.gpu:
        totals, answer = work.allocate(8 * -(-rows // TILE)).address, DeviceScalars(work)
        KERNELS.run(work, "count_chosen", rows, key, wanted, totals, tile=TILE)
        _scan(work, rows, totals, answer.address)
        (count,) = answer.read()
    else:
        values = flags.on_host(work, np.int32 if key[1] == 4 else np.bool_)
        are_set = values >= 0 if key[1] == 4 else values
        if valid := flags.validity():
            are_set = are_set & valid.on_host(work, np.bool_)
        are_set = are_set if wanted else ~are_set
        count = int(np.count_nonzero(are_set))
    if count == rows:
        return None, flags
    block = work.allocate(4 * count * (1 + copies))
    second = block.address + 4 * count if copies else 0
    if not work.gpu:
        found = arrays.view(block.address, block.nbytes).view(np.int32)
        found[:count] = items = np.flatnonzero(are_set)
        if copies:
            found[count:] = values[items]
    elif count:
        KERNELS.run(
            work, "list_chosen", rows, key, wanted, totals, block.address, second, tile=TILE
        )
    buffer = work.make_spillable(block)
    return FlatColumn(INT32, count, (buffer, 0)), FlatColumn(INT32, count, (buffer, 4 * count))


def _scan(work: Work, count: int, totals: int, sum: int) -> None:
    KERNELS.run(work, "scan_totals", -(-count // TILE), totals, sum, threads=1024, grid=(1, 1))


def sum_lists(
    work: Work,
    count: int,
    index: ColumnDescriptor,
    otherwise: int,
    offsets: int,
    target: int,
    sum: int,
) -> None:
    """Write the offsets of ``count`` taken lists, at least one, and their last at ``sum`` too."""
    if work.gpu is None:
        KERNELS.run(work, "sum_lists", count, index, otherwise, offsets, target, sum)
        return
    totals = work.allocate(8 * -(-count // TILE)).address
    KERNELS.run(work, "measure_lists", count, index, otherwise, offsets, target, totals, tile=TILE)
    _scan(work, count, totals, sum)
    KERNELS.run(work, "sum_lengths", count, totals, target, tile=TILE)


def offsets_of(
    runtime: Runtime, index: FlatColumn, offsets: FlatColumn | None
) -> tuple[FlatColumn, int]:
    """Of the lists at ``index``, or with no ``offsets`` of those lengths. And the last of them."""

    def operation(work: Work) -> tuple[FlatColumn, int]:
        nbytes, answer = 8 * (index.rows + 1), DeviceScalars(work)
        block = work.allocate(nbytes) if index.rows else allocate_filled(work, nbytes)
        if index.rows:
            source = address(work, offsets.data) if offsets else 0
            sum_lists(
                work, index.rows, index.descriptor(work), -1, source, block.address, answer.address
            )
        return FlatColumn(INT64, index.rows + 1, (work.make_spillable(block), 0)), answer.read()[0]

    return run_operator(runtime, operation)


def elements_of(
    runtime: Runtime,
    index: FlatColumn,
    offsets: FlatColumn,
    taken: FlatColumn,
    first: int,
    count: int,
) -> tuple[FlatColumn, FlatColumn]:
    """For some elements of the lists at ``index``: the list of each, and its place in the source.

    ``taken`` is from `offsets_of`.
    """

    def operation(work: Work) -> tuple[FlatColumn, FlatColumn]:
        lists = index.descriptor(work), -1, address(work, offsets.data), address(work, taken.data)
        places, items = work.allocate(8 * count), work.allocate(4 * count)
        targets = places.address, items.address
        KERNELS.run(work, "list_elements", count, first, *lists, index.rows, *targets, tile=TILE)
        found = FlatColumn(INT32, count, (work.make_spillable(items), 0))
        return found, FlatColumn(INT64, count, (work.make_spillable(places), 0))

    return run_operator(runtime, operation)
