"""Finds a CSV file's separator, its columns' names, and the lines that lie above them."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from spanmem.io.csv.options import CsvOptions
from spanmem.io.text.dialect import TextParseError
from spanmem.io.text.text_file import DECODING_REMEDY, TextFile

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 200
_MIN_SAMPLE_ROWS = 20
_SAMPLE_CELLS = 20_000
_MAX_CELL_CHARACTERS = 1000
_LONG_LINE_CHARACTERS = 1 << 16
_HEAD_BYTES = (64 << 10, 256 << 10, 1 << 20, 16 << 20)
_NUMBER_OR_DATE = re.compile(r"[-+]?[.,]?[0-9][-+0-9.,:/ TZeE]*")
_MISSING = ("", "NA", "N/A", "null", "NULL", "NaN", "nan")


@dataclass(frozen=True)
class CsvHeader:
    """The dialect and the column names of a file. Its rows begin at byte ``start``.

    ``line`` lines lie before them. ``unnamed`` are the names that were made up. A row needs
    ``min_fields`` fields, which is fewer than the names if the header ends in a separator.
    ``padded`` says that spaces follow separators. ``warning`` is one for the user, if any.
    """

    separator: str
    names: tuple[str, ...]
    start: int
    line: int
    unnamed: frozenset[str]
    min_fields: int
    padded: bool
    warning: str | None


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
        """The number of cells that hold more than spaces."""
        return sum(bool(cell.strip()) for cell in self.cells)

    @cached_property
    def used(self) -> int:
        """The number of cells up to the last one that is filled."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


def find_header(text: TextFile, options: CsvOptions) -> CsvHeader | None:
    """Return the file's header, or None if the file has no rows at all."""
    # Read more and more of the file, until there are enough lines to judge by.
    for nbytes in _HEAD_BYTES:
        bom_bytes, data, is_whole = text.head(nbytes)
        lines = data.splitlines(keepends=True)
        if is_whole:
            break
        del lines[-1]  # It may be cut off.
        candidates = lines[options.skip_lines or 0 :]
        count = sum(not line.startswith(b"#") for line in candidates)
        if count >= _MIN_SAMPLE_ROWS or (count >= 3 and nbytes >= 1 << 20):
            break
    try:
        header = _parse_header(lines, options, bom_bytes)
        if header is None and not is_whole:
            raise TextParseError(0, f"there is no row in the first {nbytes >> 20} MiB")
    except TextParseError as error:
        raise error.in_file(text.file.label) from None
    return header


def _parse_header(lines: list[bytes], options: CsvOptions, bom_bytes: int) -> CsvHeader | None:
    """Return the header that a file's first lines show, or None if they hold no row."""
    decoded = [line.decode() for line in lines]
    has_names = options.header in (None, True)
    if decoded and "\0" in decoded[0]:
        # UTF-16 with no byte order mark decodes as UTF-8, with a NUL beside each ASCII character.
        raise TextParseError(0, f"this line has a NUL, so it is not text; {DECODING_REMEDY}")
    separator, rows = _find_separator(decoded, options)
    if all(row.is_comment for row in rows):
        return None
    first = 0 if options.skip_lines is not None else _first_row(rows, has_names, separator)
    top = rows[first]

    if has_names:
        names = [top.cells[0].removeprefix("# "), *top.cells[1:]]
        warning = _check_header(top, rows[first + 1 :], separator, options)
        line = top.end
    else:
        names = _given_names(top, options)
        warning = None
        # Empty rows at the very top may be data too.
        line = top.line if first else options.skip_lines or 0

    unique_names = _unique_names(names)
    pairs = zip(unique_names, names, strict=True)
    unnamed = frozenset(new for new, old in pairs if has_names and not old.strip())
    return CsvHeader(
        separator=separator,
        names=unique_names,
        start=bom_bytes + sum(map(len, lines[:line])),
        line=line,
        unnamed=unnamed,
        min_fields=top.used if has_names and top.used else len(names),
        padded=has_names and separator != " " and len(names) > 1 and top.is_spaced,
        warning=warning,
    )


def _find_separator(lines: list[str], options: CsvOptions) -> tuple[str, list[_SampleRow]]:
    """Return the separator that splits most rows evenly, and the first rows as it splits them."""
    # Excel may name the separator in a first line such as "sep=;".
    hint = re.fullmatch(r"sep=([ -~\t])\s*", lines[0]) if lines else None
    candidates = options.separator or (hint[1] if hint else _SEPARATORS)
    tried = {}
    for separator in candidates:
        with suppress(csv.Error):
            tried[separator] = _sample_rows(lines, separator, options)
    if not tried:
        message = "a field of the first row is too long; close its quote, or add a header above it"
        raise TextParseError(options.skip_lines or 0, message)
    shares = {separator: _usual_width(rows)[0] for separator, rows in tried.items()}
    best_share = max(shares.values())
    best, *ties = [separator for separator in tried if shares[separator] == best_share]
    if ties and best_share > 0:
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
    """Raise if ``top`` looks like data. Return a warning if the next row looks like a header."""
    if options.header is None and _looks_like_data(top, below):
        raise TextParseError(
            top.line,
            f"{_quote_row(top, separator)} looks like data, not names; give header=True if it is "
            "the header, and else header=False or the names",
        )
    if options.skip_lines is None and len(below) > 2 and _looks_like_names(below[0], below[1:]):
        return (
            f"line {below[0].line + 1} looks like a header or units, but is read as data; "
            "say which line is the header with skip_lines="
        )
    return None


