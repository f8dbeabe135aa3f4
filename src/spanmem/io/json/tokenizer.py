"""Splits JSON Lines into tokens, one for each value.

Arrow's reader rounds long integers, drops the sign of -0, and takes time and memory for every
column in every block, however few of them the lines have.
"""

import numpy as np
import numpy.typing as npt

from spanmem.device.kernels.intrinsics import inlined, kernel, store_i8
from spanmem.io.text.value_kinds import (
    AMBIGUOUS,
    ARRAY,
    BOOLEAN,
    CODE,
    FRACTION,
    NOT_FINITE,
    OBJECT,
    THOUSANDS,
    WORD,
    byte_at,
    is_digit,
    number_kind,
)

Int32s = npt.NDArray[np.int32]

MAX_DEPTH = 48
"""How deep objects and arrays may nest. Arrow's and Parquet's readers take little more."""

# The errors that `tokenize` returns.
NOT_JSON = 1
NOT_AN_OBJECT = 2
TOO_DEEP = 3
LONE_SURROGATE = 4

_LF, _CR, _TAB, _SPACE, _QUOTE, _BACKSLASH, _COLON, _COMMA, _MINUS, _POINT = b'\n\r\t "\\:,-.'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _ZERO, _A, _F, _U = b"{}[]0afu"
_ESCAPES, _ESCAPED = tuple(b'"\\/bfnrt'), tuple(b'"\\/\b\f\n\r\t')
_NULL, _TRUE, _FALSE, _NAN, _INFINITY = (
    int.from_bytes(word) for word in (b"null", b"true", b"false", b"NaN", b"Infinity")
)
# The tokenizer's states, which say what may come next.
_VALUE, _KEY, _KEY_COLON, _SEPARATOR = range(4)


@kernel
def tokenize(
    start: int,
    end: int,
    text: int,
    text_offsets: Int32s,
    keys: int,
    key_offsets: Int32s,
    kinds: Int32s,
    parents: Int32s,
    lines: Int32s,
) -> tuple[int, int, int, int]:
    """Make the tokens of the lines between two addresses, for as many lines as there is room.

    A token has its text and its key, without escapes, in two Arrow string arrays whose bytes go to
    the addresses ``text`` and ``keys``. It has a kind (0 for null), the index of the object or
    array that holds it (-1 for a row), and its line.

    Returns the bytes and the lines taken, their tokens' count, and the next line's error or 0.
    """
    at = start
    text_end = text
    keys_end = keys
    taken = line = complete = 0  # These count the bytes, lines and tokens of whole lines.
    count = depth = 0
    parent = -1
    expects = _VALUE
    may_close = False
    text_offsets[0] = key_offsets[0] = 0
    while start + taken < end:
        byte = byte_at(at) if at < end else _LF
        error = 0
        if byte <= _SPACE and byte in (_SPACE, _TAB, _CR):
            at += 1
        elif byte == _LF:
            if depth:
                return taken, line, complete, NOT_JSON
            at += 1
            taken = min(at, end) - start
            line += 1
            complete = count
        elif may_close and (byte == _CLOSE_OBJECT or byte == _CLOSE_ARRAY):  # noqa: SIM109
            if kinds[parent] != (OBJECT if byte == _CLOSE_OBJECT else ARRAY):
                error = NOT_JSON
            at += 1
            parent = int(parents[parent])
            depth -= 1
            expects = _SEPARATOR if depth else _VALUE
            may_close = depth > 0
        elif expects == _SEPARATOR:
            error = 0 if byte == _COMMA else NOT_JSON
            at += 1
            expects = _KEY if kinds[parent] == OBJECT else _VALUE
            may_close = False
        elif expects == _KEY:
            at, keys_end, error = _copy_string(at, end, keys_end)
            expects = _KEY_COLON
            may_close = False
        elif expects == _KEY_COLON:
            error = 0 if byte == _COLON else NOT_JSON
            at += 1
            expects = _VALUE
        elif depth == 0 and byte != _OPEN_OBJECT:
            error = NOT_AN_OBJECT
        elif count == len(kinds):
            break
        else:
            parents[count] = parent
            lines[count] = line
            expects = _SEPARATOR
            may_close = True
            if byte == _OPEN_OBJECT or byte == _OPEN_ARRAY:  # noqa: SIM109
                kind = OBJECT if byte == _OPEN_OBJECT else ARRAY
                expects = _KEY if byte == _OPEN_OBJECT else _VALUE
                error = TOO_DEEP if depth > MAX_DEPTH else 0
                at += 1
                parent = count
                depth += 1
            elif byte == _QUOTE:
                kind = WORD
                at, text_end, error = _copy_string(at, end, text_end)
            else:
                word = at
                at, text_end = _copy_word(at, end, text_end)
                kind = _literal_kind(word, at)
                error = NOT_JSON if kind == WORD else 0
            kinds[count] = kind
            count += 1
            text_offsets[count] = text_end - text
            key_offsets[count] = keys_end - keys
        if error:
            return taken, line, complete, error
    return taken, line, complete, 0


