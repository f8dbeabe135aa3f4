"""A plan's rows into Parquet files."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.parquet.writer.folder import FilesToWrite
from spanmem.io.scan.source import Partitioning
from spanmem.memory.buffer import Tier
from spanmem.query.physical.aggregate.group_by import drain
from spanmem.query.physical.exchange import BatchExchange, HashShuffle, in_rank_order
from spanmem.query.physical.executor import execute, execute_in_background
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.scan import scans_of
from spanmem.query.physical.task_context import (
    BatchStream,
    HashPartitioning,
    PartitionBatch,
    TaskContext,
)
from spanmem.query.physical.user_functions import table_of
from spanmem.shuffle.shuffler import Shuffler
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table

_FILE_BYTES = 512 << 20
_LEAST_ALLOWANCE = 48 << 20

Writer = Callable[[pa.Schema, FilesToWrite, int], None]
"""Takes this rank's files, and how many host bytes it may reserve."""


def files_read_by(plan: PlanNode) -> list[FileListing]:
    return [scan.source.listing for scan in scans_of(plan)]


def write(
    ctx: Context,
    plan: PlanNode,
    schema: pa.Schema,
    writer: Writer,
    on_frame: Callable[[RecordBatch], None] = lambda frame: None,
) -> Partitioning | None:
    """``on_frame`` sees all rows, before a shuffle that ends the plan."""
    allowance = ctx.runtime.working_bytes(Tier.HOST) // 4
    if not isinstance(plan, HashShuffle) or plan.is_needless:
        with execute_in_background(ctx, in_rank_order(plan, ctx.size)) as (placement, chunks):
            file_bytes = min(_FILE_BYTES, max(ctx.runtime.batch_bytes, allowance // 4, 32 << 20))
            writer(schema, _files(schema, placement, chunks, file_bytes, on_frame), allowance)
        return Partitioning(placement.keys, placement.partitions) if placement else None

    # Straight from the shuffle, so that several threads can each fetch a partition.
    async def insert(ctx: Context, run: TaskContext, inlet: BatchStream) -> int:
        mover, nbytes = BatchExchange(shuffler, run, schema, plan.router()), 0
        async for _, frame in inlet.receiver:
            await run.compute(mover.insert, frame)
            nbytes += frame.nbytes
            on_frame(frame)
        await run.compute(mover.insert_all, [])
        return nbytes

    with Shuffler(plan.wanted.partitions, "contiguous", ctx) as shuffler:
        nbytes = execute(ctx, plan.inputs[0], insert)
        shuffler.finish()
        useful = max(3 * max(all_gather(nbytes, ctx)), _LEAST_ALLOWANCE)
        files = [(p, partial(shuffler.extract, p)) for p in shuffler.local_partitions]
        writer(schema, files, min(allowance, useful))
    return Partitioning(plan.wanted.keys, plan.wanted.partitions)


def _files(
    schema: pa.Schema,
    placement: HashPartitioning | None,
    chunks: Iterator[PartitionBatch],
    file_bytes: int,
    on_frame: Callable[[RecordBatch], None],
) -> FilesToWrite:
    """A file's frames wait, spillable, until the last of them has come."""
    frames, nbytes, current = list[RecordBatch](), 0, 0
    for part, frame in chunks:
        if frames and (part != current if placement else nbytes >= file_bytes):
            yield current if placement else None, partial(_tables, schema, frames)
            frames, nbytes = [], 0
        on_frame(frame)
        frames.append(frame)
        nbytes, current = nbytes + frame.nbytes, part
    if frames:
        yield current if placement else None, partial(_tables, schema, frames)


def _tables(schema: pa.Schema, frames: list[RecordBatch], most_bytes: int) -> Iterator[Table]:
    for frame in drain(frames):
        step = max(min(frame.rows * most_bytes // max(frame.nbytes, 1), frame.rows), 1)
        for start in range(0, frame.rows, step):
            piece = frame.slice(start, min(step, frame.rows - start)).compact()
            yield table_of(schema, [piece], frame.runtime)
