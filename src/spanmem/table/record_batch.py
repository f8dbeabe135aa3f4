"""One batch with its types: what operators pass to each other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from spanmem.runtime.runtime import Runtime
from spanmem.table.batch_data import BatchData, side_by_side
from spanmem.table.flat_column import FlatColumn, span_of
from spanmem.table.kernels import compute
from spanmem.table.kernels.take import take
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.layout import (
    BYTE_LAYOUTS,
    ArrowLayout,
    LayoutNode,
    PhysicalLayout,
    joined_layout,
    physical_layout_of,
    selected_layout,
)
from spanmem.table.ops.pack import concat_batches
from spanmem.table.types import unsized


def max_batch_bytes(runtime: Runtime) -> int:
    """In a frame. A GPU gets through a gigabyte sooner than Python queues the kernels for it."""
    return runtime.operator_budget if runtime.gpu else runtime.batch_bytes


def max_batch_rows(runtime: Runtime) -> int:
    """In a frame, so that narrow rows leave room for hash tables and wide results."""
    return min(max_batch_bytes(runtime) // 32, 1 << 30)


@dataclass(frozen=True, slots=True, eq=False)
class RecordBatch:
    """Columns have no names here. Its memory can spill, and is shared wherever it can be."""

    runtime: Runtime
    layout: PhysicalLayout
    batch: BatchData

    @classmethod
    def empty(cls, runtime: Runtime, types: Iterable[pa.DataType]) -> "RecordBatch":
        form = physical_layout_of(types)
        return cls(runtime, form, BatchData.empty(runtime, form))

    @classmethod
    def from_columns(
        cls, runtime: Runtime, rows: int, parts: Iterable["RecordBatch | FlatColumn"]
    ) -> "RecordBatch":
        """Side by side."""
        lowered = (p.lowered() if isinstance(p, FlatColumn) else (p.layout, p.batch) for p in parts)
        columns = [(form, batch, range(len(form.types))) for form, batch in lowered]
        form = joined_layout(tuple(form for form, _, _ in columns))
        return cls(runtime, form, side_by_side(rows, columns))

    @property
    def rows(self) -> int:
        return self.batch.rows

    @property
    def stored_bytes(self) -> int:
        return int(self.layout.sizes(self.batch.counts, self.batch.widths).sum())

    @property
    def nbytes(self) -> int:
        """As if its dictionaries were decoded, which they are as keys and operands."""
        total = self.stored_bytes
        for form, entries in zip(self.layout.dictionaries, self.batch.dictionaries, strict=True):
            total += (
                self.rows * RecordBatch(self.runtime, form, entries).nbytes // max(entries.rows, 1)
            )
        return total

    def may_have_nulls(self) -> bool:
        """False only if its flat columns have none, which costs no look at the data."""
        plain = (node.mask >= 0 and node.dictionary < 0 for node in self.layout.columns)
        return not all(plain) or any(self.batch.widths[node.mask] for node in self.layout.columns)

    def select(self, columns: Sequence[int]) -> "RecordBatch":
        form, batch = self.layout, self.batch
        if list(columns) == list(range(len(form.types))):
            return self
        selected, runs = selected_layout(form, tuple(columns))
        picked = side_by_side(self.rows, [(form, batch, run) for run in runs])
        return RecordBatch(self.runtime, selected, picked)

    def take(
        self, index: FlatColumn | range | None, missing: int | None = None, most: int | None = None
    ) -> "RecordBatch":
        """See `take`. None takes every row."""
        if index is None:
            return self
        batch = take(self.runtime, self.layout, self.batch, index, missing=missing, most_bytes=most)
        return RecordBatch(self.runtime, self.layout, batch)

    def filter(self, flags: FlatColumn, wanted: bool = True) -> "RecordBatch":
        return self.take(selection_vector(self.runtime, flags, wanted))

    def slice(self, start: int, rows: int) -> "RecordBatch":
        return self if rows == self.rows else self.take(range(start, start + rows))

    def slices(self, added_row_bytes: int = 0, most: int | None = None) -> Iterator["RecordBatch"]:
        """Each of about ``most`` bytes at most, even once its rows are wider, and never empty."""
        runtime, rows = self.runtime, self.rows
        nbytes = self.nbytes + rows * added_row_bytes
        count = max(
            -(-rows // max_batch_rows(runtime)),
            round(nbytes / (most or max_batch_bytes(runtime))),
            1,
        )
        step = max(-(-rows // count), 1)
        return (self.slice(start, min(step, rows - start)) for start in range(0, rows, step))

    def compact(self) -> "RecordBatch":
        """A copy, if its buffers hold much else."""
        if sum(buffer.nbytes for buffer in self.batch.buffers) < 1.5 * self.stored_bytes + 4096:
            return self
        return replace(self, batch=concat_batches(self.runtime, self.layout, [self.batch]))

    def column(self, column: int) -> FlatColumn:
        """A column of a flat type, decoded if it is a dictionary."""
        node, batch = self.layout.columns[column], self.batch
        while node.arrow_layout is ArrowLayout.RUN_ENDS:
            node = node.children[0]
        if node.arrow_layout is ArrowLayout.NULL:
            return compute.nulls(self.runtime, node.type, self.rows)
        if node.arrow_layout is ArrowLayout.DICTIONARY:
            values = self.layout.dictionaries[node.dictionary], batch.dictionaries[node.dictionary]
            entries, codes = RecordBatch(self.runtime, *values).column(0), self.node_column(node)
            return take_column(self.runtime, entries, codes, -1 if codes.mask else None).with_type(
                unsized(entries.type)
            )
        return self.node_column(node)

    def columns(self, columns: Iterable[int]) -> list[FlatColumn]:
        return [self.column(column) for column in columns]

    def node_column(self, node: LayoutNode) -> FlatColumn:
        """A node's own values, text or codes, on whatever level it lies."""
        batch, rows = self.batch, int(self.batch.counts[node.level])
        mask = span_of(batch, node.mask) if batch.widths[node.mask] else None
        type = node.type.index_type if node.arrow_layout is ArrowLayout.DICTIONARY else node.type
        vector = FlatColumn(type, rows, span_of(batch, node.data), mask)
        if node.arrow_layout not in BYTE_LAYOUTS:
            return vector
        (text,) = node.children
        return replace(
            vector, text=span_of(batch, text.data), text_bytes=int(batch.counts[text.level])
        )


def take_column(
    runtime: Runtime, values: FlatColumn, index: FlatColumn | None, missing: int | None = None
) -> FlatColumn:
    if index is None:
        return values
    return RecordBatch(runtime, *values.lowered()).take(index, missing).column(0)
