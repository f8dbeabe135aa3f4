"""zlib's CRC-32, for CPU kernels."""

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.intrinsics import kernel, load_i32, load_u8

_POLYNOMIAL = 0xEDB88320


def _make_tables() -> NDArray[np.uint32]:
    """Return, in row k, the remainder of each byte that k bytes of zeros follow."""
    tables = np.zeros((16, 256), np.uint32)
    remainders = np.arange(256)
    for table in tables:
        for _ in range(8):
            remainders = remainders >> 1 ^ _POLYNOMIAL * (remainders & 1)
        table[:] = remainders
    return tables


_TABLES = _make_tables()


@kernel
def crc32(data: int, nbytes: int, previous: int = 0) -> int:
    """Return the checksum of the bytes at an address. It takes sixteen at a time.

    ``previous`` is the checksum of the bytes that come before these.
    """
    remainder = previous ^ 0xFFFF_FFFF
    at, end = data, data + nbytes
    while end - at >= 16:
        first_word = load_i32(at) ^ remainder
        remainder = 0
        for byte in range(4, 16):
            remainder ^= int(_TABLES[15 - byte, load_u8(at + byte)])
        for byte in range(4):
            remainder ^= int(_TABLES[15 - byte, first_word >> 8 * byte & 255])
        at += 16
    for address in range(at, end):
        remainder = remainder >> 8 ^ int(_TABLES[0, (remainder ^ load_u8(address)) & 255])
    return remainder ^ 0xFFFF_FFFF
