"""Tokenizes, observes and parses one CSV file, for the shared passes over text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.csv import tokenizer
from spanmem.io.csv.header import CsvHeader
from spanmem.io.csv.inference import CsvObservations
from spanmem.io.csv.options import CsvOptions
from spanmem.io.text import value_kinds
from spanmem.io.text.batches import ParsedRows, StackedColumns, record_batch
from spanmem.io.text.conversion import (
    TextConversion,
    convert,
    date_format_type,
    describe_invalid,
    describe_null,
    first_invalid,
    group_positions,
    with_type,
)
from spanmem.io.text.dialect import TextBlock, TextParseError

_EXAMPLE_BYTES = 60
_EMPTY_ROW_MESSAGE = (
    "this row has no values, so it may be a spreadsheet's padding or a row of nulls; give "
    "keep_empty_rows=False to leave such rows out, or keep_empty_rows=True to keep them"
)


@dataclass(frozen=True)
class _CsvBlock(TextBlock):
    """A block of CSV. ``fields`` has the text of all its fields, row by row.

    ``valid`` is false for a field with no text at all. ``row_lines`` has each row's line in the
    block.
    """

    fields: pa.StringArray
    valid: npt.NDArray[np.bool_]
    row_lines: npt.NDArray[np.int32]

    @property
    def rows(self) -> int:
        return len(self.row_lines)

    def columns(self, indices: npt.ArrayLike) -> pa.StringArray:
        """Return the text of these columns, one after another, in one array."""
        width = len(self.fields) // self.rows
        row_starts = np.arange(0, len(self.fields), width, dtype=np.int32)
        return self.fields.take(np.add.outer(np.array(indices, np.int32), row_starts).ravel())

    def error_at(self, row: int, message: str) -> TextParseError:
        """Return an error that points at the line of one of the block's rows."""
        return TextParseError(int(self.row_lines[row]), message)


