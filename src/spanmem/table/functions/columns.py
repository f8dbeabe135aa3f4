"""Column's operations that need more than a kernel: any type, other operators, or pyarrow."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.device.arrays import Array
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import BOOL, INT32, FlatColumn, span_of
from spanmem.table.interop.importing import import_table
from spanmem.table.interop.to_arrow import to_record_batch
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute import int_float
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOp, ScalarOperand, literal
from spanmem.table.kernels.join import JoinHashTable
from spanmem.table.layout import ArrowLayout, PhysicalLayout
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch, max_batch_rows


def aligned(columns: Sequence[Sequence[RecordBatch]]) -> Iterator[list[RecordBatch]]:
    """The same rows of each column, cut wherever any of them is. Each has a frame at least."""
    ends = [list(accumulate(frame.rows for frame in frames)) for frames in columns]
    if len(lengths := sorted({own[-1] for own in ends})) > 1:
        raise ValueError(f"the columns differ in length: {lengths[0]:,} and {lengths[-1]:,} rows")
    step, places = max_batch_rows(columns[0][0].runtime), [0] * len(columns)
    if not lengths[0]:
        yield [frames[0] for frames in columns]
    for first, end in pairwise(sorted({0}.union(*ends))):
        for i, own in enumerate(ends):
            while own[places[i]] < end:
                places[i] += 1
        for start in range(first, end, step):
            yield [
                frames[i].slice(start - own[i] + frames[i].rows, min(step, end - start))
                for frames, own, i in zip(columns, ends, places, strict=True)
            ]


def exportable(
    runtime: Runtime, form: PhysicalLayout, batches: Iterable[BatchData]
) -> Iterator[BatchData]:
    """Cut up where Arrow's offsets or run ends could not count so far, and without other data."""
    most = (1 << 31 if form.can_concat else 1 << 15) - 1
    for batch in batches:
        frame, half = RecordBatch(runtime, form, batch), batch.rows // 2
        if half and batch.counts.max() > most:
            halves = (frame.slice(*part).batch for part in ((0, half), (half, frame.rows - half)))
            yield from exportable(runtime, form, halves)
        else:
            yield frame.compact().batch if runtime.gpu else batch


def records(
    runtime: Runtime,
    form: PhysicalLayout,
    schema: pa.Schema,
    batches: Iterable[BatchData],
    fetch: Callable[[Buffer], Array],
) -> Iterator[pa.RecordBatch]:
    """Each is made when it is asked for. ``fetch`` gives a buffer's bytes on the host."""
    return (
        to_record_batch(form, batch, fetch, schema) for batch in exportable(runtime, form, batches)
    )


def of_array(runtime: Runtime, values: pa.Array) -> list[RecordBatch]:
    intake = import_table(runtime, pa.record_batch([values], ["values"]))
    frames = [RecordBatch(runtime, intake.layout, batch) for batch in intake.batches]
    return frames or [RecordBatch.empty(runtime, [values.type])]


def apply_on_host(
    frame: RecordBatch, function: Callable[[pa.Array], pa.Array], type: pa.DataType | None = None
) -> list[RecordBatch]:
    """A function of one column, computed on the host."""
    runtime, fetch = frame.runtime, partial(buffer_access.to_host_array, frame.runtime)
    schema = pa.schema([("values", frame.layout.types[0] if type is None else type)])
    arrays = (function(r[0]) for r in records(runtime, frame.layout, schema, [frame.batch], fetch))
    return [made for array in arrays for made in of_array(runtime, array)]


def cast(
    frame: RecordBatch, field: pa.Field, type: pa.DataType
) -> Sequence[RecordBatch | FlatColumn]:
    runtime, old = frame.runtime, field.type
    keeps_categories = types.has_category_order(old) and types.has_category_order(type)
    if types.is_flat(old) and not keeps_categories:
        values = frame.column(0)
        if type == types.plain(type) and (found := compute.cast(runtime, values, type)):
            return [found]
        frame, old = RecordBatch.from_columns(runtime, frame.rows, [values]), values.type
    if old == pa.string_view() and not types.is_text(type):  # Arrow lacks many casts of views
        old = pa.large_string()
        frame = RecordBatch.from_columns(runtime, frame.rows, [frame.column(0).with_type(old)])
    try:
        return apply_on_host(frame, lambda array: pc.cast(array, type), old)
    except pa.ArrowNotImplementedError:
        raise TypeError(f"cannot cast column {field.name!r} from {field.type} to {type}") from None
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot cast column {field.name!r} to {type}: {error}") from None


