"""What makes a plan run: counting, collecting, keeping and iterating."""

import contextlib
from collections.abc import Iterator
from functools import partial
from itertools import repeat, takewhile

import pyarrow as pa

from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather, all_to_all
from spanmem.context import Context
from spanmem.query.physical.batches import drain, regroup_rows, table_of
from spanmem.query.physical.exchange import Rebalance, in_rank_order
from spanmem.query.physical.executor import (
    check_same_plan,
    execute,
    execute_in_background,
    is_local,
)
from spanmem.query.physical.plan import PlanNode, Projection
from spanmem.query.physical.scan import FileScan, MemoryScan, range_indexes_of
from spanmem.query.physical.task_context import BatchStream, PartitionBatch, TaskContext
from spanmem.table import types
from spanmem.table.ops.category_order import NoCommonOrder, with_one_dictionary
from spanmem.table.ops.concat import BatchCoalescer, concatenate_for_storage
from spanmem.table.record_batch import RecordBatch, max_batch_bytes
from spanmem.table.table import Table


def count(ctx: Context, plan: PlanNode) -> int:
    check_same_plan(ctx, plan, "count()")
    source = plan.inputs[0] if isinstance(plan, Projection) else plan
    if isinstance(source, FileScan) and source.source.rows is not None:
        return source.source.rows

    async def tally(ctx: Context, run: TaskContext, inlet: BatchStream) -> int:
        return sum([frame.rows async for _, frame in inlet.receiver])

    rows = execute(ctx, plan.push_down_projection([]), tally)
    return rows if ctx.size == 1 else sum(all_gather(rows, ctx))


def collect(ctx: Context, plan: PlanNode, root: int | None) -> pa.Table | None:
    schema, runtime = check_same_plan(ctx, plan, f"collect(root={root})"), ctx.runtime

    async def keep(
        ctx: Context, run: TaskContext, inlet: BatchStream
    ) -> list[tuple[int, Table | pa.Table]]:
        def export(frame: RecordBatch) -> Table | pa.Table:
            pieces = frame.slices(most=runtime.batch_bytes)
            table = table_of(schema, [piece.compact() for piece in pieces], runtime)
            return table if ctx.size > 1 else _detached(table)

        return [(part, await run.compute(export, frame)) async for part, frame in inlet.receiver]

    shares = [execute(ctx, plan, keep)]
    if ctx.size > 1 and root is None:
        shares = all_gather(shares[0], ctx)
    elif ctx.size > 1 and root is not None:
        shares = list(all_to_all({root: shares[0]}, ctx).values())
    if root not in (None, ctx.rank):
        return None
    found = [item for share in shares for item in share]
    del shares
    if plan.inputs_in_order > 1:
        found.sort(key=lambda item: item[0])
    found.reverse()
    records = []
    while found:
        table = found.pop()[1]
        records += (_detached(table) if isinstance(table, Table) else table).to_batches()
    return _with_united_categories(pa.Table.from_batches(records, schema))


def _with_united_categories(table: pa.Table) -> pa.Table:
    """Give each ordered column one dictionary. Chunks that no one order fits keep their own."""
    for place, field in enumerate(table.schema):
        if types.has_category_order(field.type):
            with contextlib.suppress(NoCommonOrder, OverflowError):
                table = table.set_column(place, field, with_one_dictionary(table[place]))
    return table


def _detached(table: Table) -> pa.Table:
    """A copy outside the budget, where the result would else hold on to it."""
    return pa.Table.from_batches(list(table._records(lending=False)), table.schema)


def persist(ctx: Context, plan: PlanNode) -> MemoryScan:
    schema, most = check_same_plan(ctx, plan, "persist()"), max_batch_bytes(ctx.runtime)

    async def keep(ctx: Context, run: TaskContext, inlet: BatchStream) -> MemoryScan:
        chunks, coalescer, current = list[PartitionBatch](), BatchCoalescer(most), 0

        def store(runs: list[list[RecordBatch]]) -> None:
            chunks.extend(
                PartitionBatch(current, concatenate_for_storage(frames)) for frames in runs
            )

        async for part, frame in inlet.receiver:
            if part != current:
                await run.compute(store, coalescer.flush())
                current = part
            if runs := coalescer.add(frame):
                await run.compute(store, runs)
        await run.compute(store, coalescer.flush())
        held = MemoryScan(schema, chunks, "persisted")
        held.partitioning, held.inputs_in_order = inlet.partitioning, plan.inputs_in_order
        held.range_indexes = range_indexes_of(plan)
        return held

    return execute(ctx, plan, keep)


def batches(ctx: Context, plan: PlanNode, size: int | None, equal_steps: bool) -> Iterator[Table]:
    """All collective calls are made here and now, so that the reader may make its own."""
    plan = Rebalance(plan) if equal_steps and ctx.size > 1 else in_rank_order(plan, ctx.size)
    runtime = ctx.runtime
    if is_local(ctx, plan):
        schema = check_same_plan(ctx, plan, "iter_batches()")
        return _in_batches(
            _local_frames(ctx, plan), partial(table_of, schema, runtime=runtime), size
        )
    held = persist(ctx, plan)
    frames = [frame for _, frame in held.chunks or ()]
    make = partial(table_of, held.schema, runtime=runtime)
    if not equal_steps:
        return _in_batches(drain(frames), make, size)
    rows = sum(frame.rows for frame in frames)
    counts, pieces = zip(*all_gather((rows, len(frames)), ctx), strict=True)
    steps = -(-max(counts) // size) if size else max(pieces)
    if size and (steps - 1) * size < min(counts):
        return _in_batches(drain(frames), make, size)
    sizes = [len(even_share(rows, step, steps)) for step in range(steps)]
    return map(make, regroup_rows(drain(frames), sizes))


def _local_frames(ctx: Context, plan: PlanNode) -> Iterator[RecordBatch]:
    with execute_in_background(ctx, plan) as (_, chunks):
        yield from (frame for _, frame in chunks)


def _in_batches(
    frames: Iterator[RecordBatch], make: partial[Table], size: int | None
) -> Iterator[Table]:
    if size is None:
        pieces = (p for frame in frames for p in frame.slices(most=frame.runtime.batch_bytes))
        return (make([piece.compact()]) for piece in pieces)
    return (make(run) for run in takewhile(bool, regroup_rows(frames, repeat(size))))
