"""Runs a pipeline into the partial aggregates of a few groups, with one kernel and one wait.

Each block of threads aggregates its rows in shared memory, as group_table.cuh describes, and writes
a row for each of its groups. So a key may be in the result once for each block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from spanmem.query.codegen.builder import ALWAYS, Value
from spanmem.query.codegen.expressions import c_type
from spanmem.query.codegen.kernel import GeneratedKernel, method
from spanmem.query.codegen.outputs import POSITION, OutputColumns
from spanmem.query.codegen.pipeline import NeedsInterpreting, Step
from spanmem.query.codegen.row_code import (
    SOURCE_ROW,
    PipelineColumn,
    RowCode,
    StoredColumn,
    type_of,
)
from spanmem.query.codegen.steps import write_steps
from spanmem.runtime.scalars import allocate_filled, read_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table import coded_text, types
from spanmem.table.flat_column import INT64, FlatColumn, width_of
from spanmem.table.kernels.aggregate import sum_type
from spanmem.table.kernels.key_index.ranges import is_stored_as_integer
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch

_THREADS = 512
_BLOCKS_A_MULTIPROCESSOR = 4
_MIN_BLOCK_ROWS = 4096
_MAX_GROUPS = 512  # as in group_table.cuh
_MAX_KEYS = 8
_MAX_STATES = 24

State = tuple[str, int | None]
"""What a group keeps, and the position of the column that it is of. Only a count may have none."""


class TooManyGroups(Exception):
    """A block met more groups than its shared memory holds."""


class _AggregateJob(NamedTuple):
    """The ``AggregateJob`` struct of aggregate_rows.cuh."""

    rows: int
    report: int


def can_aggregate(schema: pa.Schema, keys: Sequence[int], states: Sequence[State]) -> bool:
    """Say whether `aggregate_rows` takes these keys and states."""

    def is_key(type: pa.DataType) -> bool:
        return c_type(type) == "Text" or is_stored_as_integer(type)

    def is_state(state: str, type: pa.DataType) -> bool:
        if c_type(type) is None or state == "count":
            return c_type(type) is not None
        if state == "sum":
            return not types.is_text(type)
        fits_a_word = is_stored_as_integer(type) or pa.types.is_floating(type)
        return state in ("min", "max") and fits_a_word

    return (
        len(keys) <= _MAX_KEYS
        and len(states) <= _MAX_STATES
        and all(is_key(schema[key].type) for key in keys)
        and all(column is None or is_state(state, schema[column].type) for state, column in states)
    )


def aggregate_rows(
    batch: RecordBatch, steps: Sequence[Step], keys: Sequence[int], states: Sequence[State]
) -> RecordBatch | None:
    """Return the keys and the states of the rows that come out of some steps, or None if none does.

    May raise `TooManyGroups` or `NeedsInterpreting`.
    """

    def operation(work: Work) -> RecordBatch | None:
        with RowCode(work, batch) as row:
            write_steps(row, steps)
            return _AggregateKernel(row, keys, states).run()

    partial = run_operator(batch.runtime, operation)
    return partial and compact(partial)


@dataclass(frozen=True)
class _Key:
    """A key column, and where the kernel's ``GroupKey`` holds it."""

    type: pa.DataType
    """The type of what is held, which is that of the codes for coded text."""
    value: Value
    field: str
    coded: StoredColumn | None


@dataclass(frozen=True)
class _StateCell:
    """A state of some values, and the number of its first limb or of its wide word in a cell."""

    state: str
    type: pa.DataType
    value: Value
    place: int


