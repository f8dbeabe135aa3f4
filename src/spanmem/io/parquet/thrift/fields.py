"""Picks fields out of a message in Thrift's compact protocol, such as a Parquet footer.

A footer may describe a million column chunks, so the walk is a compiled kernel.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.module import KernelModule

I32, I64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12
ABSENT = -1

Path = Sequence[tuple[int, int]]
"""The id and type of each field on the way to a value. A list stands for each struct in it."""

STEP_BITS = 12  # of a path as one number: eight for an id, and four for a type
MOST_DEPTH = 64

_KERNELS = KernelModule(__file__, cpu_file="fields_kernel.py")


def gather(
    message: bytes, structs: Path, count: int, fields: Mapping[str, Path]
) -> dict[str, NDArray[np.int64]] | None:
    """Return each field's value in each of the ``count`` structs that lie at the path ``structs``.

    A list gives its length, a struct 1, and a binary a number for `length_of` and `bytes_of`. A
    field that a struct lacks is `ABSENT`. The result is None if the message is malformed, or has
    another number of such structs.
    """
    if count > len(message):
        return None
    paths = np.array([_as_number([*structs, *path]) for path in fields.values()], np.int64)
    values = np.full((count, len(fields)), ABSENT, np.int64)
    start = np.frombuffer(message, np.uint8).ctypes.data
    stacks = np.empty((3, MOST_DEPTH), np.int64)
    found = _KERNELS.cpu.walk(
        start,
        start + len(message),
        _as_number(structs),
        paths,
        len(paths),
        values.reshape(-1),
        count,
        *stacks,
    )
    return dict(zip(fields, values.T, strict=True)) if found == count else None


def length_of(binaries: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the lengths of binary fields, in bytes."""
    return np.where(binaries == ABSENT, ABSENT, binaries & 0xFFFF_FFFF)


def bytes_of(message: bytes, binary: int) -> bytes | None:
    """Return the bytes of a binary field, or None if it is absent."""
    if binary == ABSENT:
        return None
    offset, length = divmod(binary, 1 << 32)
    return message[offset : offset + length]


def _as_number(path: Path) -> int:
    number = 0
    for field_id, kind in path:
        number = number << STEP_BITS | field_id << 4 | kind
    return number
