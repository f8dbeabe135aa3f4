"""CSV and JSON Lines into tables, once they have been surveyed."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from spanmem.context import Context
from spanmem.files import reading
from spanmem.files.paths import Listing
from spanmem.files.survey import COPIES, Span
from spanmem.files.text import LONGEST_RECORD_BYTES, Fault, Grammar, Text
from spanmem.table.table import Table

_GOOD_BLOCK_BYTES = 1 << 20
_MOST_BLOCK_BYTES = 16 << 20

Types: TypeAlias = pa.Schema | Mapping[str, Any]
"""For some columns or all. The others' are found from the text."""


def given_types(schema: Types | None) -> pa.Schema:
    try:
        return schema if isinstance(schema, pa.Schema) else pa.schema(dict(schema or {}))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"schema must be a pyarrow schema, or map names to pyarrow types, not {schema!r} "
            f"({error})"
        ) from None


@dataclass(frozen=True)
class TextSource:
    """A `Source`. ``columns`` is how many the files hold."""

    kind: str
    listing: Listing
    texts: list[Text]
    grammars: Sequence[Grammar]
    spans: list[Span]
    constants: dict[str, pa.Array]
    columns: int
    schema: pa.Schema
    partitioning = None

    @property
    def name(self) -> str:
        return self.listing.name

    @property
    def description(self) -> str:
        return self.listing.describe(self.kind)

    @property
    def fingerprint(self) -> str:
        return self.listing.fingerprint()

    @property
    def rows(self) -> int | None:
        counts = [span.rows for span in self.spans]
        return None if None in counts else sum(count or 0 for count in counts)

    @property
    def nbytes(self) -> int:
        total = sum(span.end - span.start for span in self.spans)
        return total * len(self.schema) // max(self.columns, len(self.schema))

    def select(self, names: Sequence[str]) -> "TextSource":
        return replace(self, schema=reading.choose(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        reading.refuse_partitions(by_partition, self.name)
        spans = reading.share(self.spans, [span.end - span.start for span in self.spans], ctx)
        total = sum(span.end - span.start for span in spans)
        room = allowance // COPIES
        threads = max(min(room // _GOOD_BLOCK_BYTES, ctx._manager.cores.count, len(spans)), 1)
        block_bytes = min(room // threads, _MOST_BLOCK_BYTES, total // threads + 1)
        block_bytes = reading.batch_bytes_within(ctx, block_bytes)
        tasks = (
            (-1, partial(self._records, run, block_bytes)) for run in _runs(spans, block_bytes)
        )
        reserved = min(threads * COPIES * block_bytes, allowance)
        return reading.tables(ctx, self.schema, tasks, threads, reserved)

    def _records(self, span: Span, block_bytes: int) -> Iterator[pa.RecordBatch]:
        text, grammar = self.texts[span.file], self.grammars[span.file]
        stored = pa.schema([field for field in self.schema if field.name not in self.constants])
        lines = rows = 0
        try:
            for block in text.blocks(
                grammar, span.start, span.end, block_bytes, LONGEST_RECORD_BYTES
            ):
                try:
                    records = grammar.parse(block, stored).to_batches()
                except Fault as fault:
                    raise fault.after(lines) from None
                lines, rows = lines + block.lines, rows + sum(map(len, records))
                del block
                while records:
                    names = self.schema.names
                    yield reading.with_constants(records.pop(0), self.constants, span.file, names)
        except Fault as fault:
            raise fault.after(span.line).in_file(text.file.label) from None
        if span.rows not in (None, rows):
            raise text.file.changed()


def _runs(spans: list[Span], nbytes: int) -> Iterator[Span]:
    """Short spans of one file are read together."""
    run = None
    for span in spans:
        if run and run.file == span.file and span.end - run.start <= nbytes:
            rows = None if run.rows is None or span.rows is None else run.rows + span.rows
            run = replace(run, end=span.end, rows=rows)
            continue
        if run:
            yield run
        run = span
    if run:
        yield run
