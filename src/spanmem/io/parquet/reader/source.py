"""Reads Parquet into tables, on several threads, within the host budget."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, pairwise
from operator import attrgetter

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from spanmem.context import Context
from spanmem.io.filesystems.range_fetcher import RangeFetcher
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.parquet.decoder.loading import RangeLoader
from spanmem.io.parquet.reader import budget as budgeting
from spanmem.io.parquet.reader.joined_runs import MAX_JOINED_FILES, read_joined
from spanmem.io.parquet.reader.open_file import OpenParquetFile
from spanmem.io.parquet.reader.planning import ParquetScanPlan, RowGroup
from spanmem.io.parquet.reader.read_state import ParquetReadState
from spanmem.io.parquet.reader.row_groups import RowGroupReader
from spanmem.io.parquet.reader.zone_maps import gather_zone_map
from spanmem.io.predicates.zone_map import ZoneMap
from spanmem.io.scan import reading
from spanmem.io.scan.read_ahead import read_ahead
from spanmem.table.layout import physical_layout_of
from spanmem.table.table import Table

GroupFilter = Callable[[list[RowGroup]], list[RowGroup]]
"""A function that returns those of some row groups that are still wanted."""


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
        return self.bytes_in(self.plan.row_groups, self.schema.names)

    @property
    def partitioning(self) -> Partitioning | None:
        found = self.plan.partitioning
        return found if found and set(found.keys) <= set(self.schema.names) else None

    def select(self, names: Sequence[str]) -> "ParquetSource":
        return replace(self, schema=reading.select_columns(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        groups = self.share_of_rank(ctx, self.plan.row_groups, by_partition)
        return self.read_groups(ctx, groups, allowance, by_partition)

    def bytes_in(self, groups: Sequence[RowGroup], names: Sequence[str]) -> int:
        """Estimate the size in memory of some columns of some row groups."""
        widths = _row_bytes(self.plan, names)
        return int(sum(group.rows * widths[group.file] for group in groups))

    def zone_map(self, name: str, groups: Sequence[RowGroup]) -> ZoneMap:
        """Return what is known of a column in each of some row groups, which are in order."""
        return gather_zone_map(self.plan, name, groups)

    def share_of_rank(
        self, ctx: Context, groups: list[RowGroup], by_partition: bool
    ) -> list[RowGroup]:
        """Return this rank's share of some row groups, as `FileSource.read` defines it."""
        if by_partition and self.partitioning:
            partitions = self.partitioning.partitions
            return [group for group in groups if group.file * ctx.size // partitions == ctx.rank]
        reading.refuse_partitions(by_partition, self.name)
        if ctx.size == 1:
            return groups
        return reading.share_of_rank(groups, [group.nbytes for group in groups], ctx)

    def read_groups(
        self,
        ctx: Context,
        groups: list[RowGroup],
        allowance: int,
        by_partition: bool = False,
        still_wanted: GroupFilter = list,
    ) -> Generator[tuple[int, Table], None, None]:
        """Read just these row groups. ``still_wanted`` is asked shortly before each is read."""
        read = _ParquetRead(ctx, self.plan, self.schema, groups, allowance)
        return read.tables(by_partition, still_wanted)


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
        self._can_join: dict[int, bool] = {}

    def tables(
        self, by_partition: bool, still_wanted: GroupFilter
    ) -> Generator[tuple[int, Table], None, None]:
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
            joins_runs = budget.joins_runs and not (by_partition or remote_sizes)
            shares = map(still_wanted, self._shares(budget.task_bytes, joins_runs))
            readers = self._readers(state, first_file, filter(None, shares))
            del first_file
            if remote_sizes:
                fetcher = RangeFetcher(runtime, self._allowance, max(remote_sizes))
                stack.callback(fetcher.close)
                fetches = (partial(_fetched, run, fetcher) for runs in readers for run in runs)
                fetched = read_ahead(fetches, self._fetch_threads(fetcher, budget), depth=1)
                readers = stack.enter_context(closing(fetched))
            if not joins_runs:
                readers = ([run] for runs in readers for run in runs)
            tasks = (
                (runs[0].file if by_partition else -1, partial(read_joined, state, runs))
                for runs in readers
            )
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

    def _shares(self, task_bytes: int, joins_runs: bool) -> Iterator[list[RowGroup]]:
        """Yield the row groups of each task: a large one alone, and small ones together."""
        share: list[RowGroup] = []
        nbytes, files = 0.0, 0
        for file, groups in groupby(self._groups, attrgetter("file")):
            can_join, row_bytes = self._can_join_groups(file), self._row_bytes[file]
            if share and not (joins_runs and can_join and files < MAX_JOINED_FILES):
                yield share
                share, nbytes, files = [], 0, 0
            files += 1
            for group in groups:
                size = group.rows * row_bytes
                if share and not (can_join and nbytes + size <= task_bytes):
                    yield share
                    share, nbytes, files = [], 0, 1
                share.append(group)
                nbytes += size
        yield share

    def _readers(
        self, state: ParquetReadState, opened: OpenParquetFile, shares: Iterable[list[RowGroup]]
    ) -> Iterator[list[RowGroupReader]]:
        """Yield, for each share, a reader for each run of row groups that follow each other.

        The readers of a file share its footer, which is freed with the last of them.
        """
        for share in shares:
            readers = []
            for run in _runs(share):
                if run[0].file != opened.index:
                    opened = OpenParquetFile(self._plan, run[0].file, self._needed)
                readers.append(RowGroupReader(state, opened, run))
            yield readers

    def _can_join_groups(self, file: int) -> bool:
        """Say whether a file's row groups can be read together.

        A column of Arrow's dictionary type has a dictionary for each row group.
        """
        stored = self._plan.unified.files[file].schema
        if id(stored) not in self._can_join:  # Files that are alike share one schema object.
            needed = set(self._needed)
            layout = physical_layout_of(field.type for field in stored if field.name in needed)
            self._can_join[id(stored)] = not layout.dictionaries
        return self._can_join[id(stored)]


def _runs(groups: list[RowGroup]) -> list[list[RowGroup]]:
    """Divide row groups into runs of those that follow each other in one file."""
    runs = [[groups[0]]]
    for before, group in pairwise(groups):
        if group.number != before.number + 1 or group.file != before.file:
            runs.append([])
        runs[-1].append(group)
    return runs


def _fetched(reader: RowGroupReader, fetcher: RangeFetcher) -> list[list[RowGroupReader]]:
    """Download a reader's bytes, and return it as the one item of a producer for `read_ahead`."""
    reader.fetch(fetcher)
    return [[reader]]
