"""The structs that the compute kernels take. kernels.cu has the same fields."""

from typing import NamedTuple

from spanmem.table.flat_column import ColumnDescriptor
from spanmem.table.kernels.int128 import Int128


class OperandDescriptor(NamedTuple):
    """A column or a scalar, as kernels read it."""

    column: ColumnDescriptor
    """It has no data if the operand is a scalar."""
    constant: Int128
    """A scalar's number, its bits as a float64, or the length of its text at ``column.extra``."""
    factor: Int128
    """Each fixed-point value is multiplied by this as it is read.

    The ``choose`` kernel instead adds it to a scalar once for each row, to make a sequence.
    """


class ResultDescriptor(NamedTuple):
    """Where a kernel writes fixed-point results, and the bounds that they must keep to."""

    data: int
    width: int
    mask: int
    """The address of the null mask, or 0. A null may lie outside the bounds."""
    least: Int128
    greatest: Int128
    overflow: int
    """The address of a word that is set if a result is out of bounds, or 0 for no check."""
