"""Picks fields out of a message in Thrift's compact protocol, such as a Parquet footer.

A footer may describe a million column chunks, so the walk is a compiled kernel.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.module import KernelModule

FALSE, I32, I64, BINARY, LIST, STRUCT = 2, 5, 6, 8, 9, 12
"""The types of fields. The protocol stores a boolean's value as its type."""
ABSENT = -1

FieldPath = Sequence[tuple[int, int]]
"""The id and type of each field on the way to a value. A list stands for each struct in it."""

STEP_BITS = 12
"""The bits that a field takes when a path is packed into one number: 8 of id, and 4 of type."""
MAX_DEPTH = 64

_NOT_FOUND = -1 << 63
_KERNELS = KernelModule(__file__, cpu_file="reader_kernel.py")


def gather(
    message: bytes, structs: FieldPath, count: int, fields: Mapping[str, FieldPath]
) -> dict[str, NDArray[np.int64]] | None:
    """Return each field's value in each of the ``count`` structs that lie at the path ``structs``.

    A list gives its length, a struct or a boolean 1, and a binary a number for `bytes_of`. A field
    that a struct lacks is `ABSENT`. The result is None if the message is malformed, or has another
    number of such structs.
    """
    if count > len(message):
        return None
    paths = np.array([_packed([*structs, *path]) for path in fields.values()], np.int64)
    values = np.full((count, len(fields)), ABSENT, np.int64)
    found, _ = _walk(message, _packed(structs), paths, values)
    return dict(zip(fields, values.T, strict=True)) if found == count else None


class StructReader:
    """Reads the same few fields from many small messages, such as page headers."""

    def __init__(self, fields: Mapping[str, FieldPath]) -> None:
        self._names = list(fields)
        self._paths = np.array([_packed(path) for path in fields.values()], np.int64)

    def read(self, data: bytes) -> tuple[dict[str, int], int] | None:
        """Return the fields that the struct at the start of ``data`` has, and its length in bytes.

        Values are as for `gather`. The result is None if the struct is malformed or cut off.
        """
        values = np.full((1, len(self._names)), _NOT_FOUND, np.int64)
        found, nbytes = _walk(data, 0, self._paths, values)
        if found < 0:
            return None
        named = zip(self._names, values[0].tolist(), strict=True)
        return {name: value for name, value in named if value != _NOT_FOUND}, nbytes


def bytes_of(message: bytes, binary: int) -> bytes | None:
    """Return the bytes of a binary field, or None if it is absent."""
    if binary == ABSENT:
        return None
    offset, length = divmod(binary, 1 << 32)
    return message[offset : offset + length]


def _walk(
    message: bytes, structs: int, paths: NDArray[np.int64], values: NDArray[np.int64]
) -> tuple[int, int]:
    """Fill ``values``. Return the number of structs, or -1, and the bytes that were read."""
    data = np.frombuffer(message, np.uint8)
    start = data.ctypes.data
    stacks = np.empty((3, MAX_DEPTH), np.int64)
    found, end = _KERNELS.cpu.walk(
        start,
        start + len(data),
        structs,
        paths,
        len(paths),
        values.reshape(-1),
        len(values),
        *stacks,
    )
    return found, end - start


def _packed(path: FieldPath) -> int:
    number = 0
    for field_id, kind in path:
        number = number << STEP_BITS | field_id << 4 | kind
    return number
