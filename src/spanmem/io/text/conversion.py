"""Converts columns of text to their types, and raises rather than change a value."""

import decimal
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spanmem.io.text.value_kinds import NULL_WORDS

_Key = TypeVar("_Key", bound=Hashable)
_THOUSANDS_MARKS = {".": r"[,' \x{A0}\x{202F}]", ",": r"[.' \x{A0}\x{202F}]"}
_DECIMAL256_DIGITS = 76


@dataclass(frozen=True)
class TextConversion:
    """The rule by which the text of a column becomes values of ``type``.

    ``inferred`` says that the type was found from these very values, so they need no checks.
    ``trim`` removes the spaces around values, and makes blanks and words such as "NA" null.
    ``thousands`` says that there may be thousands marks beside the ``decimal`` mark.
    """

    type: pa.DataType
    inferred: bool = False
    trim: bool = False
    decimal: str = "."
    thousands: bool = False
    date_format: str | None = None


def is_number(type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type)
    )


def value_type(type: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's values, or else the type itself."""
    return type.value_type if pa.types.is_dictionary(type) else type


def check_convertible(name: str, type: pa.DataType, format: str) -> None:
    """Raise `TypeError` unless text can be converted to ``type``, for the column ``name``."""
    if pa.types.is_dictionary(type) and type.ordered:
        raise TypeError(
            f"column {name!r} cannot be read as an ordered dictionary, since {format} does not "
            "hold the order of its values; read it as text, or as a dictionary with no order"
        )
    try:
        with_type(convert(pa.nulls(1, pa.string()), TextConversion(type)), pa.field(name, type))
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise TypeError(
            f"column {name!r} cannot be read from {format} as {type}; leave it out of schema="
        ) from None


def group_positions(keys: Sequence[_Key]) -> list[tuple[_Key, list[int]]]:
    """Return each distinct key, such as a conversion, with the positions that have it."""
    groups = defaultdict[_Key, list[int]](list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.items())


def convert(texts: pa.Array, conversion: TextConversion) -> pa.Array:
    """Convert a string array. Raises `ValueError` if the type does not hold one of the values.

    Text stays a plain string and a dictionary is not yet encoded, which `with_type` completes.
    """
    type = value_type(conversion.type)
    if re.match("(large_)?(string|binary)", str(type)):
        return texts
    if pa.types.is_fixed_size_binary(type):
        return texts.cast(type)
    if pa.types.is_null(type):
        if texts.null_count < len(texts):
            raise ValueError("a value is not null")
        return pa.nulls(len(texts))
    if conversion.trim:
        trimmed = pc.ascii_trim(texts, " \t")
        is_null = pc.is_in(trimmed, pa.array(["", *NULL_WORDS]))
        texts = pc.if_else(is_null, None, trimmed)
    if is_number(type):
        return _numbers(texts, type, conversion)
    if conversion.date_format:
        return _formatted_dates(texts, type, conversion.date_format)
    if pa.types.is_time(type):
        if _any_match(texts, r"^\d\d$"):
            raise ValueError("an hour alone is not a time of day")
        datetimes = pc.binary_join_element_wise("1970-01-01 ", texts, "")
        return datetimes.cast(pa.timestamp("ns")).cast(type)
    return texts.cast(type)


def with_type(values: pa.Array, field: pa.Field) -> pa.Array:
    """Give one column of converted values the very type of ``field``."""
    if values.type == field.type:
        return values
    try:
        if pa.types.is_dictionary(field.type):
            values = values.dictionary_encode()
        return values.cast(field.type)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"column {field.name!r} does not fit {field.type} ({error}); give it another type in "
            "schema="
        ) from None


def first_invalid(texts: pa.Array, conversion: TextConversion) -> int:
    """Return the index of the first value that `convert` refuses, which it finds by bisection."""
    low, high = 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(texts[low:middle], conversion)
            low = middle
        except ValueError:
            high = middle
    return low


def describe_null(column: str) -> str:
    """Return the message for a null in a column that is not nullable."""
    return f"column {column!r} has no value, but schema= says that it is not nullable"


def describe_invalid(value: str, column: str, conversion: TextConversion) -> str:
    """Return the message for a value that `convert` refuses."""
    type = value_type(conversion.type)
    remedy = "mend it, or give the column another type in schema="
    if pa.types.is_floating(type):
        remedy += ", such as a decimal or string, which keep every digit"
    elif pa.types.is_timestamp(type):
        remedy += "; a type needs a fine enough unit, and a zone just if the values have offsets"
    return f"{value[:80]!r} in column {column!r} is not of type {conversion.type}; {remedy}"


