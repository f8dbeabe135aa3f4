"""Batches whose pipeline has yet to run.

On a GPU a filter, a projection or a join's probe does not compute its result. It adds a step to the
batch, and passes that on. The operator that needs the rows then runs all the steps as one kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from spanmem.errors import OutOfMemory
from spanmem.query.codegen.pipeline import KeyFilterStep, NeedsInterpreting, ProbeStep, Step
from spanmem.query.codegen.select_rows import select_rows
from spanmem.query.physical.metrics import OperatorMetrics
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.record_batch import RecordBatch

_MAX_STEPS = 24


@dataclass(frozen=True, eq=False)
class PendingBatch:
    """The rows that will come out of some steps."""

    source: RecordBatch
    steps: tuple[Step, ...]
    producer: OperatorMetrics | None = None
    """The metrics of the operator whose result the rows are."""

    @property
    def rows(self) -> int:
        """The rows that go in."""
        return self.source.rows


AnyBatch = RecordBatch | PendingBatch
Stage = Callable[[AnyBatch], Iterator[AnyBatch]]


def then(batch: AnyBatch, step: Step) -> Iterator[PendingBatch]:
    """Add a step. A pipeline that cannot take it is run first."""
    if isinstance(batch, RecordBatch) or not _can_take(batch.steps, step):
        yield from (PendingBatch(rows, (step,)) for rows in materialize(batch))
        return
    if batch.producer:
        batch.producer.is_fused = True
    steps = batch.steps
    if isinstance(step, ProbeStep) and not any(isinstance(each, ProbeStep) for each in steps):
        # The first probe drops the rows as early as its runtime filter would.
        steps = tuple(each for each in steps if not _is_filter_of(each, step))
    yield PendingBatch(batch.source, (*steps, step))


def _can_take(steps: Sequence[Step], step: Step) -> bool:
    """Allow one step that repeats rows, since one thread makes all that come of a row."""
    repeating = [each for each in (*steps, step) if isinstance(each, ProbeStep) and each.may_repeat]
    return len(steps) < _MAX_STEPS and len(repeating) <= 1


def _is_filter_of(step: Step, probe: ProbeStep) -> bool:
    return isinstance(step, KeyFilterStep) and step.index.ranges is probe.index.ranges


def materialize(batch: AnyBatch) -> Iterator[RecordBatch]:
    """Yield a batch's rows in order, in batches that are not empty and fit the budget."""
    if isinstance(batch, RecordBatch):
        if batch.rows:
            yield batch
        return
    for rows in SplitAndRetry()(partial(_run, batch.steps), batch.source):
        if batch.producer:
            batch.producer.rows += rows.rows
        yield rows


def _run(steps: Sequence[Step], source: RecordBatch) -> Iterator[RecordBatch]:
    if source.rows == 1:  # It is not worth a compilation, and could not be split further.
        return _interpret(steps, source)
    try:
        result = select_rows(source, steps)
    except NeedsInterpreting:
        return _interpret(steps, source)
    return iter([result] if result else [])


def _interpret(steps: Sequence[Step], batch: RecordBatch) -> Iterator[RecordBatch]:
    if not steps:
        yield batch
        return
    for result in SplitAndRetry()(steps[0].interpret, batch):
        if result.rows:
            yield from _interpret(steps[1:], result)


class SplitAndRetry:
    """Gives a pure function fewer rows at a time if it runs out of memory, then slowly more."""

    def __init__(self) -> None:
        self._max_rows = 1 << 31

    def __call__(
        self, function: Callable[[RecordBatch], Iterator[RecordBatch]], batch: RecordBatch
    ) -> Iterator[RecordBatch]:
        start = 0
        while rows := min(self._max_rows, batch.rows - start):
            try:
                made = function(batch.slice(start, rows))
                first = list(islice(made, 1))
            except (OutOfMemory, TakeTooLarge):
                if rows == 1:
                    raise
                self._max_rows = rows // 2
                continue
            start, self._max_rows = start + rows, max(self._max_rows, rows + rows // 8 + 1)
            while first:
                yield first.pop()
            yield from made
