"""The aggregates of a group-by: their types, their states, and how those become results."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, FLOAT64, INT64, FlatColumn
from spanmem.table.functions.columns import apply_on_host
from spanmem.table.kernels import compute
from spanmem.table.kernels.aggregate import ReductionKind
from spanmem.table.kernels.compute.operands import CompareFlags, Operand, ScalarOp, ScalarOperand
from spanmem.table.layout import storage_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch
from spanmem.table.schemas import find_column

STATES = {
    "sum": ("sum",),
    "count": ("count",),
    "min": ("min",),
    "max": ("max",),
    "mean": ("sum", "count"),
    "var": ("count", "float sum", "squares"),
    "std": ("count", "float sum", "squares"),
    "count_distinct": (),
}
"""What a group keeps for each aggregate, until it is finished."""
EXTREMES = {"min": ReductionKind.LEAST_ROW, "max": ReductionKind.GREATEST_ROW}
_is = pa.types


@dataclass(frozen=True)
class AggregateSpec:
    """One aggregate that a user asked for: ``function`` of ``column``, giving ``field``."""

    field: pa.Field
    column: str | None
    function: str

    @classmethod
    def parse(cls, schema: pa.Schema, name: str, given: object) -> "AggregateSpec":
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise TypeError(f"give {name} as (column, aggregate), not as {given!r}")
        column, function = given
        if not isinstance(function, str) or function not in STATES:
            raise ValueError(
                f"{function!r} is not an aggregate, for {name} of column {column!r}; "
                f"choose from {', '.join(STATES)}"
            )
        if column is None and function != "count":
            raise ValueError(f"{function} needs a column, for {name}; only count takes None")
        type = INT64 if column is None else schema[find_column(schema, column, "the dataset")].type
        if (result := _result_type(function, type)) is None:
            raise TypeError(f"cannot take the {function} of column {column!r}, which is {type}")
        return cls(pa.field(name, result), column, function)

    def __str__(self) -> str:
        return f"{self.field.name} = {self.function}({self.column or ''})"


def _result_type(function: str, type: pa.DataType) -> pa.DataType | None:
    """Return the type of an aggregate, or None if it cannot be taken of this type."""
    plain = types.plain(type)
    if function.startswith("count"):
        return INT64 if function == "count" or types.is_flat(type) else None
    if function in EXTREMES and types.has_category_order(type):
        return type
    if function in EXTREMES:
        if not types.is_ordered(type):
            return None
        return type if storage_of(type) == plain else plain
    if function == "sum" and _is.is_duration(plain):
        return plain
    if not (types.is_number(plain) or plain in (BOOL, pa.null())):
        return None
    if function != "sum" or _is.is_floating(plain):
        return FLOAT64
    if _is.is_decimal(plain):
        return types.decimal(types.MAX_DIGITS, plain.scale)
    return pa.uint64() if _is.is_unsigned_integer(plain) else INT64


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


def finish_aggregate(
    runtime: Runtime, aggregate: AggregateSpec, states: list[FlatColumn]
) -> RecordBatch | FlatColumn:
    """Turn an aggregate's states into its result. Raises `OverflowError` if a sum does not fit."""
    type = storage_of(aggregate.field.type)
    match aggregate.function:
        case "mean":
            return calculate(runtime, ScalarOp.DIVIDE, *states)
        case "var" | "std":
            count, _, squares = states
            spare = calculate(runtime, ScalarOp.SUBTRACT, count, ScalarOperand(INT64, 1))
            enough = compute.compare(runtime, CompareFlags.GREATER, spare, ScalarOperand(INT64, 0))
            assert enough is not None
            variance = calculate(runtime, ScalarOp.DIVIDE, squares.with_mask(None), spare)
            variance = variance.with_mask(enough.data)
            if aggregate.function == "var":
                return variance
            return compute.square_root(runtime, variance)
        case "sum" if _is.is_duration(type):
            return cast(runtime, states[0], INT64).with_type(type)
    if found := compute.cast(runtime, states[0], type):
        return found
    batch = RecordBatch.from_columns(runtime, states[0].rows, states)
    return concatenate(apply_on_host(batch, lambda values: pc.cast(values, type)))
