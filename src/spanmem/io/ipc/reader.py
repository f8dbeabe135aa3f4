"""Reads Arrow IPC, in its file and stream formats, into tables."""

import math
import mmap
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.filesystems.paths import InputFile, map_on_threads, reporting_damage
from spanmem.io.ipc.footer import KIND, read_schema
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import oversized, reading
from spanmem.io.schema.unification import (
    FileColumns,
    SchemaPool,
    UnifiedFiles,
    indexes_to_keep,
    unify_files,
)
from spanmem.runtime.runtime import Runtime
from spanmem.table.interop import pandas_index
from spanmem.table.layout import PhysicalLayout
from spanmem.table.table import Table

_COPIES = 3
"""The copies of a batch that a thread holds: as stored, decompressed, and joined."""


@dataclass(frozen=True)
class _BatchRange:
    """A part of one file. Positions count batches, and may lie inside one. A stream has none."""

    file: int
    start: Fraction = Fraction(0)
    end: Fraction = Fraction(0)


@dataclass(frozen=True)
class IpcSource:
    """The `FileSource` of Arrow IPC files.

    ``batches`` has each file's number of batches, or None for a stream. ``starts`` has the first
    row of each batch and then the number of rows, for the files whose index becomes a column.
    """

    listing: FileListing
    unified: UnifiedFiles
    batches: list[int | None]
    starts: dict[int, list[int]]
    schema: pa.Schema
    skipped_files: frozenset[int] = frozenset()
    """The files that `read` passes over. They still count when the ranks divide the input."""
    rows = None
    partitioning = None

    @classmethod
    def open(
        cls, listing: FileListing, columns: Sequence[str] | None, given: pa.Schema
    ) -> "IpcSource":
        """Describe the files, of which only ``columns`` (None for all) may then be read."""
        pool = SchemaPool()

        def describe(file: InputFile) -> tuple[FileColumns, int | None]:
            schema, batches = read_schema(file)
            index = pandas_index.stated_range(schema)
            return FileColumns(file.label, pool.intern(schema), index), batches

        described = map_on_threads(describe, listing.files)
        files = [file for file, _ in described]
        batches = [count for _, count in described]
        # Only the batches tell the number of rows, so they are counted only where it matters.
        starts = {}
        for number, index in enumerate(indexes_to_keep(files)):
            if index is not None:
                starts[number] = _batch_starts(listing.files[number], batches[number])
                if starts[number][-1] != len(index.labels):
                    files[number] = replace(files[number], index=None)
        unified = unify_files(listing, files, columns, given)
        return cls(
            listing=listing, unified=unified, batches=batches, starts=starts, schema=unified.schema
        )

    @property
    def name(self) -> str:
        return self.listing.name

    @property
    def description(self) -> str:
        return self.listing.describe(KIND)

    @property
    def fingerprint(self) -> str:
        return self.listing.fingerprint()

    @property
    def nbytes(self) -> int:
        stored = sum(file.size for file in self.listing.files)
        return stored * len(self.schema) // len(self.unified.schema)

    @property
    def folder_columns(self) -> dict[str, pa.Array]:
        """The value in each file of each column that only Hive folders give."""
        return self.unified.constants

    def select(self, names: Sequence[str]) -> "IpcSource":
        return replace(self, schema=reading.select_columns(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        reading.refuse_partitions(by_partition, self.name)
        batch_bytes = reading.batch_bytes_within(ctx, allowance // _COPIES)
        stored = max((file.size // count for file, count in self._files() if count), default=0)
        thread_bytes = _COPIES * max(batch_bytes, stored)
        threads = max(min(allowance // thread_bytes, ctx.runtime.cores.count), 1)
        tasks = (
            (-1, partial(self._records, ctx.runtime, batch_bytes, part))
            for part in self._ranges_of_rank(ctx, batch_bytes)
            if part.file not in self.skipped_files
        )
        reserved = min(threads * thread_bytes, allowance)
        return reading.read_tables(ctx, self.schema, tasks, threads, reserved)

    def _files(self) -> Iterator[tuple[InputFile, int | None]]:
        return zip(self.listing.files, self.batches, strict=True)

    def _ranges_of_rank(self, ctx: Context, batch_bytes: int) -> Iterator[_BatchRange]:
        """Yield this rank's even share of the bytes, in parts of about a batch.

        Two ranks may share a file. A stream goes whole to the rank that has its middle.
        """
        total = sum(file.size for file in self.listing.files)
        first_byte = Fraction(total * ctx.rank, ctx.size)
        end_byte = Fraction(total * (ctx.rank + 1), ctx.size)
        before = 0
        for index, (file, count) in enumerate(self._files()):
            low = _clamped((first_byte - before) / file.size)
            high = _clamped((end_byte - before) / file.size)
            before += file.size
            if count is None:
                if low <= Fraction(1, 2) < high:
                    yield _BatchRange(index)
                continue
            start, end = low * count, high * count
            step = max(batch_bytes * count // file.size, 1)
            while start < end:
                stop = min(Fraction(math.floor(start) + step), end)
                yield _BatchRange(index, start, stop)
                start = stop

    def _records(
        self, runtime: Runtime, batch_bytes: int, part: _BatchRange
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a part of a file, checked and converted, in batches of even size."""
        index = part.file
        file = self.listing.files[index]
        stored = self.unified.files[index].schema
        names = set(self.schema.names)
        fields = [i for i, name in enumerate(stored.names) if name in names]
        if not fields and len(stored):
            fields = [0]  # with none, Arrow would read them all
        # Joining batches that have dictionaries might overflow their codes.
        can_join = not PhysicalLayout([stored[i].type for i in fields]).dictionaries
        added_bytes = sum(self.unified.added_widths(index, names).values())
        first_row = _row_at(self.starts[index], part.start) if index in self.starts else 0
        with reporting_damage(file.label, KIND), _mapped(file) as (source, drop_pages):
            records = _read(source, fields, self.batches[index] is None, part.start, part.end)
            records = _counted(runtime, records, batch_bytes, bool(file.place.system))
            for slices in _of_even_size(records, batch_bytes, can_join, added_bytes):
                record = pa.concat_batches(slices)  # a copy, so that no table depends on the file
                del slices
                _validate(record)
                drop_pages()
                record = self.unified.conform(record, index, first_row, self.schema.names)
                first_row += len(record)
                yield record
                del record


def _batch_starts(file: InputFile, batches: int | None) -> list[int]:
    """Return the first row of each batch, and then the number of rows."""
    starts = [0]
    with reporting_damage(file.label, KIND), _mapped(file) as (source, drop_pages):
        for record in _read(source, [0], batches is None, Fraction(0), Fraction(batches or 0)):
            starts.append(starts[-1] + len(record))
            drop_pages()
    return starts


def _row_at(starts: list[int], position: Fraction) -> int:
    """Return the row at a position that counts batches, and may lie inside one."""
    number, part = divmod(position, 1)
    if not part:
        return starts[number]
    return starts[number] + int((starts[number + 1] - starts[number]) * part)


def _read(
    source: pa.NativeFile, fields: list[int], is_stream: bool, start: Fraction, end: Fraction
) -> Iterator[pa.RecordBatch]:
    """Yield all batches of a stream, or those of a file from ``start`` to ``end``."""
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    if not is_stream:
        yield from _between(pa.ipc.open_file(source, options=options), start, end)
        return
    for record in pa.ipc.open_stream(source, options=options):
        record.validate()
        yield record
        del record
    if source.tell() < source.size():
        raise pa.ArrowInvalid("it goes on after the end of its stream")


@contextmanager
def _mapped(file: InputFile) -> Iterator[tuple[pa.NativeFile, Callable[[], None]]]:
    """Open a file, and give a function that drops the pages which have been read.

    A local file is mapped, so that a batch that is larger than memory can be read in slices.
    """
    with file.open() as source:
        if file.place.system:
            yield source, lambda: None
            return
    with open(file.place.path, "rb") as local:
        pages = mmap.mmap(local.fileno(), 0, prot=mmap.PROT_READ)
    yield pa.BufferReader(pa.py_buffer(pages)), partial(pages.madvise, mmap.MADV_DONTNEED)


def _validate(record: pa.RecordBatch) -> None:
    """Validate offsets and dictionary codes, since kernels trust them."""
    for column in record.columns:
        if not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
            column.validate(full=True)


def _clamped(part: Fraction) -> Fraction:
    return min(max(part, Fraction(0)), Fraction(1))


def _between(reader: Any, start: Fraction, end: Fraction) -> Iterator[pa.RecordBatch]:
    """Yield a file's rows between two positions, which count batches and may lie inside one."""
    for number in range(math.floor(start), math.ceil(end)):
        record = reader.get_batch(number)
        record.validate()
        first = int(len(record) * _clamped(start - number))
        last = int(len(record) * _clamped(end - number))
        yield record[first:last]
        del record


def _counted(
    runtime: Runtime, records: Iterable[pa.RecordBatch], batch_bytes: int, is_remote: bool
) -> Iterator[pa.RecordBatch]:
    """Count a large batch while it is in use, unless it merely lies in the mapped file."""
    for record in records:
        excess = record.get_total_buffer_size() - batch_bytes
        is_held = excess > 0 and (is_remote or _was_decompressed(record))
        with oversized.counted(runtime, excess if is_held else 0):
            yield record
        del record


def _was_decompressed(record: pa.RecordBatch) -> bool:
    """Say whether a batch has memory of its own. Buffers in the mapped file are read-only."""
    buffers = (buffer for column in record.columns for buffer in column.buffers())
    return any(buffer.is_mutable for buffer in buffers if buffer)


def _of_even_size(
    records: Iterable[pa.RecordBatch], batch_bytes: int, can_join: bool, added_bytes: int
) -> Iterator[list[pa.RecordBatch]]:
    """Yield lists to join: a slice of a large batch, or several small ones.

    Each row will gain ``added_bytes`` in columns that the file does not store.
    """
    slices: list[pa.RecordBatch] = []
    nbytes = 0
    for record in filter(len, records):
        row_bytes = max(record.get_total_buffer_size(), 1) / len(record) + added_bytes
        # Dictionaries count in the row's bytes, but a slice shares them.
        step = max(int(batch_bytes / 2 / row_bytes), 1 if can_join else 1024)
        for start in range(0, len(record), step):
            slices.append(record.slice(start, step))
            nbytes += int(len(slices[-1]) * row_bytes)
            if nbytes >= batch_bytes // 3 or not can_join:
                yield slices
                slices, nbytes = [], 0
        del record
    if slices:
        yield slices
