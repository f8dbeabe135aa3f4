"""Text files as blocks of whole records, whatever their compression and encoding."""

import codecs
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from spanmem.io.filesystems.paths import InputFile, reporting_damage
from spanmem.io.scan import oversized
from spanmem.io.text.batches import ParsedRows
from spanmem.runtime.runtime import Runtime

LONGEST_RECORD_BYTES = 256 << 20
BLOCK_COPIES = 14
"""The memory that a block takes while it is parsed, in multiples of its size."""
_BYTES_PER_CELL = 8
"""A block holds at most one value or null for so many bytes, so that BLOCK_COPIES is enough."""
_LONG_RECORD_COPIES = 4
_LONG_RECORD_CELL_BYTES = 64
"""While it is parsed, a long record takes so many copies of its text, and so much a value."""
_PEEK_BYTES = 16
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
_ARCHIVES = {"a zip archive or an Excel workbook": b"PK\x03\x04", "xz": b"\xfd7zXZ\x00"}
_ENCODING_REMEDY = 'save it as UTF-8, or give read_csv its encoding=, such as "cp1252" or "utf-16"'


class TextParseError(Exception):
    """Something wrong, ``line`` lines after a start that only the caller knows."""

    def __init__(self, line: int, words: str) -> None:
        super().__init__(line, words)
        self.line, self.words = line, words

    def after(self, lines: int) -> "TextParseError":
        return TextParseError(self.line + lines, self.words)

    def in_file(self, label: str) -> ValueError:
        return ValueError(f"{label}, line {self.line + 1:,}: {self.words}")


@dataclass(frozen=True)
class TextBlock:
    """Whole records, which took ``nbytes`` and ``lines`` of the file and have ``cells`` values.

    A grammar adds the rest.
    """

    nbytes: int
    lines: int
    cells: int


class BlockParser(Protocol):
    """Converts the blocks of one file to chosen columns."""

    def parse(self, block: Any) -> Iterator[ParsedRows]:
        """Yield the block's rows. A `TextParseError` counts its line from the start of the block."""

    def assemble(self, arrays: list[pa.Array], rows: int) -> pa.RecordBatch:
        """Make a record batch of the arrays that `join_pieces` gives."""


class TextDialect(Protocol):
    """How one file is read. Its records begin at byte ``start``, after ``line`` lines."""

    @property
    def start(self) -> int: ...

    @property
    def line(self) -> int: ...

    def cut(self, data: bytes, stop: int, final: bool, max_cells: int) -> TextBlock:
        """Take whole records that begin before ``stop``. ``final`` is true at the file's end.

        No more than ``max_cells`` values and nulls may be held at once, unless one row has more.
        """

    def examine(self, block: Any, findings: Any) -> tuple[int, Any]:
        """Return the block's rows, and ``findings`` about types with the block's added.

        ``findings`` is None at first.
        """

    def merge(self, findings: Any, later: Any) -> Any:
        """Add the findings of the records that follow. A `TextParseError` leaves both as they were."""

    def parser(self, schema: pa.Schema) -> BlockParser: ...


@dataclass(frozen=True)
class TextFile:
    """A file as UTF-8. Offsets count from its start, decompressed and transcoded."""

    file: InputFile
    compression: str | None
    encoding: str

    @classmethod
    def of(cls, file: InputFile, encoding: str = "utf-8") -> "TextFile":
        with file.open() as source:
            start = source.read(_PEEK_BYTES)
        for kind, magic in _ARCHIVES.items():
            if start.startswith(magic):
                raise ValueError(f"{file.label} is {kind}; unpack it, or export it as text")
        found = [name for name, magic in _COMPRESSIONS.items() if re.match(magic, start)]
        try:
            encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; try 'cp1252' or 'utf-16'") from None
        return cls(file, found[0] if found else None, encoding)

    @property
    def splits(self) -> bool:
        return not self.compression and self.encoding == "utf-8"

    @contextmanager
    def open(self, start: int = 0) -> Iterator[pa.NativeFile]:
        with reporting_damage(self.file.label, self.compression or "text"), self.file.open() as raw:
            if self.splits:
                raw.seek(start)
                yield raw
                return
            stream = pa.CompressedInputStream(raw, self.compression) if self.compression else raw
            try:
                stream = pa.transcoding_input_stream(stream, self.encoding, "utf-8")
                _read(stream, start)
                yield stream
            except UnicodeError as error:
                label = self.file.label
                raise ValueError(f"{label} is not in {self.encoding} ({error})") from None

    def head(self, nbytes: int) -> tuple[int, bytes, bool]:
        """Return the length of the byte order mark, what follows it, and whether that is all."""
        with self.open() as stream:
            data = _read(stream, nbytes)
        text = data.removeprefix(codecs.BOM_UTF8)
        return len(data) - len(text), text, len(data) < nbytes

    def blocks(
        self,
        grammar: TextDialect,
        start: int,
        end: int | None,
        nbytes: int,
        longest: int,
        runtime: Runtime | None,
    ) -> Iterator[TextBlock]:
        """Yield the records that begin from ``start`` to before ``end``.

        The caller has reserved room for blocks of ``nbytes``. A longer record is counted in
        ``memory`` until the next block is asked for. A `TextParseError` counts its line from ``start``.
        """
        data, lines, final = b"", 0, False
        needs_more = False
        with self.open(start) as stream:
            while not (final and not data) and (end is None or start < end):
                left = nbytes if end is None else min(nbytes, end - start + 4096)
                wanted = max(left - len(data), len(data) if needs_more else 0)
                if not final:
                    more = _read(stream, wanted)
                    final = len(more) < wanted
                    data += more
                    del more
                stop = len(data) if end is None else end - start
                try:
                    block = grammar.cut(data, stop, final, nbytes // _BYTES_PER_CELL)
                    check_utf8(data, block.nbytes)
                except TextParseError as fault:
                    raise fault.after(lines) from None
                needs_more = not block.nbytes
                if block.nbytes:
                    data, start = data[block.nbytes :], start + block.nbytes
                    lines += block.lines
                    with _counted(block, runtime) if block.nbytes > nbytes else nullcontext():
                        yield block
                elif len(data) > longest:
                    raise TextParseError(
                        lines, f"a row is over {longest >> 20} MiB; is a quote not closed?"
                    )
                del block


def _counted(block: TextBlock, runtime: Runtime | None) -> AbstractContextManager[None]:
    if runtime is None:
        return nullcontext()
    held = _LONG_RECORD_COPIES * block.nbytes + _LONG_RECORD_CELL_BYTES * block.cells
    return oversized.counted(runtime, held)


def check_utf8(data: bytes, nbytes: int) -> None:
    if data.isascii():
        return
    try:
        str(memoryview(data)[:nbytes], "utf-8")
    except UnicodeDecodeError as error:
        words = f"byte 0x{data[error.start]:02X} is not UTF-8; {_ENCODING_REMEDY}"
        raise TextParseError(data.count(b"\n", 0, error.start), words) from None


def check_is_text(head: bytes) -> None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) > len(head) / 8:
        raise TextParseError(0, f"this is not UTF-8 text; if it is text, {_ENCODING_REMEDY}")


def _read(stream: pa.NativeFile, nbytes: int) -> bytes:
    """Read ``nbytes``, or fewer only at the end of the stream."""
    parts = []
    while nbytes and (part := stream.read(nbytes)):
        parts.append(part)
        nbytes -= len(part)
    return b"".join(parts)
