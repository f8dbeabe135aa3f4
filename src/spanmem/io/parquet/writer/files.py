"""Writes tables into Parquet files, on several threads, within the budgets."""

import threading
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from operator import length_hint
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.context import Context
from spanmem.io.commit.disk import StagingFolder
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
from spanmem.table.functions.columns import exportable
from spanmem.table.interop.to_arrow import to_record_batch
from spanmem.table.layout import ArrowLayout, LayoutNode, PhysicalLayout, physical_layout_of
from spanmem.table.ops.category_order import with_one_dictionary
from spanmem.table.table import Table

MiB = 1 << 20
_COPIES = 3  # of a row group: in the host tier, encoded, and compressed
_GOOD_GROUP_BYTES = 16 * MiB
OWN_KERNELS_FROM_BYTES = 8 * MiB  # in a row group; less does not repay loading them

TableProducer = Callable[[int], Iterable[Table]]
"""Gives a file's rows in tables of about this many bytes."""


def write_files(
    ctx: Context,
    draft: StagingFolder,
    schema: pa.Schema,
    files: Iterable[tuple[str, TableProducer]],
    allowance: int,
    on_rows: Callable[[int], None] | None = None,
    alike: bool = False,
) -> dict[str, PartFile]:
    """Write each named file durably, and say what became of it.

    At most ``allowance`` host bytes are reserved for encoding. That sets how many files are encoded
    at once, and their row groups' size. Each thread takes a file when it is ready for it.
    Files are ``alike`` if any one is a fair sample of all, as hash partitions are.
    """
    runtime = ctx.runtime
    room = min(pool.budget for pool in runtime.memory.pools.values()) // 4
    allowance = min(allowance, _COPIES * room)
    most = min(runtime.cores.count, length_hint(files, runtime.cores.count))
    threads = max(min(allowance // (_COPIES * _GOOD_GROUP_BYTES), most), 1)
    group_bytes = max(min(allowance // (_COPIES * threads), 64 * MiB), 1)
    waiting, lock, failed = iter(files), threading.Lock(), threading.Event()
    # A reader builds one dictionary for a row group, which small codes may not be able to index.
    least_bytes = 0 if _has_small_codes(PhysicalLayout(schema.types)) else group_bytes // 2
    handed = pa.schema(map(with_large_text, schema), schema.metadata)
    written, encodings = dict[str, PartFile](), EncodingChooser(alike)
    turns = threading.Semaphore(threads)

    def work() -> None:
        try:
            while not failed.is_set() and write_next():
                pass
        except BaseException:
            failed.set()
            raise

    def write_next() -> bool:
        """Write one file, if any is left. Another thread encodes while it becomes durable."""
        with ExitStack() as until_durable, turns:
            with lock:
                if failed.is_set() or (file := next(waiting, None)) is None:
                    return False
            name, stored_name = file[0], draft.stored_name(file[0])
            groups = _row_groups(file[1](group_bytes), schema, handed, least_bytes)
            until_durable.enter_context(runtime.recorder.span("write", "opening and closing"))
            sink = until_durable.enter_context(create(stored_name))
            rows = encode(sink, groups)
            del file, groups
        written[name] = describe_part(draft, stored_name, rows)
        return True

    def encode(sink: pa.NativeFile, groups: Iterator[pa.Table]) -> int:
        rows, group = 0, next(groups, None)
        with _open(sink, schema, group, encodings) as writer:
            while group and not failed.is_set():
                check_readable(group)
                check_orders_are_kept(group)
                with runtime.recorder.phase("write"), naming_the_column(group):
                    writer.write_table(group, row_group_size=len(group))
                    draft.start_flush(sink)
                rows += len(group)
                if on_rows:
                    on_rows(len(group))
                del group
                group = next(groups, None)
        return rows

    with (
        closing(ctx.memory.reserve(threads * (_COPIES - 1) * group_bytes, "host")),
        draft.streams(ctx, threads) as create,
        ThreadPoolExecutor(2 * threads, "spanmem-write") as pool,
    ):
        try:
            for worker in [pool.submit(work) for _ in range(2 * threads)]:
                with runtime.recorder.span("idle", "the writers"):
                    worker.result()
        except BaseException:
            failed.set()
            raise
    return written


def describe_part(draft: StagingFolder, name: str, rows: int) -> PartFile:
    """Return the manifest's entry for a file that has been written."""
    with (draft.folder / name).open() as file:
        return PartFile(name, rows, file.size(), footer_checksum(read_footer_bytes(file)))


def _open(
    sink: pa.NativeFile, schema: pa.Schema, first: pa.Table | None, chosen: EncodingChooser
) -> Any:
    """Open a writer for row groups like ``first``, whose footer names the types of ``schema``."""
    if first is None:
        return pq.ParquetWriter(sink, schema, **WRITER_OPTIONS)
    options = chosen.options_for(first)
    if first.nbytes >= OWN_KERNELS_FROM_BYTES and (
        own := FlatParquetWriter.open(sink, schema, options)
    ):
        return own
    writer = pq.ParquetWriter(sink, first.schema, **without_deltas(options))
    writer.add_key_value_metadata({"ARROW:schema": b64encode(schema.serialize()), **new_file_id()})
    return writer


def _row_groups(
    pieces: Iterable[Table], schema: pa.Schema, handed: pa.Schema, least_bytes: int
) -> Iterator[pa.Table]:
    tables, nbytes = [], 0
    for piece in pieces:
        if len(piece):
            if fault := schemas.difference(schema, piece.schema, "the output", "a table"):
                raise ValueError(f"the schemas disagree: {fault}")
            tables.append(with_tidy_dictionaries(_in_place(piece, handed)))
            nbytes += max(piece.nbytes, tables[-1].get_total_buffer_size())
        piece.close()
        if tables and nbytes >= least_bytes:
            yield _joined(tables)
            tables, nbytes = [], 0
    if tables:
        yield _joined(tables)


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Make one row group. Its one dictionary must keep the order of an ordered column."""
    group = pa.concat_tables(tables)
    return pa.Table.from_arrays(list(map(with_one_dictionary, group.columns)), schema=group.schema)


def _in_place(piece: Table, handed: pa.Schema) -> pa.Table:
    """View a table in the host tier, whose memory stays held until the result is collected."""
    runtime, form = piece._runtime, physical_layout_of(handed.types)
    fetch = partial(buffer_access.borrow_host_view, runtime)
    batches = exportable(runtime, piece.layout, piece._batches)
    return pa.Table.from_batches([to_record_batch(form, b, fetch, handed) for b in batches], handed)


def _has_small_codes(form: PhysicalLayout) -> bool:
    def within(node: LayoutNode) -> bool:
        small = node.arrow_layout is ArrowLayout.DICTIONARY and node.type.bit_width < 32
        return small or any(map(within, node.children))

    return any(map(within, form.columns))
