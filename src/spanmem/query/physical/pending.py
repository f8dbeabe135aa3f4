"""Batches whose pipeline has yet to run.

On a GPU a filter, a projection or a join's probe does not compute its result. It adds a step to the
batch, and passes that on. The operator that needs the rows then runs all the steps as one kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
    """Add a step. A pipeline that is long already is run first."""
    if isinstance(batch, RecordBatch) or len(batch.steps) >= _MAX_STEPS:
        yield from (PendingBatch(rows, (step,)) for rows in materialize(batch))
        return
    if batch.producer:
        batch.producer.is_fused = True
    steps = batch.steps
    if isinstance(step, ProbeStep) and not any(isinstance(each, ProbeStep) for each in steps):
        # The first probe drops the rows as early as its runtime filter would.
        steps = tuple(
            s for s in steps if not (isinstance(s, KeyFilterStep) and s.index is step.index)
        )
    yield PendingBatch(batch.source, (*steps, step))


def materialize(batch: AnyBatch) -> Iterator[RecordBatch]:
    """Yield a batch's rows in order, in batches that are not empty and fit the budget."""
    if isinstance(batch, RecordBatch):
        if batch.rows:
            yield batch
        return
    steps = batch.steps

    def run(source: RecordBatch) -> Iterator[RecordBatch]:
        if source.rows == 1 and not any(isinstance(step, ProbeStep) for step in steps):
            return _interpret(source, steps)  # A scalar is not worth a compilation.
        try:
            result = select_rows(source, steps)
        except NeedsInterpreting:
            return _interpret(source, steps)
        return iter([result] if result else [])

    for rows in SplitAndRetry()(run, batch.source):
        if batch.producer:
            batch.producer.rows += rows.rows
        yield rows


def _interpret(batch: RecordBatch, steps: Sequence[Step]) -> Iterator[RecordBatch]:
    if not steps:
        yield batch
        return
    for result in steps[0].interpret(batch):
        if result.rows:
            yield from _interpret(result, steps[1:])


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
