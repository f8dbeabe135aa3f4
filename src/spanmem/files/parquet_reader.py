"""Parquet into tables, on several threads, within the host budget."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.context import Context
from spanmem.files.ahead import in_order
from spanmem.files.parquet_decoding import decode
from spanmem.files.scan import RowGroup, Scan, naming_the_file
from spanmem.table.form import Form
from spanmem.table.table import Table

MiB = 1 << 20
_COLUMN_BYTES = 3 * MiB  # a page as stored, the same decompressed, and a dictionary


def read(ctx: Context, scan: Scan, row_groups: list[RowGroup]) -> Generator[Table, None, None]:
    """The rows of some row groups, in order.

    A quarter of the host budget at most is reserved for pyarrow's decoding, and that sets how many
    threads decode. Tables that wait for the consumer can spill.
    """
    memory, allowance = ctx._manager, ctx.memory.host_budget // 4
    batch_bytes = min(memory.batch_bytes // 2, 32 * MiB)
    largest = max((group.nbytes for group in row_groups), default=0)
    each = 2 * batch_bytes + min(len(scan.schema) * _COLUMN_BYTES, 2 * largest)
    threads = max(min(allowance // each, memory.cores.count, len(row_groups)), 1)
    reader = _Reader(ctx, scan, batch_bytes)
    producers = (partial(reader.tables, run) for run in reader.runs(row_groups))
    with (
        ctx.memory.reserve(min(threads * each, allowance), "host"),
        closing(in_order(producers, threads, depth=4)) as tables,
    ):
        yield from tables


class _Reader:
    def __init__(self, ctx: Context, scan: Scan, batch_bytes: int) -> None:
        self._ctx, self._scan, self._batch_bytes = ctx, scan, batch_bytes
        self._buffer_bytes = min(max(16 * MiB // max(len(scan.schema), 1), 16 << 10), MiB)
        # pyarrow cannot read nested dictionaries across the end of a row group.
        self._joins_groups = not Form(scan.schema.types).dictionaries
        self._lock = threading.Lock()
        self._footer: tuple[int, Any] = (-1, None)

    def runs(self, row_groups: list[RowGroup]) -> Iterator[list[RowGroup]]:
        """Small row groups of one file are read together."""
        run, nbytes = list[RowGroup](), 0
        for group in row_groups:
            fits = nbytes + group.nbytes <= self._batch_bytes // 2 and self._joins_groups
            if run and not (fits and group.file == run[0].file):
                yield run
                run, nbytes = [], 0
            run.append(group)
            nbytes += group.nbytes
        if run:
            yield run

    def tables(self, run: list[RowGroup]) -> Iterator[Table]:
        records = self._records(run)
        while True:
            with self._ctx._manager.recorder.phase("read"):
                if (record := next(records, None)) is None:
                    return
                taken = [Table.from_arrow(record, self._ctx)]
                del record
            yield taken.pop()

    def _records(self, run: list[RowGroup]) -> Iterator[pa.RecordBatch]:
        index, numbers = run[0].file, [group.number for group in run]
        with naming_the_file(self._scan.files[index]):
            records = decode(partial(self._open, index), numbers, self._batch_bytes)
            yield from map(partial(self._complete, index), records)

    def _complete(self, index: int, record: pa.RecordBatch) -> pa.RecordBatch:
        constants = [pa.repeat(values[index], len(record)) for values in self._scan.constants]
        return pa.RecordBatch.from_arrays([*record.columns, *constants], schema=self._scan.schema)

    def _open(self, index: int, as_dictionaries: list[int]) -> pq.ParquetFile:
        path = self._scan.files[index]
        with self._lock:
            if self._footer[0] != index:
                self._footer = index, pq.read_metadata(path)
            metadata = self._footer[1]
        return pq.ParquetFile(
            path,
            metadata=metadata,
            read_dictionary=as_dictionaries or None,
            coerce_int96_timestamp_unit=self._scan.int96_unit,
            pre_buffer=False,
            buffer_size=self._buffer_bytes,
            page_checksum_verification=True,
        )
