"""Reads Thrift's compact protocol, for the page headers that pyarrow does not show."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_MAX_DEPTH = 16

Struct = dict[int, Any]
"""A struct's values by field id."""


class TruncatedThrift(pa.ArrowInvalid):  # type: ignore[misc]
    """The bytes end in the middle of a value."""


class ThriftReader:
    """A cursor over some bytes. It raises `ArrowInvalid` where they make no sense."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self.position = 0

    def struct(self, depth: int = 0) -> Struct:
        return {number: self._value(kind, depth + 1) for number, kind in self._fields()}

    def _fields(self) -> Iterator[tuple[int, int]]:
        """Yield the id and kind of each field of a struct. The caller reads each value."""
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._signed()
            yield number, head & 15

    def _list_header(self) -> tuple[int, int]:
        """Return a list's length, and the kind of its items."""
        head = self._byte()
        length = self.varint() if head >> 4 == 15 else head >> 4
        kind = head & 15
        return length, _BYTE if kind in (_TRUE, _FALSE) else kind

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (_I16, _I32, _I64):
            return self._signed()
        if kind in (_TRUE, _FALSE):
            return kind == _TRUE
        if kind == _BINARY:
            return self.take(self.varint())
        if kind in (_BYTE, _DOUBLE):
            return self.take(1 if kind == _BYTE else 8)
        if kind == _STRUCT and depth < _MAX_DEPTH:
            return self.struct(depth)
        if kind in (_LIST, _SET) and depth < _MAX_DEPTH:
            length, item_kind = self._list_header()
            return [self._value(item_kind, depth + 1) for _ in range(length)]
        raise pa.ArrowInvalid(f"unexpected Thrift value of kind {kind}")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise pa.ArrowInvalid("a varint has more than ten bytes")

    def take(self, nbytes: int) -> bytes | memoryview:
        start = self.position
        self.position += nbytes
        if self.position > len(self._data):
            raise TruncatedThrift("a value is cut off")
        return self._data[start : self.position]

    def _signed(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _byte(self) -> int:
        if self.position >= len(self._data):
            raise TruncatedThrift("a value is cut off")
        self.position += 1
        return self._data[self.position - 1]
