"""Chooses each CSV column's type and decimal mark, from the kinds of values in all the files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from spanmem.io.csv.options import CsvOptions
from spanmem.io.text import value_kinds as kind
from spanmem.io.text.conversion import TextConversion, date_format_type, is_number, value_type

_DATE = re.compile(
    r"(\d\d?[-./]\d\d?[-./](\d\d|\d{4})|\d{4}[-./]\d\d?[-./]\d\d?)( |T|$)"
    r"|(\d\d?[- ][A-Za-z]+|[A-Za-z]+ \d\d?,)[- ](\d\d|\d{4})$"
)
_MARKS = kind.AMBIGUOUS | kind.THOUSANDS | kind.DECIMAL_POINT | kind.DECIMAL_COMMA
_NAN_SPELLINGS = ("NaN", "nan")
_DECIMAL_REMEDY = "say which mark is the decimal one with decimal='.' or decimal=','"


@dataclass
class CsvObservations:
    """A summary of the values seen so far. The arrays have an item for each column.

    ``typed`` counts numbers and dates, and ``words`` other values. ``examples`` maps a column and
    a kind to its first value.
    """

    kinds: npt.NDArray[np.int64]
    typed: npt.NDArray[np.int64]
    words: npt.NDArray[np.int64]
    examples: dict[int, dict[int, str]] = field(default_factory=dict)

    @classmethod
    def empty(cls, columns: int) -> "CsvObservations":
        """Return the observations of no rows."""
        kinds, typed, words = np.zeros((3, columns), np.int64)
        return cls(kinds=kinds, typed=typed, words=words)

    def add(self, later: "CsvObservations") -> None:
        """Add the observations of the rows that follow."""
        for column in np.flatnonzero(later.kinds & ~self.kinds).tolist():
            examples = self.examples.setdefault(column, {})
            for value_kind, text in later.examples.get(column, {}).items():
                examples.setdefault(value_kind, text)
        self.kinds |= later.kinds
        self.typed += later.typed
        self.words += later.words

    def example(self, column: int, kinds: int) -> str:
        """Return the column's first value that has any of ``kinds``."""
        examples = self.examples[column].items()
        return next(text for value_kind, text in examples if value_kind & kinds)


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
    decimal=kind.DECIMAL_POINT,
    ambiguous=kind.AMBIGUOUS_POINT,
    thousands=kind.THOUSANDS_COMMA | kind.THOUSANDS_SPACE | kind.AMBIGUOUS_COMMA,
    contrary=kind.DECIMAL_COMMA | kind.THOUSANDS_POINT,
)
_COMMA = _NumberNotation(
    ",",
    decimal=kind.DECIMAL_COMMA,
    ambiguous=kind.AMBIGUOUS_COMMA,
    thousands=kind.THOUSANDS_POINT | kind.THOUSANDS_SPACE | kind.AMBIGUOUS_POINT,
    contrary=kind.DECIMAL_POINT | kind.THOUSANDS_COMMA,
)


