"""The top of a CSV file: its separator, what lies above its header, and its columns' names."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from spanmem.files.csv.options import Options
from spanmem.files.text import Fault, Text, check_is_text, check_utf8

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 200
_LONGEST_CELL = 1000
_HEAD_BYTES = (64 << 10, 1 << 20, 16 << 20)
_VALUE = re.compile(r"[-+]?[.,]?[0-9][-+0-9.,:/ TZeE]*")
_MISSING = ("", "NA", "N/A", "null", "NULL", "NaN", "nan")


@dataclass(frozen=True)
class Header:
    """The rows begin at byte ``start``, after ``line`` lines.

    ``unnamed`` are the names that were made up. ``padded`` says that spaces follow separators.
    ``doubt`` is for a warning.
    """

    separator: str
    names: tuple[str, ...]
    start: int
    line: int
    unnamed: frozenset[str] = frozenset()
    padded: bool = False
    doubt: str | None = None


@dataclass(frozen=True)
class _Row:
    """``line`` is its first, and ``end`` the one after its last."""

    cells: list[str]
    line: int
    end: int
    is_comment: bool

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(text: Text, options: Options) -> Header | None:
    """None if the file has no rows at all."""
    for nbytes in _HEAD_BYTES:
        mark, data, whole = text.head(nbytes)
        lines = data.splitlines(keepends=True)[: None if whole else -1]
        plain = sum(not line.startswith(b"#") for line in lines[options.skip_lines or 0 :])
        if whole or plain >= _SAMPLE_ROWS // 10:
            break
    try:
        check_is_text(data)
        if header := _header(lines, options, mark):
            check_utf8(data, header.start - mark)
        elif not whole:
            raise Fault(0, f"there is no row in the first {nbytes >> 20} MiB")
    except Fault as fault:
        raise fault.in_file(text.file.label) from None
    return header


def _header(lines: list[bytes], options: Options, mark: int) -> Header | None:
    decoded = [line.decode(errors="replace") for line in lines]
    tried = {s: _rows(decoded, s, options) for s in options.separator or _SEPARATORS}
    separator = max(tried, key=lambda separator: _fit(tried[separator]))
    rows = tried[separator]
    if not any(not row.is_comment for row in rows):
        if not (rows and len(rows[-1].cells) > 1 and _is_tight(rows[-1])):
            return None
        rows = [_Row(rows[-1].cells, rows[-1].line, rows[-1].end, False)]
    width = _fit(rows)[1]
    named = options.header in (None, True)
    first, doubt = (0, None) if options.skip_lines is not None else _first_row(rows, width, named)
    top, below = rows[first], rows[first + 1 :]
    if not named:
        names = list(options.header or [""] * len(top.cells))  # type: ignore[arg-type]
        if len(names) != len(top.cells):
            raise Fault(top.line, f"{len(top.cells)} fields, but header= has {len(names)} names")
    else:
        names = [top.cells[0].removeprefix("# "), *top.cells[1:]]
        if options.header is None and _looks_like_data(top, below):
            raise Fault(
                top.line,
                f"{_shown(top, separator)} looks like data, not names; give header=True if it is "
                "the header, and else header=False or the names",
            )
        if options.skip_lines is None and len(below) > 2 and _looks_like_names(below[0], below[1:]):
            doubt = (
                f"line {below[0].line + 1} looks like a header or units, but is read as data; "
                "say which line is the header with skip_lines="
            )
    line = top.end if named else top.line
    gaps = decoded[top.line].split(separator)[1:]
    padded = named and separator != " " and bool(gaps) and all(g.startswith(" ") for g in gaps)
    unique = _unique(names)
    unnamed = {new for new, old in zip(unique, names, strict=True) if named and not old.strip()}
    start = mark + sum(map(len, lines[:line]))
    return Header(separator, unique, start, line, frozenset(unnamed), padded, doubt)


def _rows(lines: list[str], separator: str, options: Options) -> list[_Row]:
    """The first rows that are not empty."""
    rows, at = list[_Row](), options.skip_lines or 0
    # Python's parser limits the size of a field, for the whole process.
    long = re.compile(
        f"([^{re.escape(separator + (options.quote or ''))}\r\n]{{{_LONGEST_CELL}}})+"
    )
    plain = 0
    while at < len(lines) and plain < _SAMPLE_ROWS:
        is_comment = lines[at].startswith("#")
        rest = range(at, at + 1 if is_comment else len(lines))
        reader = csv.reader(
            (long.sub(r"\1", lines[i]) if len(lines[i]) > 1 << 16 else lines[i] for i in rest),
            delimiter=separator,
            quotechar=options.quote,
            quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
            skipinitialspace=separator != " ",
        )
        try:
            row = _Row(next(reader), at, at + reader.line_num, is_comment)
        except csv.Error:
            break
        if row.filled or (options.keep_empty_rows and len(row.cells) > 1):
            rows.append(row)
            plain += not is_comment
        at = row.end
    return rows


def _fit(rows: list[_Row]) -> tuple[float, int]:
    """The usual number of fields, after the share of rows that have it if that is several."""
    counts = [len(row.cells) for row in rows if not row.is_comment] or [
        len(row.cells) for row in rows[-1:]
    ]
    if not (several := Counter(count for count in counts if count > 1)):
        return 0, 1
    width, often = several.most_common(1)[0]
    after = counts[counts.index(width) :]
    if counts[0] == 1 and (often < 2 or 2 * often <= len(after)):
        return 0, 1  # one column, with a separator in a few values
    return often / len(counts), width


def _first_row(rows: list[_Row], width: int, named: bool) -> tuple[int, str | None]:
    """The header, or the first row of a file that has none; and a doubt about it."""

    def is_title(index: int) -> bool:
        """A spreadsheet pads a title to the table's width."""
        row, later = rows[index], rows[index + 1 : index + 20]
        sparse = row.filled == 1 or (row.filled == 2 and width > 3)
        fuller = any(other.filled == width > row.filled for other in later)
        return named and sparse and bool(row.cells[0].strip()) and fuller

    plain = [i for i, row in enumerate(rows) if not row.is_comment]
    fitting = [i for i in plain if len(rows[i].cells) == width and not is_title(i)]
    first = fitting[0] if fitting else plain[0]
    while first and rows[first - 1].is_comment and len(rows[first - 1].cells) == width:
        above = rows[first - 1]
        is_names = named and _looks_like_data(rows[first], rows[first + 1 :])
        settled = named and _looks_like_names(rows[first], rows[first + 1 :])
        if settled or not (is_names or (width > 1 and _is_tight(above))):
            break
        first -= 1
        if is_names and not _looks_like_data(above, rows[first + 1 :]):
            break
    titles = [row for row in rows[:first] if not row.is_comment]
    if not titles or (named and _looks_like_names(rows[first], rows[first + 1 :])):
        return first, None
    adjoins = (last := titles[-1]).end == rows[first].line
    if last.cells[0].startswith("sep=") or (named and last.filled == 1 and not adjoins):
        return first, None
    if adjoins and (last.filled > 1 or not named):
        return rows.index(last), None  # more likely a header of another width, which is an error
    return first, (
        f"what lies above line {rows[first].line + 1} is taken for a title, and passed over; "
        "say where the table begins with skip_lines="
    )


