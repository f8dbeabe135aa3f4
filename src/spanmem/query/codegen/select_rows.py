"""Runs a pipeline into a batch, with one kernel and one wait.

The kernel first counts the rows that come out. It then writes their computed columns, and which row
of each input they came from. The other columns are gathered afterwards, and only for those rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spanmem.query.codegen.kernel import GeneratedKernel, method
from spanmem.query.codegen.outputs import POSITION, OutputArrays, OutputColumns
from spanmem.query.codegen.pipeline import NeedsInterpreting, ProbeStep, Step
from spanmem.query.codegen.row_code import (
    SOURCE_ROW,
    ComputedColumn,
    PipelineColumn,
    RowCode,
    RowSource,
    StoredColumn,
    type_of,
)
from spanmem.query.codegen.steps import write_steps
from spanmem.runtime.scalars import DeviceScalars, allocate_filled
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import BOOL, INT32, FlatColumn
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import scan_totals
from spanmem.table.record_batch import RecordBatch, max_batch_bytes, max_batch_rows

# As in select_rows.cuh.
_THREADS = 256
_TILE = 1024
_TILES_A_BLOCK = 8


class _SelectJob(NamedTuple):
    """The ``SelectJob`` struct of select_rows.cuh."""

    rows: int
    writes: int
    passed: int
    tile_totals: int
    failed: int


@dataclass(frozen=True)
class _Selection:
    """What the kernel found. ``row_numbers`` lacks a source whose rows all come out, in order."""

    columns: Sequence[PipelineColumn]
    rows: int
    computed: Sequence[FlatColumn]
    row_numbers: dict[RowSource, FlatColumn]
    marks: FlatColumn | None


def select_rows(batch: RecordBatch, steps: Sequence[Step]) -> RecordBatch | None:
    """Return the rows that come out of some steps, in order, or None if none does.

    Raises `TakeTooLarge` if they are too many for a batch, and may raise `NeedsInterpreting`.
    """

    def operation(work: Work) -> _Selection:
        with RowCode(work, batch) as row:
            return _SelectKernel(row, steps).run()

    found = run_operator(batch.runtime, operation)
    result = _gathered(batch, found) if found.rows else None
    last = steps[-1]
    if found.marks and isinstance(last, ProbeStep) and last.on_marks:
        last.on_marks(found.marks)
    return result


class _SelectKernel:
    """Writes the end of the row's code, which stores what comes out, and runs the kernel."""

    def __init__(self, row: RowCode, steps: Sequence[Step]) -> None:
        self._row, self._batch = row, row.source.batch
        self._work = work = row.work
        last = steps[-1]
        self._marked_rows = last.build.rows if isinstance(last, ProbeStep) and last.on_marks else 0
        self._marks = allocate_filled(work, self._marked_rows) if self._marked_rows else None
        write_steps(row, steps, self._marks.address if self._marks else 0)

        # These are computed while counting too, so that one wait also tells whether any fails.
        computed = [column for column in row.columns if isinstance(column, ComputedColumn)]
        values = [row.value(column) for column in computed]
        self._computed = OutputColumns(work, row.code)
        self._numbers: dict[RowSource, OutputArrays] = {}
        with row.code.block("if (WRITES)"):
            for column, value in zip(computed, values, strict=True):
                self._computed.store(type_of(column), value)
            for source in _positions_by_source(row.columns):
                arrays = OutputArrays(work, row.code)
                array = arrays.add(4)
                row.code.line(f"if ({array.code}) ((int*){array.code})[{POSITION}] = {source.row};")
                self._numbers[source] = arrays
        row.code.line(f"{POSITION}++;")
        row.close_blocks()

    def run(self) -> _Selection:
        row, rows = self._row, self._batch.rows
        if not (row.may_drop or len(self._computed)):
            return _Selection(row.columns, rows, [], {}, None)
        signature = f"visit(const int {SOURCE_ROW}, bool& failed, i64& {POSITION})"
        members = [
            f"static constexpr bool MAY_REPEAT = {str(row.may_repeat).lower()};",
            "template <bool WRITES>",
            method(signature, row.code.take_lines()),
        ]
        kernel = GeneratedKernel(self._work, row.code, "select_rows", members, _THREADS)
        count = self._count_and_write(kernel) if row.may_drop else self._write_all(kernel)

        marks = None
        if self._marks:
            flags = self._work.make_spillable(self._marks), 0
            marks = FlatColumn(BOOL, self._marked_rows, flags)
        if not count:
            return _Selection(row.columns, 0, [], {}, marks)
        numbers = {}
        for source, arrays in self._numbers.items():
            buffer = arrays.seal()
            assert buffer is not None
            numbers[source] = FlatColumn(INT32, count, (buffer, 0))
        return _Selection(row.columns, count, self._computed.finish(count), numbers, marks)

    def _count_and_write(self, kernel: GeneratedKernel) -> int:
        """Count the rows that come out, wait for that, and write them."""
        work, rows = self._work, self._batch.rows
        tiles, report = -(-rows // _TILE), DeviceScalars(work, 2)
        tile_totals = work.allocate((8 + _TILE // 8) * tiles).address
        job = _SelectJob(
            rows=rows,
            writes=0,
            passed=tile_totals + 8 * tiles,
            tile_totals=tile_totals,
            failed=report.address + 8,
        )
        kernel.launch(_blocks_for(rows), job)
        scan_totals(work, tiles, tile_totals, report.address)
        count, has_failed = report.read()
        if has_failed:
            raise NeedsInterpreting
        if count:
            self._allocate(count)
        if count and (self._numbers or len(self._computed)):
            kernel.launch(_blocks_for(rows), job._replace(writes=1))
        return count

    def _write_all(self, kernel: GeneratedKernel) -> int:
        """Write a row for each that goes in, and wait only if one may fail."""
        rows, has_failed = self._batch.rows, DeviceScalars(self._work)
        self._allocate(rows)
        job = _SelectJob(rows=rows, writes=1, passed=0, tile_totals=0, failed=has_failed.address)
        kernel.launch(_blocks_for(rows), job)
        if self._row.code.may_fail and any(has_failed.read()):
            raise NeedsInterpreting
        return rows

    def _allocate(self, count: int) -> None:
        runtime, rows = self._work.runtime, self._batch.rows
        is_too_wide = count * self._computed.row_bytes > 2 * max_batch_bytes(runtime)
        if count > 1 and (is_too_wide or count > max(rows, max_batch_rows(runtime))):
            raise TakeTooLarge
        if count == rows and not self._row.may_repeat:
            self._numbers.pop(self._row.source, None)
        self._computed.allocate(count)
        for arrays in self._numbers.values():
            arrays.allocate(count)


def _blocks_for(rows: int) -> int:
    return -(-rows // (_TILE * _TILES_A_BLOCK))


def _positions_by_source(columns: Sequence[PipelineColumn]) -> dict[RowSource, list[int]]:
    """List the positions of the stored columns in each source, each once."""
    positions: dict[RowSource, list[int]] = {}
    for column in dict.fromkeys(columns):
        if isinstance(column, StoredColumn):
            positions.setdefault(column.source, []).append(column.position)
    return positions


def _gathered(batch: RecordBatch, found: _Selection) -> RecordBatch:
    """Fetch the stored columns of the rows that came out, and put all columns in their order."""
    runtime = batch.runtime
    max_bytes = 2 * max_batch_bytes(runtime)
    parts: list[RecordBatch | FlatColumn] = list(found.computed)
    made: list[PipelineColumn] = [c for c in found.columns if isinstance(c, ComputedColumn)]
    for source, positions in _positions_by_source(found.columns).items():
        missing = -1 if source.may_be_absent else None
        chosen = source.batch.select(positions)
        parts.append(chosen.take(found.row_numbers.get(source), missing, max_bytes))
        made += (StoredColumn(source, position) for position in positions)
    places = {column: place for place, column in enumerate(made)}
    result = RecordBatch.from_columns(runtime, found.rows, parts)
    return result.select([places[column] for column in found.columns])
