"""Tells what kind of value a piece of text spells, and which type holds all of some kinds.

A kind is a set of bits, and a column's kinds are the OR of its values'. So a column's type cannot
depend on the order of its rows, nor on how they are split among blocks, files and ranks.

The kernels take a text as the addresses of its ``start`` and ``end``. Passing an array instead
would make Numba count references for each value, which takes longer than the work itself.
"""

import pyarrow as pa

from spanmem.device.kernels.intrinsics import inlined, kernel, load_i8

WORD = 1 << 0  # anything that is not listed below
BOOLEAN = 1 << 1
WHOLE = 1 << 2  # up to 2^53, so that a float64 holds it too
WHOLE_INT64 = 1 << 3  # larger, but an int64 holds it
WHOLE_DECIMAL = 1 << 4  # larger still, with up to 38 digits
MINUS_ZERO = 1 << 5
FRACTION = 1 << 6  # has a decimal mark or an exponent
NOT_FINITE = 1 << 7  # nan, inf
OUT_OF_RANGE = 1 << 8  # a whole number of over 38 digits, or one that float64 makes 0 or inf
CODE = 1 << 9  # 007, +49: a number would lose the zeros or the sign

# How a number is written.
DECIMAL_POINT = 1 << 10  # 1.5
DECIMAL_COMMA = 1 << 11  # 1,5
AMBIGUOUS_POINT = 1 << 12  # 1.200, which is a FRACTION or a WHOLE number
AMBIGUOUS_COMMA = 1 << 13  # 1,200
THOUSANDS_POINT = 1 << 14  # 1.200.000
THOUSANDS_COMMA = 1 << 15  # 1,200,000
THOUSANDS_SPACE = 1 << 16  # 1 200, 1'200
BOTH_MARKS = 1 << 17  # 1.200,5, which shows what each mark means
AMBIGUOUS_PLUS = 1 << 18  # +1.200, which is a CODE if it is whole

# ISO 8601.
DATE = 1 << 19
TIME = 1 << 20
TIMESTAMP = 1 << 21
ZONED_TIMESTAMP = 1 << 22
MICROSECONDS = 1 << 23
NANOSECONDS = 1 << 24
FAR_YEAR = 1 << 25  # which nanoseconds do not reach

NULL_WORD = 1 << 26  # one of NULL_WORDS
PADDED = 1 << 27  # has spaces around it, or is blank
NOT_IN_DATE_FORMAT = 1 << 28  # does not fit the user's date_format

# Only JSON has these.
OBJECT = 1 << 29
ARRAY = 1 << 30

LARGE_WHOLE = WHOLE_INT64 | WHOLE_DECIMAL
AMBIGUOUS = AMBIGUOUS_POINT | AMBIGUOUS_COMMA
THOUSANDS = THOUSANDS_POINT | THOUSANDS_COMMA | THOUSANDS_SPACE
NUMBER = WHOLE | LARGE_WHOLE | MINUS_ZERO | FRACTION | NOT_FINITE | OUT_OF_RANGE | CODE | AMBIGUOUS
TEMPORAL = DATE | TIME | TIMESTAMP | ZONED_TIMESTAMP
VALUE = WORD | BOOLEAN | NUMBER | TEMPORAL

NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N")

