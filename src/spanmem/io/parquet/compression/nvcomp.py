"""Calls the batched C functions of nvCOMP 5 and 6, which work on many pages in one launch.

nvCOMP's behaviour on damaged input is undefined, so callers check a page before they pass it here.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from spanmem.device import arrays
from spanmem.io.parquet import enums
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

_CODEC_NAMES = {enums.SNAPPY: "Snappy", enums.GZIP: "Gzip", enums.ZSTD: "Zstd"}
_FAILED = -1


class _DefaultOptions(ctypes.Structure):
    """The options of the functions that we call. Each takes 64 bytes, and zeros are its default."""

    _fields_ = (("reserved", ctypes.c_char * 64),)


@functools.cache
def _library() -> Any:
    try:
        from nvidia.libnvcomp import load_library
    except ImportError:
        return None
    return load_library()


def is_installed() -> bool:
    """Say whether nvCOMP can be loaded. The CUDA extras install it."""
    return _library() is not None


def _call(codec: int, function: str, *arguments: object) -> None:
    """Call one of a codec's functions. Integers are passed as 64-bit words."""
    name = f"nvcompBatched{_CODEC_NAMES[codec]}{function}"
    words = [ctypes.c_size_t(value) if isinstance(value, int) else value for value in arguments]
    status = getattr(_library(), name)(*words)
    if status:
        raise RuntimeError(f"nvCOMP's {name} answered with status {status}")


def _scratch_bytes(work: Work, codec: int, direction: str, plain_sizes: Ints) -> int:
    """Return the scratch space for pages of these sizes. ``direction`` begins a function's name."""
    nbytes = ctypes.c_size_t()
    count, largest, total = len(plain_sizes), int(plain_sizes.max()), int(plain_sizes.sum())
    arguments = count, largest, _DefaultOptions(), ctypes.byref(nbytes), total
    if hasattr(_library(), "nvcompBatchedZstdDecompressGetTempSize"):
        _call(codec, f"{direction}GetTempSize", *arguments, work.stream.ptr)
    else:  # nvCOMP 5, which cuDF installs
        _call(codec, f"{direction}GetTempSizeAsync", *arguments)
    return nbytes.value


def _launches(
    work: Work, codec: int, plain_sizes: Ints, pages: range, max_scratch_bytes: int
) -> Iterator[tuple[range, int]]:
    """Halve some pages until their scratch space fits. Yield each part, with the size of that."""
    nbytes = _scratch_bytes(work, codec, "Decompress", plain_sizes[pages.start : pages.stop])
    if nbytes <= max_scratch_bytes or len(pages) == 1:
        yield pages, nbytes
        return
    half = len(pages) // 2
    for part in (pages[:half], pages[half:]):
        yield from _launches(work, codec, plain_sizes, part, max_scratch_bytes)


class _PageLists:
    """The arrays of addresses, sizes and statuses that nvCOMP takes, in pinned host memory."""

    def __init__(self, work: Work, sources: Ints, source_sizes: Ints, targets: Ints) -> None:
        words = work.host_array(6 * len(sources), np.int64).reshape(6, -1)
        self.sources, self.source_sizes, self.targets, self.capacities, self.made_sizes = words[:5]
        self.statuses = words[5].view(np.int32)[: len(sources)]
        self.sources[:] = sources
        self.source_sizes[:] = source_sizes
        self.targets[:] = targets
        self.made_sizes[:] = _FAILED
        self.statuses[:] = 0

    def sizes_made(self) -> Ints:
        return np.where(self.statuses == 0, self.made_sizes, _FAILED)


def _address_from(array: arrays.Array, pages: range) -> int:
    return arrays.address_of(array[pages.start :])


def decompress(
    work: Work,
    codec: int,
    sources: Ints,
    source_sizes: Ints,
    targets: Ints,
    target_sizes: Ints,
    max_scratch_bytes: int,
) -> Callable[[], Ints]:
    """Queue the decompression of one page or more, between addresses on the device.

    Call the result once the stream has caught up. It returns the bytes that each page gave, or -1.
    A single page may take more than ``max_scratch_bytes``.
    """
    lists = _PageLists(work, sources, source_sizes, targets)
    lists.capacities[:] = target_sizes
    every = range(len(sources))
    launches = list(_launches(work, codec, target_sizes, every, max_scratch_bytes))
    scratch = work.allocate(max(nbytes for _, nbytes in launches))
    for pages, scratch_bytes in launches:
        _call(
            codec,
            "DecompressAsync",
            _address_from(lists.sources, pages),
            _address_from(lists.source_sizes, pages),
            _address_from(lists.capacities, pages),
            _address_from(lists.made_sizes, pages),
            len(pages),
            scratch.address,
            scratch_bytes,
            _address_from(lists.targets, pages),
            _DefaultOptions(),
            _address_from(lists.statuses, pages),
            work.stream.ptr,
        )
    return lists.sizes_made


def max_compressed_bytes(codec: int, nbytes: int) -> int:
    """Return the room that `compress` needs for the output of a page of this size."""
    room = ctypes.c_size_t()
    _call(codec, "CompressGetMaxOutputChunkSize", nbytes, _DefaultOptions(), ctypes.byref(room))
    return room.value


def compression_scratch_bytes(work: Work, codec: int, source_sizes: Ints) -> int:
    """Return the scratch space that `compress` takes for pages of these sizes."""
    return _scratch_bytes(work, codec, "Compress", source_sizes)


def compress(
    work: Work, codec: int, sources: Ints, source_sizes: Ints, targets: Ints
) -> Callable[[], Ints]:
    """Queue the compression of one page or more in one launch, with a result like `decompress`'s.

    Each source must be aligned to 4 bytes, and each target have room for `max_compressed_bytes`.
    """
    lists = _PageLists(work, sources, source_sizes, targets)
    scratch = work.allocate(compression_scratch_bytes(work, codec, source_sizes))
    _call(
        codec,
        "CompressAsync",
        arrays.address_of(lists.sources),
        arrays.address_of(lists.source_sizes),
        int(source_sizes.max()),
        len(sources),
        scratch.address,
        scratch.nbytes,
        arrays.address_of(lists.targets),
        arrays.address_of(lists.made_sizes),
        _DefaultOptions(),
        arrays.address_of(lists.statuses),
        work.stream.ptr,
    )
    return lists.sizes_made
