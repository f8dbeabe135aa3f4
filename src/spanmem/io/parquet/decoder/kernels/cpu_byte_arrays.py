"""Makes a view of each byte array in a page on a CPU, as byte_arrays.cuh does."""

from spanmem.device.kernels.arguments import Record
from spanmem.device.kernels.intrinsics import (
    copy_bytes,
    inlined,
    kernel,
    load_i32,
    load_word,
    store_word,
)
from spanmem.io.parquet.decoder.kernels.cpu_integers import decode_deltas

_LOW_HALF = 0xFFFF_FFFF


@inlined
def load_view(views: int, index: int) -> tuple[int, int]:
    """Return a view's start and length."""
    word = load_word(views, index)
    return word & _LOW_HALF, word >> 32 & _LOW_HALF


@inlined
def _store_view(views: int, index: int, start: int, length: int) -> None:
    store_word(views, index, length << 32 | start & _LOW_HALF)


@kernel
def view_plain(page: Record) -> bool:
    """In PLAIN, each array follows its length."""
    data, nbytes, views = page.data, page.data_bytes, page.views
    offset = 0
    for i in range(page.present):
        length = load_i32(data + offset) & _LOW_HALF
        offset += 4
        if length > nbytes - offset:
            return False
        _store_view(views, i, offset, length)
        offset += length
    return True


@kernel
def view_delta_lengths(page: Record) -> bool:
    """DELTA_LENGTH_BYTE_ARRAY has all the lengths, and then all the bytes."""
    end = page.data + page.data_bytes
    at = decode_deltas(page.data, end, page.present, page.views)
    if at > end:
        return False
    for i in range(page.present):
        length = load_word(page.views, i) & _LOW_HALF
        _store_view(page.views, i, at - page.data, length)
        at += length
    return bool(at <= end)


@kernel
def measure_shared_prefixes(page: Record) -> bool:
    """DELTA_BYTE_ARRAY has the lengths of the shared prefixes, those of the suffixes, and those.

    This puts the two lengths in each view's start and length, and skips the page to the suffixes.
    """
    count, end = page.present, page.data + page.data_bytes
    suffix_lengths = page.views + 8 * count  # Such a page has room for twice its views.
    at = decode_deltas(page.data, end, count, page.views)
    at = decode_deltas(at, end, count, suffix_lengths)
    if at > end:
        return False
    page.data = at
    length = 0
    for i in range(count):
        prefix = load_word(page.views, i) & _LOW_HALF
        suffix = load_word(suffix_lengths, i) & _LOW_HALF
        if prefix > length:
            return False
        _store_view(page.views, i, prefix, suffix)
        length = prefix + suffix
        page.expanded_bytes += length
        at += suffix
    return bool(at <= end)


@kernel
def expand_shared_prefixes(page: Record) -> None:
    """Write those arrays out in full, and make true views of them."""
    suffixes = page.data
    previous = target = page.expanded
    for i in range(page.present):
        prefix, suffix = load_view(page.views, i)
        copy_bytes(target, previous, prefix)
        copy_bytes(target + prefix, suffixes, suffix)
        _store_view(page.views, i, target - page.expanded, prefix + suffix)
        previous = target
        target += prefix + suffix
        suffixes += suffix
