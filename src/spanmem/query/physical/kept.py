"""Compresses the batches of a kept table, so that generated kernels read them as they are.

A column of integers, decimals or times is stored as each value's distance from the batch's least,
in as few bytes as that needs. The pipeline that reads it adds the least value back.
"""

from collections.abc import Iterator

import pyarrow as pa

from spanmem.query.codegen.pipeline import ProjectStep
from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal
from spanmem.query.functions.evaluation import evaluate
from spanmem.query.physical.batches import positional_schema
from spanmem.query.physical.pending import AnyBatch, PendingBatch
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.key_index import ranges
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch

_MIN_ROWS = 1 << 16


def compressed(batch: RecordBatch) -> AnyBatch:
    """Return the same rows, with each column in a buffer of its own, which can spill by itself."""
    if batch.rows < _MIN_ROWS:
        return batch
    runtime, types = batch.runtime, batch.layout.types
    packable = [position for position, type in enumerate(types) if _is_packable(type)]
    found = dict(zip(packable, ranges.measure(runtime, batch.columns(packable)), strict=True))
    parts: list[RecordBatch | FlatColumn] = []
    outputs: list[int | Expr] = []
    for position, type in enumerate(types):
        own = found.get(position)
        narrow = own and ranges.narrowed(runtime, batch.column(position), own)
        if own and narrow:
            parts.append(compact(RecordBatch.from_column(runtime, narrow)))
            arguments = ColumnRef(str(position), narrow.type), Literal(_scalar_of(own.low, type))
            outputs.append(Call("unpack", arguments, type))
        else:
            parts.append(compact(batch.select([position])))
            outputs.append(position)
    source = RecordBatch.from_columns(runtime, batch.rows, parts)
    return PendingBatch(source, (_unpacking(positional_schema(source.layout.types), outputs),))


def _is_packable(type: pa.DataType) -> bool:
    return ranges.is_stored_as_integer(type) and type not in (pa.bool_(), pa.uint64())


def _scalar_of(stored: int, type: pa.DataType) -> pa.Scalar:
    data = stored.to_bytes(type.byte_width, "little", signed=stored < 0)
    return pa.Array.from_buffers(type, 1, [None, pa.py_buffer(data)])[0]


def _unpacking(schema: pa.Schema, outputs: list[int | Expr]) -> ProjectStep:
    exprs = [
        ColumnRef(str(each), schema[each].type) if isinstance(each, int) else each
        for each in outputs
    ]

    def interpret(batch: RecordBatch) -> Iterator[RecordBatch]:
        yield evaluate(exprs, schema, batch)

    return ProjectStep(interpret, schema, outputs)
