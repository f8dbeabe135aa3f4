"""The operators that work on each batch by itself, and the pipelines that they form."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import cast

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.codegen.pipeline import ProjectStep, Step
from spanmem.query.physical.metrics import OperatorMetrics
from spanmem.query.physical.pending import (
    AnyBatch,
    PendingBatch,
    SplitAndRetry,
    Stage,
    materialize,
    then,
)
from spanmem.query.physical.plan import PlanNode, column_indices
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    TaskContext,
    rename_partitioning,
)
from spanmem.table.interop import pandas_index
from spanmem.table.record_batch import RecordBatch


class RowwiseNode(PlanNode):
    """A node that transforms each batch by itself, so that neighbours can run as one pipeline.

    ``kept`` has the new name of each input column that passes unchanged.
    """

    is_local = True
    is_rowwise = True
    takes_pending = True
    has_varying_steps = False
    """Whether only `steps` tells what the node does to a batch, even with no generated code."""

    def __init__(self, schema: pa.Schema, source: PlanNode, kept: Mapping[str, str]) -> None:
        changed = [name for name in schema.names if kept.get(name) != name]
        super().__init__(pandas_index.restated(schema, replaced=changed), source)
        self.kept = kept
        self.concat_input_count = source.concat_input_count
        self.partitioning = rename_partitioning(source.partitioning, kept)
        self.split_and_retry = SplitAndRetry()

    @abstractmethod
    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]: ...

    def steps(self, task: TaskContext) -> Sequence[Step] | None:
        """Give the node's work on the next batch as steps of a pipeline, if it can be generated."""
        return None

    def fused_with(self, following: "RowwiseNode") -> "RowwiseNode | None":
        """Give one node that does the work of this and the next more cheaply, if there is one."""
        return None

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        await run_pipeline([self], task, streams[0], sink)


async def run_pipeline(
    nodes: Sequence[RowwiseNode],
    task: TaskContext,
    stream: BatchStream,
    sink: BatchSink,
) -> None:
    """Take each batch through all the nodes, while it is in the processor's cache."""
    partitioning = await stream.open()
    for node in nodes:
        partitioning = rename_partitioning(partitioning, node.kept)
    sink.send_metadata(partitioning)
    lost = stream.partitioning is not None and partitioning is None
    apply = partial(_through_stages, [_stage_of(task, node, nodes[-1]) for node in _fused(nodes)])
    if all(isinstance(node, Projection) for node in nodes):
        async for part, batch in stream.receiver:
            await sink.send((0 if lost else part, next(apply(batch))))
    else:
        await task.map_in_order(
            stream.receiver, apply, lambda part, batch: sink.send((0 if lost else part, batch))
        )


def _stage_of(task: TaskContext, node: RowwiseNode, last: RowwiseNode) -> Stage:
    """Return the function that takes a batch through a node, or adds the node's steps to it."""
    metrics = node.metrics

    def interpreted(batch: AnyBatch) -> Iterator[AnyBatch]:
        for rows in materialize(batch):
            yield from node.split_and_retry(node.apply, rows)

    def stage(batch: AnyBatch) -> Iterator[AnyBatch]:
        is_free = isinstance(node, Projection) and isinstance(batch, RecordBatch)
        is_generated = task.generates_code and not is_free
        steps = node.steps(task) if is_generated or node.has_varying_steps else None
        if steps is None:
            results = interpreted(batch)
        elif is_generated:
            results = _through_stages([partial(then, step=step) for step in steps], batch)
        else:
            results = _through_stages([cast(Stage, step.interpret) for step in steps], batch)
        # The sink counts the rows of the last node.
        return results if metrics is last.metrics else map(partial(_counted, metrics), results)

    return stage


def _counted(metrics: OperatorMetrics, batch: AnyBatch) -> AnyBatch:
    """Count a batch's rows for an operator: now, or when its steps run."""
    if isinstance(batch, PendingBatch):
        return PendingBatch(batch.source, batch.steps, metrics)
    metrics.rows += batch.rows
    return batch


def _fused(nodes: Sequence[RowwiseNode]) -> list[RowwiseNode]:
    fused = [nodes[0]]
    for node in nodes[1:]:
        if both := fused[-1].fused_with(node):
            both.metrics.is_fused = True
            both.metrics = node.metrics
            fused[-1] = both
        else:
            fused.append(node)
    return fused


def _through_stages(stages: Sequence[Stage], batch: AnyBatch) -> Iterator[AnyBatch]:
    """Take a batch through the stages, depth first, with no recursion.

    Each stage is asked for its next result before the last one moves on. So a stage that has no
    more lets go of its input, and a long chain holds no more batches than a short one.
    """
    waiting = [(0, batch, iter(list[AnyBatch]()))]
    while waiting:
        stages_done, batch, rest = waiting.pop()
        if following := next(rest, None):
            waiting.append((stages_done, following, rest))
        if not batch.rows:
            continue
        if stages_done == len(stages):
            yield batch
            continue
        results = stages[stages_done](batch)
        if first := next(results, None):
            waiting.append((stages_done + 1, first, results))


class Projection(RowwiseNode):
    """Selects, reorders and renames columns. ``columns`` has the old name for each new one."""

    def __init__(self, source: PlanNode, columns: Mapping[str, str]) -> None:
        fields = [source.schema.field(old).with_name(new) for new, old in columns.items()]
        kept = {old: new for new, old in columns.items()}
        kept |= {old: new for new, old in columns.items() if old == new}
        super().__init__(pa.schema(fields, source.schema.metadata), source, kept)
        self.columns, self.indices = columns, column_indices(source.schema, list(columns.values()))

    def describe(self) -> str:
        named = (new if new == old else f"{old} as {new}" for new, old in self.columns.items())
        return f"select {', '.join(named)}"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        yield batch.select(self.indices)

    def steps(self, task: TaskContext) -> list[Step]:
        return [ProjectStep(self.apply, self.inputs[0].schema, self.indices)]


def select(source: PlanNode, columns: Mapping[str, str]) -> PlanNode:
    """Return a projection, merged with one below it. ``columns`` maps new names to old."""
    if isinstance(source, Projection):
        return select(source.inputs[0], {new: source.columns[old] for new, old in columns.items()})
    if list(columns) == list(columns.values()) == source.schema.names:
        return source
    return Projection(source, columns)
