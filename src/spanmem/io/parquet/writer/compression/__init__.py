"""Turns a row group's encoded pages into its bytes in the file, on either device.

The pages are compressed, their checksums are taken, and they are copied together with the headers
of headers.py. Snappy is our own kernel. zstd.py calls other libraries.
"""

from dataclasses import dataclass

import numpy as np

from spanmem.device.kernels.arguments import Records
from spanmem.device.kernels.module import KernelModule
from spanmem.io.parquet import enums
from spanmem.io.parquet.scratch import allocate_parts, starts_of
from spanmem.io.parquet.writer.compression import zstd
from spanmem.io.parquet.writer.compression.headers import page_headers
from spanmem.io.parquet.writer.compression.structs import FRAGMENT_DTYPE
from spanmem.io.parquet.writer.encoding import EncodedPages
from spanmem.memory.buffer import Buffer
from spanmem.runtime.work import Work
from spanmem.table.kernels.copies import copier, copy_table
from spanmem.table.layout import Ints

KERNELS = KernelModule(__file__)
CODECS = {"snappy": enums.SNAPPY, "zstd": enums.ZSTD, "none": enums.UNCOMPRESSED}
"""The codecs, by the names that users give them."""
_SNAPPY_FRAGMENT_BYTES = 64 << 10


@dataclass(frozen=True)
class StoredPages:
    """A row group's bytes in the file. The arrays have the sizes of each page's two parts."""

    data: Buffer
    header_sizes: Ints
    body_sizes: Ints


def check_compression(compression: str) -> None:
    """Raise `ValueError` unless this is the name of a codec that files can be written with."""
    if not isinstance(compression, str) or compression not in CODECS:
        raise ValueError(f"compression is {compression!r}; choose 'snappy', 'zstd' or 'none'")


def store_pages(work: Work, pages: EncodedPages, codec: int, max_scratch_bytes: int) -> StoredPages:
    """Compress pages, and put them end to end after their headers.

    On a GPU the last copy is only queued. ``max_scratch_bytes`` is for nvCOMP.
    """
    sources = work.read(pages.data) + pages.table["target"]
    sizes = pages.table["nbytes"]
    fragment_bytes = _SNAPPY_FRAGMENT_BYTES if codec == enums.SNAPPY else int(sizes.max())
    fragments, first_fragments = _cut_into_fragments(work, sources, sizes, fragment_bytes)
    if codec == enums.SNAPPY:
        _compress_with_snappy(work, fragments)
    elif codec == enums.ZSTD:
        zstd.compress(work, pages, fragments, max_scratch_bytes)
    else:
        fragments["target"] = fragments["source"]
        fragments["target_bytes"] = fragments["source_bytes"]

    checksums = work.host_array(len(sizes), np.int64)
    tables = first_fragments.ctypes.data, fragments.ctypes.data, checksums.ctypes.data
    KERNELS.run(work, "checksum_pages", len(sizes), *tables, tile=1)
    work.synchronize()

    body_sizes = np.add.reduceat(fragments["target_bytes"], first_fragments[:-1])
    headers, header_sizes = page_headers(pages.table, body_sizes, checksums)
    header_memory = work.host_array(len(headers), np.uint8)
    header_memory[:] = headers
    header_addresses = header_memory.ctypes.data + starts_of(header_sizes)
    part_addresses = np.insert(fragments["target"], first_fragments[:-1], header_addresses)
    part_sizes = np.insert(fragments["target_bytes"], first_fragments[:-1], header_sizes)
    return StoredPages(_joined(work, part_addresses, part_sizes), header_sizes, body_sizes)


def _cut_into_fragments(
    work: Work, sources: Ints, sizes: Ints, max_bytes: int
) -> tuple[Records, Ints]:
    """Return a table of `PageFragment`s, and where each page's begin and the last page's end."""
    counts = -(-sizes // max_bytes)
    first_fragments = work.host_array(len(sizes) + 1, np.int64)
    first_fragments[0] = 0
    first_fragments[1:] = counts.cumsum()
    fragments = work.host_array(int(first_fragments[-1]), FRAGMENT_DTYPE)
    bytes_before = (np.arange(len(fragments)) - first_fragments[:-1].repeat(counts)) * max_bytes
    page_sizes = sizes.repeat(counts)
    fragments["source"] = sources.repeat(counts) + bytes_before
    fragments["source_bytes"] = np.minimum(page_sizes - bytes_before, max_bytes)
    fragments["page_bytes"] = page_sizes * (bytes_before == 0)
    return fragments, first_fragments


def _compress_with_snappy(work: Work, fragments: Records) -> None:
    # At worst, 61 bytes that do not match and 4 that do take 67.
    sizes = fragments["source_bytes"]
    fragments["target"] = allocate_parts(work, sizes + sizes // 32 + 16)
    table = fragments.ctypes.data
    KERNELS.run(work, "compress_fragments", len(fragments), table, tile=1, threads=32)


def _joined(work: Work, addresses: Ints, sizes: Ints) -> Buffer:
    """Copy some ranges end to end into a new buffer."""
    nbytes = int(sizes.sum())
    output = work.allocate(nbytes)
    copy = copier(work, len(sizes), nbytes)
    copy(copy_table(addresses, output.address + starts_of(sizes), sizes), False)
    return work.make_spillable(output)
