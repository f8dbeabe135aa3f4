"""The steps that plans are made of, and those that look at one row at a time."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.task_context import (
    BatchStream,
    HashPartitioning,
    PartitionBatch,
    SplitAndRetry,
    TaskContext,
    rename_partitioning,
)
from spanmem.streaming import Sender
from spanmem.table.interop import pandas_index
from spanmem.table.record_batch import RecordBatch


class PlanNode(ABC):
    """Immutable, but for ``notes``, which say what its last run chose.

    A step starts when its reader opens it. It makes all its collective calls, then sends its
    `HashPartitioning` as metadata, and only then any rows. So a full channel never holds up a call that
    another rank is waiting for.
    """

    partitioning: HashPartitioning | None = None
    """As far as it is known before running."""
    inputs_in_order = 1
    """Above 1, the rows are in order by `PartitionBatch.part`, and only within that by rank."""
    is_local = False
    """Whether it makes no collective call."""
    reorders_freely = False
    """Whether the order of its rows may differ between runs, even if its inputs' does not."""

    def __init__(self, schema: pa.Schema, *inputs: "PlanNode") -> None:
        moves_rows = inputs and not isinstance(self, RowwiseNode)
        self.schema = pandas_index.without_range(schema) if moves_rows else schema
        self.inputs, self.notes = inputs, list[str]()
        self.all_local: bool = self.is_local and all(step.all_local for step in inputs)
        self.open_scans: int = max((step.open_scans for step in inputs), default=0)
        """The most that are reading at once, and so share the memory for decoding."""
        self.order_varies: bool = self.reorders_freely or any(step.order_varies for step in inputs)
        self.projected = weakref.WeakValueDictionary[tuple[str, ...], PlanNode]()
        """What `push_down_projection` has made, so that readers of the same columns share one step."""

    def signature(self) -> str:
        """What all ranks must have alike."""
        return self.describe()

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None: ...

    def push_down_projection(self, names: Sequence[str]) -> "PlanNode":
        """Give the same rows with only these columns, dropping the others as early as it can.

        This is projection pushdown. It uses no recursion, since plans may be thousands deep.
        """
        wanted = self, tuple(names)
        waiting, made = [wanted], dict[tuple[PlanNode, tuple[str, ...]], PlanNode]()
        while waiting:
            step, columns = request = waiting[-1]
            if known := step.projected.get(columns):
                made[waiting.pop()] = known
                continue
            is_whole = bool(step.inputs) and len(columns) == len(step.schema)
            needs = (
                None
                if is_whole or list(columns) == step.schema.names
                else step.required_columns(columns)
            )
            inputs = list(zip(step.inputs, map(tuple, needs), strict=True)) if needs else []
            if missing := [each for each in inputs if each not in made]:
                waiting += missing
                continue
            narrow = step
            if needs is not None:
                narrow = step.with_projected_inputs(columns, [made[each] for each in inputs])
            if type(narrow) is type(step):
                narrow.notes = step.notes
            narrow = select(narrow, {name: name for name in columns})
            made[request] = step.projected[columns] = narrow
            waiting.pop()
        return made[wanted]

    def required_columns(self, names: Sequence[str]) -> Sequence[Sequence[str]] | None:
        """List the columns that each input must give for this step to give ``names``.

        None keeps the step as it is. A step whose rows may differ between runs must stay, because
        a narrower copy would run beside it and give other readers other rows.
        """
        return None

    def with_projected_inputs(
        self, names: Sequence[str], inputs: Sequence["PlanNode"]
    ) -> "PlanNode":
        """Copy the step onto ``inputs``, which have the columns that `required_columns` asked for."""
        raise NotImplementedError

    def walk(self) -> Iterator["PlanNode"]:
        """This and each step that it depends on, once."""
        waiting, seen = [self], {self}
        while waiting:
            yield (step := waiting.pop())
            fresh = [source for source in dict.fromkeys(step.inputs) if source not in seen]
            waiting += fresh
            seen.update(fresh)

    def explain(self) -> Iterator[str]:
        waiting, seen = [(self, 0)], set[PlanNode]()
        while waiting:
            step, depth = waiting.pop()
            line = "  " * depth + step.describe()
            if step in seen and step.inputs:
                yield f"{line} [shared with the one above]"
                continue
            yield line + (f" [last run: {', '.join(step.notes)}]" if step.notes else "")
            waiting += [(source, depth + 1) for source in reversed(step.inputs)]
            seen.add(step)


