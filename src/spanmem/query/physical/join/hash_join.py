"""The hash join within one rank, which splits inputs that are larger than its budget."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.aggregate.group_by import PartialAggregates
from spanmem.query.physical.aggregate.reducers import Deduplicator
from spanmem.query.physical.batches import drain, size_of
from spanmem.query.physical.exchange import by_keys, partitions_for, split_locally
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions.coded import JoinKeys
from spanmem.table.functions.columns import repeated
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOp, ScalarOperand
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.ops.join import JoinHashTable
from spanmem.table.record_batch import RecordBatch, max_batch_bytes, max_batch_rows

LEFT, RIGHT = 0, 1
_TRIES = 2  # the attempts at splitting rows that may all have one key


@dataclass(frozen=True)
class BoundJoin:
    """A join whose columns are resolved to indices. Each pair has an entry for each side.

    ``outputs`` has, for each column of the result, its index on each side or None.
    """

    how: str
    nulls_equal: bool
    types: tuple[Sequence[pa.DataType], ...]
    keys: tuple[tuple[int, ...], ...]
    outputs: Sequence[tuple[int | None, int | None]]

    @property
    def makes_pairs(self) -> bool:
        return self.how not in ("semi", "anti")

    def keeps_unmatched(self, side: int) -> bool:
        return self.how in (("left", "full", "anti") if side == LEFT else ("right", "full"))

    def must_know_matches(self, side: int) -> bool:
        """Say whether this side's rows are kept or dropped by whether any row matches them."""
        return self.keeps_unmatched(side) or (side == LEFT and self.how == "semi")


