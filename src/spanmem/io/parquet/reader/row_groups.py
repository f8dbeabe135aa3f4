"""Reads one run of row groups: chooses the decoder, and counts what it holds."""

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
from spanmem.table.batch_data import BatchData
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.interop.importing import import_table
from spanmem.table.record_batch import RecordBatch

_CONSTANT_BYTES = 16  # a row, in a column that the file does not store
_MIN_COLUMN_BYTES = 16 << 10  # in a batch; with less, the Python for each column takes most time
_BAND_COLUMN_BYTES = 64 << 10
_MIN_BAND_WIDTH = 32


@dataclass(frozen=True)
class ParquetReadState:
    """What the runs of one read share. ``needed`` names the columns of ``schema`` and the filter.

    ``thread_bytes`` are reserved for each thread, and ``reserved_page_bytes`` of those are for
    pages. A thread may reserve more for its pages, up to ``max_page_bytes``.
    """

    runtime: Runtime
    plan: ParquetScanPlan
    schema: pa.Schema
    needed: list[str]
    batch_bytes: int
    thread_bytes: int
    reserved_page_bytes: int
    max_page_bytes: int
    has_own_kernels: bool
    stopped: threading.Event


def row_bytes(scan: ParquetScanPlan, file: int, names: Sequence[str]) -> float:
    """Estimate the bytes that a row of a file takes in some columns."""
    widths = scan.widths[file]
    return sum(widths.get(name, _CONSTANT_BYTES) for name in names)


