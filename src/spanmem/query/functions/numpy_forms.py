"""Computes with integers of up to 64 bits in NumPy, which is a CPU rank's fastest way.

The result of decimal arithmetic has 38 digits by its type, but its values nearly always fit a word.
So a NumPy form gives a *narrow* column, of at most 18 digits, which is widened only where it leaves
NumPy. A form never raises: it gives None if a value does not fit, and another form then runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.query.expr.nodes import Call
from spanmem.runtime.work import Work
from spanmem.table import types
from spanmem.table.flat_column import BufferOffset, FlatColumn, address, width_of
from spanmem.table.kernels.compute.operands import Operand, ScalarOperand

_NARROW_DIGITS = 18
MAX_NARROW: int = 10**_NARROW_DIGITS - 1


@dataclass(frozen=True)
class NumpyForm:
    """The form for a CPU of a function of one or two arguments, which is null where either is."""

    accepts: Callable[[Call], bool]
    compute: Callable[..., Array | None]
    """Takes the call, an array to fill and return, and each argument's stored integers.

    Those are an array, which has any values under nulls, or a Python integer.
    """


def apply(work: Work, form: NumpyForm, call: Call, operands: list[Operand]) -> FlatColumn | None:
    """Compute a call that has a column among its operands, as a narrow column."""
    columns = [operand for operand in operands if isinstance(operand, FlatColumn)]
    values = [_integers(work, operand) for operand in operands]
    if any(each is None for each in values):
        return None
    type, rows = call.type, columns[0].rows
    if pa.types.is_decimal(type) and width_of(type) > 8:
        type = pa.decimal128(_NARROW_DIGITS, type.scale)
    block = work.allocate(rows * width_of(type))
    result = arrays.view(block.address, block.nbytes).view(_dtype(type))
    if form.compute(call, result, *values) is None:
        return None
    return FlatColumn(type, rows, (work.make_spillable(block), 0), _joint_mask(work, columns))


def widened(work: Work, column: FlatColumn, type: pa.DataType) -> FlatColumn:
    """Give a narrow column the type of its call."""
    if column.type == type:
        return column
    values = column.on_host(work, np.int64)
    block = work.allocate(16 * column.rows)
    words = arrays.view(block.address, block.nbytes).view(np.int64)
    words[::2] = values
    np.right_shift(values, 63, out=words[1::2])
    return FlatColumn(type, column.rows, (work.make_spillable(block), 0), column.mask)


def magnitude(values: Array | int) -> int:
    """Return the greatest magnitude among some integers."""
    if isinstance(values, int):
        return abs(values)
    return max(-int(values.min(initial=0)), int(values.max(initial=0)))


def _dtype(type: pa.DataType) -> Any:
    if pa.types.is_boolean(type):
        return np.bool_
    if pa.types.is_floating(type):
        return np.dtype(f"f{width_of(type)}")
    return np.dtype(f"{'u' if pa.types.is_unsigned_integer(type) else 'i'}{width_of(type)}")


def _integers(work: Work, operand: Operand) -> Array | int | None:
    """View an operand's stored integers. Gives None for a null scalar, or if any needs 128 bits."""
    if isinstance(operand, ScalarOperand):
        return operand.raw
    if not types.is_fixed_point(operand.type) or width_of(operand.type) <= 8:
        return operand.on_host(work, _dtype(operand.type))
    words = operand.on_host(work, np.int64)
    low, high = words[::2], words[1::2]
    return low if np.array_equal(low >> 63, high) else None


def _joint_mask(work: Work, columns: list[FlatColumn]) -> BufferOffset | None:
    masks = list({column.mask for column in columns if column.mask})
    if len(masks) < 2:
        return masks[0] if masks else None
    rows = columns[0].rows
    first, second = (arrays.view(address(work, mask), rows) for mask in masks)
    block = work.allocate(rows)
    np.bitwise_and(first, second, out=arrays.view(block.address, rows))
    return work.make_spillable(block), 0
