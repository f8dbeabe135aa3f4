"""Joins the rows that one rank holds, splitting inputs that are larger than its budget."""

import functools
from collections.abc import Iterator

from spanmem.context import Context
from spanmem.query.logical.join import LEFT, RIGHT
from spanmem.query.physical.aggregate.group_by import PartialAggregates
from spanmem.query.physical.aggregate.reducers import Deduplicator
from spanmem.query.physical.batches import drain, size_of
from spanmem.query.physical.exchange import by_keys, partitions_for, split_locally
from spanmem.query.physical.join.binding import BoundJoin
from spanmem.query.physical.join.hash_join import HashJoin, either
from spanmem.query.physical.pending import AnyBatch
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.record_batch import RecordBatch

_TRIES = 2  # the attempts at splitting rows that may all have one key


def join_batches(
    ctx: Context,
    task: TaskContext,
    join: BoundJoin,
    sides: list[list[RecordBatch]],
    depth: int = 0,
    tries: int = 0,
) -> Iterator[AnyBatch]:
    """Take both sides' batches out of their lists, and yield their join.

    The smaller side is the build side. If it does not fit the budget, both are split by hash.
    """
    if not all(sides) and not any(sides[s] and join.spec.keeps_unmatched(s) for s in (LEFT, RIGHT)):
        return
    if not (
        depth or join.spec.nulls_equal or any(task.fits(*size_of(batches)) for batches in sides)
    ):
        for side in (LEFT, RIGHT):
            yield from _set_nulls_aside(task, join, side, sides[side])
    parts = [task.budgets_filled(*size_of(batches)) for batches in sides]
    side = LEFT if parts[LEFT] < parts[RIGHT] else RIGHT
    if task.fits(*size_of(sides[side])):
        hash_join = HashJoin(task, join, side, sides[side])
        for batch in drain(sides[1 - side]):
            yield from hash_join.probe(batch)
        yield from hash_join.unpaired_build_rows()
    elif tries < _TRIES and join.spec.keys[side]:
        count = max(partitions_for(parts[side], task.operator_budget), 8)
        lefts = split_locally(ctx, task, sides[LEFT], count, by_keys(join.keys[LEFT]), depth + 1)
        rights = split_locally(ctx, task, sides[RIGHT], count, by_keys(join.keys[RIGHT]), depth + 1)
        for pair in zip(lefts, rights, strict=True):
            stuck = (
                min(task.budgets_filled(*size_of(batches)) for batches in pair) > 0.8 * parts[side]
            )
            yield from join_batches(ctx, task, join, list(pair), depth + 1, tries + stuck)
    elif join.needs_pairs or tries > _TRIES or not join.spec.keys[side]:
        yield from _block_by_block(task, join, side, sides)
    else:
        once = Deduplicator(join.keys[RIGHT], False)
        partials = map(once.start, drain(sides[RIGHT]))
        sides[RIGHT] = list(PartialAggregates(ctx, task, once).combined(partials))
        yield from join_batches(ctx, task, join, sides, depth, tries + 1)


def _set_nulls_aside(
    task: TaskContext, join: BoundJoin, side: int, batches: list[RecordBatch]
) -> Iterator[AnyBatch]:
    """Remove the rows with null keys from the list, and yield those that the join keeps.

    They match nothing, but would all go to one partition.
    """
    nothing = HashJoin(task, join, 1 - side, [])
    for index, batch in enumerate(batches):
        keys = batch.select(join.keys[side])
        if not keys.may_have_nulls():
            continue
        masks = [mask for key in batch.key_columns(join.keys[side]) if (mask := key.validity())]
        if masks:
            valid = functools.reduce(
                functools.partial(compute.logic, task.runtime, ScalarOp.AND), masks
            )
            batches[index], nulls = batch.filter(valid), batch.filter(valid, False)
            yield from nothing.probe(nulls)
    batches[:] = [batch for batch in batches if batch.rows]


def _block_by_block(
    task: TaskContext, join: BoundJoin, side: int, sides: list[list[RecordBatch]]
) -> Iterator[AnyBatch]:
    """Probe each build batch with every probe batch, as a block nested-loop join.

    This is for a key that is too frequent on both sides, where the result is the larger cost.
    """
    probes, blocks = sides[1 - side], drain(sides[side])
    matched: list[FlatColumn | None] = [None] * len(probes)
    for block in blocks:
        hash_join = HashJoin(task, join, side, [block])
        for index, batch in enumerate(probes):
            if flags := (yield from hash_join.pairs(batch)):
                matched[index] = either(batch, matched[index], flags)
        yield from hash_join.unpaired_build_rows()
    for batch, seen in zip(probes, matched, strict=True):
        yield from hash_join.unpaired_rows(1 - side, batch, seen) if seen else ()
