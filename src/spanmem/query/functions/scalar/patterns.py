"""The patterns that SQL's LIKE can state, and the C++ that matches them."""

from dataclasses import dataclass

from spanmem.query.functions.cuda import Code, constant

ANY_CHARACTER = b"\xff"
"""Stands for one character in a segment. UTF-8 has no such byte."""
_SPECIAL = frozenset(r"\.+*?()|[]{}^$")
_ESCAPABLE = _SPECIAL | frozenset("#&-~")


@dataclass(frozen=True)
class Pattern:
    """A Pattern matches all of a text. Any run of characters may lie between two segments."""

    segments: tuple[bytes, ...]


def like_pattern(like: str) -> Pattern:
    """Read a pattern in which % is any run of characters, _ is any one, and a backslash escapes."""
    segments = [b""]
    letters = iter(like)
    for letter in letters:
        if letter == "%":
            segments.append(b"")
        elif letter == "_":
            segments[-1] += ANY_CHARACTER
        else:
            segments[-1] += (next(letters) if letter == "\\" else letter).encode()
    return Pattern(tuple(segments))


def regex_pattern(regex: str) -> Pattern | None:
    """Read a regular expression to search for, if it has only text, dots, ``.*`` and anchors."""
    dots_match_all = regex.startswith("(?s)")
    rest = regex.removeprefix("(?s)")
    segments = [b""] if rest.startswith("^") else [b"", b""]
    rest = rest.removeprefix("^")
    at = 0
    while at < len(rest):
        letter, following = rest[at], rest[at + 1 : at + 2]
        at += 1
        if letter == "$" and not following:
            return Pattern(tuple(segments))
        if letter == "." and dots_match_all and following == "*":
            segments.append(b"")
            at += 1
        elif letter == "." and dots_match_all:
            segments[-1] += ANY_CHARACTER
        elif letter == "\\" and following in _ESCAPABLE:
            segments[-1] += following.encode()
            at += 1
        elif letter in _SPECIAL:
            return None
        else:
            segments[-1] += letter.encode()
    return Pattern((*segments, b""))


def write_match(code: Code, text: str, pattern: Pattern) -> str:
    """Return the C++ that says whether a ``Text`` in UTF-8 matches."""
    first, *others = pattern.segments

    def step(function: str, at: str, segment: bytes) -> str:
        """Match a segment from an offset on. The result is where it ends, or -1."""
        if not segment:
            return at
        has_wildcards = "true" if ANY_CHARACTER in segment else "false"
        arguments = f"{text}, {at}, {constant(code, segment)}"
        return code.declare("i64", f"fn::{function}<{has_wildcards}>({arguments})")

    at = step("match_start", "0", first)
    if not others:
        return f"{at} == {text}.length"
    for segment in others[:-1]:
        at = step("match_anywhere", at, segment)
    return f"{step('match_end', at, others[-1])} >= 0"
