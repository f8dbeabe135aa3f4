"""Runs a plan, and divides its rows into the Parquet files that a writer encodes."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.parquet.writer.folder import FilesToWrite
from spanmem.memory.buffer import Tier
from spanmem.query.physical.batches import drain, table_of
from spanmem.query.physical.exchange import BatchExchange, HashShuffle, in_rank_order
from spanmem.query.physical.executor import execute, execute_in_background
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.scans.files import scans_of
from spanmem.query.physical.task_context import (
    BatchStream,
    PartitionBatch,
    TaskContext,
)
from spanmem.shuffle.shuffler import Shuffler
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table

_FILE_BYTES = 512 << 20
_MIN_ALLOWANCE = 48 << 20

Writer = Callable[[pa.Schema, FilesToWrite, int], None]
"""A function that writes this rank's files, given how many host bytes it may reserve."""


def files_read_by(plan: PlanNode) -> list[FileListing]:
    """List the files that a plan reads."""
    return [scan.source.listing for scan in scans_of(plan)]


def write(
    ctx: Context,
    plan: PlanNode,
    schema: pa.Schema,
    writer: Writer,
    on_batch: Callable[[RecordBatch], None] = lambda batch: None,
) -> Partitioning | None:
    """Hand this rank's rows to ``writer``, and return the partitioning that its files have.

    All ranks call this together. ``on_batch`` sees all rows, before a shuffle that ends the plan.
    """
    allowance = ctx.runtime.working_bytes(Tier.HOST) // 4
    if not isinstance(plan, HashShuffle) or plan.is_skipped:
        with execute_in_background(ctx, in_rank_order(plan, ctx.size)) as (partitioning, items):
            file_bytes = min(_FILE_BYTES, max(ctx.runtime.batch_bytes, allowance // 4, 32 << 20))
            writer(schema, _files(schema, partitioning, items, file_bytes, on_batch), allowance)
        return partitioning

    # Straight from the shuffle, so that several threads can each fetch a partition.
    async def insert(ctx: Context, task: TaskContext, stream: BatchStream) -> int:
        exchange, nbytes = BatchExchange(shuffler, task, schema, plan.router()), 0
        async for _, batch in stream.receiver:
            await task.compute(exchange.insert, batch)
            nbytes += batch.nbytes
            on_batch(batch)
        await task.compute(exchange.insert_all, [])
        return nbytes

    with Shuffler(plan.target_partitioning.partitions, "contiguous", ctx) as shuffler:
        nbytes = execute(ctx, plan.inputs[0], insert)
        shuffler.finish()
        largest_rank_bytes = max(all_gather(nbytes, ctx))
        max_bytes_needed = max(3 * largest_rank_bytes, _MIN_ALLOWANCE)
        files = [(p, partial(shuffler.extract, p)) for p in shuffler.local_partitions]
        writer(schema, files, min(allowance, max_bytes_needed))
    return plan.target_partitioning


def _files(
    schema: pa.Schema,
    partitioning: Partitioning | None,
    items: Iterator[PartitionBatch],
    file_bytes: int,
    on_batch: Callable[[RecordBatch], None],
) -> FilesToWrite:
    """Group batches into files, by partition or by size. They can spill until a file is whole."""
    batches = list[RecordBatch]()
    nbytes = 0
    file_partition: int | None = None
    for part, batch in items:
        starts_new_file = part != file_partition if partitioning else nbytes >= file_bytes
        if batches and starts_new_file:
            yield file_partition, partial(_tables, schema, batches)
            batches, nbytes = [], 0
        on_batch(batch)
        batches.append(batch)
        nbytes += batch.nbytes
        if partitioning:
            file_partition = part
    if batches:
        yield file_partition, partial(_tables, schema, batches)


def _tables(schema: pa.Schema, batches: list[RecordBatch], max_bytes: int) -> Iterator[Table]:
    """Take the batches out of the list, and yield them in tables of about ``max_bytes``."""
    for batch in drain(batches):
        step = max(min(batch.rows * max_bytes // max(batch.nbytes, 1), batch.rows), 1)
        for start in range(0, batch.rows, step):
            piece = compact(batch.slice(start, min(step, batch.rows - start)))
            yield table_of(schema, [piece], batch.runtime)
