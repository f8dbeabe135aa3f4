"""Sorts the edges by target, and deals them out to the ranks that will hold them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.row_ranges import global_row_range
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.graph.construction.chunks import free_room, in_pieces
from spanmem.graph.construction.local_edges import LocalEdges
from spanmem.graph.construction.partition import EdgePartition, TargetRange, even_places
from spanmem.graph.storage.validation import index_type
from spanmem.query.physical.batches import drain, split_among_ranks, table_of
from spanmem.query.physical.executor import check_same_plan, execute
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.sort import RangeSort
from spanmem.query.physical.task_context import BatchStream, PartitionBatch, TaskContext
from spanmem.shuffle.shuffler import Shuffler
from spanmem.streaming import Sender
from spanmem.table.kernels import compute
from spanmem.table.record_batch import RecordBatch

TARGET = 1
_LEAST_ROOM = 64 << 10


class _ConsumingScan(PlanNode):
    """Frames that nothing else keeps, so that each is freed once it has been moved."""

    is_local = True

    def __init__(self, schema: pa.Schema, frames: Iterator[RecordBatch]) -> None:
        super().__init__(schema)
        self._frames = frames

    def describe(self) -> str:
        return "edges"

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        sink.send_metadata(None)
        await run.send(self._frames, sink)


def run_into(ctx: Context, plan: PlanNode, kept: list[RecordBatch]) -> None:
    """Adds this rank's rows in pieces. The plan works in what stores have left of the budget."""

    async def keep(ctx: Context, run: TaskContext, inlet: BatchStream) -> None:
        async for _, frame in inlet.receiver:
            kept.extend(await run.compute(list, in_pieces([frame])))

    check_same_plan(ctx, plan, "building a graph")
    execute(ctx, plan, keep, max(free_room(ctx.runtime), _LEAST_ROOM))


def numbered(
    ctx: Context, frames: list[RecordBatch], column: int, type: Any = None
) -> Iterator[RecordBatch]:
    """Takes the frames out of the list, and inserts a column with each row's number among all.

    All ranks call this together. ``type`` is by default the narrower one if that will do.
    """

    def each(first: int) -> Iterator[RecordBatch]:
        for frame in drain(taken):
            numbers = compute.sequence(runtime, frame.rows, first, 1, kind)
            vectors = frame.columns(range(len(frame.layout.types)))
            yield RecordBatch.from_columns(
                runtime, frame.rows, [*vectors[:column], numbers, *vectors[column:]]
            )
            first += frame.rows

    own, total = global_row_range(ctx, sum(frame.rows for frame in frames))
    runtime, kind, taken = ctx.runtime, type or arrow_index(total), frames[:]
    frames.clear()
    return each(own.start)


def arrow_index(count: int) -> pa.DataType:
    return pa.from_numpy_dtype(index_type(count))


def schema_of(
    share: LocalEdges, sources: pa.DataType, targets: pa.DataType, edges: int
) -> pa.Schema:
    others = [(role, pa.from_numpy_dtype(dtype)) for role, dtype in share.columns.items()]
    ids = [("neighbours", sources), ("targets", targets), ("edge_ids", arrow_index(edges))]
    return pa.schema(ids + others)


def put_in_order(
    ctx: Context, share: LocalEdges, sources: int, targets: int
) -> tuple[pa.Schema, EdgePartition]:
    """All ranks call this together. The share's frames become this rank's places, in order."""
    edges = sum(all_gather(share.rows, ctx))
    schema = schema_of(share, arrow_index(sources), arrow_index(targets), edges)
    if share.renumbered:
        frames, by = drain(share.frames), ["targets", "edge_ids"]
    else:
        frames, by = numbered(ctx, share.frames, 2), ["targets"]
    share.frames = []
    source = _ConsumingScan(schema, (_cast(frame, schema.types) for frame in frames))
    run_into(ctx, RangeSort(source, by, [1] * len(by)), share.frames)
    if ctx.size == 1:
        return schema, EdgePartition.around(targets, edges, 1, [])
    first = global_row_range(ctx, share.rows)[0].start
    cuts = EdgePartition.around(targets, edges, ctx.size, _runs(ctx, share.frames, first, edges))
    share.frames = _dealt(ctx, schema, share.frames, first, cuts)
    return schema, cuts


def _cast(frame: RecordBatch, types: Sequence[pa.DataType]) -> RecordBatch:
    pairs = zip(frame.columns(range(len(types))), types, strict=True)
    vectors = [compute.cast(frame.runtime, vector, type) or vector for vector, type in pairs]
    return RecordBatch.from_columns(frame.runtime, frame.rows, vectors)


def _runs(ctx: Context, frames: list[RecordBatch], first: int, edges: int) -> list[TargetRange]:
    """For `EdgePartition.around`. The sort may have left a target's edges on several ranks."""
    starts = [0, *accumulate(frame.rows for frame in frames)]
    own = range(starts[-1])

    def target_at(row: int) -> int:
        index = bisect_right(starts, row) - 1
        item = frames[index].column(TARGET).slice(row - starts[index], 1)
        return int(item.to_numpy(ctx.runtime, item.type.to_pandas_dtype())[0])

    def rows_before(target: int) -> int:
        if not own or not ends[0] < target <= ends[1]:
            return len(own) if own and target > ends[1] else 0
        return bisect_left(own, target, key=target_at)

    ends = [target_at(own[0]), target_at(own[-1])] if own else []
    found = [target_at(at - first) for at in even_places(edges, ctx.size) if at - first in own]
    targets = [target for theirs in all_gather(found, ctx) for target in theirs]
    counts = [(rows_before(target), rows_before(target + 1)) for target in targets]
    offsets = np.array(all_gather(counts, ctx), np.int64).sum(0).tolist()
    return [TargetRange(target, *both) for target, both in zip(targets, offsets, strict=True)]


def _dealt(
    ctx: Context, schema: pa.Schema, frames: list[RecordBatch], first: int, cuts: EdgePartition
) -> list[RecordBatch]:
    """Few rows move. A rank has a partition for those from before it, and one for those after."""
    kept = []
    with Shuffler(2 * ctx.size, "contiguous", ctx) as shuffler:
        shuffler.note_schema(schema)
        for frame in drain(frames):
            for rank, part in split_among_ranks(frame, first, cuts.places):
                if rank == ctx.rank:
                    kept.append(part)
                else:
                    table = table_of(schema, [part], ctx.runtime)
                    shuffler.insert_parts({2 * rank + (rank < ctx.rank): table})
            first += frame.rows
        shuffler.finish()
        before, after = (
            list(in_pieces(f for table in shuffler.extract(part) for f in table.record_batches()))
            for part in shuffler.local_partitions
        )
    return [*before, *kept, *after]