def _is_tight(row: _Row) -> bool:
    """Like "#id,name" or "#,name", rather than "# a comment, with a comma"."""
    return not re.match(r"#[#\s]", row.cells[0]) and row.filled > 1


def _numeric_columns(rows: list[_Row], width: int) -> list[int]:
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    values = ([c.strip() for c in column if c.strip() not in _MISSING] for column in columns)
    return [i for i, some in enumerate(values) if some and all(map(_VALUE.fullmatch, some))]


def _looks_like_data(row: _Row, below: list[_Row]) -> bool:
    columns = _numeric_columns(below, len(row.cells)) if below else range(len(row.cells))
    cells = [row.cells[i].strip() for i in columns]
    cells = [cell for cell in cells if cell not in _MISSING]
    years = [int(cell) for cell in cells if re.fullmatch("(19|20)[0-9][0-9]", cell)]
    if len(cells) == len(years) > 1 and all(a < b for a, b in pairwise(years)):
        return False
    return bool(cells) and all(map(_VALUE.fullmatch, cells))


def _looks_like_names(row: _Row, below: list[_Row]) -> bool:
    cells = [row.cells[i].strip() for i in _numeric_columns(below, len(row.cells))]
    words = [cell for cell in cells if cell not in _MISSING]
    return bool(words) and not row.is_comment and not any(map(_VALUE.fullmatch, words))


def _unique(names: list[str]) -> tuple[str, ...]:
    stripped = [name.strip() for name in names]
    taken, found = set(stripped), dict[str, None]()
    for index, name in enumerate(stripped):
        new, repeats = name or f"column{index}", 0
        while new in found or (new != name and new in taken):
            repeats += 1
            new = f"{name or f'column{index}'}_{repeats}"
        found[new] = None
    return tuple(found)


def _shown(row: _Row, separator: str) -> str:
    text = separator.join(row.cells)
    return repr(text if len(text) < 60 else text[:57] + "...")
