"""Reduces columns by group. Sums of integers and decimals are exact, and wider than their input."""

import enum

import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import FLOAT64, INT32, INT64, FlatColumn, address, kind_and_width

_KERNELS = KernelModule(__file__)
_TILE, _SHARED_BYTES, _MOST_COPIES = 1024, 32 << 10, 64
_CACHED_BYTES, _MOST_PASSES = 32 << 20, 16
_NO_VALUES = (0, 0, 0, 0, 0)


class ReductionKind(enum.Enum):
    """All pass over nulls. The last three give a row for each group, or -1."""

    COUNT = enum.auto()
    SUM = enum.auto()
    LEAST_ROW = enum.auto()
    GREATEST_ROW = enum.auto()
    FIRST_ROW = enum.auto()


_SIGNS = {ReductionKind.LEAST_ROW: -1, ReductionKind.GREATEST_ROW: 1, ReductionKind.FIRST_ROW: 0}


def sum_type(type: pa.DataType) -> pa.DataType:
    """Holds the sum of 2^63 values."""
    if pa.types.is_floating(type):
        return FLOAT64
    if not pa.types.is_decimal(type):
        return pa.decimal128(38, 0)
    wide = type.precision > 19 or type.bit_width > 128
    return pa.decimal256(76, type.scale) if wide else pa.decimal128(38, type.scale)


def reduce(
    runtime: Runtime,
    rows: int,
    groups: FlatColumn | None,
    count: int,
    reduction: ReductionKind,
    values: FlatColumn | None = None,
    *,
    again: bool = False,
) -> FlatColumn:
    """The result for each of ``count`` groups; with no ``groups``, all rows are in one.

    With no values it takes every row. A sum of no values is null. With ``again`` the values
    are earlier counts and sums, which are added up in their own types.
    """

    def operation(work: Work) -> FlatColumn:
        mask = values.mask if values else None
        if reduction is ReductionKind.COUNT:
            counts = address(work, values.data) if again and values else 0
            name, type, key = "count_values", INT64, (0, 0, counts, address(work, mask), 0)
        else:
            name, type, key = (
                "extreme_rows",
                INT32,
                values.descriptor(work) if values else _NO_VALUES,
            )
        if reduction is ReductionKind.SUM and values:
            summed = again and pa.types.is_decimal(values.type)
            type = values.type if summed else sum_type(values.type)
            name = "sum_reals" if type == FLOAT64 else f"sum_{type.bit_width}"
        nbytes = count * kind_and_width(type)[1]
        nullable = reduction is ReductionKind.SUM and bool(mask or not rows)
        block = allocate_filled(work, nbytes + count * nullable, 255 * (reduction in _SIGNS))
        copies, grid = _spread(work, rows, nbytes)
        cells, seen = block.address, (block.address + nbytes) * nullable
        numbers = address(work, groups.data) if groups else 0
        job = (*key, numbers, count, copies, cells, seen, _SIGNS.get(reduction, 0))
        _KERNELS.run(work, name, rows, job, grid=grid, shared_bytes=_SHARED_BYTES * bool(copies))
        buffer = work.make_spillable(block)
        return FlatColumn(type, count, (buffer, 0), (buffer, nbytes) if nullable else None)

    return run_operator(runtime, operation)


def _spread(work: Work, rows: int, nbytes: int) -> tuple[int, tuple[int, int]]:
    """How many copies of the cells a block keeps, and the grid."""
    if work.gpu is None or not rows:
        return 0, (0, 0)
    tiles = -(-rows // _TILE)
    if nbytes <= _SHARED_BYTES:
        copies = min(1 << (_SHARED_BYTES // nbytes).bit_length() - 1, _MOST_COPIES)
        return copies, (min(tiles, 6 * work.gpu.multiprocessors), 1)
    return 0, (-(-tiles // 4), min(-(-nbytes // _CACHED_BYTES), _MOST_PASSES))
