"""`PlanNode`, the base of every operator, and the pipelines of nodes that work row by row."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.physical.task_context import (
    BatchStream,
    PartitionBatch,
    SplitAndRetry,
    TaskContext,
    rename_partitioning,
)
from spanmem.streaming import Sender
from spanmem.table.interop import pandas_index
from spanmem.table.record_batch import RecordBatch


class PlanNode(ABC):
    """One operator of a physical plan. It is immutable, but for ``notes`` on its last run.

    A node starts when its reader opens it. It makes all its collective calls, then sends its
    `Partitioning` as metadata, and only then any rows. So a full channel never holds up a call that
    another rank is waiting for.
    """

    partitioning: Partitioning | None = None
    """How the rows are partitioned, as far as that is known before running."""
    concat_input_count = 1
    """The number of concatenated inputs. Rows are in order by input, and within one by rank."""
    is_local = False
    """Whether the node makes no collective call."""
    reorders_freely = False
    """Whether the order of its rows may differ between runs, even if its inputs' does not."""

    def __init__(self, schema: pa.Schema, *inputs: "PlanNode") -> None:
        moves_rows = inputs and not isinstance(self, RowwiseNode)
        self.schema = pandas_index.without_range(schema) if moves_rows else schema
        self.inputs, self.notes = inputs, list[str]()
        self.all_local: bool = self.is_local and all(node.all_local for node in inputs)
        self.open_scans: int = max((node.open_scans for node in inputs), default=0)
        """The most file scans that are open at once, and so share the memory for decoding."""
        self.estimated_rows: int = max((node.estimated_rows for node in inputs), default=0)
        """A guess at the rows of all ranks, which only says what a join should measure first."""
        self.order_varies: bool = self.reorders_freely or any(node.order_varies for node in inputs)
        self.projected = weakref.WeakValueDictionary[tuple[str, ...], PlanNode]()
        """The projections made so far, so that readers of the same columns share one node."""

    def signature(self) -> str:
        """Return a text that must be the same for this node on all ranks."""
        return self.describe()

    @abstractmethod
    def describe(self) -> str:
        """Return the node's line in `Dataset.explain`."""

    @abstractmethod
    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None: ...

    def push_down_projection(self, names: Sequence[str]) -> "PlanNode":
        """Return a plan of the same rows with only these columns, dropping the others early.

        This uses no recursion, since plans may be thousands deep.
        """
        wanted = self, tuple(names)
        waiting, made = [wanted], dict[tuple[PlanNode, tuple[str, ...]], PlanNode]()
        while waiting:
            node, columns = request = waiting[-1]
            if known := node.projected.get(columns):
                made[waiting.pop()] = known
                continue
            is_whole = bool(node.inputs) and len(columns) == len(node.schema)
            needs = (
                None
                if is_whole or list(columns) == node.schema.names
                else node.required_columns(columns)
            )
            inputs = list(zip(node.inputs, map(tuple, needs), strict=True)) if needs else []
            if missing := [each for each in inputs if each not in made]:
                waiting += missing
                continue
            narrow = node
            if needs is not None:
                narrow = node.with_projected_inputs(columns, [made[each] for each in inputs])
            if type(narrow) is type(node):
                narrow.notes = node.notes
            narrow = select(narrow, {name: name for name in columns})
            made[request] = node.projected[columns] = narrow
            waiting.pop()
        return made[wanted]

    def required_columns(self, names: Sequence[str]) -> Sequence[Sequence[str]] | None:
        """List the columns that each input must give for this node to give ``names``.

        None keeps the node as it is. A node whose rows may differ between runs must stay, because
        a narrower copy would run beside it and give other readers other rows.
        """
        return None

    def with_projected_inputs(
        self, names: Sequence[str], inputs: Sequence["PlanNode"]
    ) -> "PlanNode":
        """Copy the node onto ``inputs``, which have the columns that `required_columns` named."""
        raise NotImplementedError

    def concat_input_of(self, part: int) -> int:
        """Return the index of the concatenated input that a batch with this ``part`` came from.

        Without a concat it is 0, and ``part`` may be a hash partition instead.
        """
        return part if self.concat_input_count > 1 else 0

    def walk(self) -> Iterator["PlanNode"]:
        """Yield this node and each node that it depends on, once."""
        waiting, seen = [self], {self}
        while waiting:
            node = waiting.pop()
            yield node
            fresh = [source for source in dict.fromkeys(node.inputs) if source not in seen]
            waiting += fresh
            seen.update(fresh)

    def explain(self) -> Iterator[str]:
        waiting, seen = [(self, 0)], set[PlanNode]()
        while waiting:
            node, depth = waiting.pop()
            line = "  " * depth + node.describe()
            if node in seen and node.inputs:
                yield f"{line} [shared with the one above]"
                continue
            yield line + (f" [last run: {', '.join(node.notes)}]" if node.notes else "")
            waiting += [(source, depth + 1) for source in reversed(node.inputs)]
            seen.add(node)


