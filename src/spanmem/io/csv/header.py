"""The top of a CSV file: its separator, what lies above its header, and its columns' names."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from spanmem.io.csv.options import CsvOptions
from spanmem.io.text.text_file import TextFile, TextParseError, check_is_text, check_utf8

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 200
_LEAST_SAMPLE_ROWS = 20
_SAMPLE_CELLS = 20_000
_LONGEST_CELL = 1000
_HEAD_BYTES = (64 << 10, 256 << 10, 1 << 20, 16 << 20)
_VALUE = re.compile(r"[-+]?[.,]?[0-9][-+0-9.,:/ TZeE]*")
_MISSING = ("", "NA", "N/A", "null", "NULL", "NaN", "nan")


@dataclass(frozen=True)
class CsvHeader:
    """The dialect and the column names of a file. Its rows begin at byte ``start``.

    ``line`` lines lie before them. ``unnamed`` are the names that were made up. A row needs
    ``min_fields`` fields, which is fewer than the names if the header ends in a separator.
    ``padded`` says that spaces follow separators. ``doubt`` is for a warning.
    """

    separator: str
    names: tuple[str, ...]
    start: int
    line: int
    unnamed: frozenset[str]
    min_fields: int
    padded: bool
    doubt: str | None


@dataclass(frozen=True)
class _SampleRow:
    """A row near the top. ``line`` is its first line, and ``end`` the one after its last.

    ``is_spaced`` says that a space follows each separator, as in a sentence.
    """

    cells: list[str]
    line: int
    end: int
    is_comment: bool
    is_spaced: bool

    @cached_property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @cached_property
    def used(self) -> int:
        """The number of cells up to the last one that is filled."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


def find_header(text: TextFile, options: CsvOptions) -> CsvHeader | None:
    """Return the file's header, or None if the file has no rows at all."""
    for nbytes in _HEAD_BYTES:
        mark, data, whole = text.head(nbytes)
        lines = data.splitlines(keepends=True)[: None if whole else -1]
        plain = sum(not line.startswith(b"#") for line in lines[options.skip_lines or 0 :])
        if whole or plain >= _LEAST_SAMPLE_ROWS or (plain >= 3 and nbytes >= 1 << 20):
            break
    try:
        check_is_text(data)
        if header := _header(lines, options, mark):
            check_utf8(data, header.start - mark)
        elif not whole:
            raise TextParseError(0, f"there is no row in the first {nbytes >> 20} MiB")
    except TextParseError as fault:
        raise fault.in_file(text.file.label) from None
    return header


def _header(lines: list[bytes], options: CsvOptions, mark: int) -> CsvHeader | None:
    decoded = [line.decode(errors="replace") for line in lines]
    separator, rows = _find_separator(decoded, options)
    if not any(not row.is_comment for row in rows):
        return None
    named = options.header in (None, True)
    first = 0 if options.skip_lines is not None else _first_row(rows, named, separator)
    top, below = rows[first], rows[first + 1 :]
    if named:
        names = [top.cells[0].removeprefix("# "), *top.cells[1:]]
        doubt = _check_header(top, below, separator, options)
        line = top.end
    else:
        names, doubt = _given_names(top, options), None
        # Empty rows at the very top may be data too.
        line = top.line if first else options.skip_lines or 0
    padded = named and separator != " " and len(names) > 1 and top.is_spaced
    unique = _unique(names)
    unnamed = {new for new, old in zip(unique, names, strict=True) if named and not old.strip()}
    return CsvHeader(
        separator=separator,
        names=unique,
        start=mark + sum(map(len, lines[:line])),
        line=line,
        unnamed=frozenset(unnamed),
        min_fields=top.used if named and top.used else len(names),
        padded=padded,
        doubt=doubt,
    )


def _find_separator(lines: list[str], options: CsvOptions) -> tuple[str, list[_SampleRow]]:
    """Return the separator that splits most rows evenly, and the first rows as it splits them."""
    hint = re.fullmatch(r"sep=([ -~\t])\s*", lines[0]) if lines else None
    candidates = options.separator or (hint[1] if hint else _SEPARATORS)
    tried = {}
    for separator in candidates:
        with suppress(csv.Error):
            tried[separator] = _rows(lines, separator, options)
    if not tried:
        words = "a field of the first row is too long; close its quote, or add a header above it"
        raise TextParseError(options.skip_lines or 0, words)
    shares = {separator: _fit(rows)[0] for separator, rows in tried.items()}
    best, *ties = [separator for separator in tried if shares[separator] == max(shares.values())]
    if ties and shares[best] > 0:
        raise TextParseError(
            tried[best][0].line,
            f"both {best!r} and {ties[0]!r} split the rows evenly; say which is the separator with "
            "separator=",
        )
    return best, tried[best]


