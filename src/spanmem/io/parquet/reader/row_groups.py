"""Reads some neighbouring row groups: chooses each column's decoder, and filters the rows."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.filesystems.disk_reads import DiskFile
from spanmem.io.filesystems.paths import reporting_damage
from spanmem.io.filesystems.range_fetcher import FetchedFile, RangeFetcher
from spanmem.io.parquet.decoder.page_decoder import PagedBand, plan_bands
from spanmem.io.parquet.decoder.paged_file import PagedFile
from spanmem.io.parquet.reader import small_text
from spanmem.io.parquet.reader.column_bands import ColumnBand, join_bands
from spanmem.io.parquet.reader.host_columns import HostColumns
from spanmem.io.parquet.reader.open_file import OpenParquetFile
from spanmem.io.parquet.reader.planning import RowGroup
from spanmem.io.parquet.reader.read_state import ParquetReadState
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.layout import as_large
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


class RowGroupReader:
    """Reads row groups that follow each other in one file."""

    def __init__(
        self, state: ParquetReadState, opened: OpenParquetFile, groups: list[RowGroup]
    ) -> None:
        self.file = groups[0].file
        self._state = state
        self.opened = opened
        self._groups = groups
        self.numbers = [group.number for group in groups]
        self._fetched: FetchedFile | None = None

    def fetch(self, fetcher: RangeFetcher) -> None:
        """Download the column chunks that `read` will need, if the file lies on a store."""
        opened = self.opened
        if opened.stored and opened.file.place.system:
            with self._reporting_damage():
                starts, ends = opened.byte_ranges(self.numbers)
                self._fetched = fetcher.fetch(opened.file, opened.remote, starts, ends)

    def read(self) -> Iterator[pa.RecordBatch | RecordBatch]:
        """Yield the chosen columns of the rows that pass the filter."""
        state = self._state
        with ExitStack() as stack:
            if self._fetched:
                stack.callback(self._fetched.close)
            if self.opened.stored:
                self.opened.footer()
            paged_bands, reasons = self._paged_bands(stack)
            paged_names = [name for band in paged_bands for name in band.names]
            is_paged = set(paged_names).__contains__
            host_names = [name for name in state.needed if not is_paged(name)]
            host = self._host_columns(stack, host_names, reasons)

            if not paged_bands and host.fits_one_band():
                records = stack.enter_context(closing(host.records(host_names)))
                predicate = state.plan.predicate
                keep = predicate and partial(predicate.keep, names=state.schema.names)
                kept = map(keep, records) if keep else records
                code_text = partial(small_text.with_coded_text, state.runtime)
                yield from map(code_text, kept) if self._is_tiny_table() else kept
                return
            bands = [*map(self._as_column_band, paged_bands), *host.bands()]
            if len(bands) == 1 and paged_bands:
                batches = stack.enter_context(closing(bands[0].read()))
            else:
                limits = state.budget.kernel_limits or state.budget
                batches = stack.enter_context(closing(join_bands(bands, limits.batch_bytes)))
            positions = {name: index for index, name in enumerate(paged_names + host_names)}
            yield from filter(None, map(partial(self._kept_rows, positions), batches))

    def _is_tiny_table(self) -> bool:
        """Say whether the scan is of one row group with few rows."""
        groups = self._state.plan.row_groups
        return len(groups) == 1 and groups[0].rows <= small_text.MAX_ROWS

    def _reporting_damage(self) -> AbstractContextManager[None]:
        return reporting_damage(self.opened.file.label, "Parquet")

    def _paged_bands(self, stack: ExitStack) -> tuple[list[PagedBand], dict[str, str]]:
        """Return the bands that the kernels decode, and why they leave each other stored column."""
        state, opened = self._state, self.opened
        if not (state.loader and state.budget.kernel_limits and opened.stored):
            is_profiled = opened.stored and state.runtime.recorder.watchers
            return [], opened.paged_columns()[1] if is_profiled else {}
        columns, reasons = opened.paged_columns()
        if not columns:
            return [], reasons
        reader = self._fetched or stack.enter_context(
            closing(DiskFile(opened.file, state.loader.lanes))
        )
        file = PagedFile(
            runtime=state.runtime,
            loader=state.loader,
            limits=state.budget.kernel_limits,
            footer=opened.footer(),
            size=opened.file.size,
            reader=reader,
        )
        with self._reporting_damage(), self._state.turn():
            bands, declined = plan_bands(file, columns, self.numbers)
        return bands, reasons | declined

    def _host_columns(
        self, stack: ExitStack, names: list[str], reasons: dict[str, str]
    ) -> HostColumns:
        source = None
        if self._state.plan.stored_columns(self.file, names):
            with self._reporting_damage():
                fetched = self._fetched
                source = pa.PythonFile(fetched, "r") if fetched else self.opened.file.open()
            stack.enter_context(source)
        return HostColumns(self._state, self.opened, self._groups, source, names, reasons)

    def _as_column_band(self, band: PagedBand) -> ColumnBand:
        def read() -> Generator[RecordBatch, None, None]:
            with self._reporting_damage(), closing(band.read()) as batches:
                while True:
                    self._state.check_not_stopped()
                    with self._state.turn():
                        taken = list(islice(batches, 1))
                    if not taken:
                        return
                    yield taken.pop()  # so that no local keeps the batch alive meanwhile

        return ColumnBand(read, band.row_bytes)

    def _kept_rows(self, positions: dict[str, int], batch: RecordBatch) -> RecordBatch | None:
        """Return the result's columns of the rows that pass the filter, or None if none does."""
        state = self._state
        chosen = batch.select([positions[name] for name in state.schema.names])
        predicate = state.plan.predicate
        if not predicate:
            return chosen

        # The filter is pyarrow's expression, so the columns that it tests go to the host.
        fields = map(state.plan.schema.field, predicate.schema.names or state.needed[:1])
        schema = pa.schema(field.with_type(as_large(field.type) or field.type) for field in fields)
        tested = batch.select([positions[name] for name in schema.names])
        records = Table.from_record_batches(state.runtime, schema, [tested]).arrow_batches()
        matches = pa.concat_arrays([predicate.matches(record) for record in records])
        if matches.true_count in (0, batch.rows):
            return chosen if matches.true_count else None
        rows = pc.indices_nonzero(matches).to_numpy().astype(np.int32)
        return chosen.take(FlatColumn.from_array(state.runtime, rows, INT32))
