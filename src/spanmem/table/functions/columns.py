"""The column functions that need more than a kernel: nested types, other operators, or pyarrow.

A ``column`` here is a batch of one column, which may have any type.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, INT32, FlatColumn
from spanmem.table.interop.importing import import_table
from spanmem.table.interop.to_arrow import arrow_batches
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute import int_float
from spanmem.table.kernels.compute.operands import (
    CompareFlags,
    Operand,
    ScalarOp,
    ScalarOperand,
    literal,
)
from spanmem.table.layout import ArrowLayout, arrow_layout_of, storage_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.ops.join import JoinHashTable
from spanmem.table.record_batch import RecordBatch, max_batch_rows


def aligned(columns: Sequence[Sequence[RecordBatch]]) -> Iterator[list[RecordBatch]]:
    """Yield the same rows of each column, cut wherever any column's batches end.

    Each column must have a batch at least, and at least one list is yielded.
    """
    ends_by_column = [list(accumulate(batch.rows for batch in batches)) for batches in columns]
    lengths = sorted({ends[-1] for ends in ends_by_column})
    if len(lengths) > 1:
        raise ValueError(f"the columns differ in length: {lengths[0]:,} and {lengths[-1]:,} rows")
    if not lengths[0]:
        yield [batches[0] for batches in columns]
    step = max_batch_rows(columns[0][0].runtime)
    positions = [0] * len(columns)
    for first, end in pairwise(sorted({0}.union(*ends_by_column))):
        current = []  # each column's batch that holds these rows, and that batch's first row
        for column, ends in enumerate(ends_by_column):
            while ends[positions[column]] < end:
                positions[column] += 1
            batch = columns[column][positions[column]]
            current.append((batch, ends[positions[column]] - batch.rows))
        for start in range(first, end, step):
            rows = min(step, end - start)
            yield [batch.slice(start - batch_start, rows) for batch, batch_start in current]


def from_arrow_array(runtime: Runtime, values: pa.Array) -> list[RecordBatch]:
    """Import an array as one batch or more."""
    imported = import_table(runtime, pa.record_batch([values], ["values"]))
    return list(imported.batches) or [RecordBatch.empty(runtime, [values.type])]


def repeated(runtime: Runtime, values: Sequence[pa.Array], rows: int) -> RecordBatch:
    """Make a batch that repeats one row. Each of ``values`` is an array of one value."""
    if not values:
        return RecordBatch.from_columns(runtime, rows, [])
    names = [str(number) for number in range(len(values))]
    row = next(import_table(runtime, pa.record_batch(values, names)).batches)
    return row.take(compute.nulls(runtime, pa.int8(), rows), missing=0)


def apply_on_host(
    column: RecordBatch, function: Callable[[pa.Array], pa.Array], type: pa.DataType | None = None
) -> list[RecordBatch]:
    """Compute a function of a pyarrow array. ``type`` is the column's, if it is an extension."""
    schema = pa.schema([("values", column.layout.types[0] if type is None else type)])
    results = []
    for arrow_batch in arrow_batches([column], schema):
        results += from_arrow_array(column.runtime, function(arrow_batch[0]))
    return results


def cast(
    column: RecordBatch, field: pa.Field, type: pa.DataType
) -> Sequence[RecordBatch | FlatColumn]:
    """Cast the column of ``field`` by a kernel if there is one, and else by pyarrow on the host."""
    runtime, old = column.runtime, field.type
    keeps_categories = types.has_category_order(old) and types.has_category_order(type)
    if types.is_flat(old) and not keeps_categories:
        values = column.column(0)
        result = compute.cast(runtime, values, type) if type == types.plain(type) else None
        if result:
            return [result]
        column, old = RecordBatch.from_column(runtime, values), values.type
    if old == pa.string_view() and not types.is_text(type):  # Arrow lacks many casts of views
        old = pa.large_string()
        column = RecordBatch.from_column(runtime, column.column(0).with_type(old))
    try:
        return apply_on_host(column, lambda array: pc.cast(array, type), old)
    except pa.ArrowNotImplementedError:
        raise TypeError(f"cannot cast column {field.name!r} from {field.type} to {type}") from None
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot cast column {field.name!r} to {type}: {error}") from None


def is_null(column: RecordBatch) -> RecordBatch | FlatColumn:
    """Return for each row whether it is null."""
    runtime, node = column.runtime, column.layout.columns[0]
    if types.is_flat(node.type):
        return compute.is_null(runtime, *column.key_columns([0]))
    if node.mask < 0 or node.arrow_layout is ArrowLayout.DICTIONARY:
        return concatenate(apply_on_host(column, pc.is_null))
    mask = column.mask_of(node)
    if mask is None:
        return compute.all_false(runtime, column.rows)
    return compute.negation(runtime, FlatColumn(BOOL, column.rows, mask))