def date_format_type(date_format: str) -> pa.DataType:
    """Return the type that holds all that a format of `strptime` can spell."""
    directives = set(re.findall("%(.)", date_format))
    if not directives & set("HIMSXcfz"):
        return pa.date32()
    unit = "us" if "f" in directives else "ms"
    zone = "UTC" if "z" in directives else None
    return pa.timestamp(unit, zone)


def _numbers(texts: pa.Array, type: pa.DataType, conversion: TextConversion) -> pa.Array:
    """Remove thousands marks, make the decimal mark a point, and cast to a number type."""
    if conversion.thousands:
        mark = _THOUSANDS_MARKS[conversion.decimal]
        grouped = rf"^[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+(\{conversion.decimal}\d*)?$"
        is_grouped = pc.match_substring_regex(texts, grouped)
        texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, mark, ""), texts)
    if conversion.decimal == ",":
        if pc.any(pc.match_substring(texts, ".")).as_py():
            raise ValueError("a point among decimal commas")
        texts = pc.replace_substring(texts, ",", ".")
    if conversion.inferred:
        return texts.cast(type)
    if pa.types.is_integer(type):
        return _checked_integers(texts, type)
    if pa.types.is_floating(type):
        return _checked_floats(texts, type)
    return _checked_decimals(texts, type)


def _checked_integers(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast to an integer type. Arrow alone would refuse +7, and read 0xFF as the int8 -1."""
    if pc.any(pc.starts_with(texts, "+")).as_py():
        texts = pc.replace_substring_regex(texts, r"^\+(\d)", r"\1")
    if _any_match(texts.filter(pc.starts_with(texts, "0")), "^0[xX]"):
        raise ValueError("a hexadecimal number")
    return texts.cast(type)


def _checked_floats(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast to a float type, unless that rounds a whole number, overflows or underflows."""
    values = texts.cast(type)
    magnitudes = np.abs(values.to_numpy(zero_copy_only=False))
    if _any_match(texts.filter(magnitudes == 0), "^[^eE]*[1-9]"):
        raise ValueError("a number is too small")
    if _any_match(texts.filter(np.isinf(magnitudes)), r"\d"):
        raise ValueError("a number is too large")
    is_large = magnitudes >= 2 ** (np.finfo(magnitudes.dtype).nmant + 1)
    large = texts.filter(is_large)
    is_whole = pc.match_substring_regex(large, r"^[-+]?\d+$")
    rounded = values.filter(is_large).filter(is_whole)
    for text, value in zip(large.filter(is_whole), rounded, strict=True):
        if int(text.as_py()) != value.as_py():
            raise ValueError("a whole number would be rounded")
    return values


def _checked_decimals(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast to a decimal type. Arrow alone would wrap long numbers, and read 1e-50 as 0."""
    context = decimal.Context(type.precision, traps=[decimal.Inexact, decimal.InvalidOperation])
    step = decimal.Decimal(1).scaleb(-type.scale)
    is_long = pc.greater(pc.binary_length(texts), _DECIMAL256_DIGITS - abs(type.scale))
    is_risky = pc.or_(is_long, pc.match_substring(texts, "e", ignore_case=True)).fill_null(False)
    try:
        exact = [
            format(context.quantize(decimal.Decimal(text), step), "f")
            for text in texts.filter(is_risky).to_pylist()
        ]
    except decimal.DecimalException:
        raise ValueError("a number does not fit") from None
    if exact:
        texts = pc.replace_with_mask(texts, is_risky, pa.array(exact))
    return texts.cast(pa.decimal256(_DECIMAL256_DIGITS, type.scale)).cast(type)


def _formatted_dates(texts: pa.Array, type: pa.DataType, date_format: str) -> pa.Array:
    """Parse with Python, since Arrow's strptime takes 31 February for a day in March."""
    encoded = texts.dictionary_encode()
    datetimes = [datetime.strptime(text, date_format) for text in encoded.dictionary.to_pylist()]
    zone = getattr(type, "tz", None)
    if any(bool(value.tzinfo) != bool(zone) for value in datetimes):
        raise ValueError("only one of the format and the type has a zone")
    if pa.types.is_date(type) and any(value.time() != datetime.min.time() for value in datetimes):
        raise ValueError("a date has a time of day")
    if zone:
        datetimes = [value.astimezone(UTC) for value in datetimes]
    distinct = pa.array(datetimes, pa.timestamp("us", zone)).cast(type)
    return distinct.take(encoded.indices)


def _any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(len(texts) and pc.any(pc.match_substring_regex(texts, pattern)).as_py())
