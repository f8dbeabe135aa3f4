"""The struct in which kernels take the offsets of lists or text. offsets.cuh has the same."""

from typing import NamedTuple


class Offsets(NamedTuple):
    """An array of offsets."""

    data: int
    width: int
    """The bytes of each: 4 or 8."""


NO_OFFSETS = Offsets(data=0, width=8)
