"""Reads a text file as blocks of whole records, after decompressing and decoding it.

Nothing is guessed from the bytes. The name's suffix gives the compression, and the user gives the
encoding.
"""

import codecs
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import pyarrow as pa

from spanmem.io.filesystems.paths import InputFile, reporting_damage
from spanmem.io.scan import oversized
from spanmem.io.text.dialect import TextBlock, TextDialect, TextParseError
from spanmem.runtime.runtime import Runtime

MAX_RECORD_BYTES = 256 << 20
BLOCK_COPIES = 14
"""The memory that a block takes while it is parsed, in multiples of its size."""
DECODING_REMEDY = (
    'save it as UTF-8, or give read_csv its encoding=, such as "cp1252" or "utf-16". If it is '
    "compressed, end its name in .gz, .bz2, .zst or .lz4. Unpack any other archive, and export an "
    "Excel workbook as text"
)

# A block holds at most one value or null for so many bytes, so that BLOCK_COPIES is enough.
_BYTES_PER_CELL = 8
# While it is parsed, a long record takes so many copies of its text, and so many bytes a value.
_LONG_RECORD_COPIES = 4
_LONG_RECORD_CELL_BYTES = 64
# So much is read past the end of a split, since its last record usually ends there.
_OVERRUN_BYTES = 4096


@dataclass(frozen=True)
class TextFile:
    """A file that is read as UTF-8. Offsets count bytes after decompressing and transcoding."""

    file: InputFile
    compression: str | None
    encoding: str

    @classmethod
    def of(cls, file: InputFile, encoding: str = "utf-8") -> "TextFile":
        """Describe a file without opening it. Raises if Python does not know ``encoding``."""
        try:
            encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; try 'cp1252' or 'utf-16'") from None
        try:
            compression = pa.Codec.detect(file.name.lower()).name
        except (TypeError, ValueError):  # pyarrow raises these for any other suffix.
            compression = None
        return cls(file, compression, encoding)

    @property
    def is_splittable(self) -> bool:
        """Whether reading can start at any offset without reading all that lies before it."""
        return not self.compression and self.encoding == "utf-8"

    @contextmanager
    def open(self, start: int = 0) -> Iterator[pa.NativeFile]:
        """Yield a stream of the text from the offset ``start`` on."""
        label = self.file.label
        with reporting_damage(label, self.compression or "text"), self.file.open() as raw:
            if self.is_splittable:
                raw.seek(start)
                yield raw
                return
            stream = pa.CompressedInputStream(raw, self.compression) if self.compression else raw
            try:
                stream = pa.transcoding_input_stream(stream, self.encoding, "utf-8")
                _read_fully(stream, start)
                yield stream
            except UnicodeError as error:
                message = f"{label} is not in {self.encoding} ({error}); {DECODING_REMEDY}"
                raise ValueError(message) from None

    def head(self, nbytes: int) -> tuple[int, bytes, bool]:
        """Read the first ``nbytes``, and raise unless they are text.

        Returns the length of the byte order mark, the bytes that follow it, and whether they are
        the whole file.
        """
        with self.open() as stream:
            data = _read_fully(stream, nbytes)
        is_whole = len(data) < nbytes
        try:
            _check_utf8(data, len(data), final=is_whole)
        except TextParseError as error:
            raise error.in_file(self.file.label) from None
        text = data.removeprefix(codecs.BOM_UTF8)
        return len(data) - len(text), text, is_whole

    def blocks(
        self,
        dialect: TextDialect,
        *,
        start: int,
        end: int | None,
        block_bytes: int,
        max_record_bytes: int,
        runtime: Runtime | None,
    ) -> Generator[TextBlock, None, None]:
        """Yield the records that begin from ``start`` to before ``end``, or to the file's end.

        The caller has reserved memory for blocks of ``block_bytes``. A longer record is counted in
        ``runtime`` until the next block is asked for. An error counts its line from ``start``.
        """
        max_cells = block_bytes // _BYTES_PER_CELL
        data = b""
        lines = 0
        at_file_end = False
        needs_more = False
        with self.open(start) as stream:
            while (data or not at_file_end) and (end is None or start < end):
                if not at_file_end:
                    target_bytes = block_bytes
                    if end is not None:
                        target_bytes = min(block_bytes, end - start + _OVERRUN_BYTES)
                    # If the data holds no whole record, at least double it.
                    wanted = max(target_bytes - len(data), len(data) if needs_more else 0)
                    more = _read_fully(stream, wanted)
                    at_file_end = len(more) < wanted
                    data += more
                    del more

                stop = len(data) if end is None else end - start
                try:
                    block = dialect.tokenize(data, stop, at_file_end, max_cells)
                    _check_utf8(data, block.nbytes, final=True)
                except TextParseError as error:
                    raise error.after(lines) from None

                needs_more = not block.nbytes
                if block.nbytes:
                    data = data[block.nbytes :]
                    start += block.nbytes
                    lines += block.lines
                    with _count_if_oversized(block, block_bytes, runtime):
                        yield block
                elif len(data) > max_record_bytes:
                    message = f"a row is over {max_record_bytes >> 20} MiB; is a quote not closed?"
                    raise TextParseError(lines, message)
                del block  # Free it before the next one is made.


def _count_if_oversized(
    block: TextBlock, block_bytes: int, runtime: Runtime | None
) -> AbstractContextManager[None]:
    """Count a block against the host budget if it is larger than what was reserved for it."""
    if runtime is None or block.nbytes <= block_bytes:
        return nullcontext()
    held = _LONG_RECORD_COPIES * block.nbytes + _LONG_RECORD_CELL_BYTES * block.cells
    return oversized.counted(runtime, held)


def _check_utf8(data: bytes, nbytes: int, *, final: bool) -> None:
    """Raise unless the first ``nbytes`` are UTF-8. Unless ``final``, they may end mid-character."""
    if data.isascii():
        return
    try:
        codecs.utf_8_decode(memoryview(data)[:nbytes], "strict", final)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start)
        message = f"byte 0x{data[error.start]:02X} is not UTF-8; {DECODING_REMEDY}"
        raise TextParseError(line, message) from None


def _read_fully(stream: pa.NativeFile, nbytes: int) -> bytes:
    """Read ``nbytes``, or fewer only at the end of the stream."""
    parts = []
    while nbytes:
        part = stream.read(nbytes)
        if not part:
            break
        parts.append(part)
        nbytes -= len(part)
    return b"".join(parts)
