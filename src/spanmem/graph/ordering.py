"""Sorts the edges by target, and deals them out to the ranks that will hold them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.cutting import in_line
from spanmem.collectives.shuffler import Shuffler
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Inlet, Run
from spanmem.dataset.frames import dealt, emptied, table_of
from spanmem.dataset.plan import Step
from spanmem.dataset.running import agree, execute
from spanmem.dataset.sorting import Sort
from spanmem.graph.cuts import Cuts, EdgeRun, even_places
from spanmem.graph.pieces import free_room, in_pieces
from spanmem.graph.shares import Share
from spanmem.graph.values import index_type
from spanmem.streaming import Sender
from spanmem.table import compute
from spanmem.table.frame import Frame

TARGET = 1
_LEAST_ROOM = 64 << 10


class _Once(Step):
    """Frames that nothing else keeps, so that each is freed once it has been moved."""

    is_local = True

    def __init__(self, schema: pa.Schema, frames: Iterator[Frame]) -> None:
        super().__init__(schema)
        self._frames = frames

    def describe(self) -> str:
        return "edges"

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        sink.send_metadata(None)
        await run.send(self._frames, sink)


def run_into(ctx: Context, plan: Step, kept: list[Frame]) -> None:
    """Adds this rank's rows in pieces. The plan works in what stores have left of the budget."""

    async def keep(ctx: Context, run: Run, inlet: Inlet) -> None:
        async for _, frame in inlet.receiver:
            kept.extend(await run.do(list, in_pieces([frame])))

    agree(ctx, plan, "building a graph")
    execute(ctx, plan, keep, max(free_room(ctx._manager), _LEAST_ROOM))


def numbered(ctx: Context, frames: list[Frame], column: int, type: Any = None) -> Iterator[Frame]:
    """Takes the frames out of the list, and inserts a column with each row's number among all.

    All ranks call this together. ``type`` is by default the narrower one if that will do.
    """

    def each(first: int) -> Iterator[Frame]:
        for frame in emptied(taken):
            numbers = compute.sequence(memory, frame.rows, first, 1, kind)
            vectors = frame.vectors(range(len(frame.form.types)))
            yield Frame.of(memory, frame.rows, [*vectors[:column], numbers, *vectors[column:]])
            first += frame.rows

    own, total = in_line(ctx, sum(frame.rows for frame in frames))
    memory, kind, taken = ctx._manager, type or arrow_index(total), frames[:]
    frames.clear()
    return each(own.start)


def arrow_index(count: int) -> pa.DataType:
    return pa.from_numpy_dtype(index_type(count))


def schema_of(share: Share, sources: pa.DataType, targets: pa.DataType, edges: int) -> pa.Schema:
    others = [(role, pa.from_numpy_dtype(dtype)) for role, dtype in share.columns.items()]
    ids = [("neighbours", sources), ("targets", targets), ("edge_ids", arrow_index(edges))]
    return pa.schema(ids + others)


def put_in_order(ctx: Context, share: Share, sources: int, targets: int) -> tuple[pa.Schema, Cuts]:
    """All ranks call this together. The share's frames become this rank's places, in order."""
    edges = sum(all_gather(share.rows, ctx))
    schema = schema_of(share, arrow_index(sources), arrow_index(targets), edges)
    if share.renumbered:
        frames, by = emptied(share.frames), ["targets", "edge_ids"]
    else:
        frames, by = numbered(ctx, share.frames, 2), ["targets"]
    share.frames = []
    source = _Once(schema, (_cast(frame, schema.types) for frame in frames))
    run_into(ctx, Sort(source, by, [1] * len(by)), share.frames)
    if ctx.size == 1:
        return schema, Cuts.around(targets, edges, 1, [])
    first = in_line(ctx, share.rows)[0].start
    cuts = Cuts.around(targets, edges, ctx.size, _runs(ctx, share.frames, first, edges))
    share.frames = _dealt(ctx, schema, share.frames, first, cuts)
    return schema, cuts


def _cast(frame: Frame, types: Sequence[pa.DataType]) -> Frame:
    pairs = zip(frame.vectors(range(len(types))), types, strict=True)
    vectors = [compute.cast(frame.memory, vector, type) or vector for vector, type in pairs]
    return Frame.of(frame.memory, frame.rows, vectors)


def _runs(ctx: Context, frames: list[Frame], first: int, edges: int) -> list[EdgeRun]:
    """For `Cuts.around`. The sort may have left a target's edges on several ranks."""
    starts = [0, *accumulate(frame.rows for frame in frames)]
    own = range(starts[-1])

    def target_at(row: int) -> int:
        index = bisect_right(starts, row) - 1
        item = frames[index].vector(TARGET).part(row - starts[index], 1)
        return int(item.to_numpy(ctx._manager, item.type.to_pandas_dtype())[0])

    def rows_before(target: int) -> int:
        if not own or not ends[0] < target <= ends[1]:
            return len(own) if own and target > ends[1] else 0
        return bisect_left(own, target, key=target_at)

    ends = [target_at(own[0]), target_at(own[-1])] if own else []
    found = [target_at(at - first) for at in even_places(edges, ctx.size) if at - first in own]
    targets = [target for theirs in all_gather(found, ctx) for target in theirs]
    counts = [(rows_before(target), rows_before(target + 1)) for target in targets]
    offsets = np.array(all_gather(counts, ctx), np.int64).sum(0).tolist()
    return [EdgeRun(target, *both) for target, both in zip(targets, offsets, strict=True)]


def _dealt(
    ctx: Context, schema: pa.Schema, frames: list[Frame], first: int, cuts: Cuts
) -> list[Frame]:
    """Few rows move. A rank has a partition for those from before it, and one for those after."""
    kept = []
    with Shuffler(2 * ctx.size, "contiguous", ctx) as shuffler:
        shuffler._note_schema(schema)
        for frame in emptied(frames):
            for rank, part in dealt(frame, first, cuts.places):
                if rank == ctx.rank:
                    kept.append(part)
                else:
                    table = table_of(schema, [part], ctx._manager)
                    shuffler.insert_parts({2 * rank + (rank < ctx.rank): table})
            first += frame.rows
        shuffler.finish()
        before, after = (
            list(in_pieces(f for table in shuffler.extract(part) for f in table._frames()))
            for part in shuffler.local_partitions
        )
    return [*before, *kept, *after]
