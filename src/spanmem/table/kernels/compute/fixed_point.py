"""Integers, decimals and times, with one kernel and its twin for all. Overflow is an error."""

import pyarrow as pa

from spanmem.device.kernels.arguments import Argument
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import DeviceScalars
from spanmem.runtime.work import Work, run_operator
from spanmem.table import types
from spanmem.table.flat_column import (
    BOOL,
    FLOAT64,
    BufferOffset,
    FlatColumn,
    address,
    kind_and_width,
)
from spanmem.table.kernels.compute.operands import (
    KERNELS,
    TILE,
    CompareFlags,
    Operand,
    ScalarOp,
    ScalarOperand,
    bits_of,
    describe,
    pair,
)

Scaled = tuple[Operand, int]
"""An operand, and what to multiply it by first."""
_MOST = 10**types.MAX_DIGITS - 1
_NAMES = {ScalarOp.ADD: "sum", ScalarOp.SUBTRACT: "difference", ScalarOp.MULTIPLY: "product"}


def arithmetic(
    runtime: Runtime,
    op: ScalarOp,
    a: Scaled,
    b: Scaled,
    rows: int,
    type: pa.DataType,
    mask: BufferOffset | None,
) -> FlatColumn:
    """Waits for the result unless the types rule overflow out. Times are divided downwards."""
    (a_low, a_high), (b_low, b_high) = _range(*a), _range(*b)
    ends = [a_low, a_high]
    if op is ScalarOp.MULTIPLY:
        ends = [x * y for x in ends for y in (b_low, b_high)]
    elif op in (ScalarOp.ADD, ScalarOp.SUBTRACT):
        ends = [x + y if op is ScalarOp.ADD else x - y for x in ends for y in (b_low, b_high)]
    least, greatest = _bounds(type)
    safe = least <= min(ends) and max(ends) <= greatest

    def operation(work: Work) -> FlatColumn:
        arguments = int(op), describe(work, *a), describe(work, *b), int(pa.types.is_temporal(type))
        what = None if safe else _NAMES.get(op, "value")
        return _checked(work, "exact_arithmetic", arguments, rows, type, mask, what)

    return run_operator(runtime, operation)


def from_real(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn:
    """To an integer, toward zero."""

    def operation(work: Work) -> FlatColumn:
        key = (values.descriptor(work),)
        return _checked(work, "real_to_exact", key, values.rows, type, values.mask, "value")

    return run_operator(runtime, operation)


def to_real(runtime: Runtime, values: FlatColumn) -> FlatColumn:
    def operation(work: Work) -> FlatColumn:
        key, block = values.descriptor(work), work.allocate(8 * values.rows)
        divisor = bits_of(float(10 ** types.scale_of(values.type)))
        KERNELS.run(work, "exact_to_real", values.rows, key, divisor, block.address, tile=TILE)
        return FlatColumn(FLOAT64, values.rows, (work.make_spillable(block), 0), values.mask)

    return run_operator(runtime, operation)


def compare(work: Work, outcomes: CompareFlags, a: Scaled, b: Scaled, rows: int) -> FlatColumn:
    operands, block = (describe(work, *a), describe(work, *b)), work.allocate(rows)
    KERNELS.run(work, "compare_exact", rows, int(outcomes), *operands, block.address, tile=TILE)
    return FlatColumn(BOOL, rows, (work.make_spillable(block), 0))


def _range(operand: Operand, factor: int) -> tuple[int, int]:
    low, high = (
        [operand.raw] * 2 if isinstance(operand, ScalarOperand) else types.range_of(operand.type)
    )
    return low * factor, high * factor


def _bounds(type: pa.DataType) -> tuple[int, int]:
    least, greatest = types.range_of(type)
    return max(least, -_MOST), min(greatest, _MOST)


def _checked(
    work: Work,
    name: str,
    arguments: tuple[Argument, ...],
    rows: int,
    type: pa.DataType,
    mask: BufferOffset | None,
    what: str | None,
) -> FlatColumn:
    """``what`` names a result that may overflow."""
    width, (least, greatest) = kind_and_width(type)[1], _bounds(type)
    valid, block = address(work, mask), work.allocate(rows * width)
    overflow = DeviceScalars(work) if what and rows else None
    flag = overflow.address if overflow else 0
    result = (block.address, width, valid, *pair(least), *pair(greatest), flag)
    KERNELS.run(work, name, rows, *arguments, result, tile=TILE)
    found = FlatColumn(type, rows, (work.make_spillable(block), 0), mask)
    if overflow and overflow.read()[0]:
        raise OverflowError(f"a {what} does not fit {type}; cast to a wider type or to float64")
    return found
