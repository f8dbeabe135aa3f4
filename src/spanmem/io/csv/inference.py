"""Chooses each CSV column's type and decimal mark, from the kinds of values in all the files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from spanmem.io.csv.options import CsvOptions
from spanmem.io.text import value_kinds as k
from spanmem.io.text.conversion import TextConversion, date_format_type, is_number, value_type

_DATE = re.compile(
    r"(\d\d?[-./]\d\d?[-./](\d\d|\d{4})|\d{4}[-./]\d\d?[-./]\d\d?)( |T|$)"
    r"|(\d\d?[- ][A-Za-z]+|[A-Za-z]+ \d\d?,)[- ](\d\d|\d{4})$"
)
_MARKS = k.AMBIGUOUS | k.THOUSANDS | k.DECIMAL_POINT | k.DECIMAL_COMMA
_NAN_SPELLINGS = ("NaN", "nan")
_NAME_THE_MARK = "say which mark is the decimal one with decimal='.' or decimal=','"


@dataclass
class CsvObservations:
    """What the values seen so far are like. The arrays have an item for each column.

    ``typed`` counts numbers and dates, and ``words`` other values. ``examples`` maps a column and
    a kind to its first value.
    """

    kinds: npt.NDArray[np.int64]
    typed: npt.NDArray[np.int64]
    words: npt.NDArray[np.int64]
    examples: dict[int, dict[int, str]] = field(default_factory=dict)

    @classmethod
    def none(cls, columns: int) -> "CsvObservations":
        return cls(*np.zeros((3, columns), np.int64))

    def add(self, later: "CsvObservations") -> None:
        """Add the findings of the rows that follow."""
        for column in np.flatnonzero(later.kinds & ~self.kinds).tolist():
            self.examples[column] = self.examples.get(column, {})
            for kind, text in later.examples.get(column, {}).items():
                self.examples[column].setdefault(kind, text)
        self.kinds |= later.kinds
        self.typed += later.typed
        self.words += later.words

    def example(self, column: int, kinds: int) -> str:
        """Return the column's first value that has any of ``kinds``."""
        return next(text for kind, text in self.examples[column].items() if kind & kinds)


@dataclass(frozen=True)
class _NumberNotation:
    """A way to write numbers: its decimal ``mark``, and the kinds that bear on it."""

    mark: str
    decimal: int  # like 1.5, where the mark is a point
    ambiguous: int  # like 1.200
    thousands: int  # like 1,200,000 and 1,200
    contrary: int  # like 1,5 and 1.200.000


_POINT = _NumberNotation(
    ".",
    decimal=k.DECIMAL_POINT,
    ambiguous=k.AMBIGUOUS_POINT,
    thousands=k.THOUSANDS_COMMA | k.THOUSANDS_SPACE | k.AMBIGUOUS_COMMA,
    contrary=k.DECIMAL_COMMA | k.THOUSANDS_POINT,
)
_COMMA = _NumberNotation(
    ",",
    decimal=k.DECIMAL_COMMA,
    ambiguous=k.AMBIGUOUS_COMMA,
    thousands=k.THOUSANDS_POINT | k.THOUSANDS_SPACE | k.AMBIGUOUS_POINT,
    contrary=k.DECIMAL_POINT | k.THOUSANDS_COMMA,
)


