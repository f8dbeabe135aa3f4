"""Reads ranges of a file into the compute tier.

On a GPU, threads read pieces into a ring of pinned buffers, and queue each piece's copy to the
device while they read the next.
"""

import threading
from concurrent.futures import wait
from dataclasses import dataclass
from itertools import pairwise
from queue import SimpleQueue

import numpy as np

from spanmem.device import arrays
from spanmem.device.gpu import Event, Stream
from spanmem.io.filesystems.paths import ReadInto
from spanmem.io.filesystems.range_fetcher import merge_ranges
from spanmem.io.parquet.compression.structs import SLACK_BYTES
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints
from spanmem.threads import ThreadPool

_MAX_GAP_BYTES = 16 << 10  # which takes less time to read than another call takes to start
_MIN_PIECE_BYTES = 64 << 10
_MAX_PIECE_BYTES = 2 << 20
_MAX_THREADS = 16  # These fill the bus.
_BUFFERS_A_THREAD = 2


@dataclass
class _StagingBuffer:
    """Pinned memory for one piece. It is free once its last copy has fired ``copied``."""

    address: int
    data: arrays.Array
    copied: Event | None = None


class RangeLoader:
    """Loads the ranges of one read, for any number of threads. Close it afterwards.

    On a GPU it holds at most ``max_host_bytes`` of pinned memory.
    """

    def __init__(self, runtime: Runtime, max_host_bytes: int) -> None:
        self._runtime = runtime
        self._per_thread = threading.local()
        if not runtime.gpu:
            return
        affordable = max_host_bytes // (_BUFFERS_A_THREAD * _MIN_PIECE_BYTES)
        threads = max(min(runtime.cores.count, _MAX_THREADS, affordable), 1)
        count = _BUFFERS_A_THREAD * threads
        self._piece_bytes = min(max(max_host_bytes // count, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)
        self._threads = ThreadPool("load", threads)
        self._staging = runtime.memory.allocate(Tier.HOST, count * self._piece_bytes)
        addresses = range(self._staging.address, self._staging.address + self._staging.nbytes)
        self._buffers = [
            _StagingBuffer(address, arrays.view(address, self._piece_bytes))
            for address in addresses[:: self._piece_bytes]
        ]
        self._free_buffers: SimpleQueue[_StagingBuffer] = SimpleQueue()
        for buffer in self._buffers:
            self._free_buffers.put(buffer)

    def stream(self) -> Stream | None:
        """Return the calling thread's own stream, so that its batch overlaps the others'."""
        gpu = self._runtime.gpu
        if gpu and not hasattr(self._per_thread, "stream"):
            gpu.activate()
            self._per_thread.stream = gpu.cupy.cuda.Stream(non_blocking=True)
        return self._per_thread.stream if gpu else None

    def load(self, work: Work, read_into: ReadInto, starts: Ints, ends: Ints) -> Ints:
        """Read some ranges into scratch space, and return the address of each.

        On a GPU, the copies have been queued on the work's stream when this returns.
        """
        run_starts, run_ends = merge_ranges(starts, ends, _MAX_GAP_BYTES)
        offsets = np.append(0, (run_ends - run_starts).cumsum())
        nbytes = int(offsets[-1])
        base = work.allocate(nbytes + SLACK_BYTES).address
        if work.gpu:
            self._load_in_pieces(work, read_into, run_starts, offsets, base)
        else:
            target = arrays.view(base, nbytes)
            for start, (first, end) in zip(run_starts.tolist(), pairwise(offsets), strict=True):
                read_into(start, target[first:end])
        runs = run_starts.searchsorted(starts, "right") - 1
        addresses: Ints = base + offsets[runs] + starts - run_starts[runs]
        return addresses

    def close(self) -> None:
        if self._runtime.gpu:
            self._threads.shutdown()
            for buffer in self._buffers:
                if buffer.copied:
                    buffer.copied.synchronize()
            del self._staging

    def _load_in_pieces(
        self, work: Work, read_into: ReadInto, run_starts: Ints, offsets: Ints, base: int
    ) -> None:
        """Load runs of the file end to end. Run i goes to ``offsets[i]`` from ``base``."""
        nbytes = int(offsets[-1])
        piece_bytes = min(max(nbytes // self._threads.count, _MIN_PIECE_BYTES), self._piece_bytes)
        piece_offsets = np.arange(0, nbytes, piece_bytes)

        # A read lies within one run and one piece.
        cuts = np.union1d(offsets, piece_offsets)
        runs = offsets.searchsorted(cuts[:-1], "right") - 1
        positions = run_starts[runs] + cuts[:-1] - offsets[runs]
        reads = np.stack([positions, cuts[:-1] % piece_bytes, np.diff(cuts)], axis=1).tolist()
        first_reads = [*cuts.searchsorted(piece_offsets).tolist(), len(reads)]

        # The threads share one iterator, since a future for each piece would be slow.
        pieces = zip(piece_offsets.tolist(), pairwise(first_reads), strict=True)
        remaining = iter(list(pieces))

        def load_remaining() -> None:
            self._runtime.activate()
            for offset, (first, end) in remaining:
                self._load_piece(work, read_into, reads[first:end], base + offset)

        futures = []
        try:
            for _ in range(min(self._threads.count, len(piece_offsets))):
                futures.append(self._threads.submit(load_remaining))
        finally:
            wait(futures)  # The threads write to memory that the caller is about to free.
        for future in futures:
            future.result()

    def _load_piece(
        self, work: Work, read_into: ReadInto, reads: list[list[int]], target: int
    ) -> None:
        """Make some reads, each a position, an offset in the piece and a size. Copy the piece."""
        gpu, host = work.gpu, self._runtime.memory.pools[Tier.HOST]
        assert gpu is not None and isinstance(host, SlabPool)
        buffer = self._free_buffers.get()
        try:
            if buffer.copied:
                buffer.copied.synchronize()
            for position, offset, nbytes in reads:
                read_into(position, buffer.data[offset : offset + nbytes])
            _, last_offset, last_bytes = reads[-1]
            for offset, nbytes in host.spans(buffer.address, last_offset + last_bytes):
                gpu.copy(target + offset, buffer.address + offset, nbytes, work.stream)
            buffer.copied = gpu.record(work.stream)
        finally:
            self._free_buffers.put(buffer)