def _given_names(top: _SampleRow, options: CsvOptions) -> list[str]:
    """Return the names for a file with no header. They are empty if the user gave none."""
    if not isinstance(options.header, Sequence):
        return [""] * len(top.cells)
    if not top.used <= len(options.header) <= len(top.cells):
        count = len(options.header)
        raise TextParseError(top.line, f"{len(top.cells)} fields, but header= has {count} names")
    return list(options.header)


def _check_header(
    top: _SampleRow, below: list[_SampleRow], separator: str, options: CsvOptions
) -> str | None:
    """Raise if ``top`` looks like data. Return a doubt if the next row looks like a header."""
    if options.header is None and _looks_like_data(top, below):
        raise TextParseError(
            top.line,
            f"{_shown(top, separator)} looks like data, not names; give header=True if it is "
            "the header, and else header=False or the names",
        )
    if options.skip_lines is None and len(below) > 2 and _looks_like_names(below[0], below[1:]):
        return (
            f"line {below[0].line + 1} looks like a header or units, but is read as data; "
            "say which line is the header with skip_lines="
        )
    return None


def _rows(lines: list[str], separator: str, options: CsvOptions) -> list[_SampleRow]:
    """Return the first rows that are not empty. Raises `csv.Error` if the first is too long."""
    rows, at = list[_SampleRow](), options.skip_lines or 0
    # Python's parser limits the size of a field, for the whole process.
    long = re.compile(
        f"([^{re.escape(separator + (options.quote or ''))}\r\n]{{{_LONGEST_CELL}}})+"
    )
    plain = cells = 0
    while at < len(lines) and plain < _SAMPLE_ROWS and (cells < _SAMPLE_CELLS or plain < 3):
        is_comment = lines[at].startswith("#")
        rest = range(at, at + 1 if is_comment else len(lines))
        reader = csv.reader(
            (long.sub(r"\1", lines[i]) if len(lines[i]) > 1 << 16 else lines[i] for i in rest),
            delimiter=separator,
            quotechar=options.quote,
            quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
            skipinitialspace=separator != " ",
        )
        is_spaced = lines[at].count(separator) == lines[at].count(separator + " ")
        try:
            row = _SampleRow(next(reader), at, at + reader.line_num, is_comment, is_spaced)
        except csv.Error:
            if plain:
                break
            raise
        if row.filled or (options.keep_empty_rows and len(row.cells) > 1):
            rows.append(row)
            plain += not is_comment
            cells += 0 if is_comment else len(row.cells)
        at = row.end
    if plain:
        return rows
    # Every row begins with "#", as colours and hashtags do.
    return [replace(row, is_comment=not _is_tight(row)) for row in rows]


def _fit(rows: list[_SampleRow]) -> tuple[float, int]:
    """Return the share of rows that have the usual number of fields, and that number.

    The share is 0 for a table of one column.
    """
    plain = [row for row in rows if not row.is_comment]
    counts = [len(row.cells) for row in plain]
    if not (several := Counter(count for count in counts if count > 1)):
        return 0, 1
    width, often = several.most_common(1)[0]
    after = counts[counts.index(width) :]
    if counts[0] == 1 and (often < 2 or 2 * often <= len(after)):
        return 0, 1  # one column, with a separator in a few values
    return often / len(counts), width


def _first_row(rows: list[_SampleRow], named: bool, separator: str) -> int:
    """Return the index of the header, or of the first row of a file that has none.

    What lies above it is passed over only if it cannot be part of the table. Otherwise this raises.
    """
    width = _fit(rows)[1]
    # Rows may end in separators that the header lacks, or the other way round.
    used = max(row.used for row in rows if not row.is_comment and len(row.cells) == width)

    def fits(row: _SampleRow) -> bool:
        return len(row.cells) >= max(used, min(width, 2)) and row.used <= width

    def is_padded_title(index: int) -> bool:
        """A spreadsheet pads a title to the table's width."""
        row, later = rows[index], rows[index + 1 : index + 20]
        sparse = row.filled == 1 or (row.filled == 2 and width > 3)
        fuller = any(other.filled == used > row.filled for other in later)
        return named and sparse and bool(row.cells[0].strip()) and fuller

    plain = [i for i, row in enumerate(rows) if not row.is_comment]
    first = next((i for i in plain if fits(rows[i]) and not is_padded_title(i)), plain[0])
    titles = [row for row in rows[:first] if not row.is_comment]
    if titles and not _are_titles(titles, rows[first], rows[first + 1 :], named):
        if titles[-1].end == rows[first].line and titles[-1].filled > 1 and len(titles) == 1:
            return plain[0]  # a header of another width, so the next row will be the error
        raise _unclear_start(titles[0], rows[first], separator)

    suspects = [i for i in range(first) if rows[i].is_comment and fits(rows[i])]
    return _first_after_comments(rows, suspects, first, named, separator) if suspects else first


