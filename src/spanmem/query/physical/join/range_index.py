"""Finds the candidates of a join that has inequalities and no keys, without trying all pairs.

The build rows are sorted so that those which meet the first inequality are the last ones. A second
inequality then gives the last row that can meet it, which for bands and intervals is near.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr
from spanmem.query.expr.traversal import columns_of, conjuncts
from spanmem.query.functions.aggregates import calculate
from spanmem.query.functions.evaluation import can_fail
from spanmem.query.physical.join.binding import BoundResidual
from spanmem.query.physical.rowwise.compute import compute_column
from spanmem.query.physical.task_context import TaskContext
from spanmem.table import types
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOp, ScalarOperand
from spanmem.table.kernels.sort import locate, sort_order
from spanmem.table.kernels.take.lists import selection_vector, taken_elements, taken_offsets
from spanmem.table.ops.join import RowPairs
from spanmem.table.record_batch import RecordBatch, take_column

_SIGNS = {"greater": 1, "greater_equal": 1, "less": -1, "less_equal": -1}


@dataclass(frozen=True)
class Inequality:
    """A condition that no build value meets if it sorts before the probe value, by ``sign``."""

    build: Expr
    probe: Expr
    sign: int


def find_inequalities(residual: BoundResidual, build_side: int) -> list[Inequality]:
    """Return up to two conditions that compare a value of one side with one of the other."""

    def sides_of(expr: Expr) -> set[int]:
        columns = (residual.columns[residual.schema.get_field_index(n)] for n in columns_of([expr]))
        return {int(left is None) for left, _ in columns}

    found = []
    for condition in conjuncts(residual.predicate):
        if not isinstance(condition, Call) or condition.function not in _SIGNS:
            continue
        a, b = condition.arguments
        is_sortable = a.type == b.type == types.plain(a.type) and types.is_ordered(a.type)
        if not is_sortable or can_fail(condition):
            continue
        if (sides_of(a), sides_of(b)) == ({build_side}, {1 - build_side}):
            found.append(Inequality(a, b, _SIGNS[condition.function]))
        elif (sides_of(b), sides_of(a)) == ({build_side}, {1 - build_side}):
            found.append(Inequality(b, a, -_SIGNS[condition.function]))
    return found[:2]


class RangeIndex:
    """The build side, sorted. Every candidate must still be tested against the whole predicate."""

    def __init__(
        self,
        task: TaskContext,
        residual: BoundResidual,
        inequalities: Sequence[Inequality],
        side: int,
        build: RecordBatch,
    ) -> None:
        self._task, self._runtime, self._residual = task, task.runtime, residual
        self._inequalities, self._side = inequalities, side
        self._orders, self._bounds = list[FlatColumn](), list[FlatColumn]()
        for each in inequalities:
            values = self._compute(each.build, side, build)
            order = sort_order(self._runtime, [values], [each.sign])
            if valid := values.validity():  # Nulls come last, and match nothing.
                order = order.slice(0, (selection_vector(self._runtime, valid) or order).rows)
            self._orders.append(order)
            self._bounds.append(take_column(self._runtime, values, order))
        self._ends = self._find_ends(build.rows) if len(inequalities) > 1 else None

    def _compute(self, expr: Expr, side: int, batch: RecordBatch) -> FlatColumn:
        schema, columns = self._residual.schema, self._residual.columns
        used = [schema.get_field_index(name) for name in columns_of([expr])]
        rows = batch.select([columns[index][side] or 0 for index in used])
        return compute_column(self._task, expr, pa.schema(map(schema.field, used)), rows)

    def _find_ends(self, rows: int) -> FlatColumn:
        """For each place in the second order, find where the later rows end in the first."""
        first, second = (order.to_numpy(self._runtime, np.int32) for order in self._orders)
        end_of_row = np.zeros(rows, np.int32)
        end_of_row[first] = np.arange(1, len(first) + 1, dtype=np.int32)
        ends = np.zeros(len(second) + 1, np.int32)
        ends[:-1] = np.maximum.accumulate(end_of_row[second][::-1])[::-1]
        return FlatColumn.from_array(self._runtime, ends, INT32)

    def candidates(self, batch: RecordBatch, max_pairs: int) -> Iterator[RowPairs]:
        """Yield pairs in the probe side's order, at most ``max_pairs`` at a time."""
        runtime, order = self._runtime, self._orders[0]
        starts, *others = (
            locate(
                runtime, [self._compute(each.probe, 1 - self._side, batch)], [bounds], [each.sign]
            )
            for each, bounds in zip(self._inequalities, self._bounds, strict=True)
        )
        none = ScalarOperand(INT32, 0)
        ends = take_column(runtime, self._ends, others[0]) if self._ends else None
        lengths = calculate(
            runtime, ScalarOp.SUBTRACT, ends or ScalarOperand(INT32, order.rows), starts
        )
        has_any = compute.compare(runtime, CompareFlags.GREATER, lengths, none)
        assert has_any is not None
        taken, total = taken_offsets(runtime, compute.choose(runtime, has_any, lengths, none), None)
        places = compute.sequence(runtime, order.rows + 2, 0, 1)
        for first in range(0, total, max_pairs):
            count = min(max_pairs, total - first)
            rows, positions = taken_elements(runtime, starts, places, taken, first, count)
            yield rows, take_column(runtime, order, positions)
