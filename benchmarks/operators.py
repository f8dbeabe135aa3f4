"""The local join, group-by and sort as direct calls, beside libcudf."""

from collections.abc import Callable
from functools import partial
from typing import Any

import spanmem as sm
from benchmarks import operator_work
from benchmarks.libcudf_child import beside_libcudf
from benchmarks.measure import Result, device_seconds, median_of
from benchmarks.operator_work import ROWS
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FLOAT64, INT64, FlatColumn
from spanmem.table.kernels import hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.sort import sort_order
from spanmem.table.ops.join import JoinHashTable
from spanmem.table.record_batch import take_column


def _column(runtime: Runtime, array: Any) -> FlatColumn:
    return FlatColumn.from_array(runtime, array, FLOAT64 if array.dtype.kind == "f" else INT64)


def _array(runtime: Runtime, column: FlatColumn, dtype: str) -> Any:
    buffer, offset = column.data
    return buffer_access.borrow_view(runtime, buffer)[offset:].view(dtype)[: column.rows]


def _seconds(run: Callable[[], object]) -> float:
    return median_of(11, partial(device_seconds, run))


def join(stored_rows: int) -> Result:
    keys = operator_work.join_keys(stored_rows)
    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        runtime = ctx.runtime
        stored, probe = (_column(runtime, side) for side in keys)

        def run() -> Any:
            hash_table = JoinHashTable(runtime, [stored], False)
            return next(hash_table.pairs(hash_table.find([probe]), ROWS))

        ours_s = _seconds(run)
        pairs = run()
        answer = operator_work.join_answer(*(_array(runtime, rows, "i4") for rows in pairs))
    return beside_libcudf(ours_s, answer, "join", stored_rows=stored_rows)


def group_by(groups: int) -> Result:
    keys, values = operator_work.keys_and_values(groups)
    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        runtime = ctx.runtime
        key, value = _column(runtime, keys), _column(runtime, values)

        def run() -> tuple[FlatColumn, FlatColumn]:
            table = hashtable.group(runtime, [key])
            sums = reduce(runtime, ROWS, table.group_ids, table.count, ReductionKind.SUM, value)
            return take_column(runtime, key, table.first_rows), sums

        ours_s = _seconds(run)
        distinct, sums = run()
        answer = operator_work.group_by_answer(
            _array(runtime, distinct, "i8"), _array(runtime, sums, "f8")
        )
    return beside_libcudf(ours_s, answer, "group_by", groups=groups)


def sort() -> Result:
    keys = operator_work.sort_keys()
    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        run = partial(sort_order, ctx.runtime, [_column(ctx.runtime, keys)], [1])
        ours_s = _seconds(run)
        order = run()
        answer = operator_work.sort_answer(_array(ctx.runtime, order, "i4"))
    return beside_libcudf(ours_s, answer, "sort")


CASES = {
    "join-small": partial(join, 1_000_000),
    "join-large": partial(join, ROWS),
    "groupby-100": partial(group_by, 100),
    "groupby-1m": partial(group_by, 1_000_000),
    "groupby-25m": partial(group_by, 25_000_000),
    "sort": sort,
}
