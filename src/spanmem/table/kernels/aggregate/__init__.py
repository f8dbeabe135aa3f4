"""Reduces columns by group. Sums of integers and decimals are exact, and wider than their input."""

import enum

import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import (
    FLOAT64,
    INT32,
    INT64,
    ColumnDescriptor,
    FlatColumn,
    address,
    width_of,
)
from spanmem.table.kernels.aggregate.structs import Reduction

_KERNELS = KernelModule(__file__)
_TILE = 1024  # as in kernels.cu
_SHARED_BYTES = 32 << 10
_MAX_COPIES = 64
_L2_BYTES = 32 << 20
_MAX_PASSES = 16


class ReductionKind(enum.Enum):
    """What is computed for each group. All skip nulls. The last three give a row number, or -1."""

    COUNT = enum.auto()
    SUM = enum.auto()
    LEAST_ROW = enum.auto()
    GREATEST_ROW = enum.auto()
    FIRST_ROW = enum.auto()


_ROW_SIGNS = {
    ReductionKind.LEAST_ROW: -1,
    ReductionKind.GREATEST_ROW: 1,
    ReductionKind.FIRST_ROW: 0,
}


def sum_type(type: pa.DataType) -> pa.DataType:
    """Return a type that holds the sum of 2^63 values of this one."""
    if pa.types.is_floating(type):
        return FLOAT64
    if not pa.types.is_decimal(type):
        return pa.decimal128(38, 0)
    is_wide = type.precision > 19 or width_of(type) > 16
    return pa.decimal256(76, type.scale) if is_wide else pa.decimal128(38, type.scale)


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
    """Return the result for each of ``count`` groups. This does not wait for a GPU.

    ``groups`` has each row's group; with none, all rows are in one. With no ``values`` every row
    counts. A sum of no values is null. With ``again`` the values are earlier counts and sums, which
    are added up in their own types.
    """

    def operation(work: Work) -> FlatColumn:
        kernel, type, descriptor = _choose_kernel(work, reduction, values, again)
        nbytes = count * width_of(type)
        has_nulls = bool(values and values.mask)
        nullable = reduction is ReductionKind.SUM and (has_nulls or not rows)
        mask_bytes = count if nullable else 0
        fill = 255 if reduction in _ROW_SIGNS else 0  # row numbers start as -1
        block = allocate_filled(work, nbytes + mask_bytes, fill)
        copies, grid = _launch_shape(work, rows, nbytes)
        job = Reduction(
            values=descriptor,
            groups=address(work, groups.data) if groups else 0,
            group_count=count,
            copies=copies,
            cells=block.address,
            seen=block.address + nbytes if nullable else 0,
            sign=_ROW_SIGNS.get(reduction, 0),
        )
        shared_bytes = _SHARED_BYTES if copies else 0
        _KERNELS.run(work, kernel, rows, job, grid=grid, shared_bytes=shared_bytes)
        buffer = work.make_spillable(block)
        return FlatColumn(type, count, (buffer, 0), (buffer, nbytes) if nullable else None)

    return run_operator(runtime, operation)


def _choose_kernel(
    work: Work, reduction: ReductionKind, values: FlatColumn | None, again: bool
) -> tuple[str, pa.DataType, ColumnDescriptor]:
    """Return a reduction's kernel, the type of its result, and the values as it reads them."""
    if reduction is ReductionKind.COUNT:
        # A count reads only the mask, so the values themselves may stay spilled.
        earlier_counts = address(work, values.data) if again and values else 0
        mask = address(work, values.mask) if values else 0
        return "count_values", INT64, ColumnDescriptor(data=earlier_counts, mask=mask)
    if values is None:
        return "extreme_rows", INT32, ColumnDescriptor()
    if reduction is not ReductionKind.SUM:
        return "extreme_rows", INT32, values.descriptor(work)
    is_summed = again and pa.types.is_decimal(values.type)
    type = values.type if is_summed else sum_type(values.type)
    kernel = "sum_floats" if type == FLOAT64 else f"sum_{type.bit_width}"
    return kernel, type, values.descriptor(work)


def _launch_shape(work: Work, rows: int, result_bytes: int) -> tuple[int, tuple[int, int]]:
    """Return how many copies of the result a block keeps in shared memory, and the grid."""
    if work.gpu is None or not rows:
        return 0, (0, 0)
    tiles = -(-rows // _TILE)
    if result_bytes <= _SHARED_BYTES:
        fitting = _SHARED_BYTES // result_bytes
        power_of_two = 1 << (fitting.bit_length() - 1)
        return min(power_of_two, _MAX_COPIES), (min(tiles, 6 * work.gpu.multiprocessors), 1)
    passes = min(-(-result_bytes // _L2_BYTES), _MAX_PASSES)
    return 0, (-(-tiles // 4), passes)
