"""The interface that a text format fills, so that the shared passes can read its files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from spanmem.io.text.batches import ParsedRows


class TextParseError(Exception):
    """An error in the text, ``line`` lines after a start that only the caller knows.

    Each caller adds the lines that it has passed, and the last one adds the file's name.
    """

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line = line
        self.message = message

    def after(self, lines: int) -> "TextParseError":
        """Return this error, counted from a start that is ``lines`` earlier."""
        return TextParseError(self.line + lines, self.message)

    def in_file(self, label: str) -> ValueError:
        """Return the error for the user, once ``line`` counts from the start of the file."""
        return ValueError(f"{label}, line {self.line + 1:,}: {self.message}")


@dataclass(frozen=True)
class TextBlock:
    """A run of whole records that has been tokenized. Each format's subclass adds the tokens.

    The records took ``nbytes`` and ``lines`` of the file, and have ``cells`` values.
    """

    nbytes: int
    lines: int
    cells: int


class BlockParser(Protocol):
    """Converts the blocks of one file to chosen columns."""

    def parse(self, block: Any) -> Iterator[ParsedRows]:
        """Yield the block's rows. An error counts its line from the start of the block."""

    def assemble(self, arrays: list[pa.Array], rows: int) -> pa.RecordBatch:
        """Make a record batch of the arrays that `concat_parsed_rows` returns."""


class TextDialect(Protocol):
    """The rules by which one file is read. It is immutable, and can be pickled.

    Observations are what a format records about the values that it has seen, to choose types from.
    The shared code only passes them on.
    """

    @property
    def start(self) -> int:
        """The offset of the first record, after any byte order mark and header."""

    @property
    def line(self) -> int:
        """The number of lines before the first record."""

    def tokenize(self, data: bytes, stop: int, final: bool, max_cells: int) -> TextBlock:
        """Take the whole records that begin before ``stop``. ``final`` is true at the file's end.

        No more than ``max_cells`` values and nulls may be held at once, unless one row has more.
        """

    def observe(self, block: Any, observations: Any) -> tuple[int, Any]:
        """Return the block's number of rows, and ``observations`` with the block's added.

        ``observations`` is None at first.
        """

    def merge(self, observations: Any, later: Any) -> Any:
        """Add the observations of the records that follow. An error leaves both as they were."""

    def parser(self, schema: pa.Schema) -> BlockParser:
        """Return a parser of these columns, for one thread."""
