"""Parquet into tables, on several threads, within the host budget."""

import re
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from spanmem.context import Context
from spanmem.io.filesystems.range_fetcher import RangeFetcher
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.parquet.reader.planning import ParquetScanPlan, RowGroup
from spanmem.io.parquet.reader.row_groups import (
    OpenParquetFile,
    ParquetReadState,
    RowGroupReader,
    band_width,
    row_bytes,
)
from spanmem.io.scan import reading
from spanmem.io.scan.read_ahead import read_ahead
from spanmem.io.scan.source import Partitioning
from spanmem.table.layout import physical_layout_of
from spanmem.table.table import Table

MiB = 1 << 20
_COLUMN_BYTES = 3 * MiB  # a page as stored, the same decompressed, and a dictionary
_LEAST_BATCH_BYTES = 4 * MiB
_LEAST_REMOTE_BATCH_BYTES = 32 * MiB  # since each batch takes a request of its own
OWN_KERNELS_FROM_BYTES = 64 * MiB  # less does not repay loading them
_WHOLE_COPIES = 2.5  # of a row group that they decode: as stored, decompressed, and the result


@dataclass(frozen=True)
class ParquetSource:
    """A `Source`."""

    plan: ParquetScanPlan
    schema: pa.Schema

    @property
    def listing(self) -> FileListing:
        return self.plan.listing

    @property
    def name(self) -> str:
        return self.plan.listing.name

    @property
    def description(self) -> str:
        where = f", where {self.plan.predicate}" if self.plan.predicate else ""
        return self.plan.listing.describe("Parquet") + where

    @property
    def fingerprint(self) -> str:
        # Sorted, since the values of an isin may come from a set, in each process's own order.
        words = repr(sorted(re.findall(r"[\w.]+|\S", str(self.plan.predicate))))
        where = (
            f" with filter {xxh3_64_hexdigest(words.encode())[:8]}" if self.plan.predicate else ""
        )
        return self.plan.listing.fingerprint() + where

    @property
    def rows(self) -> int | None:
        return None if self.plan.predicate else sum(group.rows for group in self.plan.row_groups)

    @property
    def nbytes(self) -> int:
        widths = _row_bytes(self.plan, self.schema.names)
        return int(sum(group.rows * widths[group.file] for group in self.plan.row_groups))

    @property
    def partitioning(self) -> Partitioning | None:
        found = self.plan.partitioning
        return found if found and set(found.keys) <= set(self.schema.names) else None

    def select(self, names: Sequence[str]) -> "ParquetSource":
        return replace(self, schema=reading.select_columns(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        groups = self.plan.row_groups
        if by_partition and (known := self.partitioning):
            groups = [g for g in groups if g.file * ctx.size // known.partitions == ctx.rank]
        else:
            reading.refuse_partitions(by_partition, self.name)
            groups = reading.share_of_rank(groups, [group.nbytes for group in groups], ctx)
        reader = _ParquetRead(ctx, self.plan, self.schema, groups, allowance)
        return reader.tables(by_partition)


def _follows(group: RowGroup, previous: RowGroup) -> bool:
    return group.first_row == previous.first_row + previous.rows


def _row_bytes(scan: ParquetScanPlan, names: Sequence[str]) -> dict[int, float]:
    return {file: row_bytes(scan, file, names) for file in scan.widths}


class _ParquetRead:
    """The allowance sets how large a batch is, and how many threads decode."""

    def __init__(
        self,
        ctx: Context,
        scan: ParquetScanPlan,
        schema: pa.Schema,
        groups: list[RowGroup],
        allowance: int,
    ) -> None:
        self._ctx, self._scan, self._schema = ctx, scan, schema
        self._groups, self._allowance = groups, allowance
        tested = scan.predicate.schema.names if scan.predicate else []
        self._needed = list(dict.fromkeys(schema.names + tested)) if tested else schema.names
        stored = [name for name in self._needed if name not in scan.constants]
        self._row_bytes = _row_bytes(scan, self._needed)
        sizes = [group.rows * self._row_bytes[group.file] for group in groups]
        copies, cores = 3 if scan.predicate else 2, ctx.runtime.cores.count
        pages = int(min(len(stored) * _COLUMN_BYTES, 2 * max(sizes, default=0)))
        is_remote = any(scan.listing.files[file].place.system for file in scan.widths)
        # Smaller batches are worth it to keep each core busy, down to a point.
        least = _LEAST_REMOTE_BATCH_BYTES if is_remote else _LEAST_BATCH_BYTES
        good = max(min(allowance // cores - pages, int(sum(sizes))) // copies, least)
        self._batch_bytes = reading.batch_bytes_within(ctx, min(good, allowance // copies))
        batches = copies * int(min(self._batch_bytes, sum(sizes)))
        each = batches + pages + 1
        whole = int(_WHOLE_COPIES * max(*sizes, min(self._batch_bytes, sum(sizes)), 0))
        self._has_own_kernels = sum(sizes) >= OWN_KERNELS_FROM_BYTES
        if self._has_own_kernels and whole * min(cores, len(groups)) <= 2 * allowance:
            each = max(each, whole)
        self._threads = max(min(allowance // each, cores, len(groups)), 1)
        self._reserved = min(self._threads * each, allowance)
        share = allowance // self._threads
        self._job = ParquetReadState(
            runtime=ctx.runtime,
            plan=scan,
            schema=schema,
            needed=self._needed,
            batch_bytes=self._batch_bytes,
            thread_bytes=min(each, allowance),
            reserved_page_bytes=max(min(each, allowance) - batches, 0),
            max_page_bytes=max(share - batches, share // 2),
            has_own_kernels=self._has_own_kernels,
            stopped=threading.Event(),
        )

    def tables(self, by_partition: bool) -> Generator[tuple[int, Table], None, None]:
        """Yield the rows in order, each table with its partition or -1."""
        with ExitStack() as stack:
            runs = self._runs()
            files = [self._scan.listing.files[group.file] for group in self._groups]
            if remote := [file.size for file in files if file.place.system]:
                fetcher = RangeFetcher(self._ctx.runtime, self._allowance, max(remote))
                stack.callback(fetcher.close)
                fetches = (partial(_fetched, run, fetcher) for run in runs)
                ahead = read_ahead(fetches, self._runs_to_fetch_ahead(fetcher), depth=1)
                runs = stack.enter_context(closing(ahead))
            tasks = ((run.file if by_partition else -1, run.read) for run in runs)
            tables = reading.read_tables(
                self._ctx, self._schema, tasks, self._threads, self._reserved
            )
            stack.enter_context(closing(tables))
            stack.callback(self._job.stopped.set)
            # The chain does not pass `close` on, so the threads are stopped before they are joined.
            yield from chain(tables)

    def _runs_to_fetch_ahead(self, fetcher: RangeFetcher) -> int:
        """Enough to keep the requests busy, but if they are large, no more than the allowance."""
        largest = max((group.nbytes for group in self._groups), default=0)
        return min(max(self._allowance // max(largest, 1), 2), fetcher.concurrency)

    def _runs(self) -> Iterator[RowGroupReader]:
        """Small row groups that follow each other in a file are read together.

        The runs of a file share its footer, which is freed with the last of them.
        """
        # Each band of a wide table's columns should have a batch's worth.
        bands = -(-len(self._needed) // band_width(len(self._needed), self._batch_bytes))
        max_bytes = self._batch_bytes * 0.85 * bands
        for file, groups in groupby(self._groups, lambda group: group.file):
            opened, joins = OpenParquetFile(self._job, file), self._can_join_groups(file)
            run, nbytes = list[RowGroup](), 0.0
            for group in groups:
                size = group.rows * self._row_bytes[file]
                fits = nbytes + size <= max_bytes and joins
                if run and not (fits and _follows(group, run[-1])):
                    yield RowGroupReader(self._job, opened, run)
                    run, nbytes = [], 0
                run.append(group)
                nbytes += size
            yield RowGroupReader(self._job, opened, run)

    def _can_join_groups(self, file: int) -> bool:
        """pyarrow cannot read nested dictionaries across the end of a row group."""
        needed = set(self._needed)
        stored = self._scan.unified.files[file].schema
        return not physical_layout_of(
            field.type for field in stored if field.name in needed
        ).dictionaries


def _fetched(run: RowGroupReader, fetcher: RangeFetcher) -> list[RowGroupReader]:
    run.fetch(fetcher)
    return [run]
