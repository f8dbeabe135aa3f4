"""A checksum of a table's values, computed on the rank's device, for ranks to compare tables by."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import BOOL, INT64, FlatColumn
from spanmem.table.kernels import compute, hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, LayoutNode
from spanmem.table.record_batch import RecordBatch, max_batch_rows, take_column


def checksum(batches: Iterable[RecordBatch], *, any_order: bool = False) -> int:
    """Sum the hashes of all rows. How the rows are cut into batches makes no difference.

    With ``any_order``, nor does the order of the rows, unless a column is nested.
    """
    total = first_row = 0
    items_seen = Counter[int]()
    for batch in batches:
        runtime, nodes = batch.runtime, batch.layout.columns
        flat = [index for index, node in enumerate(nodes) if types.is_flat(node.type)]
        if flat:
            total += _sum_of_hashes(runtime, batch.columns(flat), None if any_order else first_row)
        first_row += batch.rows
        nested = [node for node in nodes if not types.is_flat(node.type)]
        parts = (part for node in nested for part in _flattened(batch, node))
        for number, part in enumerate(parts):
            weight = 2 * number + 3
            total += weight * _sum_of_hashes(runtime, [part], items_seen[number])
            items_seen[number] += part.rows
    return total % (1 << 64)


def _sum_of_hashes(runtime: Runtime, columns: list[FlatColumn], first_row: int | None) -> int:
    """Sum the rows' hashes. Each row's number is hashed with it, unless ``first_row`` is None."""
    total = 0
    rows, step = columns[0].rows, max_batch_rows(runtime)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        keys = [column.slice(start, count) for column in columns]
        if first_row is not None:
            keys.append(compute.sequence(runtime, count, first_row + start, 1, INT64))
        hashes = hashtable.hashes(runtime, keys)
        summed = reduce(runtime, count, None, 1, ReductionKind.SUM, hashes)
        del hashes  # It would otherwise be held beside the next slice's.
        total += int(summed.to_numpy(runtime, np.uint64)[0])  # the lower word
    return total


def _flattened(batch: RecordBatch, node: LayoutNode) -> Iterator[FlatColumn]:
    """Yield the flat columns that hold a nested column: its nulls, list lengths and leaves."""
    runtime = batch.runtime
    rows = int(batch.counts[node.level])
    if node.arrow_layout in (ArrowLayout.BOOLEAN, ArrowLayout.FIXED, *BYTE_LAYOUTS):
        yield batch.node_column(node)
        return
    if node.mask >= 0:
        only_the_mask = compute.nulls(runtime, BOOL, rows).with_mask(batch.mask_of(node))
        yield compute.is_null(runtime, only_the_mask)
    if node.arrow_layout is ArrowLayout.DICTIONARY:
        values = batch.dictionaries[node.dictionary]
        codes = batch.node_column(node)
        if types.is_flat(node.type):
            yield take_column(runtime, values.column(0), codes, missing=-1)
            return
        if values.rows:
            values = values.take(codes, missing=0)
        yield from _flattened(values, values.layout.columns[0])
    elif node.data >= 0 and batch.layout.is_offsets[node.data]:
        offsets = batch.offsets_column(node.data)
        starts, ends = offsets.slice(0, rows), offsets.slice(1, rows)
        lengths = compute.arithmetic(runtime, ScalarOp.SUBTRACT, ends, starts)
        assert lengths is not None
        yield lengths
    elif node.data >= 0:  # a union's type codes
        yield FlatColumn(BOOL, rows, batch.location(node.data))
    for child in node.children:
        yield from _flattened(batch, child)