def has_nulls(column: RecordBatch) -> bool:
    """Say whether any row is null. This may wait for the GPU."""
    if not column.may_have_nulls():
        return False
    flags = RecordBatch.from_column(column.runtime, is_null(column)).column(0)
    return bool(flags.rows and flags.to_numpy(column.runtime, np.bool_).any())


def membership(
    runtime: Runtime, field: pa.Field, values: Any
) -> Callable[[FlatColumn], FlatColumn]:
    """Return the function that computes ``is_in(values)`` for the batches of a column."""
    own_type = types.plain(field.type)
    values = as_arrow_array(values, own_type)
    key_type = None
    if types.is_flat(values.type):
        key_type = types.common(own_type, types.plain(values.type))
    if key_type is None:
        raise TypeError(
            f"cannot look for column {field.name!r} ({own_type}) among {values.type} values"
        )

    def as_key(column: FlatColumn) -> list[FlatColumn]:
        return [compute.cast(runtime, column, key_type) or column]

    # An integer that a float would round equals no float, on whichever side it is.
    listed = concatenate(from_arrow_array(runtime, values))
    if listed.rows and int_float.may_round(types.plain(values.type), key_type):
        listed = listed.filter(int_float.rounds(runtime, listed.column(0)), wanted=False)
    table = JoinHashTable(runtime, as_key(listed.column(0)), nulls_equal=True, for_pairs=False)
    no_row = ScalarOperand(INT32, -1)

    def is_in(column: FlatColumn) -> FlatColumn:
        found = compute.compare(runtime, CompareFlags.GREATER, table.find(as_key(column)), no_row)
        assert found is not None
        if int_float.may_round(own_type, key_type):
            is_exact = compute.negation(runtime, int_float.rounds(runtime, column))
            return compute.logic(runtime, ScalarOp.AND, found, is_exact)
        return found

    return is_in


def as_arrow_array(values: Any, beside: pa.DataType) -> pa.Array:
    """Convert the argument of ``is_in``, for a column of the type ``beside``."""
    if hasattr(values, "dtype"):
        values = pa.array(values.get() if hasattr(values, "__cuda_array_interface__") else values)
    elif not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _array_of_literals(list(values), beside)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _array_of_literals(values: list[Any], beside: pa.DataType) -> pa.Array:
    if not (pa.types.is_floating(beside) or pa.types.is_temporal(beside)):
        unsigned = beside == pa.uint64() and all(type(v) is int and v >= 0 for v in values if v)
        return pa.array(values, beside if unsigned else None)
    scalars = [literal(value, beside) for value in values]
    common = pa.null()
    for scalar in scalars:
        common = types.common(common, scalar.type) or common
    return pa.array([scalar.cast(common) for scalar in scalars], common)


def scalar_for(value: Any, beside: pa.DataType | None) -> pa.Scalar:
    """Convert a Python value to a scalar, of the type ``beside`` if that loses nothing."""
    if beside is None:
        return literal(value, pa.null())
    if value is None or not types.is_flat(beside):
        return pa.scalar(value, beside)
    plain = types.plain(beside)
    scalar = literal(value, plain)
    if scalar.type != beside and types.common(scalar.type, plain) and not isinstance(value, float):
        with contextlib.suppress(pa.ArrowException):
            narrowed = scalar.cast(plain)
            if narrowed.cast(scalar.type) == scalar:
                return narrowed
    return scalar


def choose(
    condition: RecordBatch, yes: RecordBatch | pa.Scalar, no: RecordBatch | pa.Scalar
) -> RecordBatch | FlatColumn:
    """Compute `where` for one batch. ``yes`` and ``no`` have the same type."""
    runtime, flags = condition.runtime, condition.column(0)

    def as_operand(side: RecordBatch | pa.Scalar) -> Operand:
        return side.column(0) if isinstance(side, RecordBatch) else ScalarOperand.of(side)

    def as_batch(side: RecordBatch | pa.Scalar) -> RecordBatch:
        if isinstance(side, RecordBatch):
            return side
        return from_arrow_array(runtime, pa.repeat(side, 1))[0]

    type = yes.layout.types[0] if isinstance(yes, RecordBatch) else storage_of(yes.type)
    if arrow_layout_of(type) in (ArrowLayout.BOOLEAN, ArrowLayout.FIXED):
        return compute.choose(runtime, flags, as_operand(yes), as_operand(no))

    # The kernel cannot copy other types. So put both sides end to end, and choose row numbers.
    batches = [as_batch(yes), as_batch(no)]
    first_rows = ScalarOperand(INT32, 0), ScalarOperand(INT32, batches[0].rows)
    steps = int(isinstance(yes, RecordBatch)), int(isinstance(no, RecordBatch))
    return concatenate(batches).take(compute.choose(runtime, flags, *first_rows, steps))
