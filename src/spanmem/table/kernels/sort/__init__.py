"""The order of rows: stable, with NaNs above all numbers and nulls last.

``signs`` has 1 for each key that ascends and -1 for each that descends.
"""

from collections.abc import Sequence

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import upload_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT32, FlatColumn

_KERNELS = KernelModule(__file__)


def sort_order(runtime: Runtime, keys: Sequence[FlatColumn], signs: Sequence[int]) -> FlatColumn:
    """The row that belongs in each place."""
    if runtime.gpu:
        from spanmem.table.kernels.sort.cuda import order
    else:
        from spanmem.table.kernels.sort.cpu import order

    def operation(work: Work) -> FlatColumn:
        return FlatColumn(INT32, keys[0].rows, (work.make_spillable(order(work, keys, signs)), 0))

    return run_operator(runtime, operation)


def locate(
    runtime: Runtime,
    keys: Sequence[FlatColumn],
    bounds: Sequence[FlatColumn],
    signs: Sequence[int],
    *,
    ties: bool = False,
) -> FlatColumn:
    """How many of the sorted ``bounds`` lie before each row.

    With ``ties`` it is twice that, plus 1 for a row that equals the next bound.
    """

    def operation(work: Work) -> FlatColumn:
        rows, size = keys[0].rows, 40 * len(keys)
        table = upload_words(work, [*(key.descriptor(work) for key in (*keys, *bounds)), signs])
        places = work.allocate(4 * rows)
        tables = table, table + size, bounds[0].rows, len(keys), table + 2 * size
        _KERNELS.run(work, "locate", rows, *tables, int(ties), places.address)
        return FlatColumn(INT32, rows, (work.make_spillable(places), 0))

    return run_operator(runtime, operation)
