"""Reduces columns by group. Sums of integers and decimals are exact, and wider than their input."""

import enum

import pyarrow as pa

from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table.twins import Twins, filled
from spanmem.table.vector import FLOAT64, INT32, INT64, Vector, address, shape_of

_TWINS = Twins(__name__, __file__)
_TILE, _SHARED_BYTES, _MOST_COPIES = 1024, 32 << 10, 64
_CACHED_BYTES, _MOST_PASSES = 32 << 20, 16
_NO_VALUES = (0, 0, 0, 0, 0)


class Reduction(enum.Enum):
    """All pass over nulls. The last three give a row for each group, or -1."""

    COUNT = enum.auto()
    SUM = enum.auto()
    LEAST_ROW = enum.auto()
    GREATEST_ROW = enum.auto()
    FIRST_ROW = enum.auto()


_SIGNS = {Reduction.LEAST_ROW: -1, Reduction.GREATEST_ROW: 1, Reduction.FIRST_ROW: 0}


def sum_type(type: pa.DataType) -> pa.DataType:
    """Holds the sum of 2^63 values."""
    if pa.types.is_floating(type):
        return FLOAT64
    if not pa.types.is_decimal(type):
        return pa.decimal128(38, 0)
    wide = type.precision > 19 or type.bit_width > 128
    return pa.decimal256(76, type.scale) if wide else pa.decimal128(38, type.scale)


def reduce(
    memory: Manager,
    rows: int,
    groups: Vector | None,
    count: int,
    reduction: Reduction,
    values: Vector | None = None,
    *,
    again: bool = False,
) -> Vector:
    """The result for each of ``count`` groups; with no ``groups``, all rows are in one.

    With no values it takes every row. A sum of no values is null. With ``again`` the values
    are earlier counts and sums, which are added up in their own types.
    """

    def operation(work: Work) -> Vector:
        mask = values.mask if values else None
        if reduction is Reduction.COUNT:
            counts = address(work, values.data) if again and values else 0
            name, type, key = "count_values", INT64, (0, 0, counts, address(work, mask), 0)
        else:
            name, type, key = "extreme_rows", INT32, values.key(work) if values else _NO_VALUES
        if reduction is Reduction.SUM and values:
            summed = again and pa.types.is_decimal(values.type)
            type = values.type if summed else sum_type(values.type)
            name = "sum_reals" if type == FLOAT64 else f"sum_{type.bit_width}"
        nbytes = count * shape_of(type)[1]
        nullable = reduction is Reduction.SUM and bool(mask or not rows)
        block = filled(work, nbytes + count * nullable, 255 * (reduction in _SIGNS))
        copies, grid = _spread(work, rows, nbytes)
        cells, seen = block.address, (block.address + nbytes) * nullable
        numbers = address(work, groups.data) if groups else 0
        job = (*key, numbers, count, copies, cells, seen, _SIGNS.get(reduction, 0))
        _TWINS.run(work, name, rows, job, grid=grid, shared=_SHARED_BYTES * bool(copies))
        buffer = work.publish(block)
        return Vector(type, count, (buffer, 0), (buffer, nbytes) if nullable else None)

    return perform(memory, operation)


def _spread(work: Work, rows: int, nbytes: int) -> tuple[int, tuple[int, int]]:
    """How many copies of the cells a block keeps, and the grid."""
    if work.gpu is None or not rows:
        return 0, (0, 0)
    tiles = -(-rows // _TILE)
    if nbytes <= _SHARED_BYTES:
        copies = min(1 << (_SHARED_BYTES // nbytes).bit_length() - 1, _MOST_COPIES)
        return copies, (min(tiles, 6 * work.gpu.multiprocessors), 1)
    return 0, (-(-tiles // 4), min(-(-nbytes // _CACHED_BYTES), _MOST_PASSES))
