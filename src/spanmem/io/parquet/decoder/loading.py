"""Reads ranges of a file into the compute tier.

On a GPU the bytes pass through a ring of pinned buffers. Several are being filled at any time, and
each is copied to the device as soon as it is full.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from queue import SimpleQueue

import numpy as np

from spanmem import threads
from spanmem.device.gpu import Event, Stream
from spanmem.io.filesystems import disk_reads
from spanmem.io.filesystems.disk_reads import RangeReader
from spanmem.io.filesystems.range_fetcher import merge_ranges
from spanmem.io.parquet.compression.structs import SLACK_BYTES
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

_MAX_GAP_BYTES = 16 << 10  # which takes less time to read than another read takes to start
_BUFFERS = 8
_BUFFERS_IN_COPY = 3  # which a load leaves alone, so that it need not wait for the bus
_MAX_BUFFER_BYTES = 8 << 20  # Larger ones cost less Python, but were slower to fill.
_MIN_READ_BYTES = 64 << 10
_MAX_LANES = 16  # These fill the bus.
_CORE_SHARE = 0.625
"""The cores that may read. On all of them, Python would not run again until the ring was full."""


@dataclass
class _StagingBuffer:
    """Pinned memory that is free once its last copy has fired ``copied``."""

    address: int
    copied: Event | None = None


@dataclass(frozen=True)
class _Filling:
    """A buffer whose reads have started, and where on the device its bytes belong."""

    buffer: _StagingBuffer
    wait: Callable[[], None]
    target: int
    nbytes: int


class RangeLoader:
    """Loads the ranges of one read, for any number of threads. Close it afterwards.

    On a GPU it holds about ``max_host_bytes`` of pinned memory at most.
    """

    def __init__(self, runtime: Runtime, max_host_bytes: int) -> None:
        self.lanes = min(runtime.cores.count, _MAX_LANES)
        """How many reads of a file should run at once."""
        self.turn = threads.Turn()
        """What the threads that feed a GPU hold while they run Python."""
        self._runtime = runtime
        self._per_thread = threading.local()
        if not runtime.gpu:
            return
        disk_reads.limit_threads(max(min(int(_CORE_SHARE * runtime.cores.count), _MAX_LANES), 1))
        buffer_bytes = min(max_host_bytes // _BUFFERS, _MAX_BUFFER_BYTES)
        self._buffer_bytes = max(buffer_bytes, _MIN_READ_BYTES)
        self._staging = runtime.memory.allocate(Tier.HOST, _BUFFERS * self._buffer_bytes)
        first = self._staging.address
        self._buffers = [_StagingBuffer(first + i * self._buffer_bytes) for i in range(_BUFFERS)]
        self._free_buffers: SimpleQueue[_StagingBuffer] = SimpleQueue()
        for buffer in self._buffers:
            self._free_buffers.put(buffer)
        self._starting = threading.Lock()
        """Held until a load has started all its reads, so that loads end one after another."""

    def stream(self) -> Stream | None:
        """Return the calling thread's own stream, so that its batch overlaps the others'."""
        gpu = self._runtime.gpu
        if gpu and not hasattr(self._per_thread, "stream"):
            gpu.activate()
            self._per_thread.stream = gpu.cupy.cuda.Stream(non_blocking=True)
        return self._per_thread.stream if gpu else None

    def load(self, work: Work, reader: RangeReader, starts: Ints, ends: Ints) -> Ints:
        """Read some ranges into scratch space, and return the address of each.

        On a GPU, the copies have been queued on the work's stream when this returns.
        """
        run_starts, run_ends = merge_ranges(starts, ends, _MAX_GAP_BYTES)
        offsets = np.append(0, (run_ends - run_starts).cumsum())
        base = work.allocate(int(offsets[-1]) + SLACK_BYTES).address
        if work.gpu:
            with threads.giving_way():  # It runs little Python, and must never wait for a turn.
                self._load_through_buffers(work, reader, run_starts, offsets, base)
        else:
            reader.read_ranges(run_starts, base + offsets[:-1], run_ends - run_starts)
        runs = run_starts.searchsorted(starts, "right") - 1
        addresses: Ints = base + offsets[runs] + starts - run_starts[runs]
        return addresses

    def close(self) -> None:
        if self._runtime.gpu:
            for buffer in self._buffers:
                if buffer.copied:
                    buffer.copied.synchronize()
            del self._staging

    def _load_through_buffers(
        self, work: Work, reader: RangeReader, run_starts: Ints, offsets: Ints, base: int
    ) -> None:
        """Load runs of the file end to end. Run i goes to ``offsets[i]`` from ``base``."""
        total_bytes, buffer_bytes = int(offsets[-1]), self._buffer_bytes
        buffer_offsets = np.arange(0, total_bytes, buffer_bytes)

        # A read lies within one run and one buffer, and is short enough to give each lane some.
        read_bytes = max(-(-min(buffer_bytes, total_bytes) // self.lanes), _MIN_READ_BYTES)
        within_runs = np.arange(0, total_bytes, read_bytes)
        is_long = np.diff(offsets) > read_bytes
        within_runs = within_runs[is_long[offsets.searchsorted(within_runs, "right") - 1]]
        cuts = np.unique(np.concatenate([offsets, buffer_offsets, within_runs]))
        sizes, cuts = np.diff(cuts), cuts[:-1]
        runs = offsets.searchsorted(cuts, "right") - 1
        positions = run_starts[runs] + cuts - offsets[runs]
        first_reads = [*cuts.searchsorted(buffer_offsets).tolist(), len(cuts)]

        fillings: deque[_Filling] = deque()
        try:
            with self._starting:
                parts = zip(buffer_offsets.tolist(), pairwise(first_reads), strict=True)
                for offset, (first, end) in parts:
                    buffer = self._take_buffer(work, fillings)
                    targets = buffer.address + cuts[first:end] - offset
                    try:
                        wait = reader.start_reading(positions[first:end], targets, sizes[first:end])
                    except BaseException:
                        self._free_buffers.put(buffer)
                        raise
                    nbytes = min(buffer_bytes, total_bytes - offset)
                    fillings.append(_Filling(buffer, wait, base + offset, nbytes))
            while fillings:
                self._copy_when_full(work, fillings.popleft())
        finally:
            for filling in fillings:  # After an error, their reads must still end.
                with suppress(Exception):
                    filling.wait()
                self._free_buffers.put(filling.buffer)

    def _take_buffer(self, work: Work, fillings: deque[_Filling]) -> _StagingBuffer:
        """Wait for a free buffer. If this load fills its share, finish its oldest first."""
        if len(fillings) == _BUFFERS - _BUFFERS_IN_COPY:
            self._copy_when_full(work, fillings.popleft())
        buffer = self._free_buffers.get()
        if buffer.copied and not buffer.copied.done:
            buffer.copied.synchronize()
        return buffer

    def _copy_when_full(self, work: Work, filling: _Filling) -> None:
        gpu, host, buffer = work.gpu, self._runtime.memory.pools[Tier.HOST], filling.buffer
        assert gpu is not None and isinstance(host, SlabPool)
        try:
            filling.wait()
            for offset, nbytes in host.spans(buffer.address, filling.nbytes):
                gpu.copy(filling.target + offset, buffer.address + offset, nbytes, work.stream)
            buffer.copied = gpu.record(work.stream, sleeps=True)
        finally:
            self._free_buffers.put(buffer)
