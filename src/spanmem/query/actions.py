"""The actions, which run a plan to count, collect, persist or iterate over its rows.

All ranks call each of them together.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, takewhile
from typing import TypeVar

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
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import Projection
from spanmem.query.physical.scans.files import FileScan
from spanmem.query.physical.scans.kept import KeptScan, keep_batch
from spanmem.query.physical.scans.memory import MemoryScan, range_indexes_of
from spanmem.query.physical.task_context import BatchStream, PartitionBatch, TaskContext
from spanmem.table import types
from spanmem.table.ops.category_order import NoCommonOrder, with_one_dictionary
from spanmem.table.ops.concat import BatchCoalescer, concatenate_for_storage
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch, max_batch_bytes
from spanmem.table.table import Table

_Item = TypeVar("_Item")


def count(ctx: Context, plan: PlanNode) -> int:
    """Count the rows of all ranks. A plain scan whose footers state them reads no row."""
    check_same_plan(ctx, plan, "count()")
    source = plan.inputs[0] if isinstance(plan, Projection) else plan
    if isinstance(source, FileScan) and source.source.rows is not None:
        return source.source.rows

    async def count_rows(ctx: Context, task: TaskContext, stream: BatchStream) -> int:
        return sum([batch.rows async for _, batch in stream.receiver])

    rows = execute(ctx, plan, count_rows)
    return rows if ctx.size == 1 else sum(all_gather(rows, ctx))


def collect(ctx: Context, plan: PlanNode, root: int | None) -> pa.Table | None:
    """Gather all rows outside the budget, on ``root`` or with None on every rank."""
    schema = check_same_plan(ctx, plan, f"collect(root={root})")
    runtime = ctx.runtime

    async def keep(
        ctx: Context, task: TaskContext, stream: BatchStream
    ) -> list[tuple[int, Table | pa.Table]]:
        def export(batch: RecordBatch) -> Table | pa.Table:
            pieces = batch.slices(max_bytes=runtime.batch_bytes)
            table = table_of(schema, [compact(piece) for piece in pieces], runtime)
            return table if ctx.size > 1 else _detached(table)

        return [(part, await task.compute(export, batch)) async for part, batch in stream.receiver]

    shares = [execute(ctx, plan, keep)]
    if ctx.size > 1 and root is None:
        shares = all_gather(shares[0], ctx)
    elif ctx.size > 1 and root is not None:
        shares = list(all_to_all({root: shares[0]}, ctx).values())
    if root not in (None, ctx.rank):
        return None
    found = [item for share in shares for item in share]
    del shares
    if plan.concat_input_count > 1:
        found.sort(key=lambda item: item[0])
    found.reverse()
    records = []
    while found:
        table = found.pop()[1]
        records += (_detached(table) if isinstance(table, Table) else table).to_batches()
    return _with_unified_categories(pa.Table.from_batches(records, schema))


def _with_unified_categories(table: pa.Table) -> pa.Table:
    """Give each ordered column one dictionary. Chunks that no one order fits keep their own."""
    for index, field in enumerate(table.schema):
        if types.has_category_order(field.type):
            with contextlib.suppress(NoCommonOrder, OverflowError):
                table = table.set_column(index, field, with_one_dictionary(table[index]))
    return table


def _detached(table: Table) -> pa.Table:
    """Copy a table out of the budget, so that the result does not hold on to its memory."""
    return pa.Table.from_batches(list(table.arrow_batches(lending=False)), table.schema)


def persist(ctx: Context, plan: PlanNode) -> MemoryScan:
    """Run a plan, and return a node that holds this rank's rows, spillable."""
    return _hold(ctx, plan, PartitionBatch, partial(MemoryScan, description="persisted"))


def keep(ctx: Context, plan: PlanNode) -> MemoryScan:
    """`persist` rows that only plans will read, with their ranges. A GPU compresses them."""
    return _hold(ctx, plan, keep_batch, KeptScan)


def _hold(
    ctx: Context,
    plan: PlanNode,
    make_item: Callable[[int, RecordBatch], _Item],
    make_scan: Callable[[pa.Schema, list[_Item]], MemoryScan],
) -> MemoryScan:
    schema = check_same_plan(ctx, plan, "persist()")

    async def hold(ctx: Context, task: TaskContext, stream: BatchStream) -> MemoryScan:
        items: list[_Item] = []
        coalescer = BatchCoalescer(max_batch_bytes(ctx.runtime))
        current = 0

        def store(runs: list[list[RecordBatch]]) -> None:
            items.extend(make_item(current, concatenate_for_storage(run)) for run in drain(runs))

        async for part, batch in stream.receiver:
            if part != current:
                await task.compute(store, coalescer.flush())
                current = part
            if runs := coalescer.add(batch):
                await task.compute(store, runs)
        await task.compute(store, coalescer.flush())
        held = make_scan(schema, items)
        held.partitioning = stream.partitioning
        held.concat_input_count = plan.concat_input_count
        held.range_indexes = range_indexes_of(plan)
        return held

    return execute(ctx, plan, hold)


def iter_batches(
    ctx: Context, plan: PlanNode, size: int | None, equal_steps: bool
) -> Iterator[Table]:
    """Return an iterator over this rank's rows, in tables of ``size`` rows.

    All collective calls are made before this returns, so that the reader may make its own.
    """
    plan = Rebalance(plan) if equal_steps and ctx.size > 1 else in_rank_order(plan, ctx.size)
    runtime = ctx.runtime
    if is_local(ctx, plan):
        schema = check_same_plan(ctx, plan, "iter_batches()")
        return _in_batches(
            _local_batches(ctx, plan), partial(table_of, schema, runtime=runtime), size
        )
    held = persist(ctx, plan)
    batches = [batch for _, batch in held.batches or ()]
    make = partial(table_of, held.schema, runtime=runtime)
    if not equal_steps:
        return _in_batches(drain(batches), make, size)
    rows = sum(batch.rows for batch in batches)
    counts, pieces = zip(*all_gather((rows, len(batches)), ctx), strict=True)
    steps = -(-max(counts) // size) if size else max(pieces)
    if size and (steps - 1) * size < min(counts):
        return _in_batches(drain(batches), make, size)
    sizes = [len(even_share(rows, step, steps)) for step in range(steps)]
    return map(make, regroup_rows(drain(batches), sizes))


def _local_batches(ctx: Context, plan: PlanNode) -> Iterator[RecordBatch]:
    with execute_in_background(ctx, plan) as (_, items):
        yield from (batch for _, batch in items)


def _in_batches(
    batches: Iterator[RecordBatch], make: partial[Table], size: int | None
) -> Iterator[Table]:
    if size is None:
        pieces = (
            piece
            for batch in batches
            for piece in batch.slices(max_bytes=batch.runtime.batch_bytes)
        )
        return (make([compact(piece)]) for piece in pieces)
    return (make(group) for group in takewhile(bool, regroup_rows(batches, repeat(size))))
