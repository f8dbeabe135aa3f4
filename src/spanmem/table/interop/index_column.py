"""Adds a pandas range index to incoming batches as a column. `pandas_index` says why."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace

from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import INT64
from spanmem.table.interop import pandas_index
from spanmem.table.interop.importing import ImportedTable
from spanmem.table.interop.pandas_index import PandasRangeIndex
from spanmem.table.kernels import compute
from spanmem.table.layout import physical_layout_of
from spanmem.table.record_batch import RecordBatch


def with_named_index(runtime: Runtime, table: ImportedTable, source: object) -> ImportedTable:
    """Make a named range index a column, and move any other from the metadata to ``index``.

    Whether an unnamed range matters depends on the tables beside it, which the caller knows.
    A stream's range cannot be checked against its rows until it has been read.
    """
    index = pandas_index.stated_range(table.schema)
    if index is None:
        return table
    if index.name is not None and isinstance(source, Sized) and len(source) == len(index.labels):
        return with_index(runtime, table, index)
    if pandas_index.is_default([index]):
        return replace(table, index=index)
    return replace(table, schema=pandas_index.without_range(table.schema), index=index)


def true_index(table: ImportedTable, batches: Sequence[RecordBatch]) -> PandasRangeIndex | None:
    """Give the table's range index, unless it was left over from before a slice or a filter."""
    rows = sum(batch.rows for batch in batches)
    return table.index if table.index and len(table.index.labels) == rows else None


def with_index(runtime: Runtime, table: ImportedTable, index: PandasRangeIndex) -> ImportedTable:
    """Add the labels as a last column, which pandas reads as the index again."""

    def labelled() -> Iterator[RecordBatch]:
        first, step = index.labels.start, index.labels.step
        for batch in table.batches:
            labels = compute.sequence(runtime, batch.rows, first, step, INT64)
            yield RecordBatch.from_columns(runtime, batch.rows, [batch, labels])
            first += step * batch.rows

    schema = index.added_to(table.schema)
    return ImportedTable(schema, physical_layout_of(schema.types), labelled())


@dataclass
class RangeIndexBounds:
    """Records where the unnamed range indexes of a table start and stop, if it comes in slices.

    A slice from 500 to 1,000 merely numbers its rows if another ends at 500. That one may come
    later or on another rank, when it is too late to add a column.
    """

    starts: set[int] = field(default_factory=set)
    stops: set[int] = field(default_factory=set)

    def examine(self, runtime: Runtime, table: ImportedTable, source: object) -> ImportedTable:
        """Note a slice's range, or add it as a column if it does not count up by one."""
        index = table.index
        if index is None or not isinstance(source, Sized) or len(source) != len(index.labels):
            return table
        if index.labels.step != 1:
            return with_index(runtime, table, index)
        if index.labels:
            self.starts.add(index.labels.start)
            self.stops.add(index.labels.stop)
        return table


def check_range_indexes(shares: Sequence[RangeIndexBounds]) -> None:
    """Raise unless each slice starts at 0 or where another stops."""
    stops = {0}.union(*(share.stops for share in shares))
    loose = [start for share in shares for start in share.starts - stops]
    if loose:
        raise ValueError(
            f"a table has a pandas index with no name that starts at {min(loose)}, which would be "
            "lost; name it with rename_axis() to keep it, or drop it with reset_index(drop=True)"
        )
