"""A 128-bit integer as two words, since neither Numba nor a kernel's arguments have wider ones."""

import struct
from typing import NamedTuple


class Int128(NamedTuple):
    """The struct ``Int128`` of compute/kernels.cu. Here both words are held as signed integers."""

    low: int
    high: int

    @classmethod
    def of(cls, number: int) -> "Int128":
        """Split a Python integer. Kernels cannot call this."""
        low, high = struct.unpack("<qq", number.to_bytes(16, "little", signed=True))
        return cls(low=low, high=high)