def is_null(frame: RecordBatch) -> RecordBatch | FlatColumn:
    runtime, node = frame.runtime, frame.layout.columns[0]
    if types.is_flat(node.type):
        return compute.is_null(runtime, frame.column(0))
    if node.mask < 0 or node.arrow_layout is ArrowLayout.DICTIONARY:
        return concatenate(apply_on_host(frame, pc.is_null))
    if not frame.batch.widths[node.mask]:
        return compute.nulls(runtime, BOOL, frame.rows).with_mask(None)
    return compute.negation(runtime, FlatColumn(BOOL, frame.rows, span_of(frame.batch, node.mask)))


def membership(
    runtime: Runtime, field: pa.Field, values: Any
) -> Callable[[FlatColumn], FlatColumn]:
    own = types.plain(field.type)
    if hasattr(values, "dtype"):
        values = pa.array(values.get() if hasattr(values, "__cuda_array_interface__") else values)
    elif not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _listed(list(values), own)
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    both = types.common(own, types.plain(values.type)) if types.is_flat(values.type) else None
    if both is None:
        raise TypeError(f"cannot look for column {field.name!r} ({own}) among {values.type} values")

    def key(vector: FlatColumn) -> list[FlatColumn]:
        return [compute.cast(runtime, vector, both) or vector]

    listed = concatenate(of_array(runtime, values))
    if listed.rows and int_float.may_round(types.plain(values.type), both):
        listed = listed.filter(int_float.rounds(runtime, listed.column(0)), wanted=False)
    index, none = (
        JoinHashTable(runtime, key(listed.column(0)), True, for_pairs=False),
        ScalarOperand(INT32, -1),
    )

    def test(vector: FlatColumn) -> FlatColumn:
        found = compute.compare(runtime, CompareFlags.GREATER, index.find(key(vector)), none)
        assert found is not None
        if int_float.may_round(own, both):
            is_exact = compute.negation(runtime, int_float.rounds(runtime, vector))
            return compute.logic(runtime, ScalarOp.AND, found, is_exact)
        return found

    return test


def _listed(values: list[Any], beside: pa.DataType) -> pa.Array:
    if not (pa.types.is_floating(beside) or pa.types.is_temporal(beside)):
        unsigned = beside == pa.uint64() and all(type(v) is int and v >= 0 for v in values if v)
        return pa.array(values, beside if unsigned else None)
    scalars, kind = [literal(value, beside) for value in values], pa.null()
    for scalar in scalars:
        kind = types.common(kind, scalar.type) or kind
    return pa.array([scalar.cast(kind) for scalar in scalars], kind)


def has_nulls(frame: RecordBatch) -> bool:
    if not frame.may_have_nulls():
        return False
    flags = RecordBatch.from_columns(frame.runtime, frame.rows, [is_null(frame)]).column(0)
    return bool(flags.rows and flags.to_numpy(frame.runtime, np.bool_).any())


def scalar_for(value: Any, beside: pa.DataType | None) -> pa.Scalar:
    """A Python value, in the other side's type if that loses nothing."""
    if not isinstance(beside, pa.DataType):
        return literal(value, pa.null())
    if value is None or not types.is_flat(beside):
        return pa.scalar(value, beside)
    scalar, plain = literal(value, types.plain(beside)), types.plain(beside)
    if scalar.type != beside and types.common(scalar.type, plain) and not isinstance(value, float):
        with contextlib.suppress(pa.ArrowException):
            if (narrow := scalar.cast(plain)).cast(scalar.type) == scalar:
                return narrow
    return scalar


def choose(
    condition: RecordBatch, yes: RecordBatch | pa.Scalar, no: RecordBatch | pa.Scalar
) -> RecordBatch | FlatColumn:
    """Both have one type. Those that a kernel cannot copy are put end to end, and taken."""
    runtime, flags = condition.runtime, condition.column(0)
    type = yes.layout.types[0] if isinstance(yes, RecordBatch) else yes.type
    if PhysicalLayout([type]).columns[0].arrow_layout in (ArrowLayout.BOOLEAN, ArrowLayout.FIXED):
        sides = (
            s.column(0) if isinstance(s, RecordBatch) else ScalarOperand.of(s) for s in (yes, no)
        )
        return compute.choose(runtime, flags, next(sides), next(sides))
    frames = [
        s if isinstance(s, RecordBatch) else of_array(runtime, pa.repeat(s, 1))[0]
        for s in (yes, no)
    ]
    firsts = ScalarOperand(INT32, 0), ScalarOperand(INT32, frames[0].rows)
    steps = int(isinstance(yes, RecordBatch)), int(isinstance(no, RecordBatch))
    return concatenate(frames).take(compute.choose(runtime, flags, *firsts, steps))
