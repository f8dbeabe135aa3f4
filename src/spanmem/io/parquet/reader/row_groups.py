"""Reads some neighbouring row groups: chooses their decoder, and accounts for what it holds.

The generators here hand a batch on as ``taken.pop()``, so that no local variable keeps it alive
while they are suspended.
"""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.io.filesystems.paths import reporting_damage
from spanmem.io.filesystems.range_fetcher import RangeFetcher
from spanmem.io.parquet.metadata.footer import read_footer
from spanmem.io.parquet.metadata.page_headers import byte_range
from spanmem.io.parquet.pages import decoding
from spanmem.io.parquet.pages.columns import PageColumn, flat_columns
from spanmem.io.parquet.reader.arrow_decoder import ArrowDecoder, ParquetFileLayout
from spanmem.io.parquet.reader.column_bands import ColumnBand, join_bands
from spanmem.io.parquet.reader.planning import ParquetScanPlan, RowGroup
from spanmem.io.scan import oversized
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Reservation
from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.interop.importing import import_table
from spanmem.table.record_batch import RecordBatch

_CONSTANT_BYTES = 16
"""The bytes of a row in a column that the file does not store."""
_MIN_COLUMN_BYTES = 16 << 10
"""The least that a column should have in a batch, or its Python would take most of the time."""
_BAND_COLUMN_BYTES = 64 << 10
_MIN_BAND_WIDTH = 32


@dataclass(frozen=True)
class DecodingBudget:
    """How a read divides its allowance of host memory among the threads that decode."""

    batch_bytes: int
    threads: int
    thread_bytes: int
    """The bytes that are reserved for each thread from the start."""
    reserved_page_bytes: int
    """The part of ``thread_bytes`` that is for pages rather than for batches."""
    max_page_bytes: int
    """The most that a thread may hold in pages, by reserving more."""
    has_own_kernels: bool
    """Whether the read is large enough to use the page kernels."""


@dataclass(frozen=True)
class ParquetReadState:
    """What all the `RowGroupReader` objects of one read share."""

    runtime: Runtime
    plan: ParquetScanPlan
    schema: pa.Schema
    """The columns of the result."""
    needed: list[str]
    """The columns of the result, and those that the filter tests."""
    budget: DecodingBudget
    stopped: threading.Event
    """An event that is set once the consumer wants no more rows."""


def row_bytes(plan: ParquetScanPlan, file: int, names: Sequence[str]) -> float:
    """Estimate the bytes that a row of a file takes in some columns."""
    widths = plan.widths[file]
    return sum(widths.get(name, _CONSTANT_BYTES) for name in names)