@dataclass(frozen=True)
class CsvDialect:
    """The `TextDialect` of the CSV file called ``label``.

    All the files together have ``total_columns``, among which this file's lie at ``positions``.
    ``conversions`` are known once the first pass has read all the files.
    """

    label: str
    header: CsvHeader
    options: CsvOptions
    total_columns: int
    positions: npt.NDArray[np.int64]
    conversions: Mapping[str, TextConversion] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.header.start

    @property
    def line(self) -> int:
        return self.header.line

    def tokenize(self, data: bytes, stop: int, final: bool, max_cells: int) -> _CsvBlock:
        header = self.header
        quote = self.options.quote
        width = len(header.names)
        max_rows = max(min(max_cells // self.total_columns, len(data)), 1)
        text = np.empty(len(data), np.uint8)
        offsets = np.empty(max_rows * width + 1, np.int32)
        valid = np.empty(max_rows * width, np.bool_)
        row_lines = np.empty(max_rows, np.int32)
        taken, lines, count, error, fields = tokenizer.split_rows(
            data=np.frombuffer(data, np.uint8),
            stop=stop,
            final=final,
            separator=ord(header.separator),
            quote=ord(quote) if quote else -1,
            padded=header.padded,
            width=width,
            min_fields=header.min_fields,
            keeps_empty=bool(self.options.keep_empty_rows),
            refuses_empty=self.options.keep_empty_rows is None,
            out=text,
            offsets=offsets,
            valid=valid,
            row_lines=row_lines,
        )
        if error:
            row = data[taken : taken + _EXAMPLE_BYTES]
            raise TextParseError(lines, self._describe_error(error, fields, row))
        valid = valid[: count * width]
        bitmap = np.packbits(valid, bitorder="little")
        buffers = [pa.py_buffer(part) for part in (bitmap, offsets[: len(valid) + 1], text)]
        return _CsvBlock(
            nbytes=taken,
            lines=lines,
            cells=len(valid),
            fields=pa.Array.from_buffers(pa.string(), len(valid), buffers),
            valid=valid,
            row_lines=row_lines[:count],
        )

    def observe(
        self, block: _CsvBlock, observations: CsvObservations | None
    ) -> tuple[int, CsvObservations]:
        observations = observations or CsvObservations.empty(self.total_columns)
        if not block.rows:
            return 0, observations
        self._refuse_second_header(block)
        _, offsets, text = block.fields.buffers()
        firsts = tokenizer.classify_fields(
            text=text.address,
            offsets=np.frombuffer(offsets, np.int32),
            valid=block.valid,
            positions=self.positions,
            kinds=observations.kinds,
            typed=observations.typed,
            words=observations.words,
        )
        for cell, kind in firsts:
            column = int(self.positions[cell % len(self.positions)])
            example = block.fields[cell].as_py().strip()[:_EXAMPLE_BYTES]
            observations.examples.setdefault(column, {})[kind] = example
        if self.options.date_format:
            self._try_date_format(block, observations, self.options.date_format)
        return block.rows, observations

    def merge(self, observations: CsvObservations, later: CsvObservations) -> CsvObservations:
        observations.add(later)
        return observations

    def parser(self, schema: pa.Schema) -> "_CsvParser":
        return _CsvParser(schema, self.header.names, self.conversions)

    def _describe_error(self, error: int, fields: int, row: bytes) -> str:
        """Return the message for an error of `split_rows`, given the start of its row."""
        if error == tokenizer.EMPTY_ROW:
            return _EMPTY_ROW_MESSAGE
        if error == tokenizer.WRONG_COUNT:
            shown = row.splitlines()[0].decode(errors="replace")
            noun = "fields" if fields > 1 else "field"
            return (
                f"{shown!r} has {fields} {noun}, but the table has "
                f"{len(self.header.names)}, split at {self.header.separator!r}; mend or remove the "
                "row, quote values that hold the separator, or give separator= or skip_lines="
            )
        what = "is never closed" if error == tokenizer.NOT_CLOSED else "closes before its end"
        return (
            f"the quote that opens field {fields} {what}; double each quote inside a value, or "
            "give quote=None if quotes mean nothing in this file"
        )

    def _refuse_second_header(self, block: _CsvBlock) -> None:
        """Refuse a row that repeats the header, as when files are joined with cat."""
        names = self.header.names
        named = [i for i, name in enumerate(names) if name not in self.header.unnamed]
        if len(named) < 2:
            return
        candidates = np.arange(block.rows)
        for index in named:
            texts = block.fields.take(candidates * len(names) + index)
            is_name = pc.equal(pc.utf8_trim(texts, " \ufeff"), names[index])
            candidates = candidates[pc.indices_nonzero(is_name).to_numpy()]
            if not len(candidates):
                return
        message = "this row repeats the header; remove it, or read the files that were joined"
        raise block.error_at(candidates[0], message)

    def _try_date_format(
        self, block: _CsvBlock, observations: CsvObservations, date_format: str
    ) -> None:
        """Mark the columns in which a value does not fit ``date_format``."""
        conversion = TextConversion(
            date_format_type(date_format), trim=True, date_format=date_format
        )
        fits_so_far = observations.kinds[self.positions] & value_kinds.NOT_IN_DATE_FORMAT == 0
        for index in np.flatnonzero(fits_so_far).tolist():
            try:
                convert(block.columns([index]), conversion)
            except ValueError:
                observations.kinds[self.positions[index]] |= value_kinds.NOT_IN_DATE_FORMAT


class _CsvParser:
    """The `BlockParser` of the columns ``schema``, from a file that has the columns ``names``."""

    def __init__(
        self, schema: pa.Schema, names: Sequence[str], conversions: Mapping[str, TextConversion]
    ) -> None:
        self._schema = schema
        self._names = names
        index_of = {name: index for index, name in enumerate(names)}
        present = [name for name in schema.names if name in index_of]
        # Each distinct conversion, with the indices of the file's columns that it applies to.
        self._groups = list[tuple[TextConversion, tokenizer.Int64s]]()
        for conversion, members in group_positions([conversions[name] for name in present]):
            indices = [index_of[present[member]] for member in members]
            self._groups.append((conversion, np.array(indices)))
        self._required = {column.name for column in schema if not column.nullable}
        self._absent_required = self._required - index_of.keys()
        self._is_required = np.array([name in self._required for name in names])

    def parse(self, block: _CsvBlock) -> Iterator[ParsedRows]:
        if not block.rows:
            return
        if self._absent_required:
            raise block.error_at(0, describe_null(min(self._absent_required)))
        groups = [self._convert(block, *group) for group in self._groups]
        yield ParsedRows(block.rows, groups)

    def assemble(self, arrays: list[pa.Array], rows: int) -> pa.RecordBatch:
        names = (self._names[index] for _, indices in self._groups for index in indices)
        found = dict(zip(names, arrays, strict=True))
        columns = []
        for column in self._schema:
            if column.name in found:
                columns.append(with_type(found[column.name], column))
            else:
                columns.append(pa.nulls(rows, column.type))
        return record_batch(columns, self._schema, rows)

    def _convert(
        self, block: _CsvBlock, conversion: TextConversion, indices: tokenizer.Int64s
    ) -> StackedColumns:
        """Convert the columns at ``indices`` in one call, and check those that are not nullable."""
        texts = block.columns(indices)
        try:
            values = convert(texts, conversion)
        except ValueError:
            invalid = first_invalid(texts, conversion)
            column, row = divmod(invalid, block.rows)
            message = describe_invalid(
                texts[invalid].as_py(), self._names[indices[column]], conversion
            )
            raise block.error_at(row, message) from None
        if self._required and values.null_count:
            is_null = values.is_null().to_numpy(zero_copy_only=False).reshape(len(indices), -1)
            missing = np.argwhere(is_null & self._is_required[indices, None])
            if len(missing):
                column, row = missing[0]
                raise block.error_at(row, describe_null(self._names[indices[column]]))
        return StackedColumns(values, np.full(len(indices), block.rows))
