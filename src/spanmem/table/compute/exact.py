"""Integers, decimals and times, with one kernel and its twin for all. Overflow is an error."""

import pyarrow as pa

from spanmem.memory.manager import Manager
from spanmem.memory.work import Work, perform
from spanmem.table import types
from spanmem.table.compute.operands import (
    TILE,
    TWINS,
    Constant,
    Op,
    Operand,
    Outcome,
    bits_of,
    describe,
    pair,
)
from spanmem.table.twins import Answer, Argument
from spanmem.table.vector import BOOL, FLOAT64, Span, Vector, address, shape_of

Scaled = tuple[Operand, int]
"""An operand, and what to multiply it by first."""
_MOST = 10**types.MOST_DIGITS - 1
_NAMES = {Op.ADD: "sum", Op.SUBTRACT: "difference", Op.MULTIPLY: "product"}


def arithmetic(
    memory: Manager, op: Op, a: Scaled, b: Scaled, rows: int, type: pa.DataType, mask: Span | None
) -> Vector:
    """Waits for the result unless the types rule overflow out. Times are divided downwards."""
    (a_low, a_high), (b_low, b_high) = _range(*a), _range(*b)
    ends = [a_low, a_high]
    if op is Op.MULTIPLY:
        ends = [x * y for x in ends for y in (b_low, b_high)]
    elif op in (Op.ADD, Op.SUBTRACT):
        ends = [x + y if op is Op.ADD else x - y for x in ends for y in (b_low, b_high)]
    least, greatest = _bounds(type)
    safe = least <= min(ends) and max(ends) <= greatest

    def operation(work: Work) -> Vector:
        arguments = int(op), describe(work, *a), describe(work, *b), int(pa.types.is_temporal(type))
        what = None if safe else _NAMES.get(op, "value")
        return _checked(work, "exact_arithmetic", arguments, rows, type, mask, what)

    return perform(memory, operation)


def from_real(memory: Manager, values: Vector, type: pa.DataType) -> Vector:
    """To an integer, toward zero."""

    def operation(work: Work) -> Vector:
        key = (values.key(work),)
        return _checked(work, "real_to_exact", key, values.rows, type, values.mask, "value")

    return perform(memory, operation)


def to_real(memory: Manager, values: Vector) -> Vector:
    def operation(work: Work) -> Vector:
        key, block = values.key(work), work.allocate(8 * values.rows)
        divisor = bits_of(float(10 ** types.scale_of(values.type)))
        TWINS.run(work, "exact_to_real", values.rows, key, divisor, block.address, tile=TILE)
        return Vector(FLOAT64, values.rows, (work.publish(block), 0), values.mask)

    return perform(memory, operation)


def compare(work: Work, outcomes: Outcome, a: Scaled, b: Scaled, rows: int) -> Vector:
    operands, block = (describe(work, *a), describe(work, *b)), work.allocate(rows)
    TWINS.run(work, "compare_exact", rows, int(outcomes), *operands, block.address, tile=TILE)
    return Vector(BOOL, rows, (work.publish(block), 0))


def _range(operand: Operand, factor: int) -> tuple[int, int]:
    low, high = [operand.raw] * 2 if isinstance(operand, Constant) else types.range_of(operand.type)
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
    mask: Span | None,
    what: str | None,
) -> Vector:
    """``what`` names a result that may overflow."""
    width, (least, greatest) = shape_of(type)[1], _bounds(type)
    valid, block = address(work, mask), work.allocate(rows * width)
    overflow = Answer(work) if what and rows else None
    flag = overflow.address if overflow else 0
    result = (block.address, width, valid, *pair(least), *pair(greatest), flag)
    TWINS.run(work, name, rows, *arguments, result, tile=TILE)
    found = Vector(type, rows, (work.publish(block), 0), mask)
    if overflow and overflow.read()[0]:
        raise OverflowError(f"a {what} does not fit {type}; cast to a wider type or to float64")
    return found
