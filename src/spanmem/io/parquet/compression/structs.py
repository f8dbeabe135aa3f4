"""The struct that the decompression kernels take. structs.cuh has the same fields."""

from typing import NamedTuple

from spanmem.device.kernels.arguments import dtype_of

SLACK_BYTES = 32
"""The room to leave after a page, since kernels load and store whole words."""
NO_CHECKSUM = -1

# The verdicts on a page. Unusual framing is no damage yet, but keeps the page from nvCOMP.
SOUND, WRONG_CHECKSUM, MALFORMED, UNUSUAL_FRAMING = range(4)


class StoredPage(NamedTuple):
    """A page's bytes as the file has them, and the place for them once they are decompressed."""

    stored: int
    stored_bytes: int
    level_bytes: int
    """A V2 page begins with its levels, which are never compressed and stay where they are."""
    checksum: int
    """The CRC-32 of the stored bytes, or `NO_CHECKSUM`."""
    codec: int
    target: int
    target_bytes: int
    verdict: int


STORED_PAGE = dtype_of(StoredPage)
