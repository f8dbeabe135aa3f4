"""The `FileSource` of text that Polars parses."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import polars as pl
import pyarrow as pa

from spanmem.collectives.row_ranges import even_share
from spanmem.context import Context
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.scan import oversized, reading
from spanmem.io.text.text_file import BLOCK_COPIES
from spanmem.polars import dtypes
from spanmem.polars._sources.files import PLACEHOLDER, FileSet
from spanmem.polars._sources.frames import to_arrow
from spanmem.polars._sources.text.blocks import BlockReader, RecordSyntax, TextInput
from spanmem.table.table import Table

_EFFICIENT_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_BYTES = 16 << 20
_BYTES_PER_CELL = 4
"""A block has at most one value for so many bytes, so that `BLOCK_COPIES` is enough."""


class TextFormat(Protocol):
    """How the files of one scan are parsed."""

    @property
    def name(self) -> str: ...

    @property
    def syntax(self) -> RecordSyntax: ...

    def scan(
        self, file: int, block: bytes, is_head: bool, stored: Mapping[str, Any]
    ) -> pl.LazyFrame:
        """Return the rows of a block, with at least the ``stored`` columns in their dtypes."""


@dataclass(frozen=True)
class TextPart:
    """A file. Its ``head`` has the header and whatever else is parsed unlike the later records."""

    text: TextInput
    head: range = range(0)


@dataclass(frozen=True)
class _Block:
    file: int
    offset: int
    data: bytes
    is_head: bool


@dataclass(frozen=True)
class ParsedTextSource:
    """Reads ``schema``'s columns of some text files. With a ``limit``, only so many rows."""

    files: FileSet
    format: TextFormat
    parts: list[TextPart]
    limit: int | None
    schema: pa.Schema
    rows = None
    partitioning = None

    @classmethod
    def of(
        cls, files: FileSet, format: TextFormat, parts: list[TextPart], limit: int | None
    ) -> "ParsedTextSource":
        columns = {**files.stored, **{name: each.dtype for name, each in files.constants.items()}}
        schema = dtypes.to_arrow_schema(columns or {PLACEHOLDER: pl.Boolean})
        return cls(files, format, parts, limit, schema)

    @property
    def listing(self) -> FileListing:
        return self.files.listing

    @property
    def name(self) -> str:
        return self.listing.name

    @property
    def description(self) -> str:
        return f"{self.listing.describe(self.format.name)}, parsed by Polars"

    @property
    def fingerprint(self) -> str:
        return self.listing.fingerprint()

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in self.listing.files)

    def select(self, names: Sequence[str]) -> "ParsedTextSource":
        return replace(self, schema=reading.select_columns(self.schema, names, self.name))

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        reading.refuse_partitions(by_partition, self.name)
        affordable = allowance // (BLOCK_COPIES * _EFFICIENT_BLOCK_BYTES)
        threads = max(min(affordable, ctx.runtime.cores.count), 1) if self.limit is None else 1
        wanted_bytes = min(allowance // (threads * BLOCK_COPIES), _MAX_BLOCK_BYTES, self.nbytes)
        block_bytes = reading.batch_bytes_within(ctx, wanted_bytes)
        reserved = min(threads * BLOCK_COPIES * block_bytes, allowance)
        with closing(self._blocks(ctx, block_bytes)) as blocks:
            if self.limit is None:
                tasks = ((-1, partial(self._parse, ctx, block, block_bytes)) for block in blocks)
                yield from reading.read_tables(ctx, self.schema, tasks, threads, reserved)
            else:
                task = partial(self._parse_first_rows, ctx, blocks, block_bytes, self.limit)
                yield from reading.read_tables(ctx, self.schema, [(-1, task)], threads, reserved)

    def _blocks(self, ctx: Context, block_bytes: int) -> Generator[_Block, None, None]:
        """Yield the records that end in this rank's share of all the files' bytes.

        Only the text before a share tells whether that starts inside quotes, so it is read too.
        A rank that reads the start of a compressed file reads all of it.
        """
        share = even_share(self.nbytes, ctx.rank, ctx.size)
        if self.limit is not None:  # Polars does not look at the later rows, which may be bad.
            share = range(self.nbytes if ctx.rank == 0 else 0)
        max_lines = max(block_bytes // (_BYTES_PER_CELL * len(self.schema)), 1)
        file_start = 0
        for file, part in enumerate(self.parts):
            size = part.text.file.size
            start, end = share.start - file_start, share.stop - file_start
            file_start += size
            if end <= 0 or start >= size or start == end or (start > 0 and part.text.codec):
                continue
            if start <= 0 and part.head:
                yield _Block(file, 0, part.text.read(part.head.start, len(part.head)), True)
            with part.text.open(part.head.stop) as stream:
                reader = BlockReader(
                    stream, part.head.stop, self.format.syntax, part.text.file.label
                )
                while reader.offset < start and reader.next_block(start, block_bytes, block_bytes):
                    pass
                stop = math.inf if part.text.codec else end
                while reader.offset < stop and (
                    data := reader.next_block(stop, block_bytes, max_lines)
                ):
                    yield _Block(file, reader.offset - len(data), data, False)

    def _parse_first_rows(
        self, ctx: Context, blocks: Iterator[_Block], block_bytes: int, limit: int
    ) -> Iterator[pa.RecordBatch]:
        while limit > 0 and (block := next(blocks, None)):
            for batch in self._parse(ctx, block, block_bytes, limit):
                limit -= len(batch)
                yield batch

    def _parse(
        self, ctx: Context, block: _Block, block_bytes: int, limit: int | None = None
    ) -> list[pa.RecordBatch]:
        names = self.schema.names
        stored = {name: dtype for name, dtype in self.files.stored.items() if name in names}
        rows = self.format.scan(block.file, block.data, block.is_head, stored)
        rows = rows if limit is None else rows.head(limit)
        rows = rows.select(pl.selectors.by_name(stored) if stored else pl.len())
        excess_bytes = BLOCK_COPIES * max(len(block.data) - block_bytes, 0)
        with oversized.counted(ctx.runtime, excess_bytes):
            try:
                parsed = rows.collect(engine="streaming")
            except pl.exceptions.PolarsError as error:
                label = self.listing.files[block.file].label
                error.add_note(f"This is in the part of {label} from byte {block.offset:,} on.")
                raise
            height = parsed.height if stored else parsed.item()
            columns = {name: parsed[name] for name in stored}
            for name in names:
                if name in self.files.constants:
                    columns[name] = self.files.constants[name].new_from_index(block.file, height)
                elif name not in stored:
                    columns[name] = pl.Series(dtype=pl.Boolean).clear(height)
            frame = pl.DataFrame({name: columns[name] for name in names})
            return list(to_arrow(frame, self.schema).to_batches()) if height else []
