"""Compares integers with floats exactly, although float64 rounds those beyond 2^53.

Rounding keeps the order, so only a tie after rounding needs a second look.
"""

import math

import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import FLOAT64, FlatColumn
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute import fixed_point
from spanmem.table.kernels.compute.operands import CompareFlags, Operand, ScalarOp, ScalarOperand
from spanmem.table.kernels.take.lists import selection_vector

_WHOLE = pa.decimal128(20, 0)
"""Holds any integer of 64 bits, also once it is rounded up."""


def may_round(type: pa.DataType, to: pa.DataType) -> bool:
    """Say whether a cast turns integers into floats that cannot hold them all."""
    return type in (pa.int64(), pa.uint64()) and bool(pa.types.is_floating(to))


def compare(runtime: Runtime, true_for: CompareFlags, a: Operand, b: Operand) -> FlatColumn | None:
    """Compare as `compute.compare` does, but with no integer rounded."""
    if pa.types.is_floating(a.type) and types.is_fixed_point(b.type):
        return compare(runtime, _mirrored(true_for), b, a)
    is_null = any(isinstance(side, ScalarOperand) and side.raw is None for side in (a, b))
    if is_null or not pa.types.is_floating(b.type):
        return compute.compare(runtime, true_for, a, b)
    if isinstance(a, ScalarOperand) and types.is_fixed_point(a.type) and not types.scale_of(a.type):
        return _compare_scalar(runtime, true_for, a.raw, b)
    is_small = isinstance(b, ScalarOperand) and abs(b.raw) < 2**53
    if isinstance(a, ScalarOperand) or is_small or not may_round(a.type, b.type):
        return compute.compare(runtime, true_for, a, b)
    rounded = fixed_point.to_float(runtime, a)
    tie = _compare(runtime, CompareFlags.EQUAL, rounded, b)
    at_a_tie = _compare(runtime, true_for, a, _as_whole(runtime, rounded, a.type))
    return compute.choose(runtime, tie, at_a_tie, _compare(runtime, true_for, rounded, b))


def rounds(runtime: Runtime, integers: FlatColumn) -> FlatColumn:
    """Say of each 64-bit integer whether float64 would round it. A null gives false."""
    rounded = _as_whole(runtime, fixed_point.to_float(runtime, integers), integers.type)
    differs = _compare(runtime, ~CompareFlags.EQUAL, integers, rounded).with_mask(None)
    valid = integers.validity()
    return compute.logic(runtime, ScalarOp.AND, differs, valid) if valid else differs


def any_true(runtime: Runtime, flags: FlatColumn) -> bool:
    """Say whether any flag is true, and not null. This waits for the GPU."""
    if not flags.rows:
        return False
    rows = selection_vector(runtime, flags)
    return rows is None or rows.rows > 0


def _compare(runtime: Runtime, true_for: CompareFlags, a: Operand, b: Operand) -> FlatColumn:
    found = compute.compare(runtime, true_for, a, b)
    assert found is not None
    return found


def _mirrored(true_for: CompareFlags) -> CompareFlags:
    """Return the same comparison for the operands the other way round."""
    return (
        true_for ^ (CompareFlags.LESS | CompareFlags.GREATER) if true_for.needs_order else true_for
    )


def _compare_scalar(
    runtime: Runtime, true_for: CompareFlags, whole: int, floats: Operand
) -> FlatColumn:
    """Compare an integer with floats, by adjusting the comparison to how the integer rounds."""
    rounded = float(whole)
    if rounded != whole:
        at_a_tie = CompareFlags.LESS if whole < rounded else CompareFlags.GREATER
        if not true_for.needs_order:  # == or !=, and no float is equal
            rounded = math.nan
        elif true_for & at_a_tie:
            true_for |= CompareFlags.EQUAL
        else:
            true_for &= ~CompareFlags.EQUAL
    return _compare(runtime, true_for, ScalarOperand(FLOAT64, rounded), floats)


def _as_whole(runtime: Runtime, rounded: FlatColumn, source: pa.DataType) -> FlatColumn:
    """Turn rounded integers of the type ``source`` back into exact numbers."""
    if source != pa.uint64():
        return fixed_point.from_float(runtime, rounded, _WHOLE)
    # The largest round up to 2^64, which the kernel refuses.
    below = _compare(runtime, CompareFlags.LESS, rounded, ScalarOperand(FLOAT64, 2.0**64))
    whole = fixed_point.from_float(runtime, rounded.with_mask(below.data), _WHOLE)
    return compute.choose(runtime, below, whole.with_mask(None), ScalarOperand(_WHOLE, 2**64))