def column_indices(schema: pa.Schema, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(schema.get_field_index, names))


def in_schema_order(schema: pa.Schema, *wanted: Sequence[str | None]) -> list[str]:
    """Those of the schema's names that are in any of the lists, in its order."""
    names = set().union(*wanted)
    return [name for name in schema.names if name in names]


class RowwiseNode(PlanNode):
    """``kept`` has the new name of each input column that passes unchanged."""

    is_local = True

    def __init__(self, schema: pa.Schema, source: PlanNode, kept: Mapping[str, str]) -> None:
        changed = [name for name in schema.names if kept.get(name) != name]
        super().__init__(pandas_index.restated(schema, replaced=changed), source)
        self.kept, self.inputs_in_order = kept, source.inputs_in_order
        self.partitioning, self.split_and_retry = (
            rename_partitioning(source.partitioning, kept),
            SplitAndRetry(),
        )

    @abstractmethod
    def apply(self, frame: RecordBatch) -> Iterator[RecordBatch]: ...

    def fused_with(self, following: "RowwiseNode") -> "RowwiseNode | None":
        """Give one step that does the work of this and the next more cheaply, if there is one."""
        return None

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        await run_pipeline([self], run, inlets[0], sink)


async def run_pipeline(
    steps: Sequence[RowwiseNode], run: TaskContext, inlet: BatchStream, sink: Sender[PartitionBatch]
) -> None:
    """Takes each frame through them all, while it is in the cache."""
    placement = await inlet.open()
    for step in steps:
        placement = rename_partitioning(placement, step.kept)
    sink.send_metadata(placement)
    lost = inlet.partitioning is not None and placement is None
    apply = partial(_through, _fused(steps))
    if all(isinstance(step, Projection) for step in steps):
        async for part, frame in inlet.receiver:
            await sink.send(PartitionBatch(0 if lost else part, next(apply(frame))))
    else:
        await run.map_in_order(
            inlet.receiver, apply, lambda c: sink.send(PartitionBatch(0, c.frame) if lost else c)
        )


def _fused(steps: Sequence[RowwiseNode]) -> list[RowwiseNode]:
    fused = [steps[0]]
    for step in steps[1:]:
        if both := fused[-1].fused_with(step):
            fused[-1] = both
        else:
            fused.append(step)
    return fused


def _through(steps: Sequence[RowwiseNode], frame: RecordBatch) -> Iterator[RecordBatch]:
    """Take a frame through the steps, depth first, with no recursion.

    Each step is asked for its next result before the last one moves on. So a step that has no more
    lets go of its input, and a long chain holds no more frames than a short one.
    """
    waiting = [(0, frame, iter(list[RecordBatch]()))]
    while waiting:
        steps_done, frame, rest = waiting.pop()
        if following := next(rest, None):
            waiting.append((steps_done, following, rest))
        if not frame.rows:
            continue
        if steps_done == len(steps):
            yield frame
            continue
        step = steps[steps_done]
        results = step.split_and_retry(step.apply, frame)
        if first := next(results, None):
            waiting.append((steps_done + 1, first, results))


class Projection(RowwiseNode):
    def __init__(self, source: PlanNode, columns: Mapping[str, str]) -> None:
        fields = [source.schema.field(old).with_name(new) for new, old in columns.items()]
        kept = {old: new for new, old in columns.items()}
        super().__init__(pa.schema(fields, source.schema.metadata), source, kept)
        self.columns, self.indices = columns, column_indices(source.schema, list(columns.values()))

    def describe(self) -> str:
        named = (new if new == old else f"{old} as {new}" for new, old in self.columns.items())
        return f"select {', '.join(named)}"

    def apply(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        yield frame.select(self.indices)

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return [in_schema_order(self.inputs[0].schema, [self.columns[name] for name in names])]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return select(inputs[0], {name: self.columns[name] for name in names})


def select(source: PlanNode, columns: Mapping[str, str]) -> PlanNode:
    """``columns`` has the old name for each new one."""
    if isinstance(source, Projection):
        return select(source.inputs[0], {new: source.columns[old] for new, old in columns.items()})
    if list(columns) == list(columns.values()) == source.schema.names:
        return source
    return Projection(source, columns)
