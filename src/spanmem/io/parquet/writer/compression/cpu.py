"""The CPU's twins of the kernels in kernels.cu."""

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i32,
    load_i64,
    load_word,
    records_at,
    store_i8,
    store_i32,
    store_word,
    trailing_zeros,
)
from spanmem.io.parquet.compression.crc32 import crc32
from spanmem.io.parquet.writer.compression.structs import FRAGMENT_DTYPE
from spanmem.io.parquet.writer.encoding.cpu_integers import put_varint

_HASH_BITS = 14
_MIN_MATCH_BYTES = 4
_MAX_COPY_BYTES = 64
_SHORT_LITERAL_BYTES = 16


@kernel
def compress_fragments(count: int, fragments: int) -> None:
    last_seen = np.empty(1 << _HASH_BITS, np.uint16)
    for fragment in records_at(fragments, count, FRAGMENT_DTYPE):
        at = fragment.target
        if fragment.page_bytes:
            at = put_varint(at, fragment.page_bytes)
        at = _compress(fragment.source, fragment.source_bytes, at, last_seen)
        fragment.target_bytes = at - fragment.target


@kernel
def checksum_pages(count: int, first_fragments: int, fragments: int, checksums: int) -> None:
    table = records_at(fragments, load_word(first_fragments, count), FRAGMENT_DTYPE)
    for page in range(count):
        checksum = 0
        for number in range(load_word(first_fragments, page), load_word(first_fragments, page + 1)):
            checksum = crc32(table[number].target, table[number].target_bytes, checksum)
        store_word(checksums, page, checksum)


@kernel
def _compress(source: int, nbytes: int, at: int, last_seen: NDArray[np.uint16]) -> int:
    """Write Snappy's tags for up to 64 KiB, and return the address after them.

    Both ranges must be followed by slack. ``last_seen`` is scratch space, for the position at
    which each hash of four bytes last occurred.
    """
    last_seen[:] = 0
    end = source + nbytes
    written, here = source, source + 1  # The output holds the source up to `written`.
    misses = 0
    while here + _MIN_MATCH_BYTES <= end:
        slot = _hash(here)
        earlier = source + int(last_seen[slot])
        last_seen[slot] = here - source
        if load_i32(earlier) != load_i32(here):
            here += 1 + (misses >> 5)  # This hurries through noise.
            misses += 1
            continue
        length = _MIN_MATCH_BYTES
        while True:
            differences = load_i64(earlier + length) ^ load_i64(here + length)
            length += trailing_zeros(differences) >> 3
            if differences or here + length >= end:
                break
        length = min(length, end - here)
        at = _put_literal(at, written, here - written)
        at = _put_copies(at, here - earlier, length)
        written = here = here + length
        misses = 0
        last_seen[_hash(here - 1)] = here - 1 - source
    return _put_literal(at, written, end - written)


@inlined
def _hash(at: int) -> int:
    return int(load_i32(at) * 0x9E3779B1 >> 32 - _HASH_BITS & (1 << _HASH_BITS) - 1)


@inlined
def _put_literal(at: int, source: int, length: int) -> int:
    if length <= _SHORT_LITERAL_BYTES:  # With no branch for an empty one, which is common.
        store_i8(at, length - 1 << 2)
        copy_bytes(at + 1, source, _SHORT_LITERAL_BYTES)
        return at + length + (length > 0)
    store_i32(at, length - 1 << 2 if length <= 60 else 61 << 2 | length - 1 << 8)
    at += 1 if length <= 60 else 3
    copy_bytes(at, source, length)
    return at + length


@inlined
def _put_copies(at: int, distance: int, length: int) -> int:
    while length > _MAX_COPY_BYTES:
        store_i32(at, 2 | _MAX_COPY_BYTES - 1 << 2 | distance << 8)
        at += 3
        length -= _MAX_COPY_BYTES
    is_short = (length >= 4) & (length < 12) & (distance < 2048)
    short_tag = 1 | length - 4 << 2 | distance >> 8 << 5 | (distance & 255) << 8
    store_i32(at, short_tag if is_short else 2 | length - 1 << 2 | distance << 8)
    return at + 3 - is_short
