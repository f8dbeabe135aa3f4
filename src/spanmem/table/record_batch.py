"""The record batch: rows that are few enough to work on at once, which operators pass around."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device.forks import cached_property
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT32, INT64, BufferOffset, FlatColumn
from spanmem.table.kernels import compute
from spanmem.table.kernels.take import Gather
from spanmem.table.kernels.take.lists import selection_vector
from spanmem.table.layout import (
    BYTE_LAYOUTS,
    ArrowLayout,
    Ints,
    LayoutNode,
    PhysicalLayout,
    joined_layout,
    physical_layout_of,
    selected_layout,
)
from spanmem.table.types import unsized


def max_batch_bytes(runtime: Runtime) -> int:
    """Return the size of the largest batch that an operator should make.

    A GPU's are larger than `Runtime.batch_bytes`, because it gets through a gigabyte sooner than
    Python queues the kernels for it.
    """
    return runtime.operator_budget if runtime.gpu else runtime.batch_bytes


def max_batch_rows(runtime: Runtime) -> int:
    """Return the most rows that a batch should have.

    Narrow rows must leave room for hash tables and wide results.
    """
    return min(max_batch_bytes(runtime) // 32, 1 << 30)


@dataclass(frozen=True, eq=False)
class RecordBatch:
    """A RecordBatch holds unnamed columns of equal length, on a rank's device.

    It is immutable. Its column buffers (see layout.py) lie in spillable `Buffer`s, which it shares
    with other batches wherever it can. One `Buffer` may hold many column buffers.

    It pickles without its runtime, and only with a pickler that knows what to do with a `Buffer`.
    Call `with_runtime` or `intern_dictionary` on what is unpickled.
    """

    runtime: Runtime
    layout: PhysicalLayout
    counts: Ints
    """The number of items on each level. The first is the number of rows."""
    widths: Ints
    """The bytes of a value in each column buffer, which are the layout's with two exceptions.

    A mask that is left out because nothing is null has 0. Offsets have 8 where they need to, and
    may keep that in a part of such a batch.
    """
    buffers: tuple[Buffer, ...]
    buffer_indices: Ints
    """Which of `buffers` each column buffer lies in."""
    byte_offsets: Ints
    """Where each column buffer starts in its `Buffer`."""
    dictionaries: tuple["RecordBatch", ...] = ()
    """The values of each dictionary-encoded or coded column, as a batch of one column."""
    digest: bytes = b""
    """Identifies the contents of a batch that is a dictionary. Equal digests mean equal bytes."""
    decoded_row_bytes: int = 0
    """The most that a row takes once decoded, if this is the dictionary of coded text; else 0."""

    @classmethod
    def empty(cls, runtime: Runtime, types: Iterable[pa.DataType]) -> "RecordBatch":
        """Make a batch with no rows."""
        layout = physical_layout_of(types)
        first_offset = buffer_access.copy_in(runtime, np.zeros(8, np.uint8))
        zeros = np.zeros_like(layout.widths)
        return cls(
            runtime=runtime,
            layout=layout,
            counts=np.zeros(layout.level_count, np.int64),
            widths=layout.widths,
            buffers=(first_offset,),
            buffer_indices=zeros,
            byte_offsets=zeros,
            dictionaries=tuple(cls.empty(runtime, values.types) for values in layout.dictionaries),
            digest=repr(layout.types).encode(),
        )

    @classmethod
    def from_column(cls, runtime: Runtime, column: "RecordBatch | FlatColumn") -> "RecordBatch":
        """View a flat column as a batch. A batch passes unchanged."""
        if isinstance(column, RecordBatch):
            return column
        layout = physical_layout_of((column.type,))
        buffers: dict[Buffer, int] = {}
        entries = []
        # A flat layout has these column buffers in this order, or only the first few.
        locations = column.mask, column.data, column.text
        full_widths = (1, column.width, 1)[: len(layout.widths)]
        for width, location in zip(full_widths, locations, strict=False):
            if location is None:
                entries.append((0, 0, 0))
            else:
                buffer, offset = location
                entries.append((width, buffers.setdefault(buffer, len(buffers)), offset))
        widths, buffer_indices, byte_offsets = np.array(entries, np.int64).reshape(-1, 3).T
        return cls(
            runtime=runtime,
            layout=layout,
            counts=np.array([column.rows, column.text_bytes][: layout.level_count]),
            widths=widths,
            buffers=tuple(buffers),
            buffer_indices=buffer_indices,
            byte_offsets=byte_offsets,
        )

    @classmethod
    def from_columns(
        cls, runtime: Runtime, rows: int, parts: Iterable["RecordBatch | FlatColumn"]
    ) -> "RecordBatch":
        """Put batches and flat columns of ``rows`` rows side by side, with no copy."""
        batches = [cls.from_column(runtime, part) for part in parts]
        layout = joined_layout(tuple(batch.layout for batch in batches))
        runs = [(batch, range(len(batch.layout.types))) for batch in batches]
        return _side_by_side(runtime, layout, rows, runs)

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        state["runtime"] = None
        return state

    def with_runtime(self, runtime: Runtime) -> "RecordBatch":
        """Attach an unpickled batch to the runtime that holds its buffers."""
        if self.runtime is runtime:
            return self
        dictionaries = tuple(intern_dictionary(runtime, values) for values in self.dictionaries)
        return replace(self, runtime=runtime, dictionaries=dictionaries)

    def with_layout(self, layout: PhysicalLayout) -> "RecordBatch":
        """Reinterpret the columns as types that are stored alike, such as any two of text.

        Coded text stays coded, so the result's layout need not be ``layout`` itself.
        """
        layout = layout.with_codes(self.layout.code_widths)
        if layout is self.layout:
            return self
        dictionaries = []
        for values, wanted in zip(self.dictionaries, layout.dictionaries, strict=True):
            if values.layout.types != wanted.types:
                values = intern_dictionary(self.runtime, values.with_layout(wanted))
            dictionaries.append(values)
        return replace(self, layout=layout, dictionaries=tuple(dictionaries))

    @property
    def rows(self) -> int:
        return int(self.counts[0])

    @property
    def stored_bytes(self) -> int:
        """The bytes of the column buffers, without the dictionaries."""
        return int(self.layout.sizes(self.counts, self.widths).sum())

    @property
    def nbytes(self) -> int:
        """The size as if the dictionaries were decoded, which they may be as keys and operands.

        For coded text this is an upper bound.
        """
        total = self.stored_bytes
        for values in self.dictionaries:
            if values.decoded_row_bytes:
                total += self.rows * values.decoded_row_bytes
            else:
                total += self.rows * values.nbytes // max(values.rows, 1)
        return total

    @cached_property
    def as_lists(self) -> list[list[int]]:
        """The counts, widths, buffer indices and byte offsets as lists, which slice faster."""
        arrays = self.counts, self.widths, self.buffer_indices, self.byte_offsets
        return [array.tolist() for array in arrays]

    def location(self, column_buffer: int) -> BufferOffset:
        """Return where a column buffer lies."""
        buffer = self.buffers[self.buffer_indices[column_buffer]]
        return buffer, int(self.byte_offsets[column_buffer])

    def mask_of(self, node: LayoutNode) -> BufferOffset | None:
        """Return where the null mask lies of a node whose type has one; None if nothing is null."""
        return self.location(node.mask) if self.widths[node.mask] else None

    def addresses(self, work: Work) -> Ints:
        """Bring the batch to the compute tier, and return the address of each column buffer.

        The addresses are valid during ``work``. That of an absent mask is 0.
        """
        bases = np.array([work.read(buffer) for buffer in self.buffers], np.int64)
        addresses: Ints = (bases[self.buffer_indices] + self.byte_offsets) * (self.widths > 0)
        return addresses

    def may_have_nulls(self) -> bool:
        """Return False only if no column has a null at its top level. This reads no data."""
        columns = self.layout.columns
        has_dictionary = any(map(pa.types.is_dictionary, self.layout.types))
        if has_dictionary or any(node.mask < 0 for node in columns):
            return True  # The nulls of these are in their dictionaries or their children.
        return any(self.widths[node.mask] for node in columns)

    def select(self, columns: Sequence[int]) -> "RecordBatch":
        """Return some columns, with no copy."""
        count = len(self.layout.types)
        if len(columns) == count and list(columns) == list(range(count)):
            return self
        layout, runs = selected_layout(self.layout, tuple(columns))
        return _side_by_side(self.runtime, layout, self.rows, [(self, run) for run in runs])

    def with_columns(self, new: Mapping[int, "RecordBatch | FlatColumn"]) -> "RecordBatch":
        """Replace the columns at some positions, with no copy."""
        if not new:
            return self
        count = len(self.layout.types)
        appended_at = {column: count + number for number, column in enumerate(new)}
        both = RecordBatch.from_columns(self.runtime, self.rows, [self, *new.values()])
        return both.select([appended_at.get(column, column) for column in range(count)])

    def take(
        self,
        index: FlatColumn | range | None,
        missing: int | None = None,
        max_bytes: int | None = None,
    ) -> "RecordBatch":
        """Return the rows at ``index``, which is not checked. None takes every row.

        Where the index is null or negative, the row taken is ``missing``. -1 for that makes a
        null, for which the columns must be flat. Raises `TakeTooLarge` if several rows would need
        more than ``max_bytes``. On a GPU this waits only for the sizes of lists and text.
        """
        if index is None:
            return self
        if isinstance(index, range) and self.layout.level_count == 1:
            byte_offsets = self.byte_offsets + index.start * self.widths
            counts = np.array([len(index)])
            return replace(self, counts=counts, byte_offsets=byte_offsets, digest=b"")

        def operation(work: Work) -> RecordBatch:
            gather = Gather(work, self.layout, self.widths, self.addresses(work), missing)
            buffers = gather.run(index, max_bytes)
            table = np.array([gather.widths, gather.buffer_indices, gather.byte_offsets], np.int64)
            widths, buffer_indices, byte_offsets = table
            return RecordBatch(
                runtime=self.runtime,
                layout=self.layout,
                counts=np.array(gather.counts),
                widths=widths,
                buffers=buffers,
                buffer_indices=buffer_indices,
                byte_offsets=byte_offsets,
                dictionaries=self.dictionaries,
            )

        return run_operator(self.runtime, operation)

    def filter(self, flags: FlatColumn, wanted: bool = True) -> "RecordBatch":
        """Keep the rows whose flags are set, or unless ``wanted`` the others. This blocks."""
        return self.take(selection_vector(self.runtime, flags, wanted))

    def slice(self, start: int, rows: int) -> "RecordBatch":
        """Return a run of rows. It is a view if all columns are fixed-width, and else a copy."""
        return self if rows == self.rows else self.take(range(start, start + rows))

    def slices(
        self,
        added_row_bytes: int = 0,
        max_bytes: int | None = None,
    ) -> Iterator["RecordBatch"]:
        """Cut the batch into even slices of at most about ``max_bytes``, none of them empty.

        ``added_row_bytes`` is how much wider the caller will make each row.
        """
        rows = self.rows
        nbytes = self.nbytes + rows * added_row_bytes
        count_by_rows = -(-rows // max_batch_rows(self.runtime))
        count_by_bytes = round(nbytes / (max_bytes or max_batch_bytes(self.runtime)))
        count = max(count_by_rows, count_by_bytes, 1)
        step = max(-(-rows // count), 1)
        return (self.slice(start, min(step, rows - start)) for start in range(0, rows, step))

    def column(self, column: int) -> FlatColumn:
        """Return a column of a flat type. Codes of any kind are decoded, and the rest viewed."""
        if self.is_coded(column):
            return self._decoded_text(column)
        node = self.layout.columns[column].without_run_ends()
        if node.arrow_layout is ArrowLayout.NULL:
            return compute.nulls(self.runtime, node.type, self.rows)
        if node.arrow_layout is ArrowLayout.DICTIONARY:
            values = self.dictionaries[node.dictionary].column(0)
            codes = self.node_column(node)
            decoded = take_column(self.runtime, values, codes, -1 if codes.mask else None)
            return decoded.with_type(unsized(values.type))
        return self.node_column(node)

    def columns(self, columns: Iterable[int]) -> list[FlatColumn]:
        """Return several `column`s."""
        return [self.column(column) for column in columns]

    def key_columns(self, columns: Iterable[int]) -> list[FlatColumn]:
        """Return `columns` for comparing this batch's rows, with codes in place of coded text."""
        return [self.codes(key) if self.is_coded(key) else self.column(key) for key in columns]

    def is_coded(self, column: int) -> bool:
        """Say whether a column is coded text, which coded_text.py describes."""
        return bool(self.layout.code_widths and self.layout.code_widths[column])

    def codes(self, column: int) -> FlatColumn:
        """View the codes of a coded or dictionary-encoded column."""
        return self.node_column(self.layout.columns[column])

    def dictionary(self, column: int) -> "RecordBatch":
        """Return the dictionary of a coded or dictionary-encoded column."""
        return self.dictionaries[self.layout.columns[column].dictionary]

    def decoded(self) -> "RecordBatch":
        """Return the same rows with no coded text."""
        coded = [column for column, width in enumerate(self.layout.code_widths) if width]
        return self.with_columns({column: self._decoded_text(column) for column in coded})

    def _decoded_text(self, column: int) -> FlatColumn:
        type, codes = self.layout.types[column], self.codes(column)
        entries = self.dictionary(column).column(0).with_type(type)
        # Even a null takes its bytes, if they have a fixed size.
        index = codes.with_mask(None) if pa.types.is_fixed_size_binary(type) else codes
        return take_column(self.runtime, entries, index).with_mask(codes.mask)

    def node_column(self, node: LayoutNode) -> FlatColumn:
        """View a node's own values, text or dictionary codes, on whatever level it lies."""
        rows = int(self.counts[node.level])
        data = self.location(node.data)
        mask = self.mask_of(node)
        if node.arrow_layout is ArrowLayout.DICTIONARY:
            return FlatColumn(node.type.index_type, rows, data, mask)
        if node.arrow_layout not in BYTE_LAYOUTS:
            return FlatColumn(node.type, rows, data, mask)
        (text,) = node.children
        return FlatColumn(
            type=node.type,
            rows=rows,
            data=data,
            mask=mask,
            text=self.location(text.data),
            text_bytes=int(self.counts[text.level]),
            offset_width=int(self.widths[node.data]),
        )

    def offsets_column(self, column_buffer: int) -> FlatColumn:
        """View a column buffer of offsets as integers."""
        count = int(self.counts[self.layout.levels[column_buffer]]) + 1
        type = INT32 if self.widths[column_buffer] == 4 else INT64
        return FlatColumn(type, count, self.location(column_buffer))

    def with_column_buffer(self, column_buffer: int, values: FlatColumn) -> "RecordBatch":
        """Replace one column buffer by the data of ``values``."""
        buffer, offset = values.data
        widths = self.widths.copy()
        widths[column_buffer] = values.width
        buffer_indices = self.buffer_indices.copy()
        buffer_indices[column_buffer] = len(self.buffers)
        byte_offsets = self.byte_offsets.copy()
        byte_offsets[column_buffer] = offset
        return replace(
            self,
            widths=widths,
            buffers=(*self.buffers, buffer),
            buffer_indices=buffer_indices,
            byte_offsets=byte_offsets,
            digest=b"",
        )


