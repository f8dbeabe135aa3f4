"""A join within one rank, of any size."""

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
from spanmem.table.functions.ordered import concatenate_ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOp, ScalarOperand
from spanmem.table.kernels.join import JoinHashTable
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.ops.concat import repeated
from spanmem.table.record_batch import RecordBatch, max_batch_bytes, max_batch_rows

LEFT, RIGHT = 0, 1
_TRIES = 2  # at splitting rows that may all have one key


@dataclass(frozen=True)
class BoundJoin:
    """A join by places. Pairs have an entry for each side.

    ``outputs`` has, for each column of the result, its place on each side or None.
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
        """Whether a row's fate depends on all the other side's rows."""
        return self.keeps_unmatched(side) or (side == LEFT and self.how == "semi")


class HashJoin:
    """Indexes a frame of one ``side``. Threads may match the other side's frames at once."""

    def __init__(
        self, run: TaskContext, terms: BoundJoin, side: int, frames: list[RecordBatch]
    ) -> None:
        self._runtime, self._terms, self._side = run.runtime, terms, side
        frames = list(drain(frames)) or [RecordBatch.empty(run.runtime, terms.types[side])]
        whole = concatenate_ordered(frames)
        del frames
        keys = whole.columns(terms.keys[side])
        self._index = JoinHashTable(
            run.runtime, keys, terms.nulls_equal, for_pairs=terms.makes_pairs
        )
        self._whole, self._lock = whole, threading.Lock()
        self._marks: FlatColumn | None = None

    def probe(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        """All that one of the other side's frames gives, if the index has all of its own side."""
        found = self.find(frame)
        yield from self.pairs(frame, found)
        yield from self.unpaired_rows(1 - self._side, frame, found)

    def find(self, frame: RecordBatch) -> FlatColumn:
        found = self._index.find(frame.columns(self._terms.keys[1 - self._side]))
        if self._terms.must_know_matches(self._side):
            marks = self._index.marks(found)
            with self._lock:
                self._marks = _either(self._whole, self._marks, marks)
        return found

    def pairs(self, frame: RecordBatch, found: FlatColumn) -> Iterator[RecordBatch]:
        if not self._terms.makes_pairs:
            return
        side, outputs = self._side, self._terms.outputs
        theirs = [place for pair in outputs if (place := pair[1 - side]) is not None]
        ours = [place for pair in outputs if pair[1 - side] is None for place in [pair[side] or 0]]
        probe, own = frame.select(theirs), self._whole.select(ours)
        order = _order([pair[1 - side] is not None for pair in outputs])
        row_bytes = probe.nbytes / max(probe.rows, 1) + own.nbytes / max(own.rows, 1)
        most = max_batch_bytes(self._runtime)
        step = max(min(int(most / max(row_bytes, 1)), max_batch_rows(self._runtime)), 1)

        def take(rows: FlatColumn | range | None, matches: FlatColumn) -> RecordBatch:
            sides = probe.take(rows, most=2 * most), own.take(matches, most=2 * most)
            return RecordBatch.from_columns(self._runtime, matches.rows, sides).select(order)

        for rows, matches in self._index.pairs(found, step):
            yield from _in_steps(rows, matches, step * 3 // 2, take)

    def unpaired_rows(
        self, side: int, frame: RecordBatch, matched: FlatColumn
    ) -> Iterator[RecordBatch]:
        """The rows of a frame that the join keeps without a partner."""
        terms = self._terms
        if not terms.must_know_matches(side):
            return
        own = [place for pair in terms.outputs if (place := pair[side]) is not None]
        kept = frame.select(own).filter(matched, terms.how == "semi")
        absent = [pair[1 - side] or 0 for pair in terms.outputs if pair[side] is None]
        nulls = [pa.nulls(1, terms.types[1 - side][place]) for place in absent]
        order = _order([pair[side] is not None for pair in terms.outputs])
        row_bytes = sum(16 + null.nbytes for null in nulls)
        for piece in kept.slices(row_bytes):
            sides = piece, repeated(self._runtime, nulls, piece.rows)
            yield RecordBatch.from_columns(self._runtime, piece.rows, sides).select(order)

    def unpaired_build_rows(self) -> Iterator[RecordBatch]:
        """After the last probe: the indexed rows that the join keeps without a partner."""
        if self._terms.must_know_matches(self._side):
            marks = self._marks and self._index.marked_rows(self._marks)
            nothing = marks or compute.nulls(self._runtime, pa.bool_(), self._whole.rows)
            yield from self.unpaired_rows(self._side, self._whole, nothing)


def _order(from_first: Sequence[bool]) -> list[int]:
    """Where each column lies, when those from the first frame come before the others."""
    firsts, seconds = iter(range(len(from_first))), iter(range(sum(from_first), len(from_first)))
    return [next(firsts if first else seconds) for first in from_first]


def _either(frame: RecordBatch, a: FlatColumn | None, b: FlatColumn) -> FlatColumn:
    return compute.logic(frame.runtime, ScalarOp.OR, a, b) if a else b


def _in_steps(
    rows: FlatColumn | None,
    matches: FlatColumn,
    step: int,
    take: Callable[[FlatColumn | range | None, FlatColumn], RecordBatch],
) -> Iterator[RecordBatch]:
    """Rows may be far larger than their mean, so a step that is too large is halved."""
    start = 0
    while count := min(step, matches.rows - start):
        some = rows.slice(start, count) if rows else range(start, start + count)
        try:
            frame = take(rows if count == matches.rows else some, matches.slice(start, count))
        except TakeTooLarge:
            step = count // 2
            continue
        start, step = start + count, max(step, count + count // 4 + 1)
        yield frame


def join_frames(
    ctx: Context,
    run: TaskContext,
    terms: BoundJoin,
    sides: list[list[RecordBatch]],
    depth: int = 0,
    tries: int = 0,
) -> Iterator[RecordBatch]:
    """Takes the frames out of their lists. The smaller side is indexed, if need be in parts."""
    if not all(sides) and not any(sides[s] and terms.keeps_unmatched(s) for s in (LEFT, RIGHT)):
        return
    if not (depth or terms.nulls_equal or any(run.fits(*size_of(frames)) for frames in sides)):
        for side in (LEFT, RIGHT):
            yield from _set_nulls_aside(run, terms, side, sides[side])
    parts = [run.budgets_filled(*size_of(frames)) for frames in sides]
    side = LEFT if parts[LEFT] < parts[RIGHT] else RIGHT
    if run.fits(*size_of(sides[side])):
        matcher = HashJoin(run, terms, side, sides[side])
        for frame in drain(sides[1 - side]):
            yield from matcher.probe(frame)
        yield from matcher.unpaired_build_rows()
    elif tries < _TRIES:
        count = max(partitions_for(parts[side], run.operator_budget), 8)
        lefts = split_locally(ctx, run, sides[LEFT], count, by_keys(terms.keys[LEFT]), depth + 1)
        rights = split_locally(ctx, run, sides[RIGHT], count, by_keys(terms.keys[RIGHT]), depth + 1)
        for pair in zip(lefts, rights, strict=True):
            stuck = min(run.budgets_filled(*size_of(frames)) for frames in pair) > 0.8 * parts[side]
            yield from join_frames(ctx, run, terms, list(pair), depth + 1, tries + stuck)
    elif terms.makes_pairs or tries > _TRIES:
        yield from _block_by_block(run, terms, side, sides)
    else:
        once = Deduplicator(terms.keys[RIGHT], False)
        partials = map(once.start, drain(sides[RIGHT]))
        sides[RIGHT] = list(PartialAggregates(ctx, run, once).combined(partials))
        yield from join_frames(ctx, run, terms, sides, depth, tries + 1)


def _set_nulls_aside(
    run: TaskContext, terms: BoundJoin, side: int, frames: list[RecordBatch]
) -> Iterator[RecordBatch]:
    """They match nothing, but would all go to one part. The other rows stay in the list."""
    nothing = HashJoin(run, terms, 1 - side, [])
    for place, frame in enumerate(frames):
        keys = frame.select(terms.keys[side])
        if not keys.may_have_nulls():
            continue
        masks = [
            mask for key in keys.columns(range(len(terms.keys[side]))) if (mask := key.validity())
        ]
        if masks:
            valid = functools.reduce(
                functools.partial(compute.logic, run.runtime, ScalarOp.AND), masks
            )
            frames[place], nulls = frame.filter(valid), frame.filter(valid, False)
            yield from nothing.probe(nulls)
    frames[:] = [frame for frame in frames if frame.rows]


def _block_by_block(
    run: TaskContext, terms: BoundJoin, side: int, sides: list[list[RecordBatch]]
) -> Iterator[RecordBatch]:
    """For a key that is too frequent on both sides, where the result is the larger cost."""
    probes, blocks = sides[1 - side], drain(sides[side])
    matched: list[FlatColumn | None] = [None] * len(probes)
    for block in blocks:
        matcher = HashJoin(run, terms, side, [block])
        for place, frame in enumerate(probes):
            yield from matcher.pairs(frame, found := matcher.find(frame))
            if terms.must_know_matches(1 - side):
                flags = compute.compare(
                    run.runtime, CompareFlags.GREATER, found, ScalarOperand(INT32, -1)
                )
                assert flags is not None
                matched[place] = _either(frame, matched[place], flags)
        yield from matcher.unpaired_build_rows()
    for frame, seen in zip(probes, matched, strict=True):
        yield from matcher.unpaired_rows(1 - side, frame, seen) if seen else ()
