"""Where a plan's rows come from: files, memory, or several plans one after another."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import compress, groupby

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.scan.source import FileSource
from spanmem.query.physical.plan import PlanNode, in_schema_order
from spanmem.query.physical.task_context import (
    BatchStream,
    HashPartitioning,
    PartitionBatch,
    TaskContext,
)
from spanmem.streaming import Sender, compute
from spanmem.table import schemas
from spanmem.table.interop.pandas_index import PandasRangeIndex
from spanmem.table.ops.concat import BatchCoalescer, concatenate


def coalesce_batches(chunks: Iterable[PartitionBatch], most_bytes: int) -> Iterator[PartitionBatch]:
    """Small frames of one part are joined up to ``most_bytes``, and large ones cut to a batch."""
    for part, own in groupby(chunks, lambda chunk: chunk.part):
        coalescer = BatchCoalescer(most_bytes)
        for _, frame in own:
            for piece in frame.slices():
                yield from (PartitionBatch(part, concatenate(run)) for run in coalescer.add(piece))
        yield from (PartitionBatch(part, concatenate(run)) for run in coalescer.flush())


def target_batch_bytes(run: TaskContext) -> int:
    """Of a frame that is worth the Python around its kernels."""
    return min(run.runtime.batch_bytes // 2, 128 << 20 if run.runtime.gpu else 4 << 20)


class FileScan(PlanNode):
    is_local = True

    def __init__(self, source: FileSource, ranks: int) -> None:
        super().__init__(source.schema)
        self.source, self._ranks, self.open_scans = source, ranks, 1
        if (known := source.partitioning) and known.partitions >= ranks:
            self.partitioning = HashPartitioning(known.keys, known.partitions)

    def describe(self) -> str:
        placed = f", {self.partitioning}" if self.partitioning else ""
        return f"read {self.source.description}: {', '.join(self.schema.names)}{placed}"

    def signature(self) -> str:
        return self.source.fingerprint

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return []

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return FileScan(self.source.select(names or self.schema.names[:1]), self._ranks)

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        sink.send_metadata(self.partitioning)
        tables = self.source.read(run.ranks, run.read_allowance, bool(self.partitioning))
        with closing(tables):
            frames = (
                PartitionBatch(max(part, 0), f)
                for part, table in tables
                for f in table.record_batches()
            )
            chunks = coalesce_batches(frames, target_batch_bytes(run))
            while chunk := await compute(next, chunks, None):
                await sink.send(chunk)


def scans_of(plan: PlanNode) -> list[FileScan]:
    """List the steps of a plan that read files. A persisted dataset reads none."""
    return [step for step in plan.walk() if isinstance(step, FileScan)]


class MemoryScan(PlanNode):
    """Rows that the ranks keep, spillable."""

    is_local = True
    range_indexes: Sequence[PandasRangeIndex] = ()
    """Those of the pandas frames that the rows came from, unless the frames were ranks' shares."""

    def __init__(self, schema: pa.Schema, chunks: list[PartitionBatch], description: str) -> None:
        super().__init__(schema)
        self.chunks: list[PartitionBatch] | None = chunks
        self._description = description

    def describe(self) -> str:
        placed = f", {self.partitioning}" if self.partitioning else ""
        return f"{self._description}: {', '.join(self.schema.names)}{placed}"

    def signature(self) -> str:
        return f"rows in memory, {self.partitioning}" if self.partitioning else "rows in memory"

    def open_chunks(self) -> list[PartitionBatch]:
        if self.chunks is None:
            raise ValueError("this dataset, or one that it was made from, is closed")
        return self.chunks

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        sink.send_metadata(self.partitioning)
        for chunk in self.open_chunks():
            await sink.send(chunk)


def range_indexes_of(plan: PlanNode) -> list[PandasRangeIndex]:
    """List the range indexes of the pandas frames that a plan's rows come from."""
    held = (step for step in plan.walk() if isinstance(step, MemoryScan))
    return [index for step in held for index in step.range_indexes]


class Concat(PlanNode):
    is_local = True

    def __init__(self, steps: Sequence[PlanNode]) -> None:
        schema = steps[0].schema
        for place, step in enumerate(steps):
            schema = schemas.merge(schema, step.schema, "dataset 0", f"dataset {place}")
        flat = [
            part for step in steps for part in (step.inputs if type(step) is Concat else [step])
        ]
        super().__init__(schema, *flat)
        self.open_scans += not self.all_local
        self.inputs_in_order = sum(step.inputs_in_order for step in steps)

    def describe(self) -> str:
        return f"concat of {len(self.inputs)}"

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return [in_schema_order(self.schema, names)] * len(self.inputs)

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return Concat(inputs)

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        """Inputs run one after another. Those that make collective calls must do so first."""
        early = [ctx.size > 1 and not step.all_local for step in self.inputs]
        for inlet in compress(inlets, early):
            await inlet.open()
            if inlet is not inlets[0]:
                await inlet.read_all()
        sink.send_metadata(None)
        first = 0
        for step, inlet, is_open in zip(self.inputs, inlets, early, strict=True):
            if not is_open:
                await inlet.open()
            async for part, frame in inlet.put_back():
                await sink.send(PartitionBatch(first + part * (step.inputs_in_order > 1), frame))
            first += step.inputs_in_order
