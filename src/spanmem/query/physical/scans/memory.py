"""The operators that supply a plan's rows: scans of memory, and concatenation."""

from collections.abc import Sequence
from itertools import compress

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    PartitionBatch,
    TaskContext,
)
from spanmem.table import schemas
from spanmem.table.interop.pandas_index import PandasRangeIndex


class MemoryScan(PlanNode):
    """Gives rows that the ranks hold already, spillable."""

    is_local = True
    range_indexes: Sequence[PandasRangeIndex] = ()
    """The indexes of the pandas frames that gave the rows, unless those were ranks' shares."""

    def __init__(self, schema: pa.Schema, items: list[PartitionBatch], description: str) -> None:
        super().__init__(schema)
        self.batches: list[PartitionBatch] | None = items
        """This rank's rows, or None once the dataset is closed."""
        self._description = description
        self.estimated_rows = sum(batch.rows for _, batch in items)

    def describe(self) -> str:
        placed = f", {self.partitioning}" if self.partitioning else ""
        return f"{self._description}: {', '.join(self.schema.names)}{placed}"

    def signature(self) -> str:
        return f"rows in memory, {self.partitioning}" if self.partitioning else "rows in memory"

    def open(self, ctx: Context) -> "MemoryScan":
        """Return this node, which so serves as the `RowsHandle` of its own rows."""
        return self

    def open_batches(self) -> list[PartitionBatch]:
        """Return this rank's batches, or raise if the dataset has been closed."""
        if self.batches is None:
            raise ValueError("this dataset, or one that it was made from, is closed")
        return self.batches

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        sink.send_metadata(self.partitioning)
        for item in self.open_batches():
            await sink.send(item)


def range_indexes_of(plan: PlanNode) -> list[PandasRangeIndex]:
    """List the range indexes of the pandas frames that a plan's rows come from."""
    held = (node for node in plan.walk() if isinstance(node, MemoryScan))
    return [index for node in held for index in node.range_indexes]


class Concat(PlanNode):
    """Gives the rows of its inputs in turn. Each batch's ``part`` is the number of its input."""

    is_local = True
    takes_pending = True

    def __init__(self, nodes: Sequence[PlanNode]) -> None:
        schema = nodes[0].schema
        for index, node in enumerate(nodes):
            schema = schemas.merge(schema, node.schema, "dataset 0", f"dataset {index}")
        flat = [
            part for node in nodes for part in (node.inputs if type(node) is Concat else [node])
        ]
        super().__init__(schema, *flat)
        self.estimated_rows = sum(node.estimated_rows for node in nodes)
        if not self.all_local:
            self.open_scans += 1
        self.concat_input_count = sum(node.concat_input_count for node in nodes)

    def describe(self) -> str:
        return f"concat of {len(self.inputs)}"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        """Read the inputs in turn, after starting those that make collective calls."""
        early = [ctx.size > 1 and not node.all_local for node in self.inputs]
        for stream in compress(streams, early):
            await stream.open()
            if stream is not streams[0]:
                await stream.read_all()
        sink.send_metadata(None)
        first = 0
        for node, stream, is_open in zip(self.inputs, streams, early, strict=True):
            if not is_open:
                await stream.open()
            async for part, batch in stream.put_back():
                await sink.send((first + node.concat_input_of(part), batch))
            first += node.concat_input_count
