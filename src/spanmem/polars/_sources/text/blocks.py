"""Cuts a text file into blocks of whole records, where Polars would cut it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.io.filesystems.paths import InputFile, reporting_damage
from spanmem.io.text.text_file import MAX_RECORD_BYTES

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_ZLIB_STARTS = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


@dataclass(frozen=True)
class RecordSyntax:
    """A record ends with a line that leaves no quote open. Quotes in comments do not count."""

    line_end: bytes = b"\n"
    quote: bytes = b""
    comment: bytes = b""

    def whole_records(self, data: bytes, limit: int) -> int:
        """Return the end of the last record that ends within ``limit`` bytes, or else 0."""
        if self.quote and self.comment and self.comment in data:
            return self._whole_records_among_comments(data, limit)
        end = data.rfind(self.line_end, 0, limit) + 1
        quotes = data.count(self.quote, 0, end) if self.quote else 0
        while quotes % 2:
            line_start = data.rfind(self.line_end, 0, end - 1) + 1
            quotes -= data.count(self.quote, line_start, end)
            end = line_start
        return end

    def _whole_records_among_comments(self, data: bytes, limit: int) -> int:
        end, quote, comment = map(re.escape, (self.line_end, self.quote, self.comment))
        comment_line = b"%b[^%b]*+%b" % (comment, end, end)
        quoted = b"%b[^%b]*+%b" % (quote, quote, quote)
        record = b"(?!%b)(?:[^%b%b]++|%b)*+%b" % (comment, quote, end, quoted, end)
        matches = re.compile(b"%b|%b" % (comment_line, record))
        position = 0
        while match := matches.match(data, position, limit):
            position = match.end()
        return position


@dataclass(frozen=True)
class TextInput:
    """A text file. Offsets count its bytes after decompressing."""

    file: InputFile
    codec: str | None

    @classmethod
    def of(cls, file: InputFile) -> "TextInput":
        """Tell a file's compression by its first bytes, as Polars does."""
        with file.open() as raw:
            start = raw.read(4)
        if start.startswith(_ZLIB_STARTS):
            raise Unsupported(f"the scan of {file.label}, which is compressed with zlib")
        return cls(file, next((c for magic, c in _CODECS.items() if start.startswith(magic)), None))

    @contextmanager
    def open(self, start: int = 0) -> Iterator[pa.NativeFile]:
        with reporting_damage(self.file.label, self.codec or "text"), self.file.open() as raw:
            if self.codec:
                stream = pa.CompressedInputStream(raw, self.codec)
                stream.read(start)
                yield stream
            else:
                raw.seek(start)
                yield raw

    def read(self, start: int, nbytes: int) -> bytes:
        with self.open(start) as stream:
            return bytes(stream.read(nbytes))


class BlockReader:
    """Reads a stream's records in turn. ``offset`` is where the next one starts."""

    def __init__(
        self, stream: pa.NativeFile, offset: int, syntax: RecordSyntax, label: str
    ) -> None:
        self.offset = offset
        self._stream = stream
        self._syntax = syntax
        self._label = label
        self._data = b""
        self._is_all_read = False

    def next_block(self, end: float, max_bytes: int, max_lines: int) -> bytes:
        """Return the next records that end by the offset ``end``, which may be none.

        The block is within ``max_bytes`` and about ``max_lines``, unless one record is not.
        """
        self._fill(max_bytes)
        wanted = max_bytes
        while wanted > 1 and self._data.count(self._syntax.line_end, 0, wanted) > max_lines:
            wanted //= 2
        while True:
            self._fill(wanted)
            limit = int(min(wanted, end - self.offset))
            if self._is_all_read and len(self._data) <= limit:
                return self._take(len(self._data))
            nbytes = self._syntax.whole_records(self._data, limit)
            if nbytes or limit < wanted:
                return self._take(nbytes)
            if wanted > MAX_RECORD_BYTES:
                raise ValueError(
                    f"the row at byte {self.offset:,} of {self._label} is over "
                    f"{MAX_RECORD_BYTES >> 20} MiB; is a quote not closed?"
                )
            wanted *= 2

    def _fill(self, nbytes: int) -> None:
        """Read beyond so many bytes, so that it is known whether the text ends there."""
        while len(self._data) <= nbytes and not self._is_all_read:
            more = self._stream.read(nbytes + 1 - len(self._data))
            self._data += more
            self._is_all_read = not more

    def _take(self, nbytes: int) -> bytes:
        block, self._data = self._data[:nbytes], self._data[nbytes:]
        self.offset += nbytes
        return block
