"""The temporary memory and the stream of a store's call, or of one round of it."""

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
    """A ScratchSpace hands out addresses that stay valid until its ``with`` block ends.

    It is a `Work` that does not count as a running operation. A store's call may wait for other
    ranks, so a thread that is short of memory must not wait for it to end.
    """

    # The unused part of the block that `preallocate` allocated. There is none while the end is 0.
    _arena_next = 0
    _arena_end = 0

    def __enter__(self) -> "ScratchSpace":
        return self

    def __exit__(self, *error: object) -> None:
        if self.gpu and self._blocks:
            self._fence(self.gpu)
        self._blocks.clear()
        self._kept.clear()
        self._arena_end = 0

    def inner(self) -> "ScratchSpace":
        """Return a scratch space on the same stream, whose memory can be freed sooner."""
        return type(self)(self.runtime, self.stream)

    def on_host(self) -> "ScratchSpace":
        """Return an `inner` scratch space whose memory and kernels are the CPU's."""
        host = self.inner()
        host.gpu = None
        return host

    @contextlib.contextmanager
    def concurrent(self, stream: Stream, nbytes: int) -> Iterator["ScratchSpace"]:
        """Yield a scratch space on another stream, with ``nbytes`` of this one's memory to take.

        Its kernels start after those queued so far, and end before those queued after the block.
        """
        other = self.keep(ScratchSpace(self.runtime, stream))
        other.use_arena(self.take(nbytes), nbytes)
        if self.gpu:
            stream.wait_event(self.gpu.record(self.stream))
        try:
            yield other
        finally:
            if self.gpu:
                self.stream.wait_event(self.gpu.record(stream))

    def take(self, nbytes: int) -> int:
        """Return the address of uninitialised memory where the kernels run."""
        if self._arena_end and nbytes <= self._arena_end - self._arena_next:
            address = self._arena_next
            self._arena_next += round_up(nbytes, ALIGNMENT)
            return address
        return self.allocate(nbytes, Tier.DEVICE if self.gpu else Tier.HOST).address

    def preallocate(self, nbytes: int) -> None:
        """Allocate once for the next calls of `take`, since each time costs as much as a launch."""
        self.use_arena(self.take(nbytes), nbytes)

    def use_arena(self, address: int, nbytes: int) -> None:
        """Serve `take` from this memory while it lasts."""
        self._arena_next = address
        self._arena_end = address + nbytes

    def take_zeros(self, nbytes: int, uncleared: int = 0) -> int:
        """Return the address of zeros, which ``uncleared`` more bytes follow."""
        address = self.take(nbytes + uncleared)
        self.fill(address, nbytes, 0)
        return address

    def take_pinned(self, nbytes: int) -> int:
        """Return the address of host memory that the GPU can reach."""
        return self.allocate(nbytes, Tier.HOST).address

    def fill(self, address: int, nbytes: int, byte: int) -> None:
        if self.gpu is None:
            arrays.view(address, nbytes).fill(byte)
        elif nbytes:
            self.gpu.cupy.cuda.runtime.memsetAsync(address, byte, nbytes, self.stream.ptr)

    def view(self, address: int, count: int, dtype: type = np.uint8) -> Array:
        """Return a NumPy or CuPy array over some memory, which it does not keep alive."""
        return arrays.view(address, count * np.dtype(dtype).itemsize, None, self.gpu).view(dtype)

    def adopt(self, array: Array) -> int:
        """Keep an array alive as long as this scratch space, and return its address."""
        return arrays.address_of(self.keep(array))

    def wait(self) -> None:
        """Block until the kernels queued so far have run."""
        if self.gpu:
            self.stream.synchronize()


class ForkedScratchSpace(ScratchSpace):
    """The scratch space of a forked process, which takes its memory from NumPy.

    A thread of the parent may have left the memory manager locked.
    """

    def take(self, nbytes: int) -> int:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        return round_up(self.adopt(padded), ALIGNMENT)

    def preallocate(self, nbytes: int) -> None:
        """Do nothing, since NumPy's allocations cost too little to pool."""