@kernel
def _copy_string(at: int, end: int, to: int) -> tuple[int, int, int]:
    """Copy the string at ``at`` without its escapes. Return the ends of both, and an error or 0."""
    if byte_at(at) != _QUOTE:
        return at, to, NOT_JSON
    at += 1
    while at < end and byte_at(at) >= _SPACE:
        byte = byte_at(at)
        if byte == _QUOTE:
            return at + 1, to, 0
        if byte == _BACKSLASH:
            at, code = _read_escape(at, end)
            if code < 0 or 0xD800 <= code <= 0xDFFF:
                return at, to, NOT_JSON if code < 0 else LONE_SURROGATE
            to = _store_utf8(code, to)
        else:
            store_i8(to, byte)
            at += 1
            to += 1
    return at, to, NOT_JSON


@kernel
def _read_escape(at: int, end: int) -> tuple[int, int]:
    """Return the end of the escape at ``at``, and its code point or -1."""
    for index in range(len(_ESCAPES)):
        if at + 1 < end and byte_at(at + 1) == _ESCAPES[index]:
            return at + 2, _ESCAPED[index]
    code = _utf16_escape(at, end)
    if 0xD800 <= code < 0xDC00:
        low = _utf16_escape(at + 6, end)
        if 0xDC00 <= low <= 0xDFFF:
            return at + 12, 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00)
    return at + 6, code


@kernel
def _utf16_escape(at: int, end: int) -> int:
    """Return the number in an escape of four hexadecimal digits, or -1 if there is none."""
    if at + 6 > end or byte_at(at) != _BACKSLASH or byte_at(at + 1) != _U:
        return -1
    code = 0
    for digit in range(at + 2, at + 6):
        byte = byte_at(digit)
        if is_digit(byte):
            code = code * 16 + byte - _ZERO
        elif _A <= byte | 0x20 <= _F:
            code = code * 16 + (byte | 0x20) - _A + 10
        else:
            return -1
    return code


@kernel
def _store_utf8(code: int, to: int) -> int:
    """Write a code point at the address ``to``, and return its end."""
    if code < 0x80:
        store_i8(to, code)
        return to + 1
    following = 1 + (code >= 0x800) + (code >= 0x10000)  # continuation bytes
    store_i8(to, (0, 0xC0, 0xE0, 0xF0)[following] | code >> 6 * following)
    for index in range(1, following + 1):
        store_i8(to + index, 0x80 | code >> 6 * (following - index) & 0x3F)
    return to + following + 1


@inlined
def _copy_word(at: int, end: int, to: int) -> tuple[int, int]:
    """Copy the value at ``at``, which has no quotes. Return the ends of both."""
    while at < end:
        byte = byte_at(at)
        if byte <= _SPACE or byte == _COMMA or byte == _CLOSE_OBJECT or byte == _CLOSE_ARRAY:  # noqa: SIM109
            break
        store_i8(to, byte)
        at += 1
        to += 1
    return at, to


@inlined
def _literal_kind(start: int, end: int) -> int:
    """Return the kind of a value with no quotes: 0 for null, and WORD if it is not JSON.

    NaN and Infinity are not JSON either, but Python writes them.
    """
    first = start + (byte_at(start) == _MINUS)
    if first < end and is_digit(byte_at(first)):
        kind = number_kind(start, end)
        if kind & (CODE | THOUSANDS) or byte_at(end - 1) == _POINT:
            return WORD
        return FRACTION if kind & AMBIGUOUS else kind
    if end - first > 8:
        return WORD
    word = 0
    for at in range(first, end):
        word = word << 8 | byte_at(at)
    if word == _INFINITY:
        return NOT_FINITE
    if first > start:
        return WORD
    if word == _NULL:
        return 0
    if word == _NAN:
        return NOT_FINITE
    return BOOLEAN if word in (_TRUE, _FALSE) else WORD
