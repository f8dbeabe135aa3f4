"""The hash join within one rank, which splits inputs that are larger than its budget."""

import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.logical.join import LEFT, RIGHT
from spanmem.query.physical.aggregate.group_by import PartialAggregates
from spanmem.query.physical.aggregate.reducers import Deduplicator
from spanmem.query.physical.batches import drain, size_of
from spanmem.query.physical.compute import selection
from spanmem.query.physical.exchange import by_keys, partitions_for, split_locally
from spanmem.query.physical.join.binding import BoundJoin, BoundResidual, Positions
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions.coded import JoinKeys
from spanmem.table.functions.columns import repeated
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.kernels import compute, hashtable
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOp, ScalarOperand
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.ops.join import JoinHashTable, RowPairs
from spanmem.table.record_batch import RecordBatch, max_batch_bytes, max_batch_rows, take_column

_TRIES = 2  # the attempts at splitting rows that may all have one key


class HashJoin:
    """A hash table over the build ``side``, which several threads may probe at once.

    It takes the build side's batches out of their list.
    """

    def __init__(
        self, task: TaskContext, join: BoundJoin, side: int, batches: list[RecordBatch]
    ) -> None:
        self._task, self._runtime, self._join, self._build_side = task, task.runtime, join, side
        batches = list(drain(batches)) or [RecordBatch.empty(task.runtime, join.types[side])]
        whole = concatenate_ordered(batches)
        del batches
        self._keys = JoinKeys(whole, join.keys[side])
        self._hash_table = JoinHashTable(
            task.runtime, self._keys.build_keys, join.spec.nulls_equal, for_pairs=join.needs_pairs
        )
        self._build_batch, self._lock = whole, threading.Lock()
        self._marks: FlatColumn | None = None
        """Flags the build rows that have matched, if the join must know."""

    def probe(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        """Yield the whole result for a probe batch, given that the build side is complete."""
        matched = yield from self.pairs(batch)
        if matched:
            yield from self.unpaired_rows(1 - self._build_side, batch, matched)

    def pairs(self, batch: RecordBatch) -> Generator[RecordBatch, None, FlatColumn | None]:
        """Yield the joined rows of a probe batch, and mark the build rows that it matches.

        Return the flags of the probe rows that match, if the join must know.
        """
        runtime, join, side = self._runtime, self._join, self._build_side
        found = self._keys.find(self._hash_table, batch, join.keys[1 - side])
        candidates = self._hash_table.pairs(found, self._max_pairs(batch))
        if join.residual:
            return (yield from self._pairs_with_residual(batch, candidates, join.residual))
        if join.spec.must_know_matches(side):
            self._mark(self._hash_table.marked_rows(self._hash_table.marks(found)))
        for rows, matches in candidates if join.spec.makes_pairs else ():
            yield from (made for _, made in self._gather(batch, rows, matches, join.outputs))
        if not join.spec.must_know_matches(1 - side):
            return None
        return compute.compare(runtime, CompareFlags.GREATER, found, ScalarOperand(INT32, -1))

    def _pairs_with_residual(
        self, batch: RecordBatch, candidates: Iterator[RowPairs], residual: BoundResidual
    ) -> Generator[RecordBatch, None, FlatColumn | None]:
        runtime, spec, side = self._runtime, self._join.spec, self._build_side
        must_know = spec.must_know_matches(1 - side)
        matched = compute.all_false(runtime, batch.rows) if must_know else None
        for all_rows, all_matches in candidates:
            all_rows = all_rows or compute.sequence(runtime, batch.rows, 0, 1)
            for start, tested in self._gather(batch, all_rows, all_matches, residual.columns):
                passed = selection(self._task, residual.predicate, residual.schema, tested)
                rows = take_column(runtime, all_rows.slice(start, tested.rows), passed)
                matches = take_column(runtime, all_matches.slice(start, tested.rows), passed)
                if spec.must_know_matches(side):
                    self._mark(hashtable.marked(runtime, matches, self._build_batch.rows))
                if must_know:
                    matched = _either(batch, matched, hashtable.marked(runtime, rows, batch.rows))
                if spec.makes_pairs:
                    joined = self._gather(batch, rows, matches, self._join.outputs)
                    yield from (made for _, made in joined)
        return matched

    def _mark(self, flags: FlatColumn) -> None:
        with self._lock:
            self._marks = _either(self._build_batch, self._marks, flags)

    def _max_pairs(self, batch: RecordBatch) -> int:
        """Return how many pairs of whole rows fit a batch."""
        row_bytes = sum(side.nbytes / max(side.rows, 1) for side in (batch, self._build_batch))
        fitting = int(max_batch_bytes(self._runtime) / max(row_bytes, 1))
        return max(min(fitting, max_batch_rows(self._runtime)), 1)

    def _gather(
        self,
        batch: RecordBatch,
        rows: FlatColumn | None,
        matches: FlatColumn,
        columns: Sequence[Positions],
    ) -> Iterator[tuple[int, RecordBatch]]:
        """Yield some columns of pairs in batches that fit the budget, each after its first pair."""
        side = self._build_side
        probe_indices = [index for pair in columns if (index := pair[1 - side]) is not None]
        build_indices = [pair[side] or 0 for pair in columns if pair[1 - side] is None]
        probe, own = batch.select(probe_indices), self._build_batch.select(build_indices)
        order = _order([pair[1 - side] is not None for pair in columns])
        max_bytes = 2 * max_batch_bytes(self._runtime)

        def take(rows: FlatColumn | range | None, matches: FlatColumn) -> RecordBatch:
            sides = probe.take(rows, max_bytes=max_bytes), own.take(matches, max_bytes=max_bytes)
            return RecordBatch.from_columns(self._runtime, matches.rows, sides).select(order)

        return _in_steps(rows, matches, self._max_pairs(batch) * 3 // 2, take)

    def unpaired_rows(
        self, side: int, batch: RecordBatch, matched: FlatColumn
    ) -> Iterator[RecordBatch]:
        """Yield the rows of one side's batch that the join keeps without a partner."""
        join = self._join
        own = [index for pair in join.outputs if (index := pair[side]) is not None]
        kept = batch.select(own).filter(matched, join.spec.how == "semi")
        absent = [pair[1 - side] or 0 for pair in join.outputs if pair[side] is None]
        nulls = [pa.nulls(1, join.types[1 - side][index]) for index in absent]
        order = _order([pair[side] is not None for pair in join.outputs])
        row_bytes = sum(16 + null.nbytes for null in nulls)
        for piece in kept.slices(row_bytes):
            sides = piece, repeated(self._runtime, nulls, piece.rows)
            yield RecordBatch.from_columns(self._runtime, piece.rows, sides).select(order)

    def unpaired_build_rows(self) -> Iterator[RecordBatch]:
        """Yield the build rows that the join keeps without a partner, after the last probe."""
        if self._join.spec.must_know_matches(self._build_side):
            marks = self._marks or compute.all_false(self._runtime, self._build_batch.rows)
            yield from self.unpaired_rows(self._build_side, self._build_batch, marks)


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
) -> Iterator[tuple[int, RecordBatch]]:
    """Take the pairs ``step`` at a time, and half as many if their rows prove too large."""
    start = 0
    while count := min(step, matches.rows - start):
        some = rows.slice(start, count) if rows else range(start, start + count)
        try:
            batch = take(rows if count == matches.rows else some, matches.slice(start, count))
        except TakeTooLarge:
            step = count // 2
            continue
        yield start, batch
        start, step = start + count, max(step, count + count // 4 + 1)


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
    elif tries < _TRIES:
        count = max(partitions_for(parts[side], task.operator_budget), 8)
        lefts = split_locally(ctx, task, sides[LEFT], count, by_keys(join.keys[LEFT]), depth + 1)
        rights = split_locally(ctx, task, sides[RIGHT], count, by_keys(join.keys[RIGHT]), depth + 1)
        for pair in zip(lefts, rights, strict=True):
            stuck = (
                min(task.budgets_filled(*size_of(batches)) for batches in pair) > 0.8 * parts[side]
            )
            yield from join_batches(ctx, task, join, list(pair), depth + 1, tries + stuck)
    elif join.needs_pairs or tries > _TRIES:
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
            if flags := (yield from hash_join.pairs(batch)):
                matched[index] = _either(batch, matched[index], flags)
        yield from hash_join.unpaired_build_rows()
    for batch, seen in zip(probes, matched, strict=True):
        yield from hash_join.unpaired_rows(1 - side, batch, seen) if seen else ()
