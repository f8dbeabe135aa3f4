"""Functions that measure, slice, regroup and drain sequences of record batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

from spanmem.collectives.row_ranges import overlapping_parts
from spanmem.runtime.runtime import Runtime
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table

_Item = TypeVar("_Item")


def table_of(schema: pa.Schema, batches: Sequence[RecordBatch], runtime: Runtime) -> Table:
    """Wrap batches, uncopied, as a table whose columns can be used in expressions."""
    return Table.from_record_batches(runtime, schema, batches, for_expressions=True)


def positional_schema(types: Sequence[pa.DataType]) -> pa.Schema:
    """Return a schema whose columns are named by their indices."""
    return pa.schema((str(index), type) for index, type in enumerate(types))


def size_of(batches: Sequence[RecordBatch]) -> tuple[int, int]:
    """Return the total bytes and rows of some batches."""
    return sum(batch.nbytes for batch in batches), sum(batch.rows for batch in batches)


def drain(items: list[_Item]) -> Iterator[_Item]:
    """Take the items out of a list in order, so that each is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()


def rows_in(batches: Iterable[RecordBatch], wanted: range) -> Iterator[RecordBatch]:
    """Yield the rows at these positions, and take no batch that lies after them."""
    start = 0
    for batch in batches:
        first, end = max(wanted.start - start, 0), min(wanted.stop - start, batch.rows)
        if first < end:
            yield compact(batch.slice(first, end - first))
        start += batch.rows
        if start >= wanted.stop:
            return


def regroup_rows(
    batches: Iterator[RecordBatch], sizes: Iterable[int]
) -> Iterator[list[RecordBatch]]:
    """Yield a list of batches for each size, with that many rows or with all that are left."""
    batch, done = None, 0
    for size in sizes:
        group = []
        while size and (batch := batch or next(batches, None)):
            rows = min(size, batch.rows - done)
            group.append(compact(batch.slice(done, rows)))
            size, done = size - rows, done + rows
            if done == batch.rows:
                batch, done = None, 0
        yield group


def split_among_ranks(
    batch: RecordBatch, first: int, bounds: Sequence[int]
) -> Iterator[tuple[int, RecordBatch]]:
    """Yield each rank's slice of a batch that starts at row ``first`` of the whole table.

    Rank r's rows start at ``bounds[r]``.
    """
    for rank, start, stop in overlapping_parts(bounds, first, first + batch.rows):
        yield rank, batch.slice(bounds[rank] + start - first, stop - start)
