"""Writes tables into Parquet files, on several threads, within the budgets."""

import threading
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from operator import length_hint
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.context import Context
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.listing.manifest import PartFile
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, new_file_id, read_footer_bytes
from spanmem.io.parquet.writer.columns import (
    check_orders_are_kept,
    check_readable,
    naming_the_column,
    with_large_text,
    with_tidy_dictionaries,
)
from spanmem.io.parquet.writer.encodings import WRITER_OPTIONS, EncodingChooser, without_deltas
from spanmem.io.parquet.writer.flat_writer import FlatParquetWriter
from spanmem.runtime import buffer_access
from spanmem.table import schemas
from spanmem.table.interop.to_arrow import exportable_batches, to_arrow_batch
from spanmem.table.layout import ArrowLayout, LayoutNode, PhysicalLayout, physical_layout_of
from spanmem.table.ops.category_order import with_one_dictionary
from spanmem.table.table import Table
from spanmem.threads import ThreadPool

MiB = 1 << 20
_COPIES = 3
"""The copies of a row group that a thread holds: in the host tier, encoded, and compressed."""
_GOOD_GROUP_BYTES = 16 * MiB
_MAX_GROUP_BYTES = 64 * MiB
OWN_KERNELS_FROM_BYTES = 8 * MiB
"""The smallest row group that repays loading the page kernels."""

TableProducer = Callable[[int], Iterable[Table]]
"""A function that gives a file's rows, in tables of about the bytes that it is asked for."""
_CreateSink = Callable[[str], AbstractContextManager[pa.NativeFile]]


