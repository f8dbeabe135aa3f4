"""Which type a column of text has, and its values in that type.

Arrow would choose for each block alone, drop the zeros of 007, and round long integers.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from spanmem.files.csv.options import Options

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"]
_FEW, _SOME = 32, 1024
_NUMBER = r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$"
_NOT_A_QUANTITY = r"^[-+]?0[0-9xX]"

_INTEGER, _LONG, _FLOAT = pa.int64(), pa.decimal128(38, 0), pa.float64()
_NAIVE = [pa.date32(), *(pa.timestamp(unit) for unit in ("ms", "us", "ns"))]
_ZONED = [pa.timestamp(unit, "UTC") for unit in ("ms", "us", "ns")]
_CHAINS = [[_INTEGER, _LONG, _FLOAT], [pa.bool_()], _NAIVE, _ZONED, [pa.time64("us")]]
"""Each type in a chain can stand for those before it."""

# Text that is plainly a number or a date, in a spelling that only its writer can explain.
_SPELLINGS = {
    "number": r"^[-+]?[0-9]+([.,' \x{A0}\x{202F}][0-9]{3})*([.,][0-9]+)?$",
    "date": r"^(\d\d?[-./]\d\d?[-./](\d\d|\d{4})|\d{4}[./]\d\d?[./]\d\d?)( |T|$)"
    r"|^(\d\d?[- ][A-Za-z]+|[A-Za-z]+ \d\d?,)[- ](\d\d|\d{4})$",
}
_REMEDIES = {
    "number": "say which mark is the decimal one with decimal='.' or decimal=','",
    "date": "give its order with date_format=, such as '%d/%m/%Y'",
}


@dataclass(frozen=True)
class Finding:
    """About the values seen so far.

    ``type`` is None while all are missing, and ``empty`` says that they are not even "NA".
    ``marks`` has the decimal marks that they fit, and ``sure`` says that one cannot be a thousands
    mark. ``spelling`` names what they all look like. ``example`` is one that has a mark.
    ``numbers`` and ``words`` count those that were examined, and ``word`` is the first word.
    """

    type: pa.DataType | None = None
    empty: bool = True
    marks: frozenset[str] = frozenset(".,")
    sure: bool = False
    spelling: str | None = None
    example: str | None = None
    numbers: int = 0
    words: int = 0
    word: str | None = None

    def __or__(self, other: "Finding") -> "Finding":
        if self.type is None or other.type is None:
            known = other if self.type is None else self
            return Finding(empty=self.empty and other.empty) if known.type is None else known
        type, marks = _wider(self.type, other.type), self.marks & other.marks
        return Finding(
            type if marks else pa.string(),
            False,
            marks,
            self.sure or other.sure,
            self.spelling if self.spelling == other.spelling else None,
            self.example or other.example,
            self.numbers + other.numbers,
            self.words + other.words,
            self.word or other.word,
        )

    @property
    def doubt(self) -> str | None:
        """Why a column that is left as text may be something else."""
        if self.spelling and self.example:
            return f"{self.example!r} looks like a {self.spelling}; {_REMEDIES[self.spelling]}"
        if self.word and self.numbers >= 3 * self.words:
            return f"most values are numbers, unlike {self.word!r}; mend those, or give schema="
        return None


def _wider(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    for chain in _CHAINS:
        if a in chain and b in chain:
            return max(a, b, key=chain.index)
    return pa.string()


def examine(
    texts: pa.Array, marks: str, options: Options, so_far: pa.DataType | None = None
) -> Finding:
    """``marks`` are the decimal marks to consider. ``so_far`` is the type of earlier values."""
    if texts.null_count == len(texts):
        return Finding()
    if so_far not in (None, pa.string()) and _fits(texts, so_far, marks[0], options):
        return _found(texts, so_far, marks[0], marks)
    # Most columns are settled by their first values.
    few = _present(texts.drop_null()[:_FEW])
    present = None
    for chain in _CHAINS if len(few) else ():
        for type in chain:
            for mark in marks if type == _FLOAT else marks[0]:
                if not _fits(few, type, mark, options):
                    continue
                if _fits(texts, type, mark, options):
                    return _found(texts, type, mark, marks)
                present = _present(texts) if present is None else present
                if _fits(present, type, mark, options):
                    return _found(present, type, mark, marks)
    if not len(few):
        present = _present(texts)
        return examine(present, marks, options) if len(present) else Finding(empty=False)
    for spelling, pattern in _SPELLINGS.items():
        if _all_match(few, pattern) and _all_match(values := _present(texts), pattern):
            marked = values.filter(pc.match_substring_regex(values, "[0-9][^0-9]"))
            example = marked[0].as_py() if len(marked) else None
            if example and _all_match(values, r"^[-+]?[0-9]*\.?[0-9]*$"):
                example = None  # a code, such as 01.10
            return Finding(pa.string(), False, spelling=spelling, example=example)
    if 2 * pc.match_substring_regex(few, _NUMBER).true_count < len(few):
        return Finding(pa.string(), False, words=len(texts), word=few[0].as_py())
    present = _present(texts)
    words = present.filter(pc.invert(pc.match_substring_regex(present, _NUMBER)))
    word = words[0].as_py() if len(words) else None
    return Finding(
        pa.string(), False, numbers=len(present) - len(words), words=len(words), word=word
    )


def _found(texts: pa.Array, type: pa.DataType, mark: str, marks: str) -> Finding:
    if type not in _CHAINS[0]:
        return Finding(type, False)
    found = Finding(type, False, spelling="number", numbers=len(texts) - texts.null_count)
    if type == _FLOAT and len(marks) == 1:
        return replace(found, marks=frozenset(marks), sure=True)
    if type != _FLOAT or not len(marked := texts.filter(pc.match_substring(texts, mark))):
        return found
    sure = not _all_match(marked, r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$")
    return replace(found, marks=frozenset(mark), sure=sure, example=marked[0].as_py())


def _fits(texts: pa.Array, type: pa.DataType, mark: str, options: Options) -> bool:
    if type == pa.bool_() and not _all_match(texts, "(?i)^(true|false)$"):
        return False
    if type == _LONG and not _all_match(texts, "^[-+]?[0-9]+$"):
        return False
    if _attempt(texts, type, mark, options) is None:
        return False
    if type not in _CHAINS[0]:
        return True
    suspects = texts.filter(pc.less(texts, "1"))  # which begin with a sign or a zero
    if len(suspects) and pc.any(pc.match_substring_regex(suspects, _NOT_A_QUANTITY)).as_py():
        return False
    # A float would round an integer that is too long even for a decimal.
    longest = pc.max(pc.binary_length(texts)).as_py()
    return longest <= 38 or not pc.any(pc.match_substring_regex(texts, "^-?[0-9]{39,}$")).as_py()


def _attempt(texts: pa.Array, type: pa.DataType, mark: str, options: Options) -> pa.Array | None:
    try:
        if len(texts) > _SOME:  # a cast goes on after a failure, and each is slow
            _cast(texts[:_SOME], type, mark, options)
        return _cast(texts, type, mark, options)
    except ValueError:
        return None


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py())


def _tidy(texts: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(trimmed, pa.array(_MISSING)), None, trimmed)


def _present(texts: pa.Array) -> pa.Array:
    return _tidy(texts).drop_null()


def convert(texts: pa.Array, type: pa.DataType, mark: str, options: Options) -> pa.Array:
    """Raises `ValueError` if a value is not of the type. In text, "NA" is text."""
    if pa.types.is_dictionary(type):
        return convert(texts, type.value_type, mark, options).dictionary_encode().cast(type)
    if re.match("(large_|fixed_size_)?(string|binary)", str(type)):
        return texts.cast(type)
    converted = _attempt(texts, type, mark, options)
    return _cast(_tidy(texts), type, mark, options) if converted is None else converted


def first_misfit(texts: pa.Array, works: Callable[[pa.Array], object]) -> int:
    low, high = 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            works(texts[low:middle])
            low = middle
        except ValueError:
            high = middle
    return low


def _cast(texts: pa.Array, type: pa.DataType, mark: str, options: Options) -> pa.Array:
    if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type):
        return _plain_numbers(texts, type, mark, options).cast(type)
    if pa.types.is_time(type):
        if not _all_match(texts, r"^\d\d:"):
            raise ValueError("not a time of day")
        moments = pc.binary_join_element_wise("1970-01-01 ", texts, "").cast(pa.timestamp("ns"))
        return moments.cast(type)
    if options.date_format and (pa.types.is_date(type) or pa.types.is_timestamp(type)):
        try:
            return _dates(texts, type, options.date_format)
        except ValueError:
            pass
    return texts.cast(type)


def _plain_numbers(texts: pa.Array, type: pa.DataType, mark: str, options: Options) -> pa.Array:
    if options.decimal:
        group = r"[,' \x{A0}\x{202F}]" if mark == "." else r"[.' \x{A0}\x{202F}]"
        grouped = rf"^[-+]?[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+(\{mark}[0-9]*)?$"
        if pc.any(chosen := pc.match_substring_regex(texts, grouped)).as_py():
            texts = pc.if_else(chosen, pc.replace_substring_regex(texts, group, ""), texts)
    if mark == ",":
        if pc.any(pc.match_substring(texts, ".")).as_py():
            raise ValueError("a point among decimal commas")
        texts = pc.replace_substring(texts, ",", ".")
    if pa.types.is_integer(type) and pc.any(signed := pc.starts_with(texts, "+")).as_py():
        texts = pc.if_else(signed, pc.replace_substring_regex(texts, r"^\+([0-9])", r"\1"), texts)
    return texts


def _dates(texts: pa.Array, type: pa.DataType, format: str) -> pa.Array:
    """Arrow's strptime would take 31 February for a day in March."""
    coded = texts.dictionary_encode()
    moments = [datetime.strptime(text, format) for text in coded.dictionary.to_pylist()]
    if pa.types.is_date(type) and re.search("%[HIMSXc]", format):
        raise ValueError("the format has a time of day")
    if ("%z" in format) != bool(zone := getattr(type, "tz", None)):
        raise ValueError("only one of the format and the type has a zone")
    stamps = pa.array([m.astimezone(UTC) if zone else m for m in moments], pa.timestamp("us", zone))
    return stamps.cast(type).take(coded.indices)
