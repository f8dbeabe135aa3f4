"""Checks stored pages, and decompresses those that are Snappy, on a CPU."""

from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i64,
    load_u8,
    records_at,
    store_i8,
    store_i64,
)
from spanmem.io.parquet.compression.crc32 import crc32
from spanmem.io.parquet.compression.structs import MALFORMED, SOUND, STORED_PAGE, WRONG_CHECKSUM
from spanmem.io.parquet.enums import SNAPPY

_MAX_SHORT_LITERAL = 60


@kernel
def check_pages(count: int, pages: int) -> None:
    """Verify checksums. Framing needs no check here, since the host's codecs are safe on damage."""
    for page in records_at(pages, count, STORED_PAGE):
        if page.checksum >= 0 and crc32(page.stored, page.stored_bytes) != page.checksum:
            page.verdict = WRONG_CHECKSUM


@kernel
def decompress_snappy(count: int, pages: int) -> None:
    for page in records_at(pages, count, STORED_PAGE):
        if page.codec == SNAPPY and page.verdict == SOUND:
            start, end = page.stored + page.level_bytes, page.stored + page.stored_bytes
            if not _decompress(start, end, page.target, page.target_bytes):
                page.verdict = MALFORMED


@inlined
def _stated_bytes(at: int, end: int) -> tuple[int, int]:
    """Return the size with which a stream begins, or -1, and the address after it."""
    nbytes = 0
    for digit in range(min(end - at, 5)):
        byte = load_u8(at + digit)
        nbytes |= (byte & 127) << 7 * digit
        if byte < 128:
            return nbytes, at + digit + 1
    return -1, end


@kernel
def _decompress(at: int, end: int, output: int, nbytes: int) -> bool:
    """Return False unless the stream gives exactly ``nbytes``. Slack follows both ranges."""
    stated, at = _stated_bytes(at, end)
    if stated != nbytes:
        return False
    target, output_end = output, output + nbytes
    while at < end:
        tag, operand = load_u8(at), load_i64(at + 1)
        kind = tag & 3
        at += 1
        if kind == 0:
            length = (tag >> 2) + 1
            if length > _MAX_SHORT_LITERAL:
                length_bytes = length - _MAX_SHORT_LITERAL
                length = (operand & (1 << 8 * length_bytes) - 1) + 1
                at += length_bytes
            if length > end - at or length > output_end - target:
                return False
            if length <= 16:
                copy_bytes(target, at, 16)  # A constant size is one instruction.
            else:
                copy_bytes(target, at, length)
            at += length
        else:
            # The three kinds of copy are told apart with masks, since a branch is often missed.
            distance_bytes = kind + (kind == 3)
            if_short = -(kind & 1 & ~(kind >> 1))
            length = (tag >> 2 & ~(if_short & 56)) + 1 + (if_short & 3)
            distance = operand & (1 << 8 * distance_bytes) - 1 | tag >> 5 << 8 & if_short
            if not 0 < distance <= target - output or length > output_end - target:
                return False
            _repeat(target, distance, length)
            at += distance_bytes
        target += length
    return at == end and target == output_end


@inlined
def _repeat(target: int, distance: int, length: int) -> None:
    """Copy earlier output, which may overlap the copy itself."""
    source = target - distance
    if distance >= 8:
        store_i64(target, load_i64(source))
        store_i64(target + 8, load_i64(source + 8))
        for i in range(16, length, 8):
            store_i64(target + i, load_i64(source + i))
    else:
        for i in range(length):
            store_i8(target + i, load_u8(source + i))
