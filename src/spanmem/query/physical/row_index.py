"""The operator that numbers rows."""

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.logical.nodes import ROW_INDEX_TYPE
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    PartitionBatch,
    TaskContext,
    gather_from_ranks,
)
from spanmem.table.kernels import compute
from spanmem.table.record_batch import RecordBatch


class NumberRows(PlanNode):
    """Adds a first column that numbers the rows of all ranks, in rank order, from ``offset`` on."""

    def __init__(self, source: PlanNode, name: str, offset: int) -> None:
        super().__init__(source.schema.insert(0, pa.field(name, ROW_INDEX_TYPE)), source)
        self._offset = offset

    def describe(self) -> str:
        return f"number the rows from {self._offset:,} as {self.schema.names[0]}"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        (stream,) = streams
        await stream.open()
        first = self._offset
        if ctx.size > 1:
            await stream.read_all()
            first += sum((await gather_from_ranks(ctx, stream.rows))[: ctx.rank])
        sink.send_metadata(None)
        async for _, batch in stream.put_back():
            await sink.send(PartitionBatch(0, await task.compute(_numbered, batch, first)))
            first += batch.rows


def _numbered(batch: RecordBatch, first: int) -> RecordBatch:
    numbers = compute.sequence(batch.runtime, batch.rows, first, 1, ROW_INDEX_TYPE)
    return RecordBatch.from_columns(batch.runtime, batch.rows, [numbers, batch])
