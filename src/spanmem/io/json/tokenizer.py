"""Splits JSON Lines into tokens, one for each value.

Arrow's reader rounds long integers, drops the sign of -0, and takes time and memory for every
column in every block, however few of them the lines have.
"""

import numpy as np
import numpy.typing as npt

from spanmem.device.kernels.intrinsics import inlined, kernel, store_i8
from spanmem.io.text import value_kinds as k
from spanmem.io.text.value_kinds import byte_at

Int32s = npt.NDArray[np.int32]

MAX_DEPTH = 48
"""How deep objects and arrays may nest. Arrow's and Parquet's readers take little more."""
NOT_JSON, NOT_AN_OBJECT, TOO_DEEP, LONE_SURROGATE = 1, 2, 3, 4

_LF, _CR, _TAB, _SPACE, _QUOTE, _BACKSLASH, _COLON, _COMMA, _MINUS, _POINT = b'\n\r\t "\\:,-.'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _ZERO, _A, _F, _U = b"{}[]0afu"
_ESCAPES, _ESCAPED = tuple(b'"\\/bfnrt'), tuple(b'"\\/\b\f\n\r\t')
_NULL, _TRUE, _FALSE, _NAN, _INFINITY = (
    int.from_bytes(word) for word in (b"null", b"true", b"false", b"NaN", b"Infinity")
)
# What may come next.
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

    Returns the bytes and the lines taken, their tokens' count, and the next line's fault or 0.
    """
    at, text_end, keys_end = start, text, keys
    taken = line = complete = count = depth = 0
    parent, expects, may_close = -1, _VALUE, False
    text_offsets[0] = key_offsets[0] = 0
    while start + taken < end:
        byte = byte_at(at) if at < end else _LF
        fault = 0
        if byte <= _SPACE and byte in (_SPACE, _TAB, _CR):
            at += 1
        elif byte == _LF:
            if depth:
                return taken, line, complete, NOT_JSON
            at += 1
            taken, line, complete = min(at, end) - start, line + 1, count
        elif may_close and (byte == _CLOSE_OBJECT or byte == _CLOSE_ARRAY):  # noqa: SIM109
            if kinds[parent] != (k.OBJECT if byte == _CLOSE_OBJECT else k.ARRAY):
                fault = NOT_JSON
            at += 1
            parent = int(parents[parent])
            depth -= 1
            expects, may_close = _SEPARATOR if depth else _VALUE, depth > 0
        elif expects == _SEPARATOR:
            fault = 0 if byte == _COMMA else NOT_JSON
            at += 1
            expects, may_close = _KEY if kinds[parent] == k.OBJECT else _VALUE, False
        elif expects == _KEY:
            at, keys_end, fault = _copy_string(at, end, keys_end)
            expects, may_close = _KEY_COLON, False
        elif expects == _KEY_COLON:
            fault = 0 if byte == _COLON else NOT_JSON
            at += 1
            expects = _VALUE
        elif depth == 0 and byte != _OPEN_OBJECT:
            fault = NOT_AN_OBJECT
        elif count == len(kinds):
            break
        else:
            parents[count] = parent
            lines[count] = line
            expects, may_close = _SEPARATOR, True
            if byte == _OPEN_OBJECT or byte == _OPEN_ARRAY:  # noqa: SIM109
                kind = k.OBJECT if byte == _OPEN_OBJECT else k.ARRAY
                expects = _KEY if byte == _OPEN_OBJECT else _VALUE
                fault = TOO_DEEP if depth > MAX_DEPTH else 0
                at += 1
                parent = count
                depth += 1
            elif byte == _QUOTE:
                kind = k.WORD
                at, text_end, fault = _copy_string(at, end, text_end)
            else:
                word = at
                at, text_end = _copy_word(at, end, text_end)
                kind = _literal_kind(word, at)
                fault = NOT_JSON if kind == k.WORD else 0
            kinds[count] = kind
            count += 1
            text_offsets[count] = text_end - text
            key_offsets[count] = keys_end - keys
        if fault:
            return taken, line, complete, fault
    return taken, line, complete, 0


@kernel
def _copy_string(at: int, end: int, to: int) -> tuple[int, int, int]:
    """Copy the string at ``at`` without its escapes. Return the ends of both, and a fault or 0."""
    if byte_at(at) != _QUOTE:
        return at, to, NOT_JSON
    at += 1
    while at < end and byte_at(at) >= _SPACE:
        byte = byte_at(at)
        if byte == _QUOTE:
            return at + 1, to, 0
        if byte == _BACKSLASH:
            at, code = _escape(at, end)
            if code < 0 or 0xD800 <= code <= 0xDFFF:
                return at, to, NOT_JSON if code < 0 else LONE_SURROGATE
            to = _store_utf8(code, to)
        else:
            store_i8(to, byte)
            at += 1
            to += 1
    return at, to, NOT_JSON


@kernel
def _escape(at: int, end: int) -> tuple[int, int]:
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
        if k.is_digit(byte):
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
    following = 1 if code < 0x800 else 2 if code < 0x10000 else 3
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
    if first < end and k.is_digit(byte_at(first)):
        kind = k.number_kind(start, end)
        if kind & (k.CODE | k.THOUSANDS) or byte_at(end - 1) == _POINT:
            return k.WORD
        return k.FRACTION if kind & k.AMBIGUOUS else kind
    if end - first > 8:
        return k.WORD
    word = 0
    for at in range(first, end):
        word = word << 8 | byte_at(at)
    if word == _INFINITY:
        return k.NOT_FINITE
    if first > start:
        return k.WORD
    if word == _NULL:
        return 0
    return k.NOT_FINITE if word == _NAN else k.BOOLEAN if word in (_TRUE, _FALSE) else k.WORD