def column_indices(schema: pa.Schema, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(schema.get_field_index, names))


def in_schema_order(schema: pa.Schema, *wanted: Sequence[str | None]) -> list[str]:
    """Return those of the schema's names that are in any of the lists, in the schema's order."""
    names = set().union(*wanted)
    return [name for name in schema.names if name in names]


class RowwiseNode(PlanNode):
    """A node that transforms each batch by itself, so that neighbours can run as one pipeline.

    ``kept`` has the new name of each input column that passes unchanged.
    """

    is_local = True

    def __init__(self, schema: pa.Schema, source: PlanNode, kept: Mapping[str, str]) -> None:
        changed = [name for name in schema.names if kept.get(name) != name]
        super().__init__(pandas_index.restated(schema, replaced=changed), source)
        self.kept = kept
        self.concat_input_count = source.concat_input_count
        self.partitioning = rename_partitioning(source.partitioning, kept)
        self.split_and_retry = SplitAndRetry()

    @abstractmethod
    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]: ...

    def fused_with(self, following: "RowwiseNode") -> "RowwiseNode | None":
        """Give one node that does the work of this and the next more cheaply, if there is one."""
        return None

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        await run_pipeline([self], task, streams[0], sink)


async def run_pipeline(
    nodes: Sequence[RowwiseNode],
    task: TaskContext,
    stream: BatchStream,
    sink: Sender[PartitionBatch],
) -> None:
    """Take each batch through all the nodes, while it is in the processor's cache."""
    partitioning = await stream.open()
    for node in nodes:
        partitioning = rename_partitioning(partitioning, node.kept)
    sink.send_metadata(partitioning)
    lost = stream.partitioning is not None and partitioning is None
    apply = partial(_apply_all, _fused(nodes))
    if all(isinstance(node, Projection) for node in nodes):
        async for part, batch in stream.receiver:
            await sink.send(PartitionBatch(0 if lost else part, next(apply(batch))))
    else:
        await task.map_in_order(
            stream.receiver,
            apply,
            lambda item: sink.send(PartitionBatch(0, item.batch) if lost else item),
        )


def _fused(nodes: Sequence[RowwiseNode]) -> list[RowwiseNode]:
    fused = [nodes[0]]
    for node in nodes[1:]:
        if both := fused[-1].fused_with(node):
            fused[-1] = both
        else:
            fused.append(node)
    return fused


def _apply_all(nodes: Sequence[RowwiseNode], batch: RecordBatch) -> Iterator[RecordBatch]:
    """Take a batch through the nodes, depth first, with no recursion.

    Each node is asked for its next result before the last one moves on. So a node that has no more
    lets go of its input, and a long chain holds no more batches than a short one.
    """
    waiting = [(0, batch, iter(list[RecordBatch]()))]
    while waiting:
        nodes_done, batch, rest = waiting.pop()
        if following := next(rest, None):
            waiting.append((nodes_done, following, rest))
        if not batch.rows:
            continue
        if nodes_done == len(nodes):
            yield batch
            continue
        node = nodes[nodes_done]
        results = node.split_and_retry(node.apply, batch)
        if first := next(results, None):
            waiting.append((nodes_done + 1, first, results))


class Projection(RowwiseNode):
    """Selects, reorders and renames columns. ``columns`` has the old name for each new one."""

    def __init__(self, source: PlanNode, columns: Mapping[str, str]) -> None:
        fields = [source.schema.field(old).with_name(new) for new, old in columns.items()]
        kept = {old: new for new, old in columns.items()}
        super().__init__(pa.schema(fields, source.schema.metadata), source, kept)
        self.columns, self.indices = columns, column_indices(source.schema, list(columns.values()))

    def describe(self) -> str:
        named = (new if new == old else f"{old} as {new}" for new, old in self.columns.items())
        return f"select {', '.join(named)}"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        yield batch.select(self.indices)

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return [in_schema_order(self.inputs[0].schema, [self.columns[name] for name in names])]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return select(inputs[0], {name: self.columns[name] for name in names})


def select(source: PlanNode, columns: Mapping[str, str]) -> PlanNode:
    """Return a projection, merged with one below it. ``columns`` maps new names to old."""
    if isinstance(source, Projection):
        return select(source.inputs[0], {new: source.columns[old] for new, old in columns.items()})
    if list(columns) == list(columns.values()) == source.schema.names:
        return source
    return Projection(source, columns)
