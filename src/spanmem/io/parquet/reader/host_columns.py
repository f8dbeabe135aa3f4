"""Supplies the columns of some row groups that the kernels do not, and accounts for what it holds.

Those are the columns that pyarrow decodes, and those that the file does not store.

The generators here hand a batch on as ``taken.pop()``, so that no local variable keeps it alive
while they are suspended.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from itertools import chain, islice
from operator import attrgetter

import pyarrow as pa

from spanmem.io.filesystems.paths import reporting_damage
from spanmem.io.parquet.reader.arrow_decoder import ArrowDecoder
from spanmem.io.parquet.reader.budget import band_width
from spanmem.io.parquet.reader.column_bands import ColumnBand
from spanmem.io.parquet.reader.open_file import OpenParquetFile
from spanmem.io.parquet.reader.planning import RowGroup
from spanmem.io.parquet.reader.read_state import ParquetReadState
from spanmem.io.scan import oversized
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Reservation
from spanmem.table.interop.importing import import_table
from spanmem.table.record_batch import RecordBatch

_MAX_NAMED_COLUMNS = 3


class HostColumns:
    """Reads the columns ``names`` of row groups that follow each other, on the host.

    ``source`` may be None if the file stores none of them. ``reasons`` says, for a profile, why the
    kernels left a column.
    """

    def __init__(
        self,
        state: ParquetReadState,
        opened: OpenParquetFile,
        groups: Sequence[RowGroup],
        source: pa.NativeFile | None,
        names: list[str],
        reasons: Mapping[str, str],
    ) -> None:
        self._state = state
        self._opened = opened
        self._names = names
        self._reasons = reasons
        self._first_row = groups[0].first_row
        self._rows = sum(group.rows for group in groups)
        self._held_bytes: dict[str, int] = {}
        """What pyarrow holds for each stored column, apart from the batch."""
        if stored := self._stored(names):
            numbers = [group.number for group in groups]
            budget = state.budget
            with self._reporting_damage(stored):
                layout = opened.arrow_layout()
                self._decoder = ArrowDecoder(source, layout, numbers, budget.batch_bytes)
                self._held_bytes = self._decoder.held_bytes(stored, budget.max_page_bytes)

    def fits_one_band(self) -> bool:
        """Say whether all the columns can be decoded together, with no page beyond the limit."""
        fits = sum(self._held_bytes.values()) <= self._state.budget.max_page_bytes
        return fits and len(self._names) <= self._band_width()

    def records(self, names: list[str]) -> Generator[pa.RecordBatch, None, None]:
        """Decode some columns. Other threads may wait until this is exhausted or closed."""
        stored = self._stored(names)
        with ExitStack() as held:
            if stored:
                records = self._checked(self._decode(stored, held), stored)
            else:
                held.enter_context(self._reserve(page_bytes=0))
                records = self._no_columns(names)
            first_row = self._first_row
            for record in records:
                self._state.check_not_stopped()
                taken = [self._state.plan.conform(record, self._opened.index, first_row, names)]
                first_row += len(record)
                del record
                yield taken.pop()

    def bands(self) -> list[ColumnBand]:
        """Split the columns into the fewest bands whose decoders each fit the limit."""
        width, max_bytes = self._band_width(), self._state.budget.max_page_bytes
        groups: list[list[str]] = []
        nbytes = 0
        for name in self._names:
            held_bytes = self._held_bytes.get(name, 0)
            if not groups or len(groups[-1]) == width or nbytes + held_bytes > max_bytes:
                groups.append([])
                nbytes = 0
            groups[-1].append(name)
            nbytes += held_bytes
        return [ColumnBand(partial(self._band, names), self._row_bytes(names)) for names in groups]

    def _band_width(self) -> int:
        batch_bytes = self._state.budget.batch_bytes
        if self._rows * self._row_bytes(self._names) <= 2 * batch_bytes:
            return len(self._names)
        return band_width(len(self._names), batch_bytes)

    def _band(self, names: list[str]) -> Generator[RecordBatch, None, None]:
        runtime = self._state.runtime
        with closing(self.records(names)) as records:
            tables = map(partial(import_table, runtime, limit=runtime.batch_bytes // 2), records)
            yield from chain.from_iterable(map(attrgetter("batches"), tables))

    def _stored(self, names: Sequence[str]) -> list[str]:
        return self._state.plan.stored_columns(self._opened.index, names)

    def _row_bytes(self, names: Sequence[str]) -> float:
        return self._state.plan.row_bytes(self._opened.index, names)

    def _reporting_damage(self, stored: Sequence[str]) -> AbstractContextManager[None]:
        """Report Arrow's errors as damage. Wrap only reading, and not a filter or a cast."""
        columns = "column " if len(stored) == 1 else "one of the columns "
        where = columns + _some_of([repr(name) for name in stored])
        return reporting_damage(self._opened.file.label, "Parquet", where)

    def _decode(self, stored: list[str], held: ExitStack) -> Iterator[pa.RecordBatch]:
        """Choose the decoder of some columns, and account for its memory until ``held`` closes."""
        max_page_bytes = self._state.budget.max_page_bytes
        nbytes = sum(self._held_bytes[name] for name in stored)
        decode = self._decoder.decode
        if nbytes > max_page_bytes and (fewer_bytes := self._decoder.held_by_large_pages(stored)):
            nbytes = fewer_bytes
            decode = self._decoder.decode_large_pages
        if nbytes > max_page_bytes:
            held.enter_context(oversized.admitted(self._state.runtime, nbytes - max_page_bytes))
        held.enter_context(self._reserve(min(nbytes, max_page_bytes)))
        return decode(stored)

    def _reserve(self, page_bytes: int) -> AbstractContextManager[object]:
        """Reserve what pages of this size and the batches need, beyond the thread's reservation."""
        budget = self._state.budget
        more = page_bytes + budget.batch_copies_bytes - budget.reserved_bytes
        if more <= 0:
            return nullcontext()
        return closing(Reservation(self._state.runtime.memory, Tier.HOST, more))

    def _no_columns(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield batches with no columns and the right row counts, when nothing stored is needed."""
        step = max(int(self._state.budget.batch_bytes / max(self._row_bytes(names), 1)), 1)
        for start in range(0, self._rows, step):
            yield pa.record_batch([pa.nulls(min(step, self._rows - start))], [""]).select([])

    def _checked(
        self, records: Iterable[pa.RecordBatch], stored: list[str]
    ) -> Iterator[pa.RecordBatch]:
        """Raise `DamagedData` unless the records are sound, and have the footer's rows."""
        explained = [f"{name} ({self._reasons.get(name, 'a small read')})" for name in stored]
        detail = f"pyarrow decodes {_some_of(explained)}"
        remaining, missing = iter(records), self._rows
        with self._reporting_damage(stored):
            while True:
                with self._state.runtime.recorder.span("read", detail):
                    taken = list(islice(remaining, 1))
                if not taken:
                    break
                taken[0].validate()
                missing -= len(taken[0])
                if missing < 0 or not len(taken[0]):
                    break
                yield taken.pop()
            if missing:
                raise pa.ArrowInvalid("its pages do not hold the rows that its footer states")


def _some_of(words: Sequence[str]) -> str:
    """List the first few words, and say how many others there are."""
    others = len(words) - _MAX_NAMED_COLUMNS
    return ", ".join(words[:_MAX_NAMED_COLUMNS]) + (f" and {others:,} more" if others > 0 else "")