def write_files(
    ctx: Context,
    staging: StagingFolder,
    schema: pa.Schema,
    files: Iterable[tuple[str, TableProducer]],
    allowance: int,
    on_rows: Callable[[int], None] | None = None,
    alike: bool = False,
) -> dict[str, PartFile]:
    """Write each named file durably, and return their entries for the manifest, by name.

    At most ``allowance`` host bytes are reserved for encoding. That sets how many files are encoded
    at once, and their row groups' size. Each thread takes a file when it is ready for it.
    Files are ``alike`` if any one is a fair sample of all, as hash partitions are.
    """
    runtime = ctx.runtime
    smallest_budget = min(pool.budget for pool in runtime.memory.pools.values())
    allowance = min(allowance, _COPIES * (smallest_budget // 4))
    useful_encoders = min(runtime.cores.count, length_hint(files, runtime.cores.count))
    encoders = max(min(allowance // (_COPIES * _GOOD_GROUP_BYTES), useful_encoders), 1)
    group_bytes = max(min(allowance // (_COPIES * encoders), _MAX_GROUP_BYTES), 1)
    queue = _FileWriteQueue(
        ctx,
        staging,
        schema,
        files,
        encoders=encoders,
        group_bytes=group_bytes,
        encodings=EncodingChooser(alike),
        on_rows=on_rows,
    )
    # There are twice as many threads as encoders, so that one encodes while a file becomes durable.
    with (
        closing(ctx.memory.reserve(encoders * (_COPIES - 1) * group_bytes, "host")),
        staging.streams(ctx, encoders) as create,
        ThreadPool("write", 2 * encoders) as pool,
    ):
        try:
            workers = [pool.submit(queue.write_until_empty, create) for _ in range(pool.count)]
            for worker in workers:
                with runtime.recorder.span("idle", "the writers"):
                    worker.result()
        except BaseException:
            queue.failed.set()
            raise
    return queue.written


class _FileWriteQueue:
    """The files that are left to write, of which several threads each take the next."""

    def __init__(
        self,
        ctx: Context,
        staging: StagingFolder,
        schema: pa.Schema,
        files: Iterable[tuple[str, TableProducer]],
        *,
        encoders: int,
        group_bytes: int,
        encodings: EncodingChooser,
        on_rows: Callable[[int], None] | None,
    ) -> None:
        self.written: dict[str, PartFile] = {}
        self.failed = threading.Event()
        """An event that stops every thread after its current row group."""
        self._recorder = ctx.runtime.recorder
        self._staging = staging
        self._schema = schema
        self._encodings = encodings
        self._on_rows = on_rows
        self._files = iter(files)
        self._files_lock = threading.Lock()
        self._encoder_slots = threading.Semaphore(encoders)
        self._export_schema = pa.schema(map(with_large_text, schema), schema.metadata)
        self._group_bytes = group_bytes
        # A reader builds one dictionary a row group, which small codes may not be able to index.
        has_small_codes = _has_small_codes(PhysicalLayout(schema.types))
        self._min_group_bytes = 0 if has_small_codes else group_bytes // 2

    def write_until_empty(self, create: _CreateSink) -> None:
        """Write files on this thread, until none is left or some thread has failed."""
        try:
            while not self.failed.is_set() and self._write_next(create):
                pass
        except BaseException:
            self.failed.set()
            raise

    def _write_next(self, create: _CreateSink) -> bool:
        """Write one file, or return False if none is left."""
        # The slot is released first, so that another thread encodes while this file is closed.
        with ExitStack() as until_durable, self._encoder_slots:
            with self._files_lock:
                file = None if self.failed.is_set() else next(self._files, None)
            if file is None:
                return False
            name, produce = file
            stored_name = self._staging.stored_name(name)
            groups = self._row_groups(produce(self._group_bytes))
            until_durable.enter_context(self._recorder.span("write", "opening and closing"))
            sink = until_durable.enter_context(create(stored_name))
            rows = self._encode(sink, groups)
            del file, produce, groups
        self.written[name] = describe_part(self._staging, stored_name, rows)
        return True

    def _encode(self, sink: pa.NativeFile, groups: Iterator[pa.Table]) -> int:
        """Write row groups as one Parquet file, and return their number of rows."""
        rows = 0
        group = next(groups, None)
        with _open_writer(sink, self._schema, group, self._encodings) as writer:
            while group and not self.failed.is_set():
                check_readable(group)
                check_orders_are_kept(group)
                with self._recorder.phase("write"), naming_the_column(group):
                    writer.write_table(group, row_group_size=len(group))
                    self._staging.start_flush(sink)
                rows += len(group)
                if self._on_rows:
                    self._on_rows(len(group))
                del group  # before the next one takes its memory
                group = next(groups, None)
        return rows

    def _row_groups(self, pieces: Iterable[Table]) -> Iterator[pa.Table]:
        """Join tables into row groups that are large enough. Each table is closed as it is used."""
        tables, nbytes = [], 0
        for piece in pieces:
            if len(piece):
                fault = schemas.difference(self._schema, piece.schema, "the output", "a table")
                if fault:
                    raise ValueError(f"the schemas disagree: {fault}")
                tables.append(with_tidy_dictionaries(_view_on_host(piece, self._export_schema)))
                nbytes += max(piece.nbytes, tables[-1].get_total_buffer_size())
            piece.close()
            if tables and nbytes >= self._min_group_bytes:
                yield _joined(tables)
                tables, nbytes = [], 0
        if tables:
            yield _joined(tables)


def describe_part(staging: StagingFolder, name: str, rows: int) -> PartFile:
    """Return the manifest's entry for a file that has been written."""
    with (staging.folder / name).open() as file:
        return PartFile(name, rows, file.size(), footer_checksum(read_footer_bytes(file)))


def _open_writer(
    sink: pa.NativeFile, schema: pa.Schema, first: pa.Table | None, encodings: EncodingChooser
) -> Any:
    """Open a writer for row groups like ``first``, whose footer names the types of ``schema``."""
    if first is None:
        return pq.ParquetWriter(sink, schema, **WRITER_OPTIONS)
    options = encodings.options_for(first)
    if first.nbytes >= OWN_KERNELS_FROM_BYTES:
        flat_writer = FlatParquetWriter.open(sink, schema, options)
        if flat_writer:
            return flat_writer
    writer = pq.ParquetWriter(sink, first.schema, **without_deltas(options))
    writer.add_key_value_metadata({"ARROW:schema": b64encode(schema.serialize()), **new_file_id()})
    return writer


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Make one row group. Its one dictionary must keep the order of an ordered column."""
    group = pa.concat_tables(tables)
    return pa.Table.from_arrays(list(map(with_one_dictionary, group.columns)), schema=group.schema)


def _view_on_host(table: Table, schema: pa.Schema) -> pa.Table:
    """View a table in the host tier, whose memory stays pinned until the result is collected."""
    layout = physical_layout_of(schema.types)
    fetch = partial(buffer_access.borrow_host_view, table.runtime)
    batches = exportable_batches(table.record_batches())
    views = [to_arrow_batch(batch.with_layout(layout), fetch, schema) for batch in batches]
    return pa.Table.from_batches(views, schema)


def _has_small_codes(layout: PhysicalLayout) -> bool:
    """Say whether any dictionary, at any depth, has codes of fewer than 32 bits."""

    def within(node: LayoutNode) -> bool:
        small = node.arrow_layout is ArrowLayout.DICTIONARY and node.type.bit_width < 32
        return small or any(map(within, node.children))

    return any(map(within, layout.columns))
