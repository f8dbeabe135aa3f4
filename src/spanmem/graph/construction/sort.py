"""Sorts all ranks' edges by target, and moves them to the ranks that will hold them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa

from spanmem.collectives.row_ranges import global_row_range
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.construction.chunks import operator_budget_left, split_into_chunks
from spanmem.graph.construction.local_edges import EDGE_ID_COLUMN, TARGET_COLUMN, LocalEdges
from spanmem.graph.construction.partition import EdgePartition, TargetRange, even_split_positions
from spanmem.graph.storage.validation import index_dtype
from spanmem.query.physical.batches import drain, split_among_ranks, table_of
from spanmem.query.physical.executor import check_same_plan, execute
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.sort import RangeSort
from spanmem.query.physical.task_context import BatchSink, BatchStream, TaskContext
from spanmem.shuffle.shuffler import Shuffler
from spanmem.table.kernels import compute
from spanmem.table.record_batch import RecordBatch

_MIN_OPERATOR_BUDGET = 64 << 10


def sort_by_target(
    ctx: Context, edges: LocalEdges, num_sources: int, num_targets: int
) -> tuple[pa.Schema, EdgePartition]:
    """Replace ``edges.batches`` by this rank's share of all edges, by target and then by edge id.

    Return the batches' schema, and all ranks' shares. All ranks call this together.
    """
    num_edges = sum(all_gather(edges.rows, ctx))
    schema = edge_schema(edges, _index_type(num_sources), _index_type(num_targets), num_edges)
    if edges.renumbered:
        batches = drain(edges.batches)
        keys = ["targets", "edge_ids"]
    else:
        batches = with_row_numbers(ctx, edges.batches, EDGE_ID_COLUMN)
        keys = ["targets"]  # the sort is stable, and the rows are in order of edge id
    edges.batches = []
    scan = _ConsumingScan(schema, (_cast(batch, schema.types) for batch in batches))
    run_plan_into(ctx, RangeSort(scan, keys, [1] * len(keys)), edges.batches)
    if ctx.size == 1:
        return schema, EdgePartition.balanced(num_targets, num_edges, 1, [])

    own_positions, _ = global_row_range(ctx, edges.rows)
    at_splits = _targets_at_splits(ctx, edges.batches, own_positions.start, num_edges)
    partition = EdgePartition.balanced(num_targets, num_edges, ctx.size, at_splits)
    edges.batches = _move_to_owners(ctx, schema, edges.batches, own_positions.start, partition)
    return schema, partition


def edge_schema(
    edges: LocalEdges, source_type: pa.DataType, target_type: pa.DataType, num_edges: int
) -> pa.Schema:
    """Return the schema of edges with their ids. All names but "targets" are an `Adjacency`'s."""
    fields = [
        ("neighbours", source_type),
        ("targets", target_type),
        ("edge_ids", _index_type(num_edges)),
    ]
    fields += [(role, pa.from_numpy_dtype(dtype)) for role, dtype in edges.value_dtypes.items()]
    return pa.schema(fields)


def with_row_numbers(
    ctx: Context, batches: list[RecordBatch], column: int, type: pa.DataType | None = None
) -> Iterator[RecordBatch]:
    """Empty the list, and yield its batches with each row's number among all ranks' rows inserted.

    All ranks call this together, but may iterate at their own pace. ``type`` is by default int32 if
    the numbers fit it.
    """
    own_rows, total = global_row_range(ctx, sum(batch.rows for batch in batches))
    taken = batches[:]
    batches.clear()
    return _insert_sequence(drain(taken), column, own_rows.start, type or _index_type(total))


def _insert_sequence(
    batches: Iterator[RecordBatch], column: int, first: int, type: pa.DataType
) -> Iterator[RecordBatch]:
    for batch in batches:
        numbers = compute.sequence(batch.runtime, batch.rows, first, 1, type)
        columns = list(batch.columns(range(len(batch.layout.types))))
        columns.insert(column, numbers)
        yield RecordBatch.from_columns(batch.runtime, batch.rows, columns)
        first += batch.rows


