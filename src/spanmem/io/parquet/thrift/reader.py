"""Picks fields out of a message in Thrift's compact protocol, one value at a time.

Every value is given as one integer. A struct or a boolean is 1. A binary or a list is its
*extent*: the position of its first byte or item in the upper 32 bits, and its length in the lower.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

STOP, TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(13)
"""The types of values. The protocol stores a boolean field's value as its type."""
LONG_LIST = 15
"""The length in a list's first byte which says that the real length follows."""
ABSENT = -1
LENGTH_BITS = 32
LENGTH_MASK = (1 << LENGTH_BITS) - 1

FieldPath = Sequence[tuple[int, int]]
"""The id and type of each field on the way to a value."""

_MAX_DEPTH = 64
_UINT64_MASK = (1 << 64) - 1


class MalformedThrift(Exception):
    """A message is cut off, or does not follow the protocol."""


@dataclass
class Selection:
    """What to keep of a value: itself if it has a ``name``, and some of its ``fields``."""

    name: str | None = None
    fields: dict[tuple[int, int], "Selection"] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: Mapping[str, FieldPath]) -> "Selection":
        """Select the value at each path, under its name."""
        root = cls()
        for name, path in paths.items():
            selection = root
            for step in path:
                selection = selection.fields.setdefault(step, cls())
            selection.name = name
        return root


NOTHING = Selection()


class ThriftReader:
    """A position in a message. Each method reads on from there, or raises `MalformedThrift`."""

    def __init__(self, message: bytes, position: int = 0) -> None:
        self._message = message
        self.position = position

    def struct(self, selection: Selection) -> dict[str, int]:
        """Read a struct, and return those of the selected values that it has."""
        found: dict[str, int] = {}
        self._value(STRUCT, selection, found, 0)
        return found

    def fields(self) -> Iterator[tuple[int, int]]:
        """Yield the id and type of each field of a struct. The caller reads each one's value."""
        field_id = 0
        seen = set()
        while True:
            header = self._byte()
            kind = header & 15
            if kind == STOP:
                return
            field_id = field_id + (header >> 4) if header >> 4 else self.integer()
            if field_id in seen:  # pyarrow might then use another value than we have checked
                raise MalformedThrift
            seen.add(field_id)
            yield field_id, kind

    def skip(self, kind: int) -> None:
        """Pass over the value of a field."""
        self._value(kind, NOTHING, {}, 0)

    def integer(self) -> int:
        """Read a signed integer of any width."""
        zigzag = self._varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def binary(self) -> bytes:
        """Read a binary, or a string as its bytes."""
        length = self._varint()
        start = self._advance(length)
        return self._message[start : self.position]

    def struct_count(self) -> int:
        """Read the start of a list of structs, and return its length."""
        length, kind = self._list_header()
        if length and kind != STRUCT:
            raise MalformedThrift
        return length

    def _value(self, kind: int, selection: Selection, found: dict[str, int], depth: int) -> None:
        """Read a value, and add what is selected of it to ``found``."""
        value = 1
        if I16 <= kind <= I64:
            value = self.integer()
        elif kind == BINARY:
            length = self._varint()
            value = self._advance(length) << LENGTH_BITS | length
        elif depth == _MAX_DEPTH:
            raise MalformedThrift
        elif kind == STRUCT:
            for step in self.fields():
                self._value(step[1], selection.fields.get(step, NOTHING), found, depth + 1)
        elif kind in (LIST, SET):
            value = self._list(depth)
        elif kind in (BYTE, DOUBLE):
            self._advance(1 if kind == BYTE else 8)
        elif kind not in (TRUE, FALSE):
            raise MalformedThrift
        if selection.name:
            found[selection.name] = value

    def _list(self, depth: int) -> int:
        """Pass over a list, and return its extent."""
        length, kind = self._list_header()
        start = self.position
        if kind in (TRUE, FALSE):  # which take a byte each in a list
            kind = BYTE
        for _ in range(length):
            self._value(kind, NOTHING, {}, depth + 1)
        return start << LENGTH_BITS | length

    def _list_header(self) -> tuple[int, int]:
        """Return a list's length, and the type of its items."""
        header = self._byte()
        length = header >> 4
        return (self._varint() if length == LONG_LIST else length), header & 15

    def _varint(self) -> int:
        value = self._byte()
        if value < 128:
            return value
        value &= 127
        for shift in range(7, 70, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value & _UINT64_MASK
        raise MalformedThrift

    def _byte(self) -> int:
        try:
            byte = self._message[self.position]
        except IndexError:
            raise MalformedThrift from None
        self.position += 1
        return byte

    def _advance(self, nbytes: int) -> int:
        """Pass over some bytes, and return the position of the first."""
        start = self.position
        if nbytes > len(self._message) - start:
            raise MalformedThrift
        self.position += nbytes
        return start


def bytes_of(message: bytes, extent: int) -> bytes | None:
    """Return the bytes of a binary field, or None if it is absent."""
    if extent == ABSENT:
        return None
    start = extent >> LENGTH_BITS
    return message[start : start + (extent & LENGTH_MASK)]


def binaries_of(message: bytes, extent: int) -> list[bytes]:
    """Return the items of a field that is a list of binaries; none if it is absent."""
    if extent == ABSENT:
        return []
    reader = ThriftReader(message, extent >> LENGTH_BITS)
    return [reader.binary() for _ in range(extent & LENGTH_MASK)]
