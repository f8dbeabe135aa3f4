"""Compaction and prefix sums: which rows are chosen, and where taken lists begin and end."""

import numpy as np

from spanmem.device import arrays
from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.twins import Answer, Twins, filled
from spanmem.table.vector import INT32, INT64, Key, Vector, address

TWINS = Twins("spanmem.table.take", __file__)
TILE = 4096  # as in kernels.cu


def chosen(memory: Manager, flags: Vector, wanted: bool = True) -> Vector | None:
    """The rows whose flags are set, or unless ``wanted`` the others; None if that is all of them.

    A boolean is set if it is true, and a row number if there is one. This waits for the count.
    """
    return perform(memory, lambda work: _chosen(work, flags, wanted, copies=False))[0]


def found_pairs(memory: Manager, rows: Vector) -> tuple[Vector | None, Vector]:
    """`chosen` for row numbers, and those numbers."""
    return perform(memory, lambda work: _chosen(work, rows, True, copies=True))


def _chosen(work: Work, flags: Vector, wanted: bool, copies: bool) -> tuple[Vector | None, Vector]:
    key, rows = flags.key(work), flags.rows
    if work.gpu:
        totals, answer = work.allocate(8 * -(-rows // TILE)).address, Answer(work)
        TWINS.run(work, "count_chosen", rows, key, wanted, totals, tile=TILE)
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
        TWINS.run(work, "list_chosen", rows, key, wanted, totals, block.address, second, tile=TILE)
    buffer = work.publish(block)
    return Vector(INT32, count, (buffer, 0)), Vector(INT32, count, (buffer, 4 * count))


def _scan(work: Work, count: int, totals: int, sum: int) -> None:
    TWINS.run(work, "scan_totals", -(-count // TILE), totals, sum, threads=1024, grid=(1, 1))


def sum_lists(
    work: Work, count: int, index: Key, otherwise: int, offsets: int, target: int, sum: int
) -> None:
    """Write the offsets of ``count`` taken lists, at least one, and their last at ``sum`` too."""
    if work.gpu is None:
        TWINS.run(work, "sum_lists", count, index, otherwise, offsets, target, sum)
        return
    totals = work.allocate(8 * -(-count // TILE)).address
    TWINS.run(work, "measure_lists", count, index, otherwise, offsets, target, totals, tile=TILE)
    _scan(work, count, totals, sum)
    TWINS.run(work, "sum_lengths", count, totals, target, tile=TILE)


def offsets_of(memory: Manager, index: Vector, offsets: Vector | None) -> tuple[Vector, int]:
    """Of the lists at ``index``, or with no ``offsets`` of those lengths. And the last of them."""

    def operation(work: Work) -> tuple[Vector, int]:
        nbytes, answer = 8 * (index.rows + 1), Answer(work)
        block = work.allocate(nbytes) if index.rows else filled(work, nbytes)
        if index.rows:
            source = address(work, offsets.data) if offsets else 0
            sum_lists(work, index.rows, index.key(work), -1, source, block.address, answer.address)
        return Vector(INT64, index.rows + 1, (work.publish(block), 0)), answer.read()[0]

    return perform(memory, operation)


def elements_of(
    memory: Manager, index: Vector, offsets: Vector, taken: Vector, first: int, count: int
) -> tuple[Vector, Vector]:
    """For some elements of the lists at ``index``: the list of each, and its place in the source.

    ``taken`` is from `offsets_of`.
    """

    def operation(work: Work) -> tuple[Vector, Vector]:
        lists = index.key(work), -1, address(work, offsets.data), address(work, taken.data)
        places, items = work.allocate(8 * count), work.allocate(4 * count)
        targets = places.address, items.address
        TWINS.run(work, "list_elements", count, first, *lists, index.rows, *targets, tile=TILE)
        found = Vector(INT32, count, (work.publish(items), 0))
        return found, Vector(INT64, count, (work.publish(places), 0))

    return perform(memory, operation)