class CsvTypeInference:
    """Finds how to convert each column of a set of files, whose ``separators`` are given."""

    def __init__(
        self, findings: CsvObservations, options: CsvOptions, separators: Sequence[str]
    ) -> None:
        self._findings = findings
        self._options = options
        self._has_semicolons = ";" in separators
        self._only_commas = set(separators) == {","}
        kinds = findings.kinds
        is_numeric = kinds & (k.VALUE & ~k.NUMBER | k.CODE) == 0
        # Only a column of numbers can show what a mark means, but any value can cast doubt on it.
        self._in_numbers = _union(kinds[is_numeric])
        self._with_both_marks = _union(kinds[is_numeric & (kinds & k.BOTH_MARKS != 0)])
        self._anywhere = self._in_numbers | _union(kinds) & (k.DECIMAL_POINT | k.DECIMAL_COMMA)

    def inferred(self, column: int) -> tuple[TextConversion, str | None]:
        """Return a column's conversion, and why it stays text if it looks like something else."""
        kinds = int(self._findings.kinds[column])
        values = kinds & k.VALUE
        text = TextConversion(pa.string(), inferred=True)
        plain = replace(text, tidy=_needs_tidying(kinds))
        date_format = self._options.date_format
        if not values:
            return text, None
        if values == k.NOT_FINITE and self._findings.example(column, values) not in _NAN_SPELLINGS:
            return text, None  # "Nan" and "INF" may be names
        if values == k.BOOLEAN:
            return replace(plain, type=pa.bool_()), None
        if not values & ~k.NUMBER:
            conversion, doubt = self._numbers(column, plain)
            if conversion or not date_format:
                return conversion or text, doubt
        if date_format and not kinds & k.NOT_IN_DATE_FORMAT:
            return replace(plain, type=date_format_type(date_format), date_format=date_format), None
        if type := k.temporal_type(kinds):
            return replace(plain, type=type), None
        return text, self._doubt(column)

    def given(self, column: int, given: pa.Field, where: str) -> TextConversion:
        """Return the conversion to a type of the user's. Raises if the values are ambiguous."""
        kinds = int(self._findings.kinds[column])
        conversion = TextConversion(given.type, tidy=_needs_tidying(kinds))
        type = value_type(given.type)
        if pa.types.is_date(type) or pa.types.is_timestamp(type):
            is_iso = kinds & k.NOT_IN_DATE_FORMAT and not kinds & k.VALUE & ~k.TEMPORAL
            return replace(conversion, date_format=None if is_iso else self._options.date_format)
        if not is_number(type):
            return conversion
        notation = self._notation(kinds, surely_numbers=True)
        if notation is None:
            example = self._findings.example(column, _MARKS)
            raise ValueError(
                f"{where}: {example!r} in column {given.name!r} has two readings; {_NAME_THE_MARK}"
            )
        return replace(
            conversion, decimal=notation.mark, thousands=bool(kinds & notation.thousands)
        )

    def _numbers(
        self, column: int, plain: TextConversion
    ) -> tuple[TextConversion | None, str | None]:
        """Return the conversion for a column of nothing but numbers, or else None and a doubt."""
        kinds = int(self._findings.kinds[column])
        if kinds & k.CODE or (kinds & k.OUT_OF_RANGE and not kinds & (k.FRACTION | _MARKS)):
            return None, None  # identifiers, rather than quantities
        notation = self._notation(kinds, surely_numbers=False)
        if notation is None:
            example = self._findings.example(column, _MARKS)
            return None, f"{example!r} looks like a number; {_NAME_THE_MARK}"
        if kinds & notation.contrary:
            example = self._findings.example(column, notation.contrary)
            return None, f"{example!r} is not a number with decimal={notation.mark!r}"
        if kinds & notation.ambiguous:
            kinds |= k.FRACTION
        if kinds & k.AMBIGUOUS_PLUS and kinds & notation.thousands:
            return None, None
        if kinds & k.MINUS_ZERO and not kinds & k.FRACTION:
            return None, "an integer would lose the sign of '-0'; give its type in schema="
        if type := k.number_type(kinds):
            thousands = bool(kinds & notation.thousands)
            return replace(plain, type=type, decimal=notation.mark, thousands=thousands), None
        example = self._findings.example(column, kinds & k.OUT_OF_RANGE or k.LARGE_WHOLE)
        return None, f"a float64 may change {example!r}; give a decimal type in schema="

    def _notation(self, kinds: int, surely_numbers: bool) -> _NumberNotation | None:
        """Return how a column's numbers are written, or None if that is in doubt."""
        if self._options.decimal:
            return _POINT if self._options.decimal == "." else _COMMA
        if not kinds & _MARKS:
            return _POINT
        for notation in (_POINT, _COMMA):
            if not kinds & notation.contrary and self._is_sure(notation, kinds, surely_numbers):
                return notation
        return None

    def _is_sure(self, notation: _NumberNotation, kinds: int, surely_numbers: bool) -> bool:
        is_contradicted = bool(self._anywhere & notation.contrary)
        if kinds & notation.thousands:
            # Thousands marks are removed only if a number such as 1.234,5 shows that they are such.
            shown = self._with_both_marks | (kinds if kinds & k.BOTH_MARKS else 0)
            has_other_spaces = kinds & k.THOUSANDS_SPACE & ~shown
            return bool(shown & notation.decimal) and not (has_other_spaces or is_contradicted)
        # With no other sign of decimal commas, "1,2" is as likely a list.
        is_usual = self._has_semicolons or self._with_both_marks & notation.decimal
        if notation is _COMMA and not (is_usual or surely_numbers):
            return False
        if kinds & notation.decimal:
            return True
        if is_contradicted:
            return False
        # In a European file, another column's 1.2 may be a section number or a version.
        if notation is _POINT and self._has_semicolons and kinds & k.WHOLE:
            return False
        if self._in_numbers & notation.decimal:
            return True
        # Nothing in the files says what 1.200 means, so the separator must. With tabs or bars,
        # it is taken for a fraction only if no whole numbers stand beside it.
        if notation is _COMMA or self._has_semicolons:
            return False
        return self._only_commas or not kinds & k.WHOLE

    def _doubt(self, column: int) -> str | None:
        """Say what keeps a column with dates or words in it from being typed, if little does."""
        findings = self._findings
        kinds = int(findings.kinds[column])
        if not kinds & k.WORD:
            if kinds & k.VALUE & ~k.TEMPORAL:
                return None
            return "its dates and times fit no one type; all or none must have an offset"
        word = findings.example(column, k.WORD)
        if findings.typed[column] >= 3 * findings.words[column]:
            usual = "dates" if kinds & k.TEMPORAL else "numbers"
            return f"most values are {usual}, unlike {word!r}; mend those, or give schema="
        if not _DATE.match(word):
            return None
        if self._options.date_format:
            return f"not all its values fit date_format={self._options.date_format!r}"
        return f"{word!r} looks like a date; give its order with date_format=, such as '%d/%m/%Y'"


def _needs_tidying(kinds: int) -> bool:
    return bool(kinds & (k.NULL_WORD | k.PADDED))


def _union(kinds: npt.NDArray[np.int64]) -> int:
    return int(np.bitwise_or.reduce(kinds))
