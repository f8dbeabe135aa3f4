"""Reads Parquet into tables, on several threads, within the host budget."""

import re
import threading
from collections import Counter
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
from spanmem.io.parquet.decoder.loading import RangeLoader
from spanmem.io.parquet.reader import budget as budgeting
from spanmem.io.parquet.reader.open_file import OpenParquetFile
from spanmem.io.parquet.reader.planning import ParquetScanPlan, RowGroup
from spanmem.io.parquet.reader.read_state import ParquetReadState
from spanmem.io.parquet.reader.row_groups import RowGroupReader
from spanmem.io.scan import reading
from spanmem.io.scan.read_ahead import read_ahead
from spanmem.table.layout import physical_layout_of
from spanmem.table.table import Table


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


def _row_bytes(plan: ParquetScanPlan, names: Sequence[str]) -> dict[int, float]:
    """Estimate the bytes of a row in some columns, for each file that is read."""
    return {file: plan.row_bytes(file, names) for file in plan.widths}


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
        self._plan = plan
        self._schema = schema
        self._groups = groups
        self._allowance = allowance
        tested = plan.predicate.schema.names if plan.predicate else []
        self._needed = list(dict.fromkeys(schema.names + tested)) if tested else schema.names
        self._row_bytes = _row_bytes(plan, self._needed)

    def tables(self, by_partition: bool) -> Generator[tuple[int, Table], None, None]:
        """Yield the rows in order, each table with its partition or -1."""
        if not self._groups:
            return
        runtime, plan = self._ctx.runtime, self._plan
        first_file = OpenParquetFile(plan, self._groups[0].file, self._needed)
        sizes = [group.rows * self._row_bytes[group.file] for group in self._groups]
        budget = budgeting.divide_allowance(self._ctx, first_file, sizes, self._allowance)
        files = [plan.listing.files[file] for file in {group.file for group in self._groups}]
        remote_sizes = [file.size for file in files if file.place.system]
        with ExitStack() as stack:
            loader = None
            if budget.kernel_limits:
                loader = stack.enter_context(closing(RangeLoader(runtime, budget.staging_bytes)))
            state = ParquetReadState(
                runtime=runtime,
                plan=plan,
                schema=self._schema,
                needed=self._needed,
                budget=budget,
                loader=loader,
                stopped=threading.Event(),
            )
            readers = self._readers(state, first_file)
            del first_file
            if remote_sizes:
                fetcher = RangeFetcher(runtime, self._allowance, max(remote_sizes))
                stack.callback(fetcher.close)
                fetches = (partial(_fetched, reader, fetcher) for reader in readers)
                fetched = read_ahead(fetches, self._fetch_threads(fetcher, budget), depth=1)
                readers = stack.enter_context(closing(fetched))
            tasks = ((reader.file if by_partition else -1, reader.read) for reader in readers)
            reserved = budget.threads * budget.reserved_bytes
            tables = reading.read_tables(self._ctx, state.schema, tasks, budget.threads, reserved)
            stack.enter_context(closing(tables))
            stack.callback(state.stopped.set)
            # The chain does not pass `close` on, so the threads are stopped before they are joined.
            yield from chain(tables)

    def _fetch_threads(self, fetcher: RangeFetcher, budget: budgeting.DecodingBudget) -> int:
        """Return enough threads to keep the requests busy, if what they fetch fits."""
        file_bytes = Counter[int]()
        for group in self._groups:
            file_bytes[group.file] += group.nbytes
        largest_group = max(group.nbytes for group in self._groups)
        largest_task = max(largest_group, min(budget.task_bytes // 2, max(file_bytes.values())), 1)
        return min(max(self._allowance // largest_task, 2), fetcher.concurrency)

    def _readers(
        self, state: ParquetReadState, opened: OpenParquetFile
    ) -> Iterator[RowGroupReader]:
        """Yield a reader for each large row group, and for small ones that follow each other.

        The readers of a file share its footer, which is freed with the last of them.
        """
        for file, groups in groupby(self._groups, lambda group: group.file):
            if file != opened.index:
                opened = OpenParquetFile(self._plan, file, self._needed)
            can_join = self._can_join_groups(file)
            joined: list[RowGroup] = []
            nbytes = 0.0
            for group in groups:
                size = group.rows * self._row_bytes[file]
                fits = can_join and nbytes + size <= state.budget.task_bytes
                if joined and not (fits and group.number == joined[-1].number + 1):
                    yield RowGroupReader(state, opened, joined)
                    joined, nbytes = [], 0
                joined.append(group)
                nbytes += size
            yield RowGroupReader(state, opened, joined)

    def _can_join_groups(self, file: int) -> bool:
        """Say whether a file's row groups can be read together.

        A column of Arrow's dictionary type has a dictionary for each row group.
        """
        needed = set(self._needed)
        stored = self._plan.unified.files[file].schema
        layout = physical_layout_of(field.type for field in stored if field.name in needed)
        return not layout.dictionaries


def _fetched(reader: RowGroupReader, fetcher: RangeFetcher) -> list[RowGroupReader]:
    """Download a reader's bytes, and return it as the one item of a producer for `read_ahead`."""
    reader.fetch(fetcher)
    return [reader]
