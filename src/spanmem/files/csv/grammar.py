"""How one CSV file is cut, examined and parsed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from spanmem.files.csv import values
from spanmem.files.csv.header import Header
from spanmem.files.csv.options import Options
from spanmem.files.csv.values import Finding
from spanmem.files.text import Block, Fault

Findings = dict[str, Finding]


@dataclass(frozen=True)
class _Rows(Block):
    """``data`` is what it was cut from, to find a row's line in."""

    data: bytes = b""


@dataclass(frozen=True)
class CsvGrammar:
    """A `Grammar`. ``wanted`` are the columns to find types for.

    ``marks`` has the decimal mark of the columns where it had to be found.
    """

    header: Header
    options: Options
    wanted: tuple[str, ...]
    marks: dict[str, str] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.header.start

    @property
    def line(self) -> int:
        return self.header.line

    def cut(self, data: bytes, stop: int, final: bool) -> Block:
        from spanmem.files.csv import rows

        out = np.empty(len(data) + 1, np.uint8)
        taken, lines, copied, count, fault, fields = self._copy(data, out, stop, final)
        if fault == rows.WRONG_COUNT:
            shown = data[taken : taken + 60].splitlines()[0].decode(errors="replace")
            raise Fault(
                lines,
                f"{shown!r} has {fields} field{'s' * (fields > 1)}, but the table has "
                f"{len(self.header.names)}, split at {self.header.separator!r}; mend or remove the "
                "row, quote values that hold the separator, or give separator= or skip_lines=",
            )
        if fault:
            what = "is never closed" if fault == rows.NOT_CLOSED else "closes before its end"
            raise Fault(
                lines,
                f"the quote that opens field {fields} {what}; double each quote inside a value, or "
                "give quote=None if quotes mean nothing in this file",
            )
        return _Rows(taken, lines, count, pa.py_buffer(out[:copied]), data)

    def examine(self, block: Block, findings: Findings | None) -> tuple[int | None, Findings]:
        known = findings or {}
        # Where a semicolon separates, a comma is the usual decimal mark.
        marks = self.options.decimal or (".," if self.header.separator == ";" else ".")
        open_ = [name for name in self.wanted if not _is_settled(known.get(name))]
        if not (open_ and block.rows):
            return block.rows, known
        texts = self._texts(block, open_)
        self._refuse_second_header(block, texts)
        found = {
            name: values.examine(texts[name], marks, self.options, known.get(name, Finding()).type)
            for name in open_
        }
        return block.rows, self.merge(known, found)

    def merge(self, findings: Findings | None, more: Findings | None) -> Findings:
        merged = dict(findings or {})
        for name, finding in (more or {}).items():
            merged[name] = merged.get(name, Finding()) | finding
        return merged

    def parse(self, block: Block, schema: pa.Schema) -> pa.Table:
        if not block.rows:
            return pa.Table.from_batches([], schema)
        texts = self._texts(block, schema.names or self.header.names[:1])
        if not schema:
            return pa.Table.from_batches([texts.select([])])
        columns = [self._convert(block, texts[column.name], column) for column in schema]
        return pa.Table.from_arrays(columns, schema=schema)

    def _convert(self, block: Block, texts: pa.Array, column: pa.Field) -> pa.Array:
        mark = self.marks.get(column.name, self.options.decimal or ".")
        convert = partial(values.convert, type=column.type, mark=mark, options=self.options)
        try:
            converted = convert(texts)
        except ValueError:
            row = values.first_misfit(texts, convert)
            words = f"{texts[row].as_py()!r} in column {column.name!r} is not of type {column.type}"
            words += "; mend it, or give the column another type in schema="
            raise Fault(self._line_of(block, row), words) from None
        if converted.null_count and not column.nullable:
            row = pc.index(converted.is_null(), True).as_py()
            words = f"column {column.name!r} has no value, but schema= says that it is not nullable"
            raise Fault(self._line_of(block, row), words)
        return converted

    def _texts(self, block: Block, names: Sequence[str]) -> pa.RecordBatch:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block.text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block.text) + 1, column_names=self.header.names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.header.separator,
                quote_char=self.options.quote or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        return table.combine_chunks().to_batches()[0]

    def _refuse_second_header(self, block: Block, texts: pa.RecordBatch) -> None:
        """As when files are joined with cat. It would turn every column into text."""
        names, first = self.header.names, texts.schema.names[0]
        if len(names) < 2 or pc.index(texts[first], first).as_py() < 0:
            return
        every, same = self._texts(block, names), None
        for name in set(names) - self.header.unnamed:
            equal = pc.equal(pc.utf8_trim(every[name], " \ufeff"), name)
            same = equal if same is None else pc.and_(same, equal)
        if same is not None and (row := pc.index(same, True).as_py()) >= 0:
            words = "this row repeats the header; remove it, or read the files that were joined"
            raise Fault(self._line_of(block, row), words)

    def _line_of(self, block: Block, row: int) -> int:
        assert isinstance(block, _Rows)
        lines, data = np.zeros(row + 1, np.int64), block.data[: block.nbytes]
        self._copy(data, np.empty(len(data) + 1, np.uint8), len(data), True, lines)
        return int(lines[row])

    def _copy(
        self, data: bytes, out: Any, stop: int, final: bool, lines: Any = None
    ) -> tuple[int, int, int, int, int, int]:
        from spanmem.files.csv.rows import copy_rows

        header, quote = self.header, self.options.quote
        return copy_rows(
            np.frombuffer(data, np.uint8),
            out,
            np.zeros(0, np.int64) if lines is None else lines,
            stop,
            final,
            ord(header.separator),
            ord(quote) if quote else -1,
            len(header.names),
            header.padded,
            bool(self.options.keep_empty_rows),
        )


def _is_settled(finding: Finding | None) -> bool:
    return bool(finding and finding.type == pa.string() and not finding.spelling)