def band_width(columns: int, batch_bytes: int) -> int:
    """Return how many of a table's columns to decode together, so that time stays linear."""
    if columns * _MIN_COLUMN_BYTES <= batch_bytes:
        return max(columns, 1)
    return max(batch_bytes // _BAND_COLUMN_BYTES, _MIN_BAND_WIDTH)


class OpenParquetFile:
    """What the runs of one file share. Whichever comes first reads the footer."""

    layout: ParquetFileLayout

    def __init__(self, job: ParquetReadState, index: int) -> None:
        self.file = job.plan.listing.files[index]
        self.flat: dict[str, PageColumn] | None = None
        """The needed columns, if our own kernels can decode them all."""
        self.remote: pa.NativeFile | None = None
        """On a store, where opening takes a request, the handle that all runs fetch from."""
        self._job, self._index = job, index
        self._lock = threading.Lock()
        self._is_loaded = False

    def load(self) -> None:
        with self._lock:
            if self._is_loaded:
                return
            job, unit = self._job, self._job.plan.int96_unit
            self.remote = self.file.open() if self.file.place.system else None
            self.layout = ParquetFileLayout(read_footer(self.file, unit, self.remote), unit)
            stored = job.plan.stored_columns(self._index, job.needed)
            if not set(stored) <= self.layout.columns.keys():
                raise self.file.changed()
            if job.has_own_kernels and (flat := flat_columns(self.layout.metadata, stored)):
                self.flat = {column.name: column for column in flat}
            self._is_loaded = True


class RowGroupReader:
    """Reads row groups that follow each other in one file."""

    _source: pa.NativeFile
    _decoder: ArrowDecoder

    def __init__(
        self, job: ParquetReadState, opened: OpenParquetFile, groups: list[RowGroup]
    ) -> None:
        self.file = groups[0].file
        self._job, self._opened, self._groups = job, opened, groups
        self._numbers = [group.number for group in groups]
        self._rows = sum(group.rows for group in groups)
        self._fetched: pa.NativeFile | None = None

    def fetch(self, fetcher: RangeFetcher) -> None:
        """Download the column chunks that `read` will need, if the file lies on a store."""
        file, stored = self._opened.file, self._stored(self._job.needed)
        if not (stored and file.place.system):
            return
        with self._naming_the_file():
            layout = self._layout()
            leaves, groups = layout.leaves_of(stored), map(layout.metadata.row_group, self._numbers)
            ranges = [byte_range(g.column(leaf), file.size) for g in groups for leaf in leaves]
            self._fetched = fetcher.fetch(file, self._opened.remote, ranges)

    def read(self) -> Iterator[pa.RecordBatch | BatchData]:
        """Yield the chosen columns of the rows that pass the filter."""
        job = self._job
        if not self._stored(job.needed):
            yield from self._filtered(self._no_columns(job.needed))
            return
        with self._naming_the_file():
            layout = self._layout()
            self._source = self._opened.file.open() if self._fetched is None else self._fetched
        with self._source:
            self._decoder = ArrowDecoder(self._source, layout, self._numbers, job.batch_bytes)
            yield from self._read_stored()

    def _naming_the_file(self) -> AbstractContextManager[None]:
        """For reading only: an error in a filter or a cast is no sign of damage."""
        return reporting_damage(self._opened.file.label, "Parquet")

    def _layout(self) -> ParquetFileLayout:
        self._opened.load()
        metadata = self._opened.layout.metadata
        if self._numbers[-1] >= metadata.num_row_groups or any(
            metadata.row_group(group.number).num_rows != group.rows for group in self._groups
        ):
            raise self._opened.file.changed()
        return self._opened.layout

    def _stored(self, names: Sequence[str]) -> list[str]:
        return self._job.plan.stored_columns(self.file, names)

    def _read_stored(self) -> Iterator[pa.RecordBatch | BatchData]:
        """Decode all columns together if that is affordable, or else in bands."""
        job = self._job
        width = band_width(len(job.needed), job.batch_bytes)
        if self._rows * row_bytes(job.plan, self.file, job.needed) <= 2 * job.batch_bytes:
            width = len(job.needed)
        is_narrow = len(job.needed) <= width
        if is_narrow and (records := self._with_own_kernels(job.needed)):
            yield from self._filtered(records)
            return
        stored = self._stored(job.needed)
        with self._naming_the_file():
            held = self._decoder.held_bytes(stored, job.max_page_bytes)
        if is_narrow and sum(held.values()) <= job.max_page_bytes:
            with self._reserve(sum(held.values())):
                yield from self._filtered(self._decoder.decode(stored))
            return
        yield from self._read_in_bands(held, width)

    def _read_in_bands(self, held: dict[str, int], width: int) -> Iterator[BatchData]:
        job = self._job
        kept = self._kept_rows(held)
        if kept is not None and not kept.any():
            return
        bands = [
            ColumnBand(
                partial(self._band, names, held, kept), row_bytes(job.plan, self.file, names)
            )
            for names in _bands(job.schema.names, held, width, job.max_page_bytes)
        ]
        for frame in join_bands(bands, job.batch_bytes):
            taken = [frame.batch]
            del frame
            yield taken.pop()

    def _kept_rows(self, held: dict[str, int]) -> NDArray[np.bool_] | None:
        """Return whether each row passes the filter, so that bands need not decode its columns."""
        if not (predicate := self._job.plan.predicate):
            return None
        tested = predicate.schema.names
        numbers = "#" * (1 + max(map(len, tested), default=0))  # a name that no column has
        kept, start = np.zeros(self._rows, np.bool_), 0
        with closing(self._band_records(tested, held)) as records:
            for record in records:
                numbered = record.append_column(numbers, pa.array(np.arange(len(record))))
                kept[start + predicate.keep(numbered, [numbers])[0].to_numpy()] = True
                start += len(record)
        return kept

    def _band(
        self, names: list[str], held: dict[str, int], kept: NDArray[np.bool_] | None
    ) -> Generator[RecordBatch, None, None]:
        runtime, start = self._job.runtime, 0
        with closing(self._band_records(names, held)) as records:
            for frame in chain.from_iterable(map(self._to_frames, records)):
                flags = None if kept is None else kept[start : start + frame.rows]
                start += frame.rows
                if flags is None or flags.all():
                    yield frame
                elif flags.any():
                    rows = np.flatnonzero(flags).astype(np.int32)
                    yield frame.take(FlatColumn.from_array(runtime, rows, INT32))

    def _to_frames(self, record: pa.RecordBatch) -> Iterator[RecordBatch]:
        runtime = self._job.runtime
        intake = import_table(runtime, record, runtime.batch_bytes // 2)
        return map(partial(RecordBatch, runtime, intake.layout), intake.batches)

    def _band_records(
        self, names: list[str], held: dict[str, int]
    ) -> Generator[pa.RecordBatch, None, None]:
        """Decode some columns. Other threads may wait until this is exhausted or closed."""
        job, stored = self._job, self._stored(names)
        if not stored:
            yield from self._conformed(self._no_columns(names), names)
            return
        if records := self._with_own_kernels(names):
            yield from self._conformed(records, names)
            return
        nbytes, decode = sum(held[name] for name in stored), self._decoder.decode
        if nbytes > job.max_page_bytes and (less := self._decoder.held_by_large_pages(stored)):
            nbytes, decode = less, self._decoder.decode_large_pages
        excess = nbytes - job.max_page_bytes
        with (
            oversized.admitted(job.runtime, excess) if excess > 0 else nullcontext(),
            self._reserve(min(nbytes, job.max_page_bytes)),
        ):
            yield from self._conformed(decode(stored), names)

    def _reserve(self, page_bytes: int) -> AbstractContextManager[object]:
        more = page_bytes - self._job.reserved_page_bytes
        return (
            closing(Reservation(self._job.runtime.memory, Tier.HOST, more))
            if more > 0
            else nullcontext()
        )

    def _with_own_kernels(self, names: Sequence[str]) -> Iterator[pa.RecordBatch] | None:
        """Decode some columns whole, or return None if pyarrow must."""
        if not (flat := self._opened.flat):
            return None
        groups = [self._opened.layout.metadata.row_group(number) for number in self._numbers]
        columns = [flat[name] for name in self._stored(names)]
        with self._naming_the_file():
            taken = [decoding.decode(self._source, groups, columns, self._job.thread_bytes)]
        return None if taken[0] is None else (taken.pop() for _ in range(1))

    def _no_columns(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        job = self._job
        step = max(int(job.batch_bytes / max(row_bytes(job.plan, self.file, names), 1)), 1)
        for start in range(0, self._rows, step):
            yield pa.record_batch([pa.nulls(min(step, self._rows - start))], [""]).select([])

    def _filtered(self, records: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        predicate, conformed = self._job.plan.predicate, self._conformed(records, self._job.needed)
        if not predicate:
            return conformed
        return map(partial(predicate.keep, names=self._job.schema.names), conformed)

    def _conformed(
        self, records: Iterable[pa.RecordBatch], names: list[str]
    ) -> Iterator[pa.RecordBatch]:
        """Turn decoded records into the columns ``names`` of the scan."""
        first_row = self._groups[0].first_row
        for record in self._checked(records):
            if self._job.stopped.is_set():
                raise CancelledError
            taken = [self._job.plan.conform(record, self.file, first_row, names)]
            first_row += len(record)
            del record
            yield taken.pop()

    def _checked(self, records: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Raise `DamagedData` unless the records are sound, and have the footer's rows."""
        missing = self._rows
        with self._naming_the_file():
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
    names: list[str], held: dict[str, int], width: int, max_bytes: int
) -> Iterator[list[str]]:
    """Split the columns into the fewest runs of at most ``width`` whose decoders fit together."""
    band, nbytes = list[str](), 0
    for name in names:
        if band and (len(band) == width or nbytes + held.get(name, 0) > max_bytes):
            yield band
            band, nbytes = [], 0
        band.append(name)
        nbytes += held.get(name, 0)
    yield band
