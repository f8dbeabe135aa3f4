"""Sorts rows and searches sorted ones. The order is stable, with NaNs above numbers.

``signs`` has each key's `sign_of`. cuda.py sorts by radix, and cpu.py calls Arrow.
"""

from collections.abc import Sequence

from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import upload_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import DESCRIPTOR_BYTES, INT32, FlatColumn
from spanmem.table.kernels.sort import cuda
from spanmem.table.kernels.sort.cuda import KERNELS


def sign_of(descending: bool, nulls_first: bool) -> int:
    """Return 1 for a key that ascends or -1 for one that descends, doubled if nulls come first."""
    return (-1 if descending else 1) * (2 if nulls_first else 1)


def sort_order(runtime: Runtime, keys: Sequence[FlatColumn], signs: Sequence[int]) -> FlatColumn:
    """Return the row numbers in sorted order."""
    order = cuda.order if runtime.gpu else KERNELS.cpu.order

    def operation(work: Work) -> FlatColumn:
        block = order(work, keys, signs)
        return FlatColumn(INT32, keys[0].rows, (work.make_spillable(block), 0))

    return run_operator(runtime, operation)


def locate(
    runtime: Runtime,
    keys: Sequence[FlatColumn],
    bounds: Sequence[FlatColumn],
    signs: Sequence[int],
    *,
    ties: bool = False,
) -> FlatColumn:
    """Return how many of the sorted ``bounds`` lie before each row.

    With ``ties`` it is twice that, plus 1 for a row that equals the next bound.
    """

    def operation(work: Work) -> FlatColumn:
        rows = keys[0].rows
        descriptors = [column.descriptor(work) for column in (*keys, *bounds)]
        key_table = upload_words(work, [*descriptors, signs])
        bound_table = key_table + DESCRIPTOR_BYTES * len(keys)
        sign_table = bound_table + DESCRIPTOR_BYTES * len(keys)
        result = work.allocate(4 * rows)
        arguments = key_table, bound_table, bounds[0].rows, len(keys), sign_table, int(ties)
        KERNELS.run(work, "locate", rows, *arguments, result.address)
        return FlatColumn(INT32, rows, (work.make_spillable(result), 0))

    return run_operator(runtime, operation)
