"""The groups of one batch, and the reductions of its columns by them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spanmem.query.functions.aggregates import calculate
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import ordered
from spanmem.table.kernels import compute, hashtable, key_index
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.record_batch import RecordBatch, take_column

EXTREMES = {"min": ReductionKind.LEAST_ROW, "max": ReductionKind.GREATEST_ROW}


def group_rows(batch: RecordBatch, keys: Sequence[int]) -> hashtable.KeyGroups:
    """Group a batch's rows by some columns, by direct addressing if those are dense."""
    columns = batch.key_columns(keys)
    return key_index.group(batch.runtime, columns) or hashtable.group(batch.runtime, columns)


class BatchGroups:
    """The ``rows`` rows of a batch, divided into ``count`` groups.

    ``numbers`` holds each row's group. It is None when all rows are in one group.
    """

    def __init__(
        self,
        runtime: Runtime,
        rows: int,
        numbers: FlatColumn | None,
        count: int,
        keys: list[RecordBatch],
    ) -> None:
        self._runtime, self._rows = runtime, rows
        self._numbers, self._count, self._keys = numbers, count, keys
        self._counts_by_mask = dict[object, FlatColumn]()
        self._repeated = dict[int, BatchGroups]()

    @classmethod
    def by(cls, batch: RecordBatch, keys: Sequence[int]) -> "BatchGroups":
        """Group a batch's rows by these columns."""
        if not keys:
            return cls(batch.runtime, batch.rows, None, 1, [])
        table = group_rows(batch, keys)
        firsts = batch.select(keys).take(table.first_rows)
        return cls(batch.runtime, batch.rows, table.group_ids, table.count, [firsts])

    def repeated(self, columns: int) -> "BatchGroups":
        """Return the groups of so many stacked columns, of which each has groups of its own."""
        if columns == 1:
            return self
        if columns not in self._repeated:
            runtime, numbers = self._runtime, self._numbers
            own = numbers.to_numpy(runtime, np.int32) if numbers else np.zeros(self._rows, np.int32)
            firsts = np.arange(columns, dtype=np.int32) * np.int32(self._count)
            stacked = FlatColumn.from_array(runtime, np.add.outer(firsts, own).ravel(), INT32)
            groups = BatchGroups(runtime, stacked.rows, stacked, columns * self._count, [])
            self._repeated[columns] = groups
        return self._repeated[columns]

    def count(self, values: FlatColumn | None) -> FlatColumn:
        """Count each group's values, or its rows. Columns with the same nulls share a result."""
        mask = values and values.mask
        if mask not in self._counts_by_mask:
            self._counts_by_mask[mask] = self.reduce(ReductionKind.COUNT, values)
        return self._counts_by_mask[mask]

    def reduce(
        self, reduction: ReductionKind, values: FlatColumn | None, again: bool = False
    ) -> FlatColumn:
        groups = self._rows, self._numbers, self._count
        return reduce(self._runtime, *groups, reduction, values, again=again)

    def fold(self, state: str, values: FlatColumn, again: bool) -> FlatColumn:
        """Reduce values to one state a group. With ``again``, they are states already."""
        if state not in EXTREMES:
            return self.reduce(
                ReductionKind.COUNT if state == "count" else ReductionKind.SUM, values, again
            )
        missing = -1 if values.mask or not self._rows else None
        best = take_column(self._runtime, values, self.reduce(EXTREMES[state], values), missing)
        return best.with_type(types.unsized(best.type))

    def extreme_category(self, state: str, column: RecordBatch) -> RecordBatch:
        """Find each group's "min" or "max" of an ordered dictionary."""
        (column,) = ordered.unified([column], keys=[0])
        codes = self.fold(state, ordered.sort_key(column, 0), again=False)
        (type,) = column.layout.types
        (dictionary,) = column.dictionaries
        return ordered.from_codes(self._runtime, type, codes, dictionary)

    def squares(self, values: FlatColumn, sums: FlatColumn, counts: FlatColumn) -> FlatColumn:
        """Return each value's squared distance from its group's mean."""
        runtime = self._runtime
        numbers = self._numbers or compute.nulls(runtime, pa.int8(), self._rows).with_mask(None)
        means = calculate(runtime, ScalarOp.DIVIDE, sums, counts).with_mask(None)
        apart = calculate(runtime, ScalarOp.SUBTRACT, values, take_column(runtime, means, numbers))
        return calculate(runtime, ScalarOp.MULTIPLY, apart, apart)

    def beside_keys(self, states: Sequence[RecordBatch | FlatColumn]) -> RecordBatch:
        """Return a batch with one row a group: its keys, and then its states."""
        return RecordBatch.from_columns(self._runtime, self._count, [*self._keys, *states])
