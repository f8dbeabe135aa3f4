"""Copies a buffer's bytes from one tier to another, and counts what that takes."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from spanmem.device import arrays, forks
from spanmem.device.gpu import Event, Gpu, Stream
from spanmem.memory.block import MemoryBlock, fence
from spanmem.memory.pools.disk import DiskPool, Extent
from spanmem.memory.pools.slab_pool import SlabPool

_BOUNCE_BYTES = 8 << 20


class TierCopier:
    """Copies blocks. Copies across the bus are only queued, and set the target's ``ready``.

    Copies to and from the disk block until they are done.
    """

    def __init__(self, gpu: Gpu | None, host: SlabPool, disk: DiskPool) -> None:
        self._gpu, self._host, self._disk = gpu, host, disk
        self.time_bus_copies = False
        """Timing a queued copy costs two events, so it is done only where it is shown."""
        self._lock = threading.Lock()
        self._totals: defaultdict[tuple[str, str], float] = defaultdict(int)
        self._timed: deque[tuple[str, Event, Event]] = deque()
        forks.renew(self)

    def to_host(self, target: MemoryBlock, source: MemoryBlock) -> None:
        assert self._gpu is not None
        self._cross_bus(self._gpu, self._gpu.d2h_stream, "device-to-host", target, source, target)

    def to_device(self, target: MemoryBlock, source: MemoryBlock) -> None:
        assert self._gpu is not None
        self._gpu.h2d_stream.wait_event(self._gpu.record(self._gpu.default_stream))
        self._cross_bus(self._gpu, self._gpu.h2d_stream, "host-to-device", target, source, source)

    def write(self, source: MemoryBlock, on_device: bool) -> Extent:
        """Write a block to a new extent of the spill file, or raise `DiskFull`."""
        if source.ready:
            source.ready.synchronize()
        with self._counting("disk-write", source.nbytes):
            extent = self._disk.allocate(source.nbytes)
            if self._gpu and on_device:
                for offset, bounce in _bounce_buffers(source.nbytes):
                    _copy_now(self._gpu, bounce.ctypes.data, source.address + offset, len(bounce))
                    extent.append(bounce.data)
            else:
                extent.append(arrays.view(source.address, source.nbytes).data)
        return extent

    def read(self, target: MemoryBlock, source: Extent, on_device: bool) -> None:
        """Fill a block from an extent of the spill file, or raise `DamagedData`."""
        with self._counting("disk-read", source.nbytes):
            if self._gpu and on_device:
                self._gpu.default_stream.synchronize()
                for offset, bounce in _bounce_buffers(source.nbytes):
                    source.read(offset, bounce.data)
                    _copy_now(self._gpu, target.address + offset, bounce.ctypes.data, len(bounce))
            else:
                source.read(0, arrays.view(target.address, target.nbytes).data)

    def totals(self) -> dict[tuple[str, str], float]:
        """Return the "count", "bytes" and "seconds" of the copies so far, by activity and unit."""
        with self._lock:
            self._add_times()
            return dict(self._totals)

    def _cross_bus(
        self,
        gpu: Gpu,
        stream: Stream,
        label: str,
        target: MemoryBlock,
        source: MemoryBlock,
        pinned: MemoryBlock,
    ) -> None:
        if source.ready:
            stream.wait_event(source.ready)
        start = stream.record() if self.time_bus_copies else None
        try:
            for offset, length in self._host.spans(pinned.address, source.nbytes):
                gpu.copy(target.address + offset, source.address + offset, length, stream)
            if start:
                self._timed.append((label, start, stream.record()))
            target.ready = fence(gpu, stream, (source, target))
        except BaseException:
            stream.synchronize()  # with no fence, the target could be reused under the copy
            raise
        self._add(label, count=1, bytes=source.nbytes)

    @contextmanager
    def _counting(self, label: str, nbytes: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._add(label, count=1, bytes=nbytes, seconds=time.perf_counter() - start)

    def _add(self, label: str, **amounts: float) -> None:
        with self._lock:
            for unit, amount in amounts.items():
                self._totals[label, unit] += amount

    def _add_times(self) -> None:
        while self._gpu and self._timed and self._timed[0][2].done:
            label, start, end = self._timed.popleft()
            self._totals[label, "seconds"] += self._gpu.cupy.cuda.get_elapsed_time(start, end) / 1e3


def _bounce_buffers(nbytes: int) -> Iterator[tuple[int, arrays.Array]]:
    """Yield the offset of each piece, and a bounce buffer for it between device and disk."""
    bounce = np.empty(min(nbytes, _BOUNCE_BYTES), np.uint8)
    for offset in range(0, nbytes, _BOUNCE_BYTES):
        yield offset, bounce[: nbytes - offset]


def _copy_now(gpu: Gpu, target: int, source: int, nbytes: int) -> None:
    try:
        gpu.copy(target, source, nbytes, gpu.peer_stream)
    finally:
        gpu.peer_stream.synchronize()
