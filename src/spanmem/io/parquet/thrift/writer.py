"""Writes Thrift's compact protocol, for a file's footer."""

from typing import Any


class ThriftI64(int):
    """An integer to be written as an i64. A plain int is written as an i32."""


def varint(value: int) -> bytes:
    """Encode an unsigned integer in groups of seven bits."""
    groups = bytearray()
    while value >> 7:
        groups.append(value & 127 | 128)
        value >>= 7
    return bytes(groups) + bytes([value])


class EncodedStruct(bytes):
    """The bytes of a struct that has been encoded already."""


_KINDS = {int: 5, ThriftI64: 6, bytes: 8, list: 9, EncodedStruct: 12}


def fields(values: dict[int, Any], after: int = 0) -> bytes:
    """Encode some fields of a struct, by rising id, to follow the field whose id is ``after``.

    A value of None is left out.
    """
    parts = []
    for number, value in values.items():
        if value is not None:
            header = (number - after) << 4 | _KINDS[type(value)]
            parts += [bytes([header]), _value(value)]
            after = number
    return b"".join(parts)


def struct(values: dict[int, Any]) -> EncodedStruct:
    """Encode a whole struct from its values by field id."""
    return EncodedStruct(fields(values) + b"\0")


def _value(value: Any) -> bytes:
    if isinstance(value, EncodedStruct):
        return value
    if isinstance(value, int):
        return varint(value << 1 ^ value >> 63)
    if isinstance(value, bytes):
        return varint(len(value)) + value
    kind = _KINDS[type(value[0]) if value else EncodedStruct]
    head = bytes([min(len(value), 15) << 4 | kind])
    if len(value) >= 15:
        head += varint(len(value))
    return head + b"".join(map(_value, value))
