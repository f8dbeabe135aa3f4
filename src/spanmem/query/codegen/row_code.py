"""Writes the code that takes one row through a pipeline's steps.

Each step that may drop the row opens a block, so the code that follows is nested in all of them.
A column is read or computed where it is first used, and so only for the rows that get that far.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from spanmem.query.codegen.builder import ALWAYS, CodeBuilder, Value
from spanmem.query.codegen.expressions import c_type, emit
from spanmem.query.expr.nodes import Expr
from spanmem.query.expr.traversal import conjuncts, depth_of
from spanmem.runtime.work import Work
from spanmem.table.flat_column import FlatColumn, address
from spanmem.table.record_batch import RecordBatch

SOURCE_ROW = "row"
_MAX_UNWRITTEN_DEPTH = 16
"""How deep expressions may pile up over several projections, since writing them recurses."""


@dataclass(frozen=True, eq=False)
class RowSource:
    """A batch that the pipeline reads, and the variable that has the number of its current row."""

    batch: RecordBatch
    row: str
    may_be_absent: bool = False
    """Whether the number may be -1, which makes all columns null."""


@dataclass(frozen=True)
class StoredColumn:
    source: RowSource
    position: int


@dataclass(frozen=True, eq=False)
class ComputedColumn:
    expr: Expr
    scope: "NamedColumns"


PipelineColumn = StoredColumn | ComputedColumn


class RowCode:
    """The code for one row of a batch so far. Its addresses are valid during ``work``.

    Use it as a context manager. It and its columns refer to each other, and would otherwise keep
    the batches alive until Python next looks for cycles.
    """

    def __init__(self, work: Work, batch: RecordBatch) -> None:
        self.work = work
        self.code = CodeBuilder()
        self.source = RowSource(batch, SOURCE_ROW)
        self.columns: list[PipelineColumn] = stored_columns(self.source)
        """The columns after the steps so far."""
        self.may_drop = False
        self.may_repeat = False
        """Whether the code that follows may run more than once for a row."""
        self._blocks = ExitStack()
        self._unwritten_depth = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close_blocks()
        self.columns = []
        self.code.forget_values()

    def project(self, schema: pa.Schema, outputs: Sequence[int | Expr]) -> None:
        """Replace the columns by some of them and by expressions, which are written when used."""
        scope = NamedColumns(self, schema, self.columns)
        self.columns = [
            scope.columns[each] if isinstance(each, int) else ComputedColumn(each, scope)
            for each in outputs
        ]
        depths = (depth_of(each) for each in outputs if not isinstance(each, int))
        self._unwritten_depth += max(depths, default=0)
        if self._unwritten_depth > _MAX_UNWRITTEN_DEPTH:
            self._unwritten_depth = 0
            for column in self.columns:
                if isinstance(column, ComputedColumn):
                    self.value(column)

    def open_block(self, opening: str) -> None:
        """Nest all further code in a block, up to `close_blocks`."""
        self._blocks.enter_context(self.code.block(opening))
        self.may_drop = True

    def close_blocks(self) -> None:
        self._blocks.close()

    def require(self, predicate: Expr, scope: "NamedColumns") -> None:
        """Nest all further code in a test of each of a predicate's conditions."""
        for condition in conjuncts(predicate):
            self.open_block(f"if ({is_true(emit(self.code, condition, scope))})")

    def pointer(self, element_type: str, target: int) -> str:
        return f"(({element_type}*){self.code.word(target)})"

    def value(self, column: PipelineColumn) -> Value:
        """Return a column's value in the current row."""
        if isinstance(column, ComputedColumn):
            return emit(self.code, column.expr, column.scope)
        return self.code.once(column, lambda: self._load(column))

    def code_of(self, column: StoredColumn) -> Value:
        """Return the code that a column of coded text has in the current row."""
        codes = column.source.batch.codes(column.position)
        return self.code.once((column, "code"), lambda: self._read(codes, column.source))

    def _load(self, column: StoredColumn) -> Value:
        batch, position = column.source.batch, column.position
        if not batch.is_coded(position):
            return self._read(batch.column(position), column.source)
        code, dictionary = self.code_of(column), batch.dictionary(position)
        entry = self._read(dictionary.column(0), RowSource(dictionary, code.code))
        return Value(entry.code, code.valid)

    def _read(self, values: FlatColumn, source: RowSource) -> Value:
        work, row, type = self.work, source.row, c_type(values.type)
        assert type is not None
        if values.text:
            offset_type = "const int" if values.offset_width == 4 else "const i64"
            offsets = self.pointer(offset_type, address(work, values.data))
            text = self.pointer("const u8", address(work, values.text))
            read = f"read_text({offsets} + {row}, {text})"
        else:
            read = f"__ldg({self.pointer('const ' + type, address(work, values.data))} + {row})"
            if type in ("bool", "i128"):
                read = read.replace("__ldg", "*")
        tests = [f"{row} >= 0"] if source.may_be_absent else []
        if tests:
            read = f"{row} < 0 ? {type}{{}} : {read}"
        if values.mask:
            tests.append(f"{self.pointer('const u8', address(work, values.mask))}[{row}]")
        valid = self.code.declare("bool", " && ".join(tests)) if tests else ALWAYS
        return Value(self.code.declare(type, read), valid)


@dataclass(frozen=True, eq=False)
class NamedColumns:
    """The `Scope` of an expression: some of a pipeline's columns, and a schema that names them."""

    row_code: RowCode
    schema: pa.Schema
    columns: Sequence[PipelineColumn]

    def value(self, name: str) -> Value:
        return self.row_code.value(self.columns[self.schema.get_field_index(name)])


def stored_columns(source: RowSource) -> list[PipelineColumn]:
    return [StoredColumn(source, position) for position in range(len(source.batch.layout.types))]


def type_of(column: PipelineColumn) -> pa.DataType:
    if isinstance(column, ComputedColumn):
        return column.expr.type
    return column.source.batch.layout.types[column.position]


def is_true(value: Value) -> str:
    """Return the condition that a boolean is true, and not null."""
    return value.code if value.valid == ALWAYS else f"{value.valid} && {value.code}"