class HashJoin:
    """A hash table over the build ``side``, which several threads may probe at once.

    It takes the build side's batches out of their list.
    """

    def __init__(
        self, task: TaskContext, join: BoundJoin, side: int, batches: list[RecordBatch]
    ) -> None:
        self._runtime, self._join, self._build_side = task.runtime, join, side
        batches = list(drain(batches)) or [RecordBatch.empty(task.runtime, join.types[side])]
        whole = concatenate_ordered(batches)
        del batches
        self._keys = JoinKeys(whole, join.keys[side])
        self._hash_table = JoinHashTable(
            task.runtime, self._keys.build_keys, join.nulls_equal, for_pairs=join.makes_pairs
        )
        self._build_batch, self._lock = whole, threading.Lock()
        self._marks: FlatColumn | None = None

    def probe(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        """Yield the whole result for a probe batch, given that the build side is complete."""
        found = self.find(batch)
        yield from self.pairs(batch, found)
        yield from self.unpaired_rows(1 - self._build_side, batch, found)

    def find(self, batch: RecordBatch) -> FlatColumn:
        """Look up a probe batch's keys, and mark the build rows that they match."""
        found = self._keys.find(self._hash_table, batch, self._join.keys[1 - self._build_side])
        if self._join.must_know_matches(self._build_side):
            marks = self._hash_table.marks(found)
            with self._lock:
                self._marks = _either(self._build_batch, self._marks, marks)
        return found

    def pairs(self, batch: RecordBatch, found: FlatColumn) -> Iterator[RecordBatch]:
        """Yield the joined rows for what `find` found, in batches that fit the budget."""
        if not self._join.makes_pairs:
            return
        side, outputs = self._build_side, self._join.outputs
        probe_indices = [index for pair in outputs if (index := pair[1 - side]) is not None]
        build_indices = [pair[side] or 0 for pair in outputs if pair[1 - side] is None]
        probe, own = batch.select(probe_indices), self._build_batch.select(build_indices)
        order = _order([pair[1 - side] is not None for pair in outputs])
        row_bytes = probe.nbytes / max(probe.rows, 1) + own.nbytes / max(own.rows, 1)
        max_bytes = max_batch_bytes(self._runtime)
        step = max(min(int(max_bytes / max(row_bytes, 1)), max_batch_rows(self._runtime)), 1)

        def take(rows: FlatColumn | range | None, matches: FlatColumn) -> RecordBatch:
            sides = (
                probe.take(rows, max_bytes=2 * max_bytes),
                own.take(matches, max_bytes=2 * max_bytes),
            )
            return RecordBatch.from_columns(self._runtime, matches.rows, sides).select(order)

        for rows, matches in self._hash_table.pairs(found, step):
            yield from _in_steps(rows, matches, step * 3 // 2, take)

    def unpaired_rows(
        self, side: int, batch: RecordBatch, matched: FlatColumn
    ) -> Iterator[RecordBatch]:
        """Yield the rows of one side's batch that the join keeps without a partner."""
        join = self._join
        if not join.must_know_matches(side):
            return
        own = [index for pair in join.outputs if (index := pair[side]) is not None]
        kept = batch.select(own).filter(matched, join.how == "semi")
        absent = [pair[1 - side] or 0 for pair in join.outputs if pair[side] is None]
        nulls = [pa.nulls(1, join.types[1 - side][index]) for index in absent]
        order = _order([pair[side] is not None for pair in join.outputs])
        row_bytes = sum(16 + null.nbytes for null in nulls)
        for piece in kept.slices(row_bytes):
            sides = piece, repeated(self._runtime, nulls, piece.rows)
            yield RecordBatch.from_columns(self._runtime, piece.rows, sides).select(order)

    def unpaired_build_rows(self) -> Iterator[RecordBatch]:
        """Yield the build rows that the join keeps without a partner, after the last probe."""
        if self._join.must_know_matches(self._build_side):
            marks = self._marks and self._hash_table.marked_rows(self._marks)
            nothing = marks or compute.nulls(self._runtime, pa.bool_(), self._build_batch.rows)
            yield from self.unpaired_rows(self._build_side, self._build_batch, nothing)


def _order(from_first: Sequence[bool]) -> list[int]:
    """Return where each column lies, when those from the first batch come before the others."""
    firsts, seconds = iter(range(len(from_first))), iter(range(sum(from_first), len(from_first)))
    return [next(firsts if first else seconds) for first in from_first]


def _either(batch: RecordBatch, a: FlatColumn | None, b: FlatColumn) -> FlatColumn:
    return compute.logic(batch.runtime, ScalarOp.OR, a, b) if a else b


def _in_steps(
    rows: FlatColumn | None,
    matches: FlatColumn,
    step: int,
    take: Callable[[FlatColumn | range | None, FlatColumn], RecordBatch],
) -> Iterator[RecordBatch]:
    """Take the pairs ``step`` at a time, and half as many if their rows prove too large."""
    start = 0
    while count := min(step, matches.rows - start):
        some = rows.slice(start, count) if rows else range(start, start + count)
        try:
            batch = take(rows if count == matches.rows else some, matches.slice(start, count))
        except TakeTooLarge:
            step = count // 2
            continue
        start, step = start + count, max(step, count + count // 4 + 1)
        yield batch


def join_batches(
    ctx: Context,
    task: TaskContext,
    join: BoundJoin,
    sides: list[list[RecordBatch]],
    depth: int = 0,
    tries: int = 0,
) -> Iterator[RecordBatch]:
    """Take both sides' batches out of their lists, and yield their join.

    The smaller side is the build side. If it does not fit the budget, both are split by hash.
    """
    if not all(sides) and not any(sides[s] and join.keeps_unmatched(s) for s in (LEFT, RIGHT)):
        return
    if not (depth or join.nulls_equal or any(task.fits(*size_of(batches)) for batches in sides)):
        for side in (LEFT, RIGHT):
            yield from _set_nulls_aside(task, join, side, sides[side])
    parts = [task.budgets_filled(*size_of(batches)) for batches in sides]
    side = LEFT if parts[LEFT] < parts[RIGHT] else RIGHT
    if task.fits(*size_of(sides[side])):
        hash_join = HashJoin(task, join, side, sides[side])
        for batch in drain(sides[1 - side]):
            yield from hash_join.probe(batch)
        yield from hash_join.unpaired_build_rows()
    elif tries < _TRIES:
        count = max(partitions_for(parts[side], task.operator_budget), 8)
        lefts = split_locally(ctx, task, sides[LEFT], count, by_keys(join.keys[LEFT]), depth + 1)
        rights = split_locally(ctx, task, sides[RIGHT], count, by_keys(join.keys[RIGHT]), depth + 1)
        for pair in zip(lefts, rights, strict=True):
            stuck = (
                min(task.budgets_filled(*size_of(batches)) for batches in pair) > 0.8 * parts[side]
            )
            yield from join_batches(ctx, task, join, list(pair), depth + 1, tries + stuck)
    elif join.makes_pairs or tries > _TRIES:
        yield from _block_by_block(task, join, side, sides)
    else:
        once = Deduplicator(join.keys[RIGHT], False)
        partials = map(once.start, drain(sides[RIGHT]))
        sides[RIGHT] = list(PartialAggregates(ctx, task, once).combined(partials))
        yield from join_batches(ctx, task, join, sides, depth, tries + 1)


def _set_nulls_aside(
    task: TaskContext, join: BoundJoin, side: int, batches: list[RecordBatch]
) -> Iterator[RecordBatch]:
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
) -> Iterator[RecordBatch]:
    """Probe each build batch with every probe batch, as a block nested-loop join.

    This is for a key that is too frequent on both sides, where the result is the larger cost.
    """
    probes, blocks = sides[1 - side], drain(sides[side])
    matched: list[FlatColumn | None] = [None] * len(probes)
    for block in blocks:
        hash_join = HashJoin(task, join, side, [block])
        for index, batch in enumerate(probes):
            found = hash_join.find(batch)
            yield from hash_join.pairs(batch, found)
            if join.must_know_matches(1 - side):
                flags = compute.compare(
                    task.runtime, CompareFlags.GREATER, found, ScalarOperand(INT32, -1)
                )
                assert flags is not None
                matched[index] = _either(batch, matched[index], flags)
        yield from hash_join.unpaired_build_rows()
    for batch, seen in zip(probes, matched, strict=True):
        yield from hash_join.unpaired_rows(1 - side, batch, seen) if seen else ()
