"""Compresses pages with ZSTD: by nvCOMP where it can run, and else on the host by pyarrow.

nvCOMP asks for up to a gigabyte of scratch space even for one page, which a small budget lacks.
"""

import numpy as np
import pyarrow as pa

from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.compression import nvcomp
from spanmem.io.parquet.enums import ZSTD
from spanmem.io.parquet.scratch import allocate_parts, starts_of
from spanmem.io.parquet.writer.encoding import EncodedPages
from spanmem.runtime import buffer_access
from spanmem.runtime.work import Work

_SIZE_CLASS_BYTES = 16 << 10


def compress(work: Work, pages: EncodedPages, fragments: Records, max_scratch_bytes: int) -> None:
    """Compress pages that are one `PageFragment` each, and set their targets. This blocks."""
    if (
        work.gpu
        and nvcomp.is_installed()
        and nvcomp.compression_scratch_bytes(work, ZSTD, pages.table["nbytes"]) <= max_scratch_bytes
    ):
        _compress_on_gpu(work, fragments)
    else:
        with work.runtime.recorder.span("write", "ZSTD on the host"):
            _compress_on_host(work, pages, fragments)


def _compress_on_gpu(work: Work, fragments: Records) -> None:
    sources, sizes = fragments["source"], fragments["source_bytes"]
    # nvCOMP is asked about a few round sizes, and not about each page's.
    size_classes, class_of_page = np.unique(-(-sizes // _SIZE_CLASS_BYTES), return_inverse=True)
    round_sizes = (size_classes * _SIZE_CLASS_BYTES).tolist()
    capacities = np.array([nvcomp.max_compressed_bytes(ZSTD, size) for size in round_sizes])
    fragments["target"] = allocate_parts(work, capacities[class_of_page])
    sizes_made = nvcomp.compress(work, ZSTD, sources, sizes, fragments["target"])
    work.synchronize()
    fragments["target_bytes"] = sizes_made()
    if fragments["target_bytes"].min() <= 0:
        raise RuntimeError("nvCOMP could not compress a page with ZSTD; use compression='snappy'")


def _compress_on_host(work: Work, pages: EncodedPages, fragments: Records) -> None:
    """The targets are in host memory, which a GPU's kernels then read over the bus."""
    sizes = pages.table["nbytes"]
    capacities = sizes + sizes // 128 + 128  # which is above ZSTD_compressBound
    target_starts = starts_of(capacities)
    targets = work.host_array(int(capacities.sum()), np.uint8)
    fragments["target"] = targets.ctypes.data + target_starts
    sources = buffer_access.borrow_host_view(work.runtime, pages.data)
    codec = pa.Codec("zstd")
    for page, start in enumerate(pages.table["target"]):
        frame = np.frombuffer(codec.compress(sources[start : start + sizes[page]]), np.uint8)
        targets[target_starts[page] :][: len(frame)] = frame
        fragments["target_bytes"][page] = len(frame)