class _AggregateKernel:
    """Writes two methods: ``visit`` adds a row to its group, and ``write`` stores a group."""

    def __init__(self, row: RowCode, keys: Sequence[int], states: Sequence[State]) -> None:
        self._row, self._code = row, row.code
        self._key_words = self._key_texts = self._limbs = self._wide_cells = 0
        self._count_limbs: dict[str, int] = {}
        self._outputs = OutputColumns(row.work, row.code)
        self._keys = [self._read_key(row.columns[key]) for key in keys]

        cells = self._write_updates(states)
        row.close_blocks()
        signature = f"visit(const int {SOURCE_ROW}, bool& failed, Groups& groups)"
        visit = method(signature, self._code.take_lines())

        self._write_key_outputs()
        for cell in cells:
            self._write_state_output(cell)
        signature = f"write(const Groups& groups, int group, i64 {POSITION})"
        write = method(signature, self._code.take_lines())

        shape = self._key_words, self._key_texts, self._limbs, self._wide_cells
        self._members = [f"typedef GroupTable<{', '.join(map(str, shape))}> Groups;", visit, write]

    def _write_updates(self, states: Sequence[State]) -> list[_StateCell]:
        """Read all values before looking up the group, so that their loads overlap."""
        inputs = []
        for state, position in states:
            if position is None:
                inputs.append((state, pa.null(), Value("0")))
            else:
                column = self._row.columns[position]
                inputs.append((state, type_of(column), self._row.value(column)))
        self._write_lookup()
        return [_StateCell(*each, self._write_update(*each)) for each in inputs]

    def _read_key(self, column: PipelineColumn) -> _Key:
        type, coded = type_of(column), None
        if isinstance(column, StoredColumn) and column.source.batch.is_coded(column.position):
            type, coded = column.source.batch.codes(column.position).type, column
        value = self._row.code_of(coded) if coded else self._row.value(column)
        if types.is_text(type):
            self._key_texts += 1
            return _Key(type, value, f"texts[{self._key_texts - 1}]", None)
        self._key_words += 1
        return _Key(type, value, f"words[{self._key_words - 1}]", coded)

    def _write_lookup(self) -> None:
        line = self._code.line
        line("Groups::Key key = {};")
        for number, key in enumerate(self._keys):
            line(f"if ({key.value.valid}) key.{key.field} = {key.value.code};")
            if key.value.valid != ALWAYS:
                line(f"else key.nulls |= {1 << number};")
        line("const int cell = groups.cell_of(key);")
        self._row.open_block("if (cell >= 0)")

    def _write_update(self, state: str, type: pa.DataType, value: Value) -> int:
        """Add the row to a state, and return the number of its first limb or of its wide cell."""
        counted = self._write_count(value.valid) if state == "count" or value.valid != ALWAYS else 0
        if state == "count":
            return counted
        if state == "sum" and not pa.types.is_floating(type):
            place, limbs = self._limbs, _limbs_of(type)
            self._limbs += limbs
            update = f"add<{place}, {limbs}>(cell, i128({value.code}))"
        else:
            place = self._wide_cells
            self._wide_cells += 1
            name = "add_float" if state == "sum" else f"keep_{state}"
            update = f"{name}<{place}>(cell, {value.code})"
        self._code.line(f"if ({value.valid}) groups.{update};")
        return place

    def _write_count(self, valid: str) -> int:
        """Count the rows that meet a condition, once for all states, and return the limb."""
        if valid not in self._count_limbs:
            self._count_limbs[valid] = self._limbs
            self._code.line(f"if ({valid}) groups.count_row<{self._limbs}>(cell);")
            self._limbs += 1
        return self._count_limbs[valid]

    def _write_key_outputs(self) -> None:
        for number, key in enumerate(self._keys):
            valid = f"(!(groups.keys[group].nulls & {1 << number}))"
            held = f"{c_type(key.type)}(groups.keys[group].{key.field})"
            self._outputs.store(
                key.type, Value(held, ALWAYS if key.value.valid == ALWAYS else valid)
            )

    def _write_state_output(self, cell: _StateCell) -> None:
        state, type, value, place = cell.state, cell.type, cell.value, cell.place
        if state == "count":
            self._outputs.store(INT64, Value(f"groups.total_count<{place}>(group)"))
            return
        valid = ALWAYS
        if value.valid != ALWAYS:
            counted = f"groups.total_count<{self._count_limbs[value.valid]}>(group) > 0"
            valid = self._code.declare("bool", counted)
        if state != "sum":
            extreme = f"groups.total_{state}<{place}, {c_type(type)}>(group)"
            self._outputs.store(type, Value(extreme, valid))
        elif pa.types.is_floating(type):
            total = f"groups.total_float<{place}>(group)"
            self._outputs.store(sum_type(type), Value(total, valid))
        else:
            target, size = self._outputs.add(sum_type(type), valid), width_of(sum_type(type)) // 4
            store = f"store_total<{place}, {_limbs_of(type)}, {size}>"
            self._code.line(f"groups.{store}(group, (u32*){target} + {size} * {POSITION});")

    def run(self) -> RecordBatch | None:
        work, rows = self._row.work, self._row.source.batch.rows
        kernel = GeneratedKernel(work, self._code, "aggregate_rows", self._members, _THREADS)
        block_groups = _MAX_GROUPS if self._keys else 1
        fitting = work.runtime.batch_bytes // (block_groups * max(self._outputs.row_bytes, 1))
        resident = _BLOCKS_A_MULTIPROCESSOR * (work.gpu.multiprocessors if work.gpu else 1)
        blocks = max(min(-(-rows // _MIN_BLOCK_ROWS), resident, fitting), 1)
        self._outputs.allocate(blocks * block_groups)
        report = allocate_filled(work, 24).address
        kernel.launch(blocks, _AggregateJob(rows=rows, report=report))
        count, is_overfull, failed = read_words(work, report, 3)
        if is_overfull:
            raise TooManyGroups
        if failed:
            raise NeedsInterpreting
        if not count:
            return None
        columns = self._outputs.finish(count)
        keys = map(_as_key_column, self._keys, columns)
        return RecordBatch.from_columns(work.runtime, count, [*keys, *columns[len(self._keys) :]])


def _limbs_of(type: pa.DataType) -> int:
    """Return how many 32-bit limbs hold the sum of 2^31 values."""
    return max(width_of(type) // 4, 1) + 1


def _as_key_column(key: _Key, values: FlatColumn) -> RecordBatch | FlatColumn:
    if key.coded is None:
        return values
    dictionary = key.coded.source.batch.dictionary(key.coded.position)
    return coded_text.coded_column(type_of(key.coded), values, dictionary)
