"""The scan of a kept table, whose batches are compressed and have the ranges of their columns.

A column of integers, decimals or times is stored as each value's distance from the batch's least,
in as few bytes as that needs. The generated kernel that reads it adds the least value back.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa

from spanmem.context import Context
from spanmem.io.predicates.zone_map import ColumnStatistics, ZoneMap
from spanmem.query.codegen import kernel
from spanmem.query.codegen.pipeline import ProjectStep
from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal
from spanmem.query.functions.evaluation import evaluate
from spanmem.query.physical.batches import positional_schema
from spanmem.query.physical.pending import AnyBatch, PendingBatch
from spanmem.query.physical.scans.memory import MemoryScan
from spanmem.query.physical.scans.pruning.statistics import may_join, may_pass, unit_of
from spanmem.query.physical.task_context import BatchSink, BatchStream, TaskContext
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.key_index.ranges import (
    ValueRange,
    is_stored_as_integer,
    measure,
    narrowed,
)
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch

_MIN_ROWS = 1 << 16


@dataclass(frozen=True)
class KeptBatch:
    """Some rows of a kept table, and the ranges of some columns by their positions."""

    part: int
    batch: AnyBatch
    ranges: Mapping[int, ValueRange]


class KeptScan(MemoryScan):
    """Gives the batches of a kept table, but for those that its ranges rule out."""

    def __init__(
        self, schema: pa.Schema, batches: list[KeptBatch], predicate: Expr | None = None
    ) -> None:
        super().__init__(schema, [], "kept")
        self._kept = batches
        self._predicate = predicate
        self.estimated_rows = sum(each.batch.rows for each in batches)

    def for_reader(self, predicate: Expr | None) -> "KeptScan":
        """Return a scan for one reader, which drops the rows that fail ``predicate`` itself."""
        scan = KeptScan(self.schema, self._kept, predicate)
        scan.partitioning, scan.concat_input_count = self.partitioning, self.concat_input_count
        return scan

    async def run(
        self, ctx: Context, task: TaskContext, streams: list[BatchStream], sink: BatchSink
    ) -> None:
        sink.send_metadata(self.partitioning)
        zone_map, skipped = cache(self._zone_map), 0
        passes = may_pass(self._predicate, zone_map) if self._predicate else True
        passes, tested_filters = np.broadcast_to(passes, len(self._kept)), 0
        for number, kept in enumerate(self._kept):
            for keys in task.key_filters[self][tested_filters:]:
                passes = passes & may_join(keys, self.schema.field(keys.column).type, zone_map)
                tested_filters += 1
            if passes[number]:
                await sink.send((kept.part, kept.batch))
            else:
                skipped += 1
                self.notes[:] = [f"skipped {skipped:,} of {len(self._kept):,} batches by ranges"]

    def _zone_map(self, name: str) -> ZoneMap:
        position = self.schema.get_field_index(name)
        unit, zones = unit_of(self.schema[position].type), []
        for kept in self._kept:
            own = kept.ranges.get(position)
            if own and unit:
                bounds = own.low * unit, own.high * unit
                zones.append(ColumnStatistics(bounds, own.has_nulls, may_have_nans=False))
            else:
                zones.append(ColumnStatistics())
        return ZoneMap.of(zones)


def keep_batch(part: int, batch: RecordBatch) -> KeptBatch:
    """Measure a batch's columns, and on a GPU compress them."""
    if batch.rows < _MIN_ROWS:
        return KeptBatch(part, batch, {})
    packable = [place for place, type in enumerate(batch.layout.types) if _is_packable(type)]
    found = dict(zip(packable, measure(batch.runtime, batch.columns(packable)), strict=True))
    is_generated = kernel.is_available(batch.runtime)
    return KeptBatch(part, _compressed(batch, found) if is_generated else batch, found)


def _compressed(batch: RecordBatch, found: Mapping[int, ValueRange]) -> PendingBatch:
    """Return the same rows, with each column in a buffer of its own, which can spill by itself."""
    runtime, types = batch.runtime, batch.layout.types
    parts: list[RecordBatch | FlatColumn] = []
    outputs: list[int | Expr] = []
    for position, type in enumerate(types):
        own = found.get(position)
        narrow = own and narrowed(runtime, batch.column(position), own)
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
    return is_stored_as_integer(type) and type not in (pa.bool_(), pa.uint64())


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
