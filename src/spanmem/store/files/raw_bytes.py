"""Reads and writes arrays as their bytes."""

from typing import Any

import numpy as np

from spanmem.errors import DamagedData
from spanmem.store.files.types import HostRows


def bytes_of(array: HostRows) -> HostRows:
    """Return an array's bytes, with no copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def read_exactly(file: Any, offset: int, target: HostRows, label: str) -> None:
    """Fill a contiguous array from a file, which ``label`` names if it is too short."""
    file.seek(offset)
    unfilled = bytes_of(target).data
    while unfilled:
        count = file.readinto(unfilled)
        if not count:
            raise DamagedData(f"{label} was cut off while it was being read")
        unfilled = unfilled[count:]
