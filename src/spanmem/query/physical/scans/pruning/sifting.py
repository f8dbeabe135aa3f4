"""Finds the row groups in which some row passes, by decoding only the columns that are tested.

That repays only a filter so selective that it empties most row groups. So a few are tried first,
and more in growing rounds for as long as most turn out empty.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa

from spanmem.io.parquet.reader.planning import RowGroup
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.query.codegen.expressions import has_cuda_form
from spanmem.query.expr.nodes import Call, Expr
from spanmem.query.expr.traversal import columns_of, conjunction, conjuncts
from spanmem.query.functions.evaluation import can_fail
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.query.physical.rowwise.compute import selection
from spanmem.query.physical.task_context import TaskContext
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import key_index
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.record_batch import RecordBatch

MIN_SAVED_BYTES = {"cpu": 256 << 20, "cuda": 4 << 30}
"""The least that the other columns must hold, for a first round in vain to cost little."""
_MIN_GROUPS = 16
_FIRST_GROUPS = 4
_GROWTH = 4
_MAX_FETCHED_ROWS = 1 << 20
_BROAD_FUNCTIONS = {"less", "less_equal", "greater", "greater_equal", "not_equal", "is_not_null"}
"""Conditions that seldom empty a row group which its statistics have not ruled out."""


@dataclass(frozen=True)
class _RowTest:
    """``passing`` gives the numbers of a batch's rows that pass, or None if all do."""

    columns: list[str]
    passing: Callable[[pa.Schema, RecordBatch], FlatColumn | None]


def sift(
    task: TaskContext,
    source: ParquetSource,
    groups: list[RowGroup],
    predicate: Expr | None,
    key_filters: Sequence[KeyFilter],
) -> Iterator[list[RowGroup]]:
    """Yield, in order and in some lists, the row groups that were not found to be empty."""
    tests = _selective_tests(task, predicate, key_filters)
    tested = list(dict.fromkeys(name for test in tests for name in test.columns))
    if not _may_repay(task, source, groups, tested):
        yield groups
        return
    narrow = source.select(tested)
    count = min(_FIRST_GROUPS, 2 * len(groups) // _MIN_GROUPS)
    while groups:
        tried, groups = groups[:count], groups[count:]
        kept = _with_passing_rows(task, narrow, tried, tests)
        if 2 * len(kept) > len(tried):
            yield kept + groups
            return
        yield kept
        count *= _GROWTH


def _selective_tests(
    task: TaskContext, predicate: Expr | None, key_filters: Sequence[KeyFilter]
) -> list[_RowTest]:
    tests = [
        _RowTest([each.column], partial(_rows_with_keys, each.column, each.index))
        for each in key_filters
        if each.index
    ]
    conditions = [
        condition
        for condition in (conjuncts(predicate) if predicate else [])
        if isinstance(condition, Call)
        and condition.function.removeprefix("column.") not in _BROAD_FUNCTIONS
        and not can_fail(condition)
        and (has_cuda_form(condition) or not task.runtime.gpu)
    ]
    if conditions:
        passing = partial(selection, task, conjunction(conditions))
        tests.append(_RowTest(columns_of(conditions), passing))
    return tests


def _rows_with_keys(
    column: str, index: key_index.KeyIndex, schema: pa.Schema, batch: RecordBatch
) -> FlatColumn | None:
    keys = batch.column(schema.get_field_index(column))
    return selection_vector(batch.runtime, key_index.find(batch.runtime, index, keys))


def _may_repay(
    task: TaskContext, source: ParquetSource, groups: list[RowGroup], tested: list[str]
) -> bool:
    # With a filter of its own, a source gives fewer rows than its row groups have.
    if not tested or len(groups) < _MIN_GROUPS or source.plan.predicate:
        return False
    tested_bytes = source.bytes_in(groups, tested)
    other_bytes = source.bytes_in(groups, source.schema.names) - tested_bytes
    return other_bytes >= max(tested_bytes, MIN_SAVED_BYTES[task.ranks.device])


def _with_passing_rows(
    task: TaskContext, source: ParquetSource, groups: list[RowGroup], tests: Sequence[_RowTest]
) -> list[RowGroup]:
    """Return the row groups in which each test passes some row."""
    ends = np.cumsum([group.rows for group in groups])
    passes = np.zeros((len(tests), len(groups)), np.bool_)
    max_fetched_rows = min(_MAX_FETCHED_ROWS, task.read_allowance // 64)
    start = 0
    with closing(source.read_groups(task.ranks, groups, task.read_allowance)) as tables:
        batches = (batch for _, table in tables for batch in table.record_batches())
        for piece in (piece for batch in batches for piece in batch.slices()):
            first, last = ends.searchsorted([start, start + piece.rows - 1], "right")
            for own_passes, test in zip(passes, tests, strict=True):
                rows = test.passing(source.schema, piece)
                if rows is None or rows.rows > max_fetched_rows:
                    own_passes[first : last + 1] = True
                elif rows.rows:
                    numbers = rows.to_numpy(task.runtime, np.int32).astype(np.int64)
                    own_passes[ends.searchsorted(start + numbers, "right")] = True
            start += piece.rows
    return list(compress(groups, np.atleast_1d(passes.all(axis=0))))