def take_column(
    runtime: Runtime, values: FlatColumn, index: FlatColumn | None, missing: int | None = None
) -> FlatColumn:
    """Gather the rows of one flat column at ``index``, as `RecordBatch.take` does for a batch."""
    if index is None:
        return values
    return RecordBatch.from_column(runtime, values).take(index, missing).column(0)


def _side_by_side(
    runtime: Runtime, layout: PhysicalLayout, rows: int, runs: Iterable[tuple[RecordBatch, range]]
) -> RecordBatch:
    """Make one batch of runs of other batches' columns. It keeps only the buffers they lie in."""
    counts = [rows]
    widths: list[int] = []
    buffer_indices: list[int] = []
    byte_offsets: list[int] = []
    buffers: dict[Buffer, int] = {}
    dictionaries: list[RecordBatch] = []
    for batch, run in runs:
        column_buffers, levels, run_dictionaries = batch.layout.extent_of(run)
        all_counts, all_widths, all_indices, all_offsets = batch.as_lists
        run_widths = all_widths[column_buffers]
        run_indices = all_indices[column_buffers]
        counts += all_counts[levels]
        widths += run_widths
        byte_offsets += all_offsets[column_buffers]
        dictionaries += batch.dictionaries[run_dictionaries]

        # An absent mask has a width of 0, and keeps no buffer alive.
        new_index = dict.fromkeys(run_indices, 0)
        for index in dict.fromkeys(compress(run_indices, run_widths)):
            new_index[index] = buffers.setdefault(batch.buffers[index], len(buffers))
        buffer_indices += map(new_index.__getitem__, run_indices)
    table = np.array([widths, buffer_indices, byte_offsets], np.int64)
    return RecordBatch(
        runtime=runtime,
        layout=layout,
        counts=np.array(counts),
        widths=table[0],
        buffers=tuple(buffers),
        buffer_indices=table[1],
        byte_offsets=table[2],
        dictionaries=tuple(dictionaries),
    )


_DictionaryKey = tuple[bytes, tuple[pa.DataType, ...]]
_Dictionaries = weakref.WeakValueDictionary[_DictionaryKey, RecordBatch]
_interned = weakref.WeakKeyDictionary[Runtime, _Dictionaries]()


def find_dictionary(
    runtime: Runtime, digest: bytes, types: tuple[pa.DataType, ...]
) -> RecordBatch | None:
    """Return the dictionary that `intern_dictionary` would give for this digest, if any."""
    known = _interned.get(runtime)
    return None if known is None else known.get((digest, types))


def intern_dictionary(runtime: Runtime, dictionary: RecordBatch) -> RecordBatch:
    """Return the one copy that a rank keeps of a dictionary, which may just have been unpickled.

    Batches then share a dictionary exactly when theirs are the same object.
    """
    dictionary = dictionary.with_runtime(runtime)
    if not dictionary.digest:
        return dictionary
    known = _interned.setdefault(runtime, weakref.WeakValueDictionary())
    return known.setdefault((dictionary.digest, dictionary.layout.types), dictionary)
