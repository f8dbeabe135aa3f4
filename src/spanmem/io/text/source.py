"""CSV and JSON Lines into tables, once they have been surveyed."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import reading
from spanmem.io.text.batches import ParsedRows, batched, join_pieces
from spanmem.io.text.schema_inference import TextSplit
from spanmem.io.text.text_file import (
    BLOCK_COPIES,
    LONGEST_RECORD_BYTES,
    BlockParser,
    TextDialect,
    TextFile,
    TextParseError,
)
from spanmem.runtime.runtime import Runtime
from spanmem.table.table import Table

_BLOCKS_PER_BATCH = 8
_BATCH_COPIES = 2 + math.ceil(BLOCK_COPIES / _BLOCKS_PER_BATCH)
"""A thread holds the pieces of a batch, the batch itself, and a block that it is parsing."""
_COLUMN_BYTES = 1 << 10
"""What Arrow's and Python's objects take for one column of a batch."""
_GOOD_BYTES_PER_COLUMN = 8 << 10
_GOOD_BATCH_BYTES = 2 << 20
_MAX_BATCH_BYTES = 32 << 20

Types: TypeAlias = pa.Schema | Mapping[str, Any]
"""The types that a user gives, for some columns or all. The others' are found from the files."""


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
    """A `Source` of CSV or JSON Lines. ``columns`` is how many the files hold."""

    kind: str
    listing: FileListing
    texts: list[TextFile]
    grammars: Sequence[TextDialect]
    spans: list[TextSplit]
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
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    @property
    def nbytes(self) -> int:
        total = sum(span.end - span.start for span in self.spans)
        return total * len(self.schema) // max(self.columns, len(self.schema))

    def select(self, names: Sequence[str]) -> "TextSource":
        return replace(self, schema=reading.select_columns(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        reading.refuse_partitions(by_partition, self.name)
        spans = reading.share_of_rank(
            self.spans, [span.end - span.start for span in self.spans], ctx
        )
        total = sum(span.end - span.start for span in spans)
        threads, batch_bytes, reserved = self._plan(ctx, allowance, total, len(spans))
        tasks = (
            (-1, partial(self._records, run, batch_bytes, ctx.runtime))
            for run in _runs(spans, batch_bytes)
        )
        return reading.read_tables(ctx, self.schema, tasks, threads, reserved)

    def _plan(self, ctx: Context, allowance: int, nbytes: int, spans: int) -> tuple[int, int, int]:
        """Return the number of threads, the size of their batches, and the bytes to reserve.

        Each column of each batch has its cost, so a wide table gets fewer threads and larger
        batches.
        """
        overhead = len(self.schema) * _COLUMN_BYTES
        good_bytes = max(_GOOD_BATCH_BYTES, len(self.schema) * _GOOD_BYTES_PER_COLUMN)
        affordable = allowance // (_BATCH_COPIES * good_bytes + overhead)
        threads = max(min(affordable, ctx.runtime.cores.count, spans), 1)
        room = max(allowance // threads - overhead, allowance // threads // 2) // _BATCH_COPIES
        useful = _BLOCKS_PER_BATCH * nbytes // threads
        batch_bytes = reading.batch_bytes_within(ctx, min(room, useful, _MAX_BATCH_BYTES))
        reserved = threads * (_BATCH_COPIES * batch_bytes + overhead)
        return threads, batch_bytes, min(reserved, allowance)

    def _records(
        self, span: TextSplit, batch_bytes: int, runtime: Runtime
    ) -> Iterator[pa.RecordBatch]:
        stored = pa.schema([field for field in self.schema if field.name not in self.constants])
        parser = self.grammars[span.file].parser(stored)
        pieces = self._pieces(span, parser, batch_bytes // _BLOCKS_PER_BATCH, runtime)
        names = self.schema.names
        total = 0
        for some in batched(pieces, batch_bytes, len(names)):
            rows = sum(piece.rows for piece in some)
            total += rows
            record = parser.assemble(join_pieces(some), rows)
            yield reading.with_constants(record, self.constants, span.file, names)
            del record
        if total != span.rows:
            raise self.texts[span.file].file.changed()

    def _pieces(
        self, span: TextSplit, parser: BlockParser, block_bytes: int, runtime: Runtime
    ) -> Iterator[ParsedRows]:
        text, grammar = self.texts[span.file], self.grammars[span.file]
        blocks = text.blocks(
            grammar, span.start, span.end, block_bytes, LONGEST_RECORD_BYTES, runtime
        )
        lines = 0
        try:
            for block in blocks:
                try:
                    yield from parser.parse(block)
                except TextParseError as fault:
                    raise fault.after(lines) from None
                lines += block.lines
                del block
        except TextParseError as fault:
            raise fault.after(span.line).in_file(text.file.label) from None


def _runs(spans: list[TextSplit], nbytes: int) -> Iterator[TextSplit]:
    """Join each file's consecutive spans, up to ``nbytes``."""
    run = None
    for span in spans:
        if run and run.file == span.file and span.end - run.start <= nbytes:
            run = replace(run, end=span.end, rows=run.rows + span.rows)
            continue
        if run:
            yield run
        run = span
    if run:
        yield run