def band_width(columns: int, batch_bytes: int) -> int:
    """Return how many of a table's columns to decode together, so that time stays linear."""
    if columns * _MIN_COLUMN_BYTES <= batch_bytes:
        return max(columns, 1)
    return max(batch_bytes // _BAND_COLUMN_BYTES, _MIN_BAND_WIDTH)


class OpenParquetFile:
    """The footer and handle that the readers of one file share."""

    layout: ParquetFileLayout

    def __init__(self, state: ParquetReadState, index: int) -> None:
        self.file = state.plan.listing.files[index]
        self.flat: dict[str, PageColumn] | None = None
        """The needed columns, if our own kernels can decode them all."""
        self.remote: pa.NativeFile | None = None
        """The handle that all readers fetch from on an object store, where opening costs."""
        self._state = state
        self._index = index
        self._lock = threading.Lock()
        self._is_loaded = False

    def load(self) -> None:
        """Read the footer, unless another reader has. Raise if the file lacks a planned column."""
        with self._lock:
            if self._is_loaded:
                return
            state = self._state
            unit = state.plan.int96_unit
            self.remote = self.file.open() if self.file.place.system else None
            self.layout = ParquetFileLayout(read_footer(self.file, unit, self.remote), unit)
            stored = state.plan.stored_columns(self._index, state.needed)
            if not set(stored) <= self.layout.columns.keys():
                raise self.file.changed()
            flat = (
                flat_columns(self.layout.metadata, stored) if state.budget.has_own_kernels else None
            )
            if flat:
                self.flat = {column.name: column for column in flat}
            self._is_loaded = True


class RowGroupReader:
    """Reads row groups that follow each other in one file."""

    _source: pa.NativeFile
    _decoder: ArrowDecoder

    def __init__(
        self, state: ParquetReadState, opened: OpenParquetFile, groups: list[RowGroup]
    ) -> None:
        self.file = groups[0].file
        self._state = state
        self._opened = opened
        self._groups = groups
        self._numbers = [group.number for group in groups]
        self._rows = sum(group.rows for group in groups)
        self._fetched: pa.NativeFile | None = None

    def fetch(self, fetcher: RangeFetcher) -> None:
        """Download the column chunks that `read` will need, if the file lies on a store."""
        file = self._opened.file
        stored = self._stored(self._state.needed)
        if not (stored and file.place.system):
            return
        with self._reporting_damage():
            layout = self._layout()
            leaves = layout.leaves_of(stored)
            groups = map(layout.metadata.row_group, self._numbers)
            chunks = (group.column(leaf) for group in groups for leaf in leaves)
            ranges = [byte_range(chunk, file.size) for chunk in chunks]
            self._fetched = fetcher.fetch(file, self._opened.remote, ranges)

    def read(self) -> Iterator[pa.RecordBatch | RecordBatch]:
        """Yield the chosen columns of the rows that pass the filter."""
        state = self._state
        if not self._stored(state.needed):
            yield from self._filtered(self._no_columns(state.needed))
            return
        with self._reporting_damage():
            layout = self._layout()
            self._source = self._opened.file.open() if self._fetched is None else self._fetched
        with self._source:
            self._decoder = ArrowDecoder(
                self._source, layout, self._numbers, state.budget.batch_bytes
            )
            yield from self._read_stored()

    def _reporting_damage(self) -> AbstractContextManager[None]:
        """Report Arrow's errors as damage. Wrap only reading, and not a filter or a cast."""
        return reporting_damage(self._opened.file.label, "Parquet")

    def _layout(self) -> ParquetFileLayout:
        """Load the file's footer, and raise if its row groups have changed since the plan."""
        self._opened.load()
        metadata = self._opened.layout.metadata
        if self._numbers[-1] >= metadata.num_row_groups:
            raise self._opened.file.changed()
        for group in self._groups:
            if metadata.row_group(group.number).num_rows != group.rows:
                raise self._opened.file.changed()
        return self._opened.layout

    def _stored(self, names: Sequence[str]) -> list[str]:
        return self._state.plan.stored_columns(self.file, names)

    def _read_stored(self) -> Iterator[pa.RecordBatch | RecordBatch]:
        """Decode all columns together if that is affordable, or else in bands."""
        state = self._state
        width = band_width(len(state.needed), state.budget.batch_bytes)
        if (
            self._rows * row_bytes(state.plan, self.file, state.needed)
            <= 2 * state.budget.batch_bytes
        ):
            width = len(state.needed)
        is_narrow = len(state.needed) <= width
        records = self._with_own_kernels(state.needed) if is_narrow else None
        if records:
            yield from self._filtered(records)
            return
        stored = self._stored(state.needed)
        with self._reporting_damage():
            held_bytes = self._decoder.held_bytes(stored, state.budget.max_page_bytes)
        if is_narrow and sum(held_bytes.values()) <= state.budget.max_page_bytes:
            with self._reserve(sum(held_bytes.values())):
                yield from self._filtered(self._decoder.decode(stored))
            return
        yield from self._read_in_bands(held_bytes, width)

    def _read_in_bands(self, held_bytes: dict[str, int], width: int) -> Iterator[RecordBatch]:
        """Decode at most ``width`` columns at a time, and assemble whole rows from them."""
        state = self._state
        kept = self._kept_rows(held_bytes)
        if kept is not None and not kept.any():
            return
        bands = [
            ColumnBand(
                read=partial(self._band, names, held_bytes, kept),
                row_bytes=row_bytes(state.plan, self.file, names),
            )
            for names in _bands(state.schema.names, held_bytes, width, state.budget.max_page_bytes)
        ]
        yield from join_bands(bands, state.budget.batch_bytes)

    def _kept_rows(self, held_bytes: dict[str, int]) -> NDArray[np.bool_] | None:
        """Return whether each row passes the filter, so that bands need not decode its columns."""
        predicate = self._state.plan.predicate
        if not predicate:
            return None
        tested = predicate.schema.names
        numbers = "#" * (1 + max(map(len, tested), default=0))  # a name that no column has
        kept, start = np.zeros(self._rows, np.bool_), 0
        with closing(self._band_records(tested, held_bytes)) as records:
            for record in records:
                numbered = record.append_column(numbers, pa.array(np.arange(len(record))))
                passing = predicate.keep(numbered, [numbers]).column(0).to_numpy()
                kept[start + passing] = True
                start += len(record)
        return kept

    def _band(
        self, names: list[str], held_bytes: dict[str, int], kept: NDArray[np.bool_] | None
    ) -> Generator[RecordBatch, None, None]:
        """Yield the rows of some columns that the filter has ``kept``."""
        runtime, start = self._state.runtime, 0
        with closing(self._band_records(names, held_bytes)) as records:
            for batch in chain.from_iterable(map(self._import, records)):
                flags = None if kept is None else kept[start : start + batch.rows]
                start += batch.rows
                if flags is None or flags.all():
                    yield batch
                elif flags.any():
                    rows = np.flatnonzero(flags).astype(np.int32)
                    yield batch.take(FlatColumn.from_array(runtime, rows, INT32))

    def _import(self, record: pa.RecordBatch) -> Iterator[RecordBatch]:
        runtime = self._state.runtime
        return import_table(runtime, record, runtime.batch_bytes // 2).batches

    def _band_records(
        self, names: list[str], held_bytes: dict[str, int]
    ) -> Generator[pa.RecordBatch, None, None]:
        """Decode some columns. Other threads may wait until this is exhausted or closed."""
        state, stored = self._state, self._stored(names)
        if not stored:
            yield from self._conformed(self._no_columns(names), names)
            return
        if records := self._with_own_kernels(names):
            yield from self._conformed(records, names)
            return
        nbytes = sum(held_bytes[name] for name in stored)
        decode = self._decoder.decode
        if nbytes > state.budget.max_page_bytes:
            fewer_bytes = self._decoder.held_by_large_pages(stored)
            if fewer_bytes:
                nbytes = fewer_bytes
                decode = self._decoder.decode_large_pages
        excess = nbytes - state.budget.max_page_bytes
        with (
            oversized.admitted(state.runtime, excess) if excess > 0 else nullcontext(),
            self._reserve(min(nbytes, state.budget.max_page_bytes)),
        ):
            yield from self._conformed(decode(stored), names)

    def _reserve(self, page_bytes: int) -> AbstractContextManager[object]:
        """Reserve what pages of this size need beyond the thread's own reservation."""
        more = page_bytes - self._state.budget.reserved_page_bytes
        if more <= 0:
            return nullcontext()
        return closing(Reservation(self._state.runtime.memory, Tier.HOST, more))

    def _with_own_kernels(self, names: Sequence[str]) -> Iterator[pa.RecordBatch] | None:
        """Decode some columns whole, or return None if pyarrow must."""
        flat = self._opened.flat
        if not flat:
            return None
        groups = [self._opened.layout.metadata.row_group(number) for number in self._numbers]
        columns = [flat[name] for name in self._stored(names)]
        with self._reporting_damage():
            taken = [
                decoding.decode(self._source, groups, columns, self._state.budget.thread_bytes)
            ]
        return None if taken[0] is None else (taken.pop() for _ in range(1))

    def _no_columns(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield batches with no columns and the right row counts, when nothing stored is needed."""
        state = self._state
        step = max(
            int(state.budget.batch_bytes / max(row_bytes(state.plan, self.file, names), 1)), 1
        )
        for start in range(0, self._rows, step):
            yield pa.record_batch([pa.nulls(min(step, self._rows - start))], [""]).select([])

    def _filtered(self, records: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        predicate = self._state.plan.predicate
        conformed = self._conformed(records, self._state.needed)
        if not predicate:
            return conformed
        return map(partial(predicate.keep, names=self._state.schema.names), conformed)

    def _conformed(
        self, records: Iterable[pa.RecordBatch], names: list[str]
    ) -> Iterator[pa.RecordBatch]:
        """Turn decoded records into the columns ``names`` of the scan."""
        first_row = self._groups[0].first_row
        for record in self._checked(records):
            if self._state.stopped.is_set():
                raise CancelledError
            taken = [self._state.plan.conform(record, self.file, first_row, names)]
            first_row += len(record)
            del record
            yield taken.pop()

    def _checked(self, records: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Raise `DamagedData` unless the records are sound, and have the footer's rows."""
        missing = self._rows
        with self._reporting_damage():
            for record in records:
                record.validate()
                missing -= len(record)
                if missing < 0 or not len(record):
                    break
                taken = [record]
                del record
                yield taken.pop()
            if missing:
                raise pa.ArrowInvalid("its pages do not hold the rows that its footer states")


def _bands(
    names: list[str], held_bytes: dict[str, int], width: int, max_bytes: int
) -> Iterator[list[str]]:
    """Split the columns into the fewest bands of at most ``width`` whose decoders fit together."""
    band, nbytes = list[str](), 0
    for name in names:
        if band and (len(band) == width or nbytes + held_bytes.get(name, 0) > max_bytes):
            yield band
            band, nbytes = [], 0
        band.append(name)
        nbytes += held_bytes.get(name, 0)
    yield band
