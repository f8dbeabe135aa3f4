"""The scratch memory of one stretch of a store's call."""

import contextlib
from collections.abc import Iterator

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Stream
from spanmem.memory.block import ALIGNMENT
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.work import Work


class ScratchSpace(Work):
    """A `Work` that may wait for other ranks, so no thread waits for it to free memory."""

    _free = _end = 0

    def __enter__(self) -> "ScratchSpace":
        return self

    def __exit__(self, *error: object) -> None:
        if self.gpu and self._blocks:
            self._fence(self.gpu)
        self._blocks.clear()
        self._kept.clear()
        self._end = 0

    def inner(self) -> "ScratchSpace":
        return type(self)(self.runtime, self.stream)

    def on_host(self) -> "ScratchSpace":
        """An inner step whose kernels are the CPU's."""
        step = self.inner()
        step.gpu = None
        return step

    @contextlib.contextmanager
    def aside(self, stream: Stream, nbytes: int) -> Iterator["ScratchSpace"]:
        """A step that runs beside this one on another stream, with ``nbytes`` to take."""
        other = self.keep(ScratchSpace(self.runtime, stream))
        other._free = self.take(nbytes)
        other._end = other._free + nbytes
        if self.gpu:
            stream.wait_event(self.gpu.record(self.stream))
        try:
            yield other
        finally:
            if self.gpu:
                self.stream.wait_event(self.gpu.record(stream))

    def take(self, nbytes: int) -> int:
        """The address of scratch space where this step's kernels run."""
        if self._end and nbytes <= self._end - self._free:
            address, self._free = self._free, self._free + round_up(nbytes, ALIGNMENT)
            return address
        return self.allocate(nbytes, Tier.DEVICE if self.gpu else Tier.HOST).address

    def expect(self, nbytes: int) -> None:
        """Allocate once for the next calls of `take`, since each time costs as much as a launch."""
        self._free = self.take(nbytes)
        self._end = self._free + nbytes

    def take_zeros(self, nbytes: int, more: int = 0) -> int:
        """With ``more`` bytes after them that are not cleared."""
        address = self.take(nbytes + more)
        self.fill(address, nbytes, 0)
        return address

    def take_pinned(self, nbytes: int) -> int:
        """Host memory that the GPU can reach."""
        return self.allocate(nbytes, Tier.HOST).address

    def fill(self, address: int, nbytes: int, byte: int) -> None:
        if self.gpu is None:
            arrays.view(address, nbytes).fill(byte)
        elif nbytes:
            self.gpu.cupy.cuda.runtime.memsetAsync(address, byte, nbytes, self.stream.ptr)

    def view(self, address: int, count: int, dtype: type = np.uint8) -> Array:
        """Valid during this step."""
        return arrays.view(address, count * np.dtype(dtype).itemsize, None, self.gpu).view(dtype)

    def adopt(self, array: Array) -> int:
        """The address of an array, which is kept during this step."""
        return arrays.address_of(self.keep(array))

    def wait(self) -> None:
        if self.gpu:
            self.stream.synchronize()


class ForkedScratchSpace(ScratchSpace):
    """Keeps away from the manager, which a thread of the parent may have left locked."""

    def take(self, nbytes: int) -> int:
        return round_up(self.adopt(np.empty(nbytes + ALIGNMENT, np.uint8)), ALIGNMENT)

    def expect(self, nbytes: int) -> None:
        """NumPy's allocations cost too little to pool."""
