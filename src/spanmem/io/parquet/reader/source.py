"""Reads Parquet into tables, on several threads, within the host budget."""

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
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.parquet.reader.planning import ParquetScanPlan, RowGroup
from spanmem.io.parquet.reader.row_groups import (
    DecodingBudget,
    OpenParquetFile,
    ParquetReadState,
    RowGroupReader,
    band_width,
    row_bytes,
)
from spanmem.io.scan import reading
from spanmem.io.scan.read_ahead import read_ahead
from spanmem.table.layout import physical_layout_of
from spanmem.table.table import Table

MiB = 1 << 20
_COLUMN_BYTES = 3 * MiB
"""What a column's decoder holds: a page as stored, the same decompressed, and a dictionary."""
_MIN_BATCH_BYTES = 4 * MiB
_MIN_REMOTE_BATCH_BYTES = 32 * MiB  # since each batch takes a request of its own
OWN_KERNELS_FROM_BYTES = 64 * MiB
"""The smallest read that repays loading the page kernels."""
_KERNEL_COPIES = 2.5
"""The copies of a row group that those hold: as stored, decompressed, and the result."""


@dataclass(frozen=True)
class ParquetSource:
    """The `FileSource` of Parquet files. ``schema`` has the columns of the plan that are read."""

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
        files = self.plan.listing.fingerprint()
        if not self.plan.predicate:
            return files
        # Sorted, since the values of an isin may come from a set, in each process's own order.
        words = sorted(re.findall(r"[\w.]+|\S", str(self.plan.predicate)))
        digest = xxh3_64_hexdigest(repr(words).encode())
        return f"{files} with filter {digest[:8]}"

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
        if by_partition and self.partitioning:
            partitions = self.partitioning.partitions
            groups = [group for group in groups if group.file * ctx.size // partitions == ctx.rank]
        else:
            reading.refuse_partitions(by_partition, self.name)
            groups = reading.share_of_rank(groups, [group.nbytes for group in groups], ctx)
        reader = _ParquetRead(ctx, self.plan, self.schema, groups, allowance)
        return reader.tables(by_partition)


def _follows(group: RowGroup, previous: RowGroup) -> bool:
    return group.first_row == previous.first_row + previous.rows


def _row_bytes(plan: ParquetScanPlan, names: Sequence[str]) -> dict[int, float]:
    """Estimate the bytes of a row in some columns, for each file that is read."""
    return {file: row_bytes(plan, file, names) for file in plan.widths}


def _divide_allowance(
    ctx: Context, plan: ParquetScanPlan, needed: list[str], sizes: list[float], allowance: int
) -> DecodingBudget:
    """Choose the batch size and the number of threads, for row groups of these decoded sizes."""
    cores = ctx.runtime.cores.count
    total_bytes = sum(sizes)
    batch_copies = 3 if plan.predicate else 2
    stored_columns = sum(name not in plan.constants for name in needed)
    page_bytes = int(min(stored_columns * _COLUMN_BYTES, 2 * max(sizes, default=0)))

    # Smaller batches are worth it to keep each core busy, down to a point.
    is_remote = any(plan.listing.files[file].place.system for file in plan.widths)
    min_batch_bytes = _MIN_REMOTE_BATCH_BYTES if is_remote else _MIN_BATCH_BYTES
    core_bytes = min(allowance // cores - page_bytes, int(total_bytes))
    good_batch_bytes = max(core_bytes // batch_copies, min_batch_bytes)
    batch_bytes = reading.batch_bytes_within(ctx, min(good_batch_bytes, allowance // batch_copies))

    # The page kernels decode row groups whole. That is worth up to half of the threads.
    largest_batch = min(batch_bytes, total_bytes)
    all_copies_bytes = batch_copies * int(largest_batch)
    thread_bytes = all_copies_bytes + page_bytes + 1
    kernel_bytes = int(_KERNEL_COPIES * max(*sizes, largest_batch, 0))
    has_own_kernels = total_bytes >= OWN_KERNELS_FROM_BYTES
    if has_own_kernels and kernel_bytes * min(cores, len(sizes)) <= 2 * allowance:
        thread_bytes = max(thread_bytes, kernel_bytes)

    threads = max(min(allowance // thread_bytes, cores, len(sizes)), 1)
    thread_bytes = min(thread_bytes, allowance)
    share = allowance // threads
    return DecodingBudget(
        batch_bytes=batch_bytes,
        threads=threads,
        thread_bytes=thread_bytes,
        reserved_page_bytes=max(thread_bytes - all_copies_bytes, 0),
        max_page_bytes=max(share - all_copies_bytes, share // 2),
        has_own_kernels=has_own_kernels,
    )


class _ParquetRead:
    """One rank's read of its row groups, within an allowance of host memory."""

    def __init__(
        self,
        ctx: Context,
        plan: ParquetScanPlan,
        schema: pa.Schema,
        groups: list[RowGroup],
        allowance: int,
    ) -> None:
        self._ctx = ctx
        self._groups = groups
        self._allowance = allowance
        tested = plan.predicate.schema.names if plan.predicate else []
        needed = list(dict.fromkeys(schema.names + tested)) if tested else schema.names
        self._row_bytes = _row_bytes(plan, needed)
        sizes = [group.rows * self._row_bytes[group.file] for group in groups]
        self._state = ParquetReadState(
            runtime=ctx.runtime,
            plan=plan,
            schema=schema,
            needed=needed,
            budget=_divide_allowance(ctx, plan, needed, sizes, allowance),
            stopped=threading.Event(),
        )

    def tables(self, by_partition: bool) -> Generator[tuple[int, Table], None, None]:
        """Yield the rows in order, each table with its partition or -1."""
        state, budget = self._state, self._state.budget
        files = [state.plan.listing.files[group.file] for group in self._groups]
        remote_sizes = [file.size for file in files if file.place.system]
        with ExitStack() as stack:
            readers = self._readers()
            if remote_sizes:
                fetcher = RangeFetcher(state.runtime, self._allowance, max(remote_sizes))
                stack.callback(fetcher.close)
                fetches = (partial(_fetched, reader, fetcher) for reader in readers)
                fetched = read_ahead(fetches, self._fetch_threads(fetcher), depth=1)
                readers = stack.enter_context(closing(fetched))
            tasks = ((reader.file if by_partition else -1, reader.read) for reader in readers)
            reserved = budget.threads * budget.thread_bytes
            tables = reading.read_tables(self._ctx, state.schema, tasks, budget.threads, reserved)
            stack.enter_context(closing(tables))
            stack.callback(state.stopped.set)
            # The chain does not pass `close` on, so the threads are stopped before they are joined.
            yield from chain(tables)

    def _fetch_threads(self, fetcher: RangeFetcher) -> int:
        """Return enough threads to keep the requests busy, if their row groups fit."""
        largest = max((group.nbytes for group in self._groups), default=0)
        fitting = self._allowance // max(largest, 1)
        return min(max(fitting, 2), fetcher.concurrency)

    def _readers(self) -> Iterator[RowGroupReader]:
        """Yield a reader for each large row group, and for small ones that follow each other.

        The readers of a file share its footer, which is freed with the last of them.
        """
        state = self._state
        # Each band of a wide table's columns should have a batch's worth.
        bands = -(-len(state.needed) // band_width(len(state.needed), state.budget.batch_bytes))
        max_bytes = state.budget.batch_bytes * 0.85 * bands
        for file, groups in groupby(self._groups, lambda group: group.file):
            opened = OpenParquetFile(state, file)
            can_join = self._can_join_groups(file)
            joined: list[RowGroup] = []
            nbytes = 0.0
            for group in groups:
                size = group.rows * self._row_bytes[file]
                fits = can_join and nbytes + size <= max_bytes
                if joined and not (fits and _follows(group, joined[-1])):
                    yield RowGroupReader(state, opened, joined)
                    joined, nbytes = [], 0
                joined.append(group)
                nbytes += size
            yield RowGroupReader(state, opened, joined)

    def _can_join_groups(self, file: int) -> bool:
        """Say whether a file's row groups can be read together.

        pyarrow cannot read nested dictionaries across the end of a row group.
        """
        needed = set(self._state.needed)
        stored = self._state.plan.unified.files[file].schema
        layout = physical_layout_of(field.type for field in stored if field.name in needed)
        return not layout.dictionaries


def _fetched(reader: RowGroupReader, fetcher: RangeFetcher) -> list[RowGroupReader]:
    """Download a reader's bytes, and return it as the one item of a producer for `read_ahead`."""
    reader.fetch(fetcher)
    return [reader]