def _sample_rows(lines: list[str], separator: str, options: CsvOptions) -> list[_SampleRow]:
    """Return the first rows that are not empty. Raises `csv.Error` if the first is too long."""
    # Python's parser limits the size of a field, for the whole process, so long ones are shortened.
    special = re.escape(separator + (options.quote or ""))
    long_run = re.compile(f"([^{special}\r\n]{{{_MAX_CELL_CHARACTERS}}})+")

    def shortened(line: str) -> str:
        return long_run.sub(r"\1", line) if len(line) > _LONG_LINE_CHARACTERS else line

    def row_at(start: int) -> _SampleRow:
        line = lines[start]
        is_comment = line.startswith("#")
        # A quote in a comment must not swallow the lines that follow.
        stop = start + 1 if is_comment else len(lines)
        reader = csv.reader(
            (shortened(lines[index]) for index in range(start, stop)),
            delimiter=separator,
            quotechar=options.quote,
            quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
            skipinitialspace=separator != " ",
        )
        cells = next(reader)
        return _SampleRow(
            cells=cells,
            line=start,
            end=start + reader.line_num,
            is_comment=is_comment,
            is_spaced=line.count(separator) == line.count(separator + " "),
        )

    rows = []
    at = options.skip_lines or 0
    table_rows = table_cells = 0  # Comments do not count.
    while at < len(lines) and table_rows < _SAMPLE_ROWS:
        if table_cells >= _SAMPLE_CELLS and table_rows >= 3:
            break
        try:
            row = row_at(at)
        except csv.Error:
            if table_rows:
                break
            raise
        if row.filled or (options.keep_empty_rows and len(row.cells) > 1):
            rows.append(row)
            if not row.is_comment:
                table_rows += 1
                table_cells += len(row.cells)
        at = row.end
    if table_rows:
        return rows
    # Every row begins with "#", as colours and hashtags do.
    return [replace(row, is_comment=not _is_unspaced_comment(row)) for row in rows]


def _usual_width(rows: list[_SampleRow]) -> tuple[float, int]:
    """Return the share of rows that have the usual number of fields, and that number.

    The share is 0 for a table of one column.
    """
    plain = [row for row in rows if not row.is_comment]
    counts = [len(row.cells) for row in plain]
    rows_by_width = Counter(count for count in counts if count > 1)
    if not rows_by_width:
        return 0, 1
    width, frequency = rows_by_width.most_common(1)[0]
    after = counts[counts.index(width) :]
    if counts[0] == 1 and (frequency < 2 or 2 * frequency <= len(after)):
        return 0, 1  # This is one column, with a separator in a few values.
    return frequency / len(counts), width


def _first_row(rows: list[_SampleRow], has_names: bool, separator: str) -> int:
    """Return the index of the header, or of the first row of a file that has none.

    What lies above it is passed over only if it cannot be part of the table. Otherwise this raises.
    """
    width = _usual_width(rows)[1]
    # Rows may end in separators that the header lacks, or the other way round.
    used = max(row.used for row in rows if not row.is_comment and len(row.cells) == width)

    def fits(row: _SampleRow) -> bool:
        return len(row.cells) >= max(used, min(width, 2)) and row.used <= width

    def is_padded_title(index: int) -> bool:
        """Return whether a row is a title that a spreadsheet has padded to the table's width."""
        row = rows[index]
        later = rows[index + 1 : index + 20]
        sparse = row.filled == 1 or (row.filled == 2 and width > 3)
        fuller = any(other.filled == used > row.filled for other in later)
        return has_names and sparse and bool(row.cells[0].strip()) and fuller

    plain = [i for i, row in enumerate(rows) if not row.is_comment]
    first = next((i for i in plain if fits(rows[i]) and not is_padded_title(i)), plain[0])
    titles = [row for row in rows[:first] if not row.is_comment]
    if titles and not _are_titles(titles, rows[first], rows[first + 1 :], has_names):
        if titles[-1].end == rows[first].line and titles[-1].filled > 1 and len(titles) == 1:
            # This is a header of another width, so the next row will be the error.
            return plain[0]
        raise _unclear_start_error(titles[0], rows[first], separator)

    wide_comments = [i for i in range(first) if rows[i].is_comment and fits(rows[i])]
    return (
        _first_after_comments(rows, wide_comments, first, has_names, separator)
        if wide_comments
        else first
    )


