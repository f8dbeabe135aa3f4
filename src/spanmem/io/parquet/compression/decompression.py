"""Verifies and decompresses the pages of a batch, each with the means that suits its codec."""

from collections.abc import Callable, Set
from functools import partial

import numpy as np
import pyarrow as pa

from spanmem import threads
from spanmem.device import arrays
from spanmem.device.kernels.arguments import Records
from spanmem.device.kernels.module import KernelModule
from spanmem.io.parquet import enums
from spanmem.io.parquet.compression import nvcomp
from spanmem.io.parquet.compression.structs import MALFORMED, SOUND, UNUSUAL_FRAMING
from spanmem.memory.buffer import Tier
from spanmem.runtime.work import Work
from spanmem.table.kernels.copies import copier, copy_table
from spanmem.table.layout import Ints

KERNELS = KernelModule(__file__)
CODECS = (enums.UNCOMPRESSED, enums.SNAPPY, enums.GZIP, enums.ZSTD)
"""The codecs that `decompress` takes."""
_SNAPPY_THREADS = 512  # as in snappy.cuh
_LIBRARY_CODECS = {enums.GZIP: "gzip", enums.ZSTD: "zstd"}


def decompress(
    work: Work,
    pages: Records,
    codecs: Set[int],
    has_checksums: bool,
    max_scratch_bytes: int,
    max_host_bytes: int,
) -> Callable[[], Ints]:
    """Fill the targets of a table of `StoredPage`, which lies in host memory that kernels reach.

    A kernel that is still queued may be filling the table in. So the caller says which ``codecs``
    the pages may have, and whether any has a checksum.

    On a GPU some of the work is only queued. Call the result once the stream has caught up: it
    returns each page's verdict. nvCOMP may take ``max_scratch_bytes``, and pages that a GPU leaves
    to the host ``max_host_bytes``.
    """
    any_needs_library = not codecs.isdisjoint(_LIBRARY_CODECS)
    table = arrays.address_of(pages)
    if any_needs_library or has_checksums:
        KERNELS.run(work, "check_pages", len(pages), table, tile=1)
    if enums.SNAPPY in codecs:
        KERNELS.run(work, "decompress_snappy", len(pages), table, tile=1, threads=_SNAPPY_THREADS)
    if not any_needs_library:
        return lambda: pages["verdict"]

    work.synchronize()
    verdicts, page_codecs = pages["verdict"], pages["codec"].copy()
    needs_library = (page_codecs == enums.GZIP) | (page_codecs == enums.ZSTD)
    for_host = verdicts == UNUSUAL_FRAMING
    if not work.gpu or work.runtime.host_decompression or not nvcomp.is_installed():
        for_host |= needs_library & (verdicts == SOUND)
    for_nvcomp = needs_library & (verdicts == SOUND) & ~for_host

    launched = []
    for codec in _LIBRARY_CODECS:
        chosen = np.flatnonzero(for_nvcomp & (page_codecs == codec))
        if len(chosen):
            chosen = chosen[np.argsort(-pages["stored_bytes"][chosen])]  # The slowest start first.
            launched.append((chosen, _with_nvcomp(work, codec, pages[chosen], max_scratch_bytes)))
    if (for_nvcomp & (page_codecs == enums.GZIP)).any():
        # This must run while the host's pages are not yet sound, since they may have no trailer
        # for all their output. `_on_host` waits for it.
        KERNELS.run(work, "check_gzip_output", len(pages), table, tile=1)
    if for_host.any():
        with work.runtime.recorder.span("decompress", "Parquet pages, on the host"):
            verdicts[for_host] = _on_host(work, pages[for_host], max_host_bytes)

    def final_verdicts() -> Ints:
        for chosen, sizes_made in launched:
            verdicts[chosen[sizes_made() != pages["target_bytes"][chosen]]] = MALFORMED
        return verdicts

    return final_verdicts


def _bodies(pages: Records) -> tuple[Ints, Ints]:
    """Return the addresses and sizes of the pages' compressed parts."""
    return pages["stored"] + pages["level_bytes"], pages["stored_bytes"] - pages["level_bytes"]


def _with_nvcomp(
    work: Work, codec: int, pages: Records, max_scratch_bytes: int
) -> Callable[[], Ints]:
    targets = pages["target"], pages["target_bytes"]
    return nvcomp.decompress(work, codec, *_bodies(pages), *targets, max_scratch_bytes)


def _on_host(work: Work, pages: Records, max_host_bytes: int) -> Ints:
    """Decompress pages with pyarrow's codecs, and return their verdicts.

    A GPU's pages come to the host and go back, about ``max_host_bytes`` of them at a time.
    """
    bodies, body_sizes = _bodies(pages)
    if not work.gpu:
        table = np.stack(
            [pages["codec"], bodies, body_sizes, pages["target"], pages["target_bytes"]]
        )
        return np.array([_decompress_page(*arguments) for arguments in table.T.tolist()])

    sizes = body_sizes + pages["target_bytes"]
    offsets = sizes.cumsum() - sizes
    cuts = np.flatnonzero(np.diff(offsets // max_host_bytes)) + 1
    rounds = np.split(np.arange(len(pages)), cuts)
    staging = work.allocate(max(int(sizes[chosen].sum()) for chosen in rounds), Tier.HOST)
    verdicts = np.empty(len(pages), np.int64)

    def decompress_staged(page: int, body: int, target: int) -> None:
        codec, target_bytes = int(pages["codec"][page]), int(pages["target_bytes"][page])
        verdicts[page] = _decompress_page(codec, body, int(body_sizes[page]), target, target_bytes)

    for chosen in rounds:
        staged_bodies = staging.address + offsets[chosen] - offsets[chosen[0]]
        staged_targets = staged_bodies + body_sizes[chosen]
        copy_pages(work, bodies[chosen], staged_bodies, body_sizes[chosen])
        work.synchronize()
        places = zip(chosen.tolist(), staged_bodies.tolist(), staged_targets.tolist(), strict=True)
        tasks = [partial(decompress_staged, *place) for place in places]
        with threads.giving_way():
            work.runtime.cores.run(tasks, int(sizes[chosen].sum()))
        copy_pages(work, staged_targets, pages["target"][chosen], pages["target_bytes"][chosen])
    return verdicts


def copy_pages(work: Work, sources: Ints, targets: Ints, sizes: Ints) -> None:
    """Queue many copies between the compute tier and the host's, in one launch."""
    copy = copier(work, len(sizes), int(sizes.sum()))
    copy(copy_table(sources, targets, sizes), True)


def _decompress_page(codec: int, body: int, body_bytes: int, target: int, target_bytes: int) -> int:
    """Decompress a page between addresses on the host, and return the verdict."""
    stored = pa.py_buffer(arrays.view(body, body_bytes))
    output = arrays.view(target, target_bytes)
    try:
        if codec == enums.ZSTD:  # One call is faster than a stream, but checks the size only here.
            output[:] = np.frombuffer(pa.Codec("zstd").decompress(stored, target_bytes), np.uint8)
            return SOUND
        stream = pa.CompressedInputStream(pa.BufferReader(stored), _LIBRARY_CODECS[codec])
        is_whole = stream.readinto(output) == target_bytes and not stream.read(1)
    except (OSError, pa.ArrowInvalid):
        return MALFORMED
    return SOUND if is_whole else MALFORMED
