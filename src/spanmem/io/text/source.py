"""The second pass over CSV and JSON Lines, which reads their splits into tables."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import reading
from spanmem.io.text.batches import ParsedRows, concat_parsed_rows, group_into_batches
from spanmem.io.text.dialect import BlockParser, TextDialect, TextParseError
from spanmem.io.text.schema_inference import TextSplit
from spanmem.io.text.text_file import BLOCK_COPIES, MAX_RECORD_BYTES, TextFile
from spanmem.runtime.runtime import Runtime
from spanmem.table.table import Table

_BLOCKS_PER_BATCH = 8
_BATCH_COPIES = 2 + math.ceil(BLOCK_COPIES / _BLOCKS_PER_BATCH)
"""A thread holds the parsed rows of a batch, the batch itself, and a block that it is parsing."""
_COLUMN_BYTES = 1 << 10
"""The bytes that Arrow's and Python's objects take for one column of a batch."""
_EFFICIENT_BYTES_PER_COLUMN = 8 << 10
_EFFICIENT_BATCH_BYTES = 2 << 20
_MAX_BATCH_BYTES = 32 << 20

Types: TypeAlias = pa.Schema | Mapping[str, Any]
"""The types that a user gives, for some columns or all. The others' are found from the files."""


def given_types(schema: Types | None) -> pa.Schema:
    """Return the user's ``schema`` argument as a pyarrow schema, which may be empty."""
    try:
        return schema if isinstance(schema, pa.Schema) else pa.schema(dict(schema or {}))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"schema must be a pyarrow schema, or map names to pyarrow types, not {schema!r} "
            f"({error})"
        ) from None


@dataclass(frozen=True)
class TextSource:
    """A `FileSource` of CSV or JSON Lines, whose types and splits are already known.

    ``kind`` names the format. ``texts``, ``dialects`` and each of ``folder_columns`` have an item
    for each file. ``stored_columns`` is how many columns the files hold, chosen or not.
    """

    kind: str
    listing: FileListing
    texts: list[TextFile]
    dialects: Sequence[TextDialect]
    splits: list[TextSplit]
    folder_columns: dict[str, pa.Array]
    stored_columns: int
    schema: pa.Schema
    skipped_files: frozenset[int] = frozenset()
    """The files that `read` passes over. They still count when the ranks divide the input."""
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
        return sum(split.rows for split in self.splits)

    @property
    def nbytes(self) -> int:
        total = sum(split.nbytes for split in self.splits)
        return total * len(self.schema) // max(self.stored_columns, len(self.schema))

    def select(self, names: Sequence[str]) -> "TextSource":
        return replace(self, schema=reading.select_columns(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        reading.refuse_partitions(by_partition, self.name)
        sizes = [split.nbytes for split in self.splits]
        splits = reading.share_of_rank(self.splits, sizes, ctx)
        splits = [split for split in splits if split.file not in self.skipped_files]
        total_bytes = sum(split.nbytes for split in splits)
        threads, batch_bytes, reserved = self._plan(ctx, allowance, total_bytes, len(splits))
        tasks = (
            (-1, partial(self._read_split, split, batch_bytes, ctx.runtime))
            for split in _coalesce_splits(splits, batch_bytes)
        )
        return reading.read_tables(ctx, self.schema, tasks, threads, reserved)

    def _plan(self, ctx: Context, allowance: int, nbytes: int, splits: int) -> tuple[int, int, int]:
        """Return the number of threads, the size of their batches, and the bytes to reserve.

        Each column of each batch has its cost, so a wide table gets fewer threads and larger
        batches.
        """
        columns = len(self.schema)
        overhead = columns * _COLUMN_BYTES
        efficient_bytes = max(_EFFICIENT_BATCH_BYTES, columns * _EFFICIENT_BYTES_PER_COLUMN)
        affordable_threads = allowance // (_BATCH_COPIES * efficient_bytes + overhead)
        threads = max(min(affordable_threads, ctx.runtime.cores.count, splits), 1)

        thread_bytes = allowance // threads
        affordable_bytes = max(thread_bytes - overhead, thread_bytes // 2) // _BATCH_COPIES
        useful_bytes = _BLOCKS_PER_BATCH * nbytes // threads
        wanted_bytes = min(affordable_bytes, useful_bytes, _MAX_BATCH_BYTES)
        batch_bytes = reading.batch_bytes_within(ctx, wanted_bytes)

        reserved = threads * (_BATCH_COPIES * batch_bytes + overhead)
        return threads, batch_bytes, min(reserved, allowance)

    def _read_split(
        self, split: TextSplit, batch_bytes: int, runtime: Runtime
    ) -> Iterator[pa.RecordBatch]:
        """Yield a split's rows. Raises if there are not as many as the first pass counted."""
        stored = [field for field in self.schema if field.name not in self.folder_columns]
        parser = self.dialects[split.file].parser(pa.schema(stored))
        parsed = self._parse_blocks(split, parser, batch_bytes // _BLOCKS_PER_BATCH, runtime)
        names = self.schema.names
        total_rows = 0
        for group in group_into_batches(parsed, batch_bytes, len(names)):
            rows = sum(part.rows for part in group)
            total_rows += rows
            batch = parser.assemble(concat_parsed_rows(group), rows)
            yield reading.with_constants(batch, self.folder_columns, split.file, names)
            del batch  # Free it before the next one is made.
        if total_rows != split.rows:
            raise self.texts[split.file].file.changed()

    def _parse_blocks(
        self, split: TextSplit, parser: BlockParser, block_bytes: int, runtime: Runtime
    ) -> Iterator[ParsedRows]:
        """Yield a split's rows a block at a time, and give any error its line in the file."""
        text = self.texts[split.file]
        blocks = text.blocks(
            self.dialects[split.file],
            start=split.start,
            end=split.end,
            block_bytes=block_bytes,
            max_record_bytes=MAX_RECORD_BYTES,
            runtime=runtime,
        )
        lines = 0
        try:
            for block in blocks:
                try:
                    yield from parser.parse(block)
                except TextParseError as error:
                    raise error.after(lines) from None
                lines += block.lines
                del block  # Free it before the next one is made.
        except TextParseError as error:
            raise error.after(split.line).in_file(text.file.label) from None


def _coalesce_splits(splits: list[TextSplit], nbytes: int) -> Iterator[TextSplit]:
    """Join each file's consecutive splits, up to ``nbytes``."""
    joined = None
    for split in splits:
        if joined and joined.file == split.file and split.end - joined.start <= nbytes:
            joined = replace(joined, end=split.end, rows=joined.rows + split.rows)
            continue
        if joined:
            yield joined
        joined = split
    if joined:
        yield joined
