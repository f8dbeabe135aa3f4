"""The aggregate functions: each one's type rule, the states that it keeps, and how it finishes.

A state is updated from rows and merged with other states by physical/aggregate/reducers.py. Every
aggregate skips nulls.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.query.expr.nodes import Options
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, FLOAT64, INT64, FlatColumn, width_of
from spanmem.table.functions.columns import apply_on_host
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, Operand, ScalarOp, ScalarOperand
from spanmem.table.layout import storage_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch, take_column

Finish = Callable[[Runtime, list[FlatColumn], pa.DataType, Options], FlatColumn]


@dataclass(frozen=True)
class AggregateFunction:
    """A function of the values of a group."""

    result_type: Callable[[pa.DataType], pa.DataType | None]
    """Gives the type of the result, or None if the function does not take a type."""
    states: tuple[str, ...]
    """What a group keeps until it is finished. With none, the planner rewrites the call."""
    finish: Finish = lambda runtime, states, type, options: states[0]
    """Turns the states into values that need at most a cast."""


def calculate(runtime: Runtime, op: ScalarOp, a: Operand, b: Operand) -> FlatColumn:
    """Do arithmetic on operands whose types are known to suit it."""
    found = compute.arithmetic(runtime, op, a, b)
    assert found is not None
    return found


def cast(runtime: Runtime, values: FlatColumn, type: pa.DataType) -> FlatColumn:
    """Cast between types for which there is known to be a kernel."""
    found = compute.cast(runtime, values, type)
    assert found is not None
    return found


def _float_type(type: pa.DataType) -> pa.DataType | None:
    plain = types.plain(type)
    return FLOAT64 if types.is_number(plain) or plain in (BOOL, pa.null()) else None


def _sum_type(type: pa.DataType) -> pa.DataType | None:
    plain = types.plain(type)
    if pa.types.is_duration(plain):
        return plain
    if pa.types.is_floating(plain) or not _float_type(plain):
        return _float_type(plain)
    if pa.types.is_decimal(plain):
        return types.decimal(types.MAX_DIGITS, plain.scale)
    return pa.uint64() if pa.types.is_unsigned_integer(plain) else INT64


def _wrapping_sum_type(type: pa.DataType) -> pa.DataType | None:
    is_whole = pa.types.is_integer(type) or pa.types.is_duration(type) or type == BOOL
    return _sum_type(type) if is_whole else None


def _extreme_type(type: pa.DataType) -> pa.DataType | None:
    if types.has_category_order(type):
        return type
    if not types.is_ordered(type):
        return None
    plain = types.plain(type)
    return type if storage_of(type) == plain else plain


def _finish_sum(
    runtime: Runtime, states: list[FlatColumn], type: pa.DataType, options: Options
) -> FlatColumn:
    (sums,) = states
    return cast(runtime, sums, INT64).with_type(type) if pa.types.is_duration(type) else sums


def _finish_wrapping_sum(
    runtime: Runtime, states: list[FlatColumn], type: pa.DataType, options: Options
) -> FlatColumn:
    """Keep the lowest bytes of each exact sum."""
    (sums,) = states
    pieces_a_sum = sums.width // width_of(type)
    pieces = FlatColumn(type, sums.rows * pieces_a_sum, sums.data)
    lowest = compute.sequence(runtime, sums.rows, 0, pieces_a_sum, INT64)
    return take_column(runtime, pieces, lowest).with_mask(sums.mask)


def _finish_mean(
    runtime: Runtime, states: list[FlatColumn], type: pa.DataType, options: Options
) -> FlatColumn:
    return calculate(runtime, ScalarOp.DIVIDE, *states)


def _finish_variance(
    runtime: Runtime, states: list[FlatColumn], type: pa.DataType, options: Options
) -> FlatColumn:
    """Divide by the count less the one option, by default 1. Too few values give null."""
    count, _, squares = states
    (ddof,) = options or (1,)
    spare = calculate(runtime, ScalarOp.SUBTRACT, count, ScalarOperand(INT64, ddof))
    enough = compute.compare(runtime, CompareFlags.GREATER, spare, ScalarOperand(INT64, 0))
    assert enough is not None
    variance = calculate(runtime, ScalarOp.DIVIDE, squares.with_mask(None), spare)
    return variance.with_mask(enough.data)


def _finish_deviation(
    runtime: Runtime, states: list[FlatColumn], type: pa.DataType, options: Options
) -> FlatColumn:
    return compute.square_root(runtime, _finish_variance(runtime, states, type, options))


_VARIANCE_STATES = ("count", "float sum", "squares")
AGGREGATES = {
    "sum": AggregateFunction(_sum_type, ("sum",), _finish_sum),
    "wrapping_sum": AggregateFunction(_wrapping_sum_type, ("sum",), _finish_wrapping_sum),
    "count": AggregateFunction(lambda type: INT64, ("count",)),
    "min": AggregateFunction(_extreme_type, ("min",)),
    "max": AggregateFunction(_extreme_type, ("max",)),
    "mean": AggregateFunction(_float_type, ("sum", "count"), _finish_mean),
    "var": AggregateFunction(_float_type, _VARIANCE_STATES, _finish_variance),
    "std": AggregateFunction(_float_type, _VARIANCE_STATES, _finish_deviation),
    "count_distinct": AggregateFunction(lambda type: INT64 if types.is_flat(type) else None, ()),
}


def result_type(function: str, type: pa.DataType) -> pa.DataType | None:
    """Return the type of an aggregate, or None if it cannot be taken of this type."""
    return AGGREGATES[function].result_type(type)


def finish(
    runtime: Runtime, function: str, states: list[FlatColumn], type: pa.DataType, options: Options
) -> RecordBatch | FlatColumn:
    """Turn an aggregate's states into results. Raises `OverflowError` if one does not fit."""
    type = storage_of(type)
    values = AGGREGATES[function].finish(runtime, states, type, options)
    if found := compute.cast(runtime, values, type):
        return found
    batch = RecordBatch.from_column(runtime, values)
    return concatenate(apply_on_host(batch, lambda array: pc.cast(array, type)))
