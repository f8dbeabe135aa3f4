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
    sides: Sequence[Sequence[RecordBatch]], values: pa.DataType
) -> list[list[RecordBatch]]:
    """Turn ordered columns into each row's int32 position among the categories of them all.

    Categories are matched as the type ``values``.
    """
    dictionaries = [ordered.dictionaries_of(frames, 0) for frames in sides]
    order = common_order([part.cast(values) for own in dictionaries for part in own.values()])
    lookups, results = iter(order.positions), list[list[RecordBatch]]()
    for frames, own in zip(sides, dictionaries, strict=True):
        by_dictionary = {dictionary: next(lookups) for dictionary in own}
        results.append([])
        for frame in frames:
            codes = ordered.positions(frame, by_dictionary[frame.batch.dictionaries[0]], INT32)
            results[-1].append(RecordBatch.from_columns(frame.runtime, frame.rows, [codes]))
    return results


def position_of(value: pa.Scalar, column: RecordBatch, name: str) -> int | None:
    """Find a value among the categories of a unified column.

    Gives None if the column has no categories, and so only nulls. Raises if it has only others.
    """
    runtime = column.runtime
    entries = RecordBatch(runtime, column.layout.dictionaries[0], column.batch.dictionaries[0])
    if not entries.rows:
        return None
    equal = compute.compare(runtime, CompareFlags.EQUAL, entries.column(0), ScalarOperand.of(value))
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
    if isinstance(yes, RecordBatch) and isinstance(no, RecordBatch):
        try:
            sides = ordered.unified([yes, no])
        except NoCommonOrder:
            # The values are right in any case, but the result may not contradict either order.
            (first,), (second,) = (ordered.dictionaries_of([f], 0).values() for f in (yes, no))
            if not can_append(first, second):
                raise
            return ordered.without_order(_as_frame(condition, columns.choose(condition, yes, no)))
    else:
        (column,) = ordered.unified([yes if isinstance(yes, RecordBatch) else no], keys=[0])
        constant = _repeated(no if isinstance(yes, RecordBatch) else yes, column, name)
        sides = ordered.unified(
            [column, constant] if isinstance(yes, RecordBatch) else [constant, column]
        )
    return _as_frame(condition, columns.choose(condition, *sides))


def _as_frame(condition: RecordBatch, chosen: RecordBatch | FlatColumn) -> RecordBatch:
    return RecordBatch.from_columns(condition.runtime, condition.rows, [chosen])


def _repeated(value: pa.Scalar, beside: RecordBatch, name: str) -> RecordBatch:
    """Make a column of one value, with the type and the categories of another."""
    runtime, type, (dictionary,) = beside.runtime, beside.layout.types[0], beside.batch.dictionaries
    if not value.is_valid:
        nulls = compute.nulls(runtime, type.index_type, beside.rows)
        return ordered.from_codes(runtime, type, nulls, dictionary)
    position = position_of(value, beside, name)
    if position is None:  # as in the rows that an outer join fills with nulls
        category = pa.repeat(value, 1).cast(types.plain(type))
        position, dictionary = 0, ordered.new_dictionary(runtime, category.cast(type.value_type))
    codes = compute.sequence(runtime, beside.rows, position, 0, type.index_type)
    return ordered.from_codes(runtime, type, codes, dictionary)
