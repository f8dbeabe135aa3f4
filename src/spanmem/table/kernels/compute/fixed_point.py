"""Computes with integers, decimals and times, all as 128-bit integers. Overflow is an error."""

import pyarrow as pa

from spanmem.device.kernels.arguments import Argument
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import DeviceScalars
from spanmem.runtime.work import Work, run_operator
from spanmem.table import types
from spanmem.table.flat_column import FLOAT64, BufferOffset, FlatColumn, address, width_of
from spanmem.table.kernels.compute.operands import (
    KERNELS,
    TILE,
    CompareFlags,
    Operand,
    ScalarOp,
    ScalarOperand,
    bits_of,
    describe,
)
from spanmem.table.kernels.compute.structs import ResultDescriptor
from spanmem.table.kernels.int128 import Int128

ScaledOperand = tuple[Operand, int]
"""An operand, and the factor that brings it to the common scale."""

_MAX_VALUE = 10**types.MAX_DIGITS - 1
_RESULT_NAMES = {ScalarOp.ADD: "sum", ScalarOp.SUBTRACT: "difference", ScalarOp.MULTIPLY: "product"}


def arithmetic(
    runtime: Runtime,
    op: ScalarOp,
    a: ScaledOperand,
    b: ScaledOperand,
    rows: int,
    type: pa.DataType,
    mask: BufferOffset | None,
) -> FlatColumn:
    """Compute ``a op b`` as a column of ``type``. A division of times rounds down.

    This waits for the result, unless the operands' types rule overflow out.
    """
    name = _RESULT_NAMES.get(op, "value") if _may_overflow(op, a, b, type) else None
    floors = int(pa.types.is_temporal(type))

    def operation(work: Work) -> FlatColumn:
        arguments = int(op), describe(work, *a), describe(work, *b), floors
        return _run_checked(work, "fixed_point_arithmetic", arguments, rows, type, mask, name)

    return run_operator(runtime, operation)


def from_float(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn:
    """Truncate floats toward zero. This waits, to raise if one does not fit ``type``."""

    def operation(work: Work) -> FlatColumn:
        arguments = (values.descriptor(work),)
        rows, mask = values.rows, values.mask
        return _run_checked(work, "float_to_fixed_point", arguments, rows, type, mask, "value")

    return run_operator(runtime, operation)


def to_float(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    """Convert integers or decimals to float64."""
    divisor = bits_of(float(10 ** types.scale_of(values.type)))

    def operation(work: Work) -> FlatColumn:
        descriptor = values.descriptor(work)
        block = work.allocate(8 * values.rows)
        arguments = descriptor, divisor, block.address
        KERNELS.run(work, "fixed_point_to_float", values.rows, *arguments, tile=TILE)
        return FlatColumn(FLOAT64, values.rows, (work.make_spillable(block), 0), values.mask)

    return run_operator(runtime, operation)


def compare(
    work: Work, true_for: CompareFlags, a: ScaledOperand, b: ScaledOperand, rows: int
) -> BufferOffset:
    """Return the data of a comparison's result. The caller adds the mask."""
    operands = describe(work, *a), describe(work, *b)
    block = work.allocate(rows)
    arguments = int(true_for), *operands, block.address
    KERNELS.run(work, "compare_fixed_point", rows, *arguments, tile=TILE)
    return work.make_spillable(block), 0


def _may_overflow(op: ScalarOp, a: ScaledOperand, b: ScaledOperand, type: pa.DataType) -> bool:
    a_ends, b_ends = _range_of(*a), _range_of(*b)
    if op is ScalarOp.MULTIPLY:
        ends = [x * y for x in a_ends for y in b_ends]
    elif op is ScalarOp.ADD:
        ends = [x + y for x in a_ends for y in b_ends]
    elif op is ScalarOp.SUBTRACT:
        ends = [x - y for x in a_ends for y in b_ends]
    else:
        ends = list(a_ends)
    least, greatest = _bounds(type)
    return min(ends) < least or max(ends) > greatest


def _range_of(operand: Operand, factor: int) -> tuple[int, int]:
    if isinstance(operand, ScalarOperand):
        return operand.raw * factor, operand.raw * factor
    least, greatest = types.range_of(operand.type)
    return least * factor, greatest * factor


def _bounds(type: pa.DataType) -> tuple[int, int]:
    """Return the least and the greatest result that the kernels accept for a type."""
    least, greatest = types.range_of(type)
    return max(least, -_MAX_VALUE), min(greatest, _MAX_VALUE)


def _run_checked(
    work: Work,
    kernel: str,
    arguments: tuple[Argument, ...],
    rows: int,
    type: pa.DataType,
    mask: BufferOffset | None,
    result_name: str | None,
) -> FlatColumn:
    """Run a kernel whose last argument is a `ResultDescriptor`, and raise if a row overflows.

    ``result_name`` is for the error's message. With None, nothing is checked or waited for.
    """
    width = width_of(type)
    least, greatest = _bounds(type)
    mask_address = address(work, mask)
    block = work.allocate(rows * width)
    overflow = DeviceScalars(work) if result_name and rows else None
    result = ResultDescriptor(
        data=block.address,
        width=width,
        mask=mask_address,
        least=Int128.of(least),
        greatest=Int128.of(greatest),
        overflow=overflow.address if overflow else 0,
    )
    KERNELS.run(work, kernel, rows, *arguments, result, tile=TILE)
    column = FlatColumn(type, rows, (work.make_spillable(block), 0), mask)
    if overflow and overflow.read()[0]:
        raise OverflowError(
            f"a {result_name} does not fit {type}; cast to a wider type or to float64"
        )
    return column
