"""Ordered dictionaries as the operands of a `Column`'s comparisons and of `where`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from spanmem.table import types
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import columns, ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute.operands import CompareFlags, ScalarOperand
from spanmem.table.ops.category_order import NoCommonOrder, can_append, common_order
from spanmem.table.record_batch import RecordBatch


def in_one_order(
    sides: Sequence[Sequence[RecordBatch]], value_type: pa.DataType
) -> list[list[FlatColumn]]:
    """Turn ordered columns into each row's int32 position among the categories of them all.

    Categories are matched as ``value_type``.
    """
    dictionaries_by_side = [ordered.dictionaries_of(batches, 0) for batches in sides]
    categories = [part.cast(value_type) for own in dictionaries_by_side for part in own.values()]
    all_lookups = iter(common_order(categories).positions)
    results = []
    for batches, dictionaries in zip(sides, dictionaries_by_side, strict=True):
        lookups = {dictionary: next(all_lookups) for dictionary in dictionaries}
        results.append(
            [ordered.positions(batch, lookups[batch.dictionaries[0]], INT32) for batch in batches]
        )
    return results


def position_of(value: pa.Scalar, column: RecordBatch, name: str) -> int | None:
    """Find a value among the categories of a unified column.

    Gives None if the column has no categories, and so only nulls. Raises if it has only others.
    """
    runtime = column.runtime
    (categories,) = column.dictionaries
    if not categories.rows:
        return None
    wanted = ScalarOperand.of(value)
    equal = compute.compare(runtime, CompareFlags.EQUAL, categories.column(0), wanted)
    found = np.flatnonzero(equal.to_numpy(runtime, np.bool_)).tolist() if equal else []
    if not found:
        raise ValueError(
            f"{value.as_py()!r} is not among the categories of column {name!r}, so it has no place "
            "in their order; add it to them, or cast the column to its values' type"
        )
    return int(found[0])


def choose(
    condition: RecordBatch, yes: RecordBatch | pa.Scalar, no: RecordBatch | pa.Scalar, name: str
) -> RecordBatch:
    """Compute `where` for two ordered columns of one type, or for one and a value."""
    if not isinstance(no, RecordBatch):
        (yes,) = ordered.unified([yes], keys=[0])
        return _choose(condition, *ordered.unified([yes, _repeated(no, yes, name)]))
    if not isinstance(yes, RecordBatch):
        (no,) = ordered.unified([no], keys=[0])
        return _choose(condition, *ordered.unified([_repeated(yes, no, name), no]))
    try:
        sides = ordered.unified([yes, no])
    except NoCommonOrder:
        # The values are right in any case, but the result may not contradict either order.
        (first,) = ordered.dictionaries_of([yes], 0).values()
        (second,) = ordered.dictionaries_of([no], 0).values()
        if not can_append(first, second):
            raise
        return ordered.without_order(_choose(condition, yes, no))
    return _choose(condition, *sides)


def _choose(condition: RecordBatch, yes: RecordBatch, no: RecordBatch) -> RecordBatch:
    return RecordBatch.from_column(condition.runtime, columns.choose(condition, yes, no))


def _repeated(value: pa.Scalar, beside: RecordBatch, name: str) -> RecordBatch:
    """Make a column of one value, with the type and the categories of another."""
    runtime = beside.runtime
    (type,) = beside.layout.types
    (dictionary,) = beside.dictionaries
    if not value.is_valid:
        nulls = compute.nulls(runtime, type.index_type, beside.rows)
        return ordered.from_codes(runtime, type, nulls, dictionary)
    position = position_of(value, beside, name)
    if position is None:  # as in the rows that an outer join fills with nulls
        category = pa.repeat(value, 1).cast(types.plain(type))
        dictionary = ordered.new_dictionary(runtime, category.cast(type.value_type))
        position = 0
    codes = compute.sequence(runtime, beside.rows, position, 0, type.index_type)
    return ordered.from_codes(runtime, type, codes, dictionary)