def _are_titles(
    titles: list[_SampleRow], top: _SampleRow, below: list[_SampleRow], has_names: bool
) -> bool:
    """Return whether ``titles``, which lie above the row ``top``, are surely not data."""
    last = titles[-1]
    if len(titles) == 1 and last.cells[0].startswith("sep="):
        return True
    is_table = last.filled > 1 and _looks_like_names(titles[0], titles[1:])
    if is_table or not has_names:
        return False
    is_apart = last.end < top.line
    if _looks_like_names(top, below):
        return is_apart or last.filled == 1 or (last.is_spaced and not top.is_spaced)
    return is_apart and all(row.filled == 1 for row in titles)


def _first_after_comments(
    rows: list[_SampleRow], wide_comments: list[int], first: int, has_names: bool, separator: str
) -> int:
    """Return the index of the first row, where comments above it are as wide as the table."""
    top, below = rows[first], rows[first + 1 :]
    if has_names and _looks_like_names(top, below):
        return first
    if has_names and _looks_like_data(top, below):
        # NumPy writes its header as a comment.
        headers = [i for i in wide_comments if not _looks_like_data(rows[i], below)]
        return headers[-1] if headers else wide_comments[0]
    comments = [rows[i] for i in wide_comments]
    if not has_names and _have_words_above_numbers(comments, rows[first:]):
        return first
    if all(map(_is_unspaced_comment, comments)):
        return wide_comments[0]
    raise _unclear_start_error(rows[wide_comments[0]], top, separator)


def _have_words_above_numbers(comments: list[_SampleRow], table: list[_SampleRow]) -> bool:
    """Return whether all the comments have a word above one of the table's numeric columns."""
    for column in _numeric_columns(table, len(table[0].cells)):
        if all(column < len(comment.cells) for comment in comments):
            cells = (comment.cells[column].strip() for comment in comments)
            if not any(map(_NUMBER_OR_DATE.fullmatch, cells)):
                return True
    return False


def _unclear_start_error(above: _SampleRow, top: _SampleRow, separator: str) -> TextParseError:
    return TextParseError(
        above.line,
        f"{_quote_row(above, separator)} may be a title or a comment, or part of the table; give "
        f"skip_lines={top.line} if the table begins with {_quote_row(top, separator)}, and else "
        f"skip_lines={above.line}",
    )


def _is_unspaced_comment(row: _SampleRow) -> bool:
    """Return whether a row is like "#id,name" or "#,name", and not "# a comment"."""
    return not re.match(r"#[#\s]", row.cells[0]) and row.cells != ["#"]


def _numeric_columns(rows: list[_SampleRow], width: int) -> list[int]:
    """Return the columns in which all values of ``rows`` are numbers or dates."""
    fitting = [row.cells[:width] for row in rows if row.used <= width <= len(row.cells)]
    numeric = []
    for index, column in enumerate(zip(*fitting, strict=True)):
        values = _present_values(column)
        if values and all(map(_NUMBER_OR_DATE.fullmatch, values)):
            numeric.append(index)
    return numeric


def _present_values(cells: Iterable[str]) -> list[str]:
    """Return the cells that are not missing values, without the spaces around them."""
    stripped = (cell.strip() for cell in cells)
    return [cell for cell in stripped if cell not in _MISSING]


def _looks_like_data(row: _SampleRow, below: list[_SampleRow]) -> bool:
    """Return whether a row has numbers or dates wherever the rows ``below`` do."""
    columns = _numeric_columns(below, len(row.cells)) if below else range(len(row.cells))
    values = _present_values(row.cells[column] for column in columns)
    years = [int(value) for value in values if re.fullmatch("(19|20)[0-9][0-9]", value)]
    if len(values) == len(years) > 1 and all(a < b for a, b in pairwise(years)):
        return False  # Rising years are the names of columns.
    return bool(values) and all(map(_NUMBER_OR_DATE.fullmatch, values))


def _looks_like_names(row: _SampleRow, below: list[_SampleRow]) -> bool:
    """Return whether a row has only words above the columns of numbers or dates ``below``."""
    columns = _numeric_columns(below, len(row.cells))
    values = _present_values(row.cells[column] for column in columns)
    return bool(values) and not row.is_comment and not any(map(_NUMBER_OR_DATE.fullmatch, values))


def _unique_names(names: list[str]) -> tuple[str, ...]:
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
    return tuple(map(sys.intern, found))  # Many files have the same names.


def _quote_row(row: _SampleRow, separator: str) -> str:
    """Return the start of a row, in quotes, for a message."""
    text = separator.join(row.cells)
    return repr(text if len(text) < 60 else text[:57] + "...")