_ZERO, _NINE, _PLUS, _MINUS, _POINT, _COMMA, _COLON = b"09+-.,:"
_SPACE, _TAB, _APOSTROPHE, _E, _T, _Z = b" \t'eTZ"
_LOWER_CASE = 0x20
_DAYS_IN_MONTH = (0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
# The first 18 digits of the limits of float64, whose exponents are 308 and -324.
_LARGEST_FLOAT = 179769313486231580
_LEAST_FLOAT = 247032822920623273
# The first 18 digits of the largest int64, whose last digit is 7.
_LARGEST_INT64 = 922337203685477580


def _as_integers(*words: str) -> tuple[int, ...]:
    """Return words of up to 8 bytes as integers, which a kernel compares in one step."""
    return tuple(int.from_bytes(word.encode()) for word in words)


_NULLS = _as_integers(*NULL_WORDS)
_BOOLEANS = _as_integers("true", "false")
_NOT_FINITE = _as_integers("nan", "inf", "infinity")


def number_type(kinds: int) -> pa.DataType | None:
    """Return the type that holds numbers of these kinds unchanged, or None if none does."""
    if kinds & (CODE | OUT_OF_RANGE):
        return None
    if kinds & (FRACTION | NOT_FINITE | MINUS_ZERO):
        return None if kinds & LARGE_WHOLE else pa.float64()
    return pa.decimal128(38, 0) if kinds & WHOLE_DECIMAL else pa.int64()


def temporal_type(kinds: int) -> pa.DataType | None:
    """Return the type that holds dates and times of these kinds unchanged, or None."""
    present = kinds & VALUE
    if present == DATE:
        return pa.date32()
    if present == TIME:
        return None if kinds & NANOSECONDS else pa.time64("us")
    if kinds & NANOSECONDS and kinds & FAR_YEAR:
        return None
    if kinds & NANOSECONDS:
        unit = "ns"
    elif kinds & MICROSECONDS:
        unit = "us"
    else:
        unit = "ms"
    if present == ZONED_TIMESTAMP:
        return pa.timestamp(unit, "UTC")
    return pa.timestamp(unit) if present in (TIMESTAMP, TIMESTAMP | DATE) else None


@inlined
def kind_of(start: int, end: int) -> int:
    """Return the kind of the text, which is a field of a CSV file."""
    length = end - start
    while start < end and (byte_at(start) == _SPACE or byte_at(start) == _TAB):
        start += 1
    while start < end and (byte_at(end - 1) == _SPACE or byte_at(end - 1) == _TAB):
        end -= 1
    if start == end:
        return PADDED
    padded = PADDED if end - start < length else 0
    kind = number_kind(start, end)
    if kind == WORD and is_digit(byte_at(start)):
        kind = _temporal_kind(start, end)
    elif kind == WORD:
        kind = _word_kind(start, end)
    return kind | padded


@inlined
def byte_at(address: int) -> int:
    return int(load_i8(address) & 0xFF)


@inlined
def is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _NINE


@kernel
def _word_kind(start: int, end: int) -> int:
    """Return NULL_WORD, BOOLEAN, NOT_FINITE or WORD."""
    is_signed = byte_at(start) == _PLUS or byte_at(start) == _MINUS
    if end - start - is_signed > 8:
        return WORD
    exact = lower = 0
    for at in range(start + is_signed, end):
        byte = byte_at(at)
        if byte < _SPACE:
            return WORD
        exact = exact << 8 | byte
        lower = lower << 8 | byte | _LOWER_CASE
    if lower in _NOT_FINITE:
        return NOT_FINITE
    if is_signed:
        return WORD
    if exact in _NULLS:
        return NULL_WORD
    return BOOLEAN if lower in _BOOLEANS else WORD


@inlined
def _skip_digits(at: int, end: int) -> int:
    """Return the address of the first byte from ``at`` on that is not a digit, or ``end``."""
    while at < end and is_digit(byte_at(at)):
        at += 1
    return at


@inlined
def number_kind(start: int, end: int) -> int:
    """Return the kind of the number that the text spells, or WORD."""
    sign = byte_at(start)
    first = start + (sign in (_PLUS, _MINUS))
    at = _skip_digits(first, end)
    digits = at - first
    has_leading_zero = digits > 1 and byte_at(first) == _ZERO
    kind = 0
    if at < end and 1 <= digits <= 3 and byte_at(first) != _ZERO:
        is_point = byte_at(at) == _POINT
        # One mark and then just three digits, as in 1.200, can be read in two ways.
        if (is_point or byte_at(at) == _COMMA) and _skip_digits(at + 1, end) == at + 4 == end:
            kind = AMBIGUOUS_POINT if is_point else AMBIGUOUS_COMMA
            return kind | (AMBIGUOUS_PLUS if sign == _PLUS else 0)
        kind, at, groups = _thousands(at, end)
        digits += 3 * groups
    if at == end and digits:
        if has_leading_zero or sign == _PLUS:
            return kind | CODE
        return kind | _whole_kind(first, end, digits, sign == _MINUS)

    decimals = 0
    if at < end and (byte_at(at) == _POINT or byte_at(at) == _COMMA):
        is_point = byte_at(at) == _POINT
        if kind & (THOUSANDS_POINT if is_point else THOUSANDS_COMMA):
            return WORD
        kind |= (BOTH_MARKS if kind else 0) | (DECIMAL_POINT if is_point else DECIMAL_COMMA)
        decimals = _skip_digits(at + 1, end) - at - 1
        at += 1 + decimals
    if digits + decimals == 0:
        return WORD
    exponent = 0
    if at < end:
        is_valid, exponent = _exponent(at, end)
        if not is_valid or kind & THOUSANDS:
            return WORD
    if has_leading_zero:
        return kind | CODE
    is_extreme = abs(exponent) + digits + decimals > 300
    if is_extreme and not _fits_float(first, at, digits + exponent):
        return kind | OUT_OF_RANGE
    return kind | FRACTION


@inlined
def _thousands_mark(at: int, end: int) -> tuple[int, int]:
    """Return the kind of the thousands mark at ``at`` and its length in bytes, or zeros."""
    if end - at < 4:
        return 0, 0
    if byte_at(at) == _POINT:
        return THOUSANDS_POINT, 1
    if byte_at(at) == _COMMA:
        return THOUSANDS_COMMA, 1
    if byte_at(at) == _SPACE or byte_at(at) == _APOSTROPHE:
        return THOUSANDS_SPACE, 1
    if byte_at(at) == 0xC2 and byte_at(at + 1) == 0xA0:  # a no-break space
        return THOUSANDS_SPACE, 2
    if byte_at(at) == 0xE2 and byte_at(at + 1) == 0x80 and byte_at(at + 2) == 0xAF:  # a narrow one
        return THOUSANDS_SPACE, 3
    return 0, 0


@inlined
def _thousands(start: int, end: int) -> tuple[int, int, int]:
    """Skip groups of three digits. Return the kind of their mark, their end and their count."""
    kind, length = _thousands_mark(start, end)
    at, groups = start, 0
    while kind and _thousands_mark(at, end)[0] == kind:
        if _skip_digits(at + length, end) != at + length + 3:
            break
        at += length + 3
        groups += 1
    # In 1.234e5 the mark is a decimal one.
    if groups == 0 or (at < end and byte_at(at) | _LOWER_CASE == _E):
        return 0, start, 0
    return kind, at, groups


@kernel
def _significand(start: int, end: int) -> tuple[int, int, int]:
    """Return the number of leading zeros, the next 18 digits as a number, and the digit after."""
    zeros = count = head = following = 0
    for at in range(start, end):
        if not is_digit(byte_at(at)):
            continue
        digit = byte_at(at) - _ZERO
        if count == 0 and digit == 0:
            zeros += 1
            continue
        count += 1
        if count <= 18:
            head = head * 10 + digit
        elif count == 19:
            following = digit
    for _ in range(count, 18):
        head *= 10
    return zeros, head, following


@inlined
def _whole_kind(start: int, end: int, digits: int, is_negative: bool) -> int:
    """Return the kind of a whole number with so many ``digits``, by the type that it needs."""
    if digits < 16:
        return MINUS_ZERO if is_negative and byte_at(start) == _ZERO else WHOLE
    if digits > 19:
        return WHOLE_DECIMAL if digits <= 38 else OUT_OF_RANGE
    _, head, last = _significand(start, end)
    if digits == 16 and head // 100 <= 1 << 53:
        return WHOLE
    if digits < 19 or head < _LARGEST_INT64:
        return WHOLE_INT64
    is_within = head == _LARGEST_INT64 and last <= 7 + is_negative
    return WHOLE_INT64 if is_within else WHOLE_DECIMAL


@kernel
def _exponent(start: int, end: int) -> tuple[bool, int]:
    """Return whether the text is like "e-5", and its value, up to a billion."""
    if byte_at(start) | _LOWER_CASE != _E or start + 1 == end:
        return False, 0
    sign = byte_at(start + 1)
    first = start + 1 + (sign in (_PLUS, _MINUS))
    if first == end or _skip_digits(first, end) != end:
        return False, 0
    value = 0
    for at in range(first, end):
        value = min(value * 10 + byte_at(at) - _ZERO, 10**9)
    return True, -value if sign == _MINUS else value


@kernel
def _fits_float(start: int, end: int, whole_digits: int) -> bool:
    """Return whether a float64 holds the number without making it zero or infinite."""
    zeros, head, _ = _significand(start, end)
    magnitude = (whole_digits - zeros - 1, head)
    return head == 0 or (-324, _LEAST_FLOAT) <= magnitude <= (308, _LARGEST_FLOAT)


@inlined
def _two_digits(at: int, end: int) -> int:
    """Return the number at ``at``, or one too large for any part of a date if there is none."""
    if at + 2 > end or not (is_digit(byte_at(at)) and is_digit(byte_at(at + 1))):
        return 10_000
    return (byte_at(at) - _ZERO) * 10 + byte_at(at + 1) - _ZERO


@kernel
def _temporal_kind(start: int, end: int) -> int:
    """Return the kind of the ISO 8601 date or time in the text, or WORD."""
    if end - start < 10 or byte_at(start + 4) != _MINUS or byte_at(start + 7) != _MINUS:
        unit, at = _time_of_day(start, end)
        return TIME | unit if at == end else WORD
    year = _two_digits(start, end) * 100 + _two_digits(start + 2, end)
    month = _two_digits(start + 5, end)
    day = _two_digits(start + 8, end)
    if not (1 <= year <= 9999 and 1 <= month <= 12 and 1 <= day <= _DAYS_IN_MONTH[month]):
        return WORD
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if month == 2 and day == 29 and not is_leap_year:
        return WORD
    far = 0 if 1678 <= year <= 2261 else FAR_YEAR
    if start + 10 == end:
        return DATE | far
    if byte_at(start + 10) != _SPACE and byte_at(start + 10) != _T:
        return WORD
    unit, at = _time_of_day(start + 11, end)
    if at == end:
        return TIMESTAMP | unit | far
    return ZONED_TIMESTAMP | unit | far if at >= 0 and _is_offset(at, end) else WORD


@inlined
def _time_of_day(start: int, end: int) -> tuple[int, int]:
    """Skip a time such as 12:30 or 12:30:59.5. Return the unit it needs, and its end or -1."""
    if _two_digits(start, end) > 23 or _two_digits(start + 3, end) > 59:
        return 0, -1
    if byte_at(start + 2) != _COLON:
        return 0, -1
    if _two_digits(start + 6, end) > 59 or byte_at(start + 5) != _COLON:
        return 0, start + 5
    if start + 8 == end or byte_at(start + 8) != _POINT:
        return 0, start + 8
    decimals = _skip_digits(start + 9, end) - start - 9
    if not 1 <= decimals <= 9:
        return 0, -1
    unit = 0
    if decimals > 6:
        unit = NANOSECONDS
    elif decimals > 3:
        unit = MICROSECONDS
    return unit, start + 9 + decimals


@inlined
def _is_offset(start: int, end: int) -> bool:
    """Return whether the text is Z, or like +02, +0200 or +02:00."""
    length = end - start
    if length == 1:
        return byte_at(start) == _Z
    if (byte_at(start) != _PLUS and byte_at(start) != _MINUS) or _two_digits(start + 1, end) > 23:
        return False
    has_minutes = length == 5 or (length == 6 and byte_at(start + 3) == _COLON)
    return length == 3 or (has_minutes and _two_digits(end - 2, end) <= 59)
