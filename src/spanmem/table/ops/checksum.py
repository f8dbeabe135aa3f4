"""A checksum of a table's values, computed on the rank's device, for ranks to compare tables by."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, INT64, FlatColumn, span_of
from spanmem.table.kernels import compute, hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, LayoutNode
from spanmem.table.record_batch import RecordBatch, max_batch_rows, take_column


def checksum(frames: Iterable[RecordBatch], *, any_order: bool = False) -> int:
    """Sum the hashes of all rows. How the rows are cut into batches makes no difference.

    With ``any_order``, nor does the order of the rows, unless a column is nested.
    """
    total = first_row = 0
    items_seen = Counter[int]()
    for frame in frames:
        runtime, nodes = frame.runtime, frame.layout.columns
        flat = [place for place, node in enumerate(nodes) if types.is_flat(node.type)]
        if flat:
            total += _sum_of_hashes(runtime, frame.columns(flat), None if any_order else first_row)
        first_row += frame.rows
        nested = [node for node in nodes if not types.is_flat(node.type)]
        parts = (vector for node in nested for vector in _flattened(frame, node))
        for number, vector in enumerate(parts):
            weight = 2 * number + 3
            total += weight * _sum_of_hashes(runtime, [vector], items_seen[number])
            items_seen[number] += vector.rows
    return total % (1 << 64)


def _sum_of_hashes(runtime: Runtime, columns: list[FlatColumn], first_row: int | None) -> int:
    """Each row's number is hashed with it, unless ``first_row`` is None."""
    total, rows, step = 0, columns[0].rows, max_batch_rows(runtime)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        keys = [replace(column.slice(start, count), text=column.text) for column in columns]
        if first_row is not None:
            keys.append(compute.sequence(runtime, count, first_row + start, 1, INT64))
        summed = reduce(runtime, count, None, 1, ReductionKind.SUM, hashtable.hashes(runtime, keys))
        total += int(summed.to_numpy(runtime, np.uint64)[0])  # the lower word
    return total


def _flattened(frame: RecordBatch, node: LayoutNode) -> Iterator[FlatColumn]:
    """Give the flat vectors that hold a nested column: its nulls, list lengths and leaves."""
    runtime, batch = frame.runtime, frame.batch
    rows = int(batch.counts[node.level])
    if node.arrow_layout in (ArrowLayout.BOOLEAN, ArrowLayout.FIXED, *BYTE_LAYOUTS):
        yield frame.node_column(node)
        return
    if node.mask >= 0:
        mask = span_of(batch, node.mask) if batch.widths[node.mask] else None
        yield compute.is_null(runtime, compute.nulls(runtime, BOOL, rows).with_mask(mask))
    if node.arrow_layout is ArrowLayout.DICTIONARY:
        form = frame.layout.dictionaries[node.dictionary]
        values = RecordBatch(runtime, form, batch.dictionaries[node.dictionary])
        codes = frame.node_column(node)
        if types.is_flat(node.type):
            yield take_column(runtime, values.column(0), codes, missing=-1)
            return
        if values.rows:
            values = values.take(codes, missing=0)
        yield from _flattened(values, form.columns[0])
    elif node.data >= 0 and frame.layout.is_offsets[node.data]:
        offsets = FlatColumn(INT64, rows + 1, span_of(batch, node.data))
        starts, ends = offsets.slice(0, rows), offsets.slice(1, rows)
        lengths = compute.arithmetic(runtime, ScalarOp.SUBTRACT, ends, starts)
        assert lengths is not None
        yield lengths
    elif node.data >= 0:  # a union's type codes
        yield FlatColumn(BOOL, rows, span_of(batch, node.data))
    for child in node.children:
        yield from _flattened(frame, child)
