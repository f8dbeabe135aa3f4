"""Writes the code of each kind of step."""

from collections.abc import Sequence
from dataclasses import replace

from spanmem.query.codegen.builder import ALWAYS
from spanmem.query.codegen.expressions import emit
from spanmem.query.codegen.pipeline import (
    FilterStep,
    KeyFilterStep,
    PairColumn,
    ProbeStep,
    ProjectStep,
    Step,
)
from spanmem.query.codegen.row_code import (
    NamedColumns,
    PipelineColumn,
    RowCode,
    RowSource,
    StoredColumn,
    is_true,
)
from spanmem.table.kernels.key_index import KeyIndex


def write_steps(row: RowCode, steps: Sequence[Step], marks: int = 0) -> None:
    """Take the row through some steps. ``marks`` is the address of the last step's flags."""
    for step in steps:
        match step:
            case FilterStep():
                row.require(step.predicate, NamedColumns(row, step.schema, row.columns))
                row.columns = [row.columns[position] for position in step.outputs]
            case ProjectStep():
                row.project(step.schema, step.outputs)
            case KeyFilterStep():
                slot = _write_lookup(row, step.index, [step.key], nulls_equal=False)
                row.open_block(f"if ({slot} >= 0)")
            case ProbeStep():
                _ProbeWriter(row, step, marks if step.on_marks else 0).write()


def _write_lookup(row: RowCode, index: KeyIndex, keys: Sequence[int], nulls_equal: bool) -> str:
    """Pack the row's keys into a word, and return the variable that has its slot, or -1."""
    code = row.code
    tests, terms = list[str](), list[str]()
    for position, own, stride in zip(keys, index.ranges, index.strides, strict=True):
        key, span = row.value(row.columns[position]), f"u64({code.word(own.span)})"
        digit = code.declare("u64", f"u64({key.code}) - {code.word(own.low)}")
        if key.valid == ALWAYS:
            tests.append(f"{digit} <= {span}")
        elif nulls_equal and own.has_nulls:
            tests.append(f"(!{key.valid} || {digit} <= {span})")
            digit = f"({key.valid} ? {digit} : {span} + 1)"
        else:
            tests.append(f"{key.valid} && {digit} <= {span}")
        terms.append(f"{digit} * {code.word(stride)}" if terms else digit)
    word, slots = " + ".join(terms), index.slots(row.work)
    if slots.bitmap:
        search = f"dense_slot({row.pointer('const RankedBits', slots.bitmap)}, {word})"
    else:
        entries, capacity, bloom, bloom_blocks = slots.hashed
        fields = row.pointer("u64", entries), code.word(capacity), row.pointer("u32", bloom)
        search = f"hashed_slot({{{', '.join(fields)}, {code.word(bloom_blocks)}}}, {word})"
    return code.declare("i64", f"{' && '.join(tests)} ? {search} : -1")


class _ProbeWriter:
    """Writes one `ProbeStep`. A *candidate* is a build row with the same keys as the row."""

    def __init__(self, row: RowCode, step: ProbeStep, marks: int) -> None:
        self._row, self._code, self._step, self._marks = row, row.code, step, marks
        self._candidate = RowSource(step.build, row.code.name("candidate"))

    def write(self) -> None:
        row, step = self._row, self._step
        slot = _write_lookup(row, step.index, step.keys, step.nulls_equal)
        partner = self._candidate
        if step.index.heads is None:
            self._keep_if(f"{slot} >= 0")
        else:
            heads = row.pointer("const int", row.work.read(step.index.heads))
            first = self._code.declare("int", f"{slot} < 0 ? -1 : {heads}[{slot}]")
            if not step.gives_pairs:
                self._write_search(first)
            elif step.gives_unmatched:
                self._write_outer_pairs(first)
                partner = replace(partner, may_be_absent=True)
            else:
                self._write_pairs(first)
        row.may_repeat |= step.may_repeat
        row.columns = self._columns(step.outputs, partner)

    def _keep_if(self, matched: str) -> None:
        if self._step.gives_unmatched:
            self._row.open_block(f"if (!({matched}))")
        else:
            self._row.open_block(f"if ({matched if self._step.gives_matched else 'false'})")

    def _write_pairs(self, first: str) -> None:
        self._row.open_block(self._loop(first))
        self._row.open_block(f"if ({self._test_candidate()})")

    def _write_search(self, first: str) -> None:
        """Find whether any candidate matches. Marking has to visit them all."""
        matched = self._code.name("matched")
        self._code.line(f"bool {matched} = false;")
        with self._code.block(self._loop(first)):
            self._code.line(f"{matched} |= {self._test_candidate()};")
            if not self._marks:
                self._code.line(f"if ({matched}) break;")
        self._keep_if(matched)

    def _write_outer_pairs(self, first: str) -> None:
        """Go round once more than there are candidates, for the row that has matched none."""
        code, candidate = self._code, self._candidate.row
        following, matched, more, gives = map(code.name, ("following", "matched", "more", "gives"))
        code.line(f"int {following} = {first};")
        self._row.open_block(f"for (bool {more} = true, {matched} = false; {more};)")
        code.line(f"const int {candidate} = {following};")
        code.line(f"{more} = {candidate} >= 0;")
        code.line(f"bool {gives} = !{matched};")
        with code.block(f"if ({more})"):
            code.line(f"{following} = {self._next_candidate()};")
            code.line(f"{gives} = {self._test_candidate()};")
            code.line(f"{matched} |= {gives};")
        self._row.open_block(f"if ({gives})")

    def _loop(self, first: str) -> str:
        name = self._candidate.row
        return f"for (int {name} = {first}; {name} >= 0; {name} = {self._next_candidate()})"

    def _next_candidate(self) -> str:
        next_rows = self._step.index.next_rows
        if next_rows is None:
            return "-1"
        chain = self._row.pointer("const int", self._row.work.read(next_rows))
        return f"{chain}[{self._candidate.row}]"

    def _test_candidate(self) -> str:
        """Write the residual predicate and the marking, and return whether the pair matches."""
        row, residual, matches = self._row, self._step.residual, "true"
        if residual:
            columns = self._columns(residual.columns, self._candidate)
            scope = NamedColumns(row, residual.schema, columns)
            matches = row.code.declare("bool", is_true(emit(row.code, residual.predicate, scope)))
        if self._marks:
            mark = f"{row.pointer('u8', self._marks)}[{self._candidate.row}]"
            row.code.line(f"if ({matches} && !{mark}) {mark} = 1;")
        return matches

    def _columns(self, wanted: Sequence[PairColumn], partner: RowSource) -> list[PipelineColumn]:
        return [
            StoredColumn(partner, position) if is_built else self._row.columns[position]
            for is_built, position in wanted
        ]