def run_plan_into(ctx: Context, plan: PlanNode, chunks: list[RecordBatch]) -> None:
    """Run a plan within what stores have left of the budget, and append this rank's rows to a list.

    All ranks call this together.
    """

    async def keep(ctx: Context, task: TaskContext, stream: BatchStream) -> None:
        async for _, batch in stream.receiver:
            chunks.extend(await task.compute(list, split_into_chunks([batch])))

    check_same_plan(ctx, plan, "building a graph")
    execute(ctx, plan, keep, max(operator_budget_left(ctx.runtime), _MIN_OPERATOR_BUDGET))


class _ConsumingScan(PlanNode):
    """A scan of batches that nothing else keeps, so that each is freed once it has been moved."""

    is_local = True

    def __init__(self, schema: pa.Schema, batches: Iterator[RecordBatch]) -> None:
        super().__init__(schema)
        self._batches = batches

    def describe(self) -> str:
        return "edges"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        inputs: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        sink.send_metadata(None)  # the rows are not partitioned by any key
        await task.send(self._batches, sink)


def _index_type(count: int) -> pa.DataType:
    return pa.from_numpy_dtype(index_dtype(count))


def _cast(batch: RecordBatch, types: Sequence[pa.DataType]) -> RecordBatch:
    typed_columns = zip(batch.columns(range(len(types))), types, strict=True)
    columns = [
        compute.cast(batch.runtime, column, type) or column for column, type in typed_columns
    ]
    return RecordBatch.from_columns(batch.runtime, batch.rows, columns)


def _targets_at_splits(
    ctx: Context, batches: list[RecordBatch], first_position: int, num_edges: int
) -> list[TargetRange]:
    """Return the target at each of the `even_split_positions` of the sorted edges.

    The sort may have left one target's edges on several ranks, so all ranks count those before it.
    """
    batch_starts = [0, *accumulate(batch.rows for batch in batches)]
    rows = range(batch_starts[-1])

    def target_at(row: int) -> int:
        index = bisect_right(batch_starts, row) - 1
        item = batches[index].column(TARGET_COLUMN).slice(row - batch_starts[index], 1)
        return int(item.to_numpy(ctx.runtime, item.type.to_pandas_dtype())[0])

    # Most targets are outside this rank's range, and need no search.
    lowest, highest = (target_at(rows[0]), target_at(rows[-1])) if rows else (0, 0)

    def rows_before(target: int) -> int:
        if target <= lowest:
            return 0
        if target > highest:
            return len(rows)
        return bisect_left(rows, target, key=target_at)

    split_rows = [split - first_position for split in even_split_positions(num_edges, ctx.size)]
    own_targets = [target_at(row) for row in split_rows if row in rows]
    targets = [target for theirs in all_gather(own_targets, ctx) for target in theirs]
    own_counts = [(rows_before(target), rows_before(target + 1)) for target in targets]
    offsets = np.array(all_gather(own_counts, ctx), np.int64).sum(0).tolist()
    return [
        TargetRange(target=target, start=start, stop=stop)
        for target, (start, stop) in zip(targets, offsets, strict=True)
    ]


def _move_to_owners(
    ctx: Context,
    schema: pa.Schema,
    batches: list[RecordBatch],
    first_position: int,
    partition: EdgePartition,
) -> list[RecordBatch]:
    """Empty the list, and return this rank's edges under ``partition``, still in order.

    Few rows move. Rank r gets the shuffle's partition 2r, for rows from the ranks before it, and
    2r + 1, for those from the ranks after.
    """
    kept = []
    with Shuffler(2 * ctx.size, "contiguous", ctx) as shuffler:
        shuffler.note_schema(schema)
        position = first_position
        for batch in drain(batches):
            for owner, rows in split_among_ranks(batch, position, partition.edge_bounds):
                if owner == ctx.rank:
                    kept.append(rows)
                else:
                    part = 2 * owner + 1 if owner < ctx.rank else 2 * owner
                    shuffler.insert_parts({part: table_of(schema, [rows], ctx.runtime)})
            position += batch.rows
        shuffler.finish()

        def extract(part: int) -> list[RecordBatch]:
            received = (
                batch for table in shuffler.extract(part) for batch in table.record_batches()
            )
            return list(split_into_chunks(received))

        before, after = map(extract, shuffler.local_partitions)
    return [*before, *kept, *after]