class CsvTypeInference:
    """Chooses the conversion of each column of a set of files, whose ``separators`` are given."""

    def __init__(
        self, observations: CsvObservations, options: CsvOptions, separators: Sequence[str]
    ) -> None:
        self._observations = observations
        self._options = options
        self._has_semicolons = ";" in separators
        self._only_commas = set(separators) == {","}
        kinds = observations.kinds
        is_numeric = kinds & (kind.VALUE & ~kind.NUMBER | kind.CODE) == 0
        # Only a column of numbers can show what a mark means, but any value can cast doubt on it.
        self._in_numbers = _union(kinds[is_numeric])
        self._with_both_marks = _union(kinds[is_numeric & (kinds & kind.BOTH_MARKS != 0)])
        decimal_marks = _union(kinds) & (kind.DECIMAL_POINT | kind.DECIMAL_COMMA)
        self._anywhere = self._in_numbers | decimal_marks

    def inferred(self, column: int) -> tuple[TextConversion, str | None]:
        """Return a column's conversion, and why it stays text if it looks like something else."""
        kinds = int(self._observations.kinds[column])
        values = kinds & kind.VALUE
        text = TextConversion(pa.string(), inferred=True)
        plain = replace(text, trim=_needs_trimming(kinds))
        date_format = self._options.date_format
        if not values:
            return text, None
        if values == kind.NOT_FINITE:
            example = self._observations.example(column, values)
            if example not in _NAN_SPELLINGS:
                return text, None  # "Nan" and "INF" may be names.
        if values == kind.BOOLEAN:
            return replace(plain, type=pa.bool_()), None
        if not values & ~kind.NUMBER:
            conversion, ambiguity = self._number_conversion(column, plain)
            if conversion or not date_format:
                return conversion or text, ambiguity
        if date_format and not kinds & kind.NOT_IN_DATE_FORMAT:
            return replace(plain, type=date_format_type(date_format), date_format=date_format), None
        temporal_type = kind.temporal_type(kinds)
        if temporal_type:
            return replace(plain, type=temporal_type), None
        return text, self._why_still_text(column)

    def given(self, column: int, given: pa.Field, where: str) -> TextConversion:
        """Return the conversion to a type of the user's. Raises if the values are ambiguous."""
        kinds = int(self._observations.kinds[column])
        conversion = TextConversion(given.type, trim=_needs_trimming(kinds))
        type = value_type(given.type)
        if pa.types.is_date(type) or pa.types.is_timestamp(type):
            is_iso = kinds & kind.NOT_IN_DATE_FORMAT and not kinds & kind.VALUE & ~kind.TEMPORAL
            return replace(conversion, date_format=None if is_iso else self._options.date_format)
        if not is_number(type):
            return conversion
        notation = self._notation(kinds, surely_numbers=True)
        if notation is None:
            example = self._observations.example(column, _MARKS)
            raise ValueError(
                f"{where}: {example!r} in column {given.name!r} has two readings; {_DECIMAL_REMEDY}"
            )
        thousands = bool(kinds & notation.thousands)
        return replace(conversion, decimal=notation.mark, thousands=thousands)

    def _number_conversion(
        self, column: int, plain: TextConversion
    ) -> tuple[TextConversion | None, str | None]:
        """Return the conversion for a column of only numbers, or else None and any warning."""
        kinds = int(self._observations.kinds[column])
        has_huge_integers = kinds & kind.OUT_OF_RANGE and not kinds & (kind.FRACTION | _MARKS)
        if kinds & kind.CODE or has_huge_integers:
            return None, None  # These are identifiers, rather than quantities.
        notation = self._notation(kinds, surely_numbers=False)
        if notation is None:
            example = self._observations.example(column, _MARKS)
            return None, f"{example!r} looks like a number; {_DECIMAL_REMEDY}"
        if kinds & notation.contrary:
            example = self._observations.example(column, notation.contrary)
            return None, f"{example!r} is not a number with decimal={notation.mark!r}"
        if kinds & notation.ambiguous:
            kinds |= kind.FRACTION
        if kinds & kind.AMBIGUOUS_PLUS and kinds & notation.thousands:
            return None, None  # A whole number with a plus sign is an identifier too.
        if kinds & kind.MINUS_ZERO and not kinds & kind.FRACTION:
            return None, "an integer would lose the sign of '-0'; give its type in schema="
        number_type = kind.number_type(kinds)
        if number_type:
            thousands = bool(kinds & notation.thousands)
            numbers = replace(plain, type=number_type, decimal=notation.mark, thousands=thousands)
            return numbers, None
        example = self._observations.example(column, kinds & kind.OUT_OF_RANGE or kind.LARGE_WHOLE)
        return None, f"a float64 may change {example!r}; give a decimal type in schema="

    def _notation(self, kinds: int, surely_numbers: bool) -> _NumberNotation | None:
        """Return how a column's numbers are written, or None if that is ambiguous."""
        if self._options.decimal:
            return _POINT if self._options.decimal == "." else _COMMA
        if not kinds & _MARKS:
            return _POINT
        for notation in (_POINT, _COMMA):
            if not kinds & notation.contrary and self._is_certain(notation, kinds, surely_numbers):
                return notation
        return None

    def _is_certain(self, notation: _NumberNotation, kinds: int, surely_numbers: bool) -> bool:
        """Return whether the files show that a column's numbers are written in ``notation``.

        docs/text-files.md has these rules as a table. ``surely_numbers`` says that the user gave
        the column a number type.
        """
        is_contradicted = bool(self._anywhere & notation.contrary)
        if kinds & notation.thousands:
            # Thousands marks are removed only if a number such as 1.234,5 shows that they are such.
            shown = self._with_both_marks | (kinds if kinds & kind.BOTH_MARKS else 0)
            has_other_spaces = kinds & kind.THOUSANDS_SPACE & ~shown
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
        if notation is _POINT and self._has_semicolons and kinds & kind.WHOLE:
            return False
        if self._in_numbers & notation.decimal:
            return True
        # Nothing in the files says what 1.200 means, so the separator must. With tabs or bars,
        # it is taken for a fraction only if no whole numbers stand beside it.
        if notation is _COMMA or self._has_semicolons:
            return False
        return self._only_commas or not kinds & kind.WHOLE

    def _why_still_text(self, column: int) -> str | None:
        """Return a warning if a column that stays text nearly has another type."""
        observations = self._observations
        kinds = int(observations.kinds[column])
        if not kinds & kind.WORD:
            if kinds & kind.VALUE & ~kind.TEMPORAL:
                return None
            return "its dates and times fit no one type; all or none must have an offset"
        word = observations.example(column, kind.WORD)
        if observations.typed[column] >= 3 * observations.words[column]:
            usual = "dates" if kinds & kind.TEMPORAL else "numbers"
            return f"most values are {usual}, unlike {word!r}; mend those, or give schema="
        if not _DATE.match(word):
            return None
        if self._options.date_format:
            return f"not all its values fit date_format={self._options.date_format!r}"
        return f"{word!r} looks like a date; give its order with date_format=, such as '%d/%m/%Y'"


def _needs_trimming(kinds: int) -> bool:
    return bool(kinds & (kind.NULL_WORD | kind.PADDED))


def _union(kinds: npt.NDArray[np.int64]) -> int:
    return int(np.bitwise_or.reduce(kinds))
