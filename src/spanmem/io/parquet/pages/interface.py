"""The records and limits that the kernels and their callers share. This does not import Numba."""

import numpy as np

from spanmem.device.kernels.module import KernelModule

SLACK_BYTES = 32
"""How far beyond the end of a range the kernels may touch."""
HEADER_FIELDS = 256
MAX_HEADER_BYTES = 48  # of one that we write
SNAPPY_TABLE_BYTES = 32 << 10
PAGE_ROWS, PAGE_BYTES = 1 << 16, 1 << 20
MAX_ENTRIES = 1 << 17
SIGNED, UNSIGNED, FLOATING = range(3)

DECODE_PARAMETERS = np.dtype([(name, np.int64) for name in (
    "start", "end",  # its pages as stored
    "scratch", "scratch_end",  # for them decompressed, where texts stay until they are joined
    "rows", "snappy", "kind", "size",  # `size` is the bytes of a stored value
    "values", "width",  # the output; for texts, offsets of which the first is set
    "mask",  # a byte for each row, or 0 if no row can be null
    "text_addresses",  # for texts, where each lies
)])  # fmt: skip
ENCODE_PARAMETERS = np.dtype([(name, np.int64) for name in (
    "rows", "first", "validity", "values", "text", "text_end",  # the array; `values` may be offsets
    "optional", "kind", "size", "width", "order",
    "encoding",  # becomes PLAIN where there are too many codes, or the deltas are wide
    "words", "levels",  # scratch: a word for each row, and for each row of a page
    "entries", "slots",  # two words for each entry, and two int32 that start as zeros
    "page", "compressed", "table",
    "at",  # where the next page goes
    "present", "least", "greatest", "data_at", "plain_bytes",  # the extremes are words
)])  # fmt: skip

WRITER = KernelModule(__file__, cpu_file="chunk_writer.py")


def max_compressed_bytes(nbytes: int) -> int:
    return nbytes + nbytes // 6 + 32
