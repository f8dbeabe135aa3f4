"""The order of rows: stable, with NaNs above all numbers and nulls last.

``signs`` has 1 for each key that ascends and -1 for each that descends.
"""

from collections.abc import Sequence

from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.twins import Twins, upload
from spanmem.table.vector import INT32, Vector

_TWINS = Twins(__name__, __file__)


def sort_order(memory: Manager, keys: Sequence[Vector], signs: Sequence[int]) -> Vector:
    """The row that belongs in each place."""
    if memory.gpu:
        from spanmem.table.sort.cuda import order
    else:
        from spanmem.table.sort.cpu import order

    def operation(work: Work) -> Vector:
        return Vector(INT32, keys[0].rows, (work.publish(order(work, keys, signs)), 0))

    return perform(memory, operation)


def locate(
    memory: Manager,
    keys: Sequence[Vector],
    bounds: Sequence[Vector],
    signs: Sequence[int],
    *,
    ties: bool = False,
) -> Vector:
    """How many of the sorted ``bounds`` lie before each row.

    With ``ties`` it is twice that, plus 1 for a row that equals the next bound.
    """

    def operation(work: Work) -> Vector:
        rows, size = keys[0].rows, 40 * len(keys)
        table = upload(work, [*(key.key(work) for key in (*keys, *bounds)), signs])
        places = work.allocate(4 * rows)
        tables = table, table + size, bounds[0].rows, len(keys), table + 2 * size
        _TWINS.run(work, "locate", rows, *tables, int(ties), places.address)
        return Vector(INT32, rows, (work.publish(places), 0))

    return perform(memory, operation)