def _are_titles(
    titles: list[_SampleRow], top: _SampleRow, below: list[_SampleRow], named: bool
) -> bool:
    """Return whether ``titles``, which lie above the row ``top``, are surely not data."""
    last = titles[-1]
    if len(titles) == 1 and last.cells[0].startswith("sep="):
        return True
    is_table = last.filled > 1 and _looks_like_names(titles[0], titles[1:])
    if is_table or not named:
        return False
    is_apart = last.end < top.line
    if _looks_like_names(top, below):
        return is_apart or last.filled == 1 or (last.is_spaced and not top.is_spaced)
    return is_apart and all(row.filled == 1 for row in titles)


def _first_after_comments(
    rows: list[_SampleRow], suspects: list[int], first: int, named: bool, separator: str
) -> int:
    """Return the first row, given the ``suspects``: comments that are as wide as the table."""
    top, below = rows[first], rows[first + 1 :]
    if named and _looks_like_names(top, below):
        return first
    if named and _looks_like_data(top, below):
        # NumPy writes its header as a comment.
        headers = [i for i in suspects if not _looks_like_data(rows[i], below)]
        return headers[-1] if headers else suspects[0]
    numeric = _numeric_columns(rows[first:], len(top.cells))
    if not named and any(
        not any(_VALUE.fullmatch(rows[i].cells[column].strip()) for i in suspects)
        for column in numeric
        if all(column < len(rows[i].cells) for i in suspects)
    ):
        return first  # they have words where the table has numbers
    if all(_is_tight(rows[i]) for i in suspects):
        return suspects[0]
    raise _unclear_start(rows[suspects[0]], top, separator)


def _unclear_start(above: _SampleRow, top: _SampleRow, separator: str) -> TextParseError:
    return TextParseError(
        above.line,
        f"{_shown(above, separator)} may be a title or a comment, or part of the table; give "
        f"skip_lines={top.line} if the table begins with {_shown(top, separator)}, and else "
        f"skip_lines={above.line}",
    )


def _is_tight(row: _SampleRow) -> bool:
    """Return whether a row is like "#id,name" or "#,name", and not "# a comment"."""
    return not re.match(r"#[#\s]", row.cells[0]) and row.cells != ["#"]


def _numeric_columns(rows: list[_SampleRow], width: int) -> list[int]:
    """Return the columns in which all values of ``rows`` are numbers or dates."""
    fitting = (row.cells[:width] for row in rows if row.used <= width <= len(row.cells))
    columns = zip(*fitting, strict=True)
    values = ([c.strip() for c in column if c.strip() not in _MISSING] for column in columns)
    return [i for i, some in enumerate(values) if some and all(map(_VALUE.fullmatch, some))]


def _looks_like_data(row: _SampleRow, below: list[_SampleRow]) -> bool:
    columns = _numeric_columns(below, len(row.cells)) if below else range(len(row.cells))
    cells = [row.cells[i].strip() for i in columns]
    cells = [cell for cell in cells if cell not in _MISSING]
    years = [int(cell) for cell in cells if re.fullmatch("(19|20)[0-9][0-9]", cell)]
    if len(cells) == len(years) > 1 and all(a < b for a, b in pairwise(years)):
        return False
    return bool(cells) and all(map(_VALUE.fullmatch, cells))


def _looks_like_names(row: _SampleRow, below: list[_SampleRow]) -> bool:
    cells = [row.cells[i].strip() for i in _numeric_columns(below, len(row.cells))]
    words = [cell for cell in cells if cell not in _MISSING]
    return bool(words) and not row.is_comment and not any(map(_VALUE.fullmatch, words))


def _unique(names: list[str]) -> tuple[str, ...]:
    """Make up the names that are missing, and number those that are repeated."""
    stripped = [name.strip() for name in names]
    taken = set(stripped)
    found = dict[str, None]()
    repeats = Counter[str]()
    for index, name in enumerate(stripped):
        stem = new = name or f"column{index}"
        while new in found or (new != name and new in taken):
            repeats[stem] += 1
            new = f"{stem}_{repeats[stem]}"
        found[new] = None
    return tuple(map(sys.intern, found))  # many files have the same names


def _shown(row: _SampleRow, separator: str) -> str:
    text = separator.join(row.cells)
    return repr(text if len(text) < 60 else text[:57] + "...")
