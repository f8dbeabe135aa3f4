"""The operator that applies joins' runtime filters, right above a scan."""

from collections.abc import Iterator, Sequence
from functools import partial

from spanmem.query.codegen.pipeline import KeyFilterStep, Step
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import RowwiseNode
from spanmem.query.physical.scans.files import FileScan
from spanmem.query.physical.scans.kept import KeptScan
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.kernels import key_index
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.record_batch import RecordBatch

_MAX_KEPT_SHARE = 0.5
"""A filter that keeps more of a batch costs more to apply by itself than it saves."""


class KeyFilterPoint(RowwiseNode):
    """Drops the rows that some join above is known, by then, not to match."""

    has_varying_steps = True

    def __init__(self, scan: PlanNode, columns: Sequence[str]) -> None:
        super().__init__(scan.schema, scan, {name: name for name in scan.schema.names})
        self._columns = columns
        can_skip = isinstance(scan, FileScan | KeptScan) and scan.runs_for_each_reader
        self.target = scan if can_skip else self
        """The node under which `TaskContext.key_filters` lists the filters."""

    def describe(self) -> str:
        return f"runtime filters on {', '.join(self._columns)}"

    def steps(self, task: TaskContext) -> list[Step]:
        steps: list[Step] = []
        for each in task.key_filters[self.target]:
            if each.index:
                key = self.schema.get_field_index(each.column)
                steps.append(KeyFilterStep(partial(_matching, each.index, key), each.index, key))
        return steps

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        yield batch


def _matching(index: key_index.KeyIndex, key: int, batch: RecordBatch) -> Iterator[RecordBatch]:
    rows = selection_vector(batch.runtime, key_index.find(batch.runtime, index, batch.column(key)))
    yield batch.take(rows) if rows and rows.rows <= _MAX_KEPT_SHARE * batch.rows else batch
