"""The hash join of a build side that fits the budget."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from spanmem.query.physical.batches import drain
from spanmem.query.physical.join.binding import BoundJoin, BoundResidual, Positions
from spanmem.query.physical.join.probe_step import as_pair_columns, can_generate, probe_step
from spanmem.query.physical.join.range_index import RangeIndex, find_inequalities
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.query.physical.pending import AnyBatch, materialize, then
from spanmem.query.physical.rowwise.compute import selection
from spanmem.query.physical.task_context import TaskContext
from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions.coded import JoinKeys
from spanmem.table.functions.columns import repeated
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.kernels import compute, hashtable, key_index
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOp, ScalarOperand
from spanmem.table.kernels.key_index import KeyIndex
from spanmem.table.kernels.key_index.ranges import ValueRange, is_stored_as_integer, measure
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import found_pairs
from spanmem.table.ops.join import JoinHashTable, RowPairs
from spanmem.table.record_batch import RecordBatch, max_batch_bytes, max_batch_rows, take_column

_MAX_DENSITY, _MAX_FILTERED_DENSITY = 1 / 8, 1 / 2
"""The share of their range that keys may fill, for testing them early to seem worth it."""


class HashJoin:
    """The build ``side`` of a join, which several threads may probe at once.

    It takes the build side's batches out of their list. Keys that are stored as integers get a
    `KeyIndex`, which a generated kernel can probe. A general hash table is built on demand.
    """

    def __init__(
        self, task: TaskContext, join: BoundJoin, side: int, batches: list[RecordBatch]
    ) -> None:
        self._task, self._runtime, self._join, self._build_side = task, task.runtime, join, side
        batches = list(drain(batches)) or [RecordBatch.empty(task.runtime, join.types[side])]
        self._build_batch = concatenate_ordered(batches)
        del batches
        self._lock = threading.Lock()
        self._marks: FlatColumn | None = None
        """Flags the build rows that have matched, if the join must know."""
        self._general: tuple[JoinKeys, JoinHashTable] | None = None
        self._key_ranges: list[ValueRange] = []
        self._index: KeyIndex | None = None
        self._build_index()
        self._range_index: RangeIndex | None = None
        if (
            join.residual
            and not join.spec.keys[side]
            and self._build_batch.rows > key_index.MAX_CHAIN
        ):
            self._build_range_index(join.residual)
        self._is_generated = task.generates_code and can_generate(join, side)

    def _build_index(self) -> None:
        join, side, runtime = self._join, self._build_side, self._runtime
        key_types = [join.types[side][key] for key in join.keys[side]]
        if self._build_batch.rows and all(map(is_stored_as_integer, key_types)):
            keys = self._build_batch.columns(join.keys[side])
            self._key_ranges = measure(runtime, keys)
            if self._task.generates_code or len(keys) == 1:
                with_rows = join.needs_pairs or join.spec.must_know_matches(side)
                self._index = key_index.build(
                    runtime,
                    keys,
                    self._key_ranges,
                    with_rows=with_rows,
                    may_hash=self._task.generates_code,
                )

    def _build_range_index(self, residual: BoundResidual) -> None:
        side, build = self._build_side, self._build_batch
        if inequalities := find_inequalities(residual, side):
            self._range_index = RangeIndex(self._task, residual, inequalities, side, build)

    def key_filter(self, key: int, column: str, is_filtered: bool) -> KeyFilter | None:
        """Return what the build side has of the key with this number, as a filter on a column.

        It has an index if the keys are sparse. They may be less so if the side ``is_filtered``.
        """
        rows = self._build_batch.rows
        if not rows:
            return KeyFilter(column, low=1, high=0)
        if not self._key_ranges:
            return None
        own = self._key_ranges[key]
        max_density = _MAX_FILTERED_DENSITY if is_filtered else _MAX_DENSITY
        if rows > max_density * own.digits:
            index = None
        elif self._index and len(self._key_ranges) == 1:
            index = replace(self._index, heads=None, next_rows=None)  # which the join can free
        else:
            keys = self._build_batch.columns([self._join.keys[self._build_side][key]])
            may_hash = self._task.generates_code
            index = key_index.build(self._runtime, keys, [own], with_rows=False, may_hash=may_hash)
        return KeyFilter(column, own.low, own.high, index)

    def probe(self, batch: AnyBatch) -> Iterator[AnyBatch]:
        """Yield the whole result for a probe batch, given that the build side is complete."""
        if not (self._is_generated and self._index):
            for rows in materialize(batch):
                yield from self._interpret(rows)
            return
        join, side, build = self._join, self._build_side, self._build_batch
        step = probe_step(join, side, build, self._index, self._interpret, self._mark)
        for pending in then(batch, step):
            # The build rows must be marked by the time that the last probe ends.
            yield from materialize(pending) if step.on_marks else [pending]

    def _interpret(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        matched = yield from self.pairs(batch)
        if matched:
            yield from self.unpaired_rows(1 - self._build_side, batch, matched)

    def pairs(self, batch: RecordBatch) -> Generator[RecordBatch, None, FlatColumn | None]:
        """Yield the joined rows of a probe batch, and mark the build rows that it matches.

        Return the flags of the probe rows that match, if the join must know.
        """
        runtime, join, side = self._runtime, self._join, self._build_side
        if self._range_index and join.residual:
            within_range = self._range_index.candidates(batch, self._max_pairs(batch))
            return (yield from self._pairs_with_residual(batch, within_range, join.residual))
        found, table = self._find(batch)
        candidates = (
            table.pairs(found, self._max_pairs(batch)) if table else _lone_pairs(runtime, found)
        )
        if join.residual:
            return (yield from self._pairs_with_residual(batch, candidates, join.residual))
        if join.spec.must_know_matches(side):
            marks = hashtable.marked(runtime, found, self._build_batch.rows)
            self._mark(table.marked_rows(marks) if table else marks)
        for rows, matches in candidates if join.spec.makes_pairs else ():
            yield from (made for _, made in self._gather(batch, rows, matches, join.outputs))
        if not join.spec.must_know_matches(1 - side):
            return None
        return compute.compare(runtime, CompareFlags.GREATER, found, ScalarOperand(INT32, -1))

    def _find(self, batch: RecordBatch) -> tuple[FlatColumn, JoinHashTable | None]:
        """Return a matching build row or -1 for each row, and the table that has any others."""
        join, index = self._join, self._index
        probe_keys = join.keys[1 - self._build_side]
        if index and len(probe_keys) == 1 and not (index.next_rows or join.spec.nulls_equal):
            return key_index.find(self._runtime, index, batch.column(probe_keys[0])), None
        with self._lock:
            if self._general is None:
                keys = JoinKeys(self._build_batch, join.keys[self._build_side])
                table = JoinHashTable(
                    self._runtime,
                    keys.build_keys,
                    join.spec.nulls_equal,
                    for_pairs=join.needs_pairs,
                )
                self._general = keys, table
        keys, table = self._general
        return keys.find(table, batch, probe_keys), table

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
                    matched = either(batch, matched, hashtable.marked(runtime, rows, batch.rows))
                if spec.makes_pairs:
                    joined = self._gather(batch, rows, matches, self._join.outputs)
                    yield from (made for _, made in joined)
        return matched

    def _mark(self, flags: FlatColumn) -> None:
        with self._lock:
            self._marks = either(self._build_batch, self._marks, flags)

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
        wanted = as_pair_columns(columns, self._build_side)
        probe = batch.select([position for is_built, position in wanted if not is_built])
        own = self._build_batch.select([position for is_built, position in wanted if is_built])
        order = _order([not is_built for is_built, _ in wanted])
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


def _lone_pairs(runtime: Runtime, found: FlatColumn) -> Iterator[RowPairs]:
    yield found_pairs(runtime, found)


def _order(from_first: Sequence[bool]) -> list[int]:
    """Return where each column lies, when those from the first batch come before the others."""
    firsts, seconds = iter(range(len(from_first))), iter(range(sum(from_first), len(from_first)))
    return [next(firsts if first else seconds) for first in from_first]


def either(batch: RecordBatch, a: FlatColumn | None, b: FlatColumn) -> FlatColumn:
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
