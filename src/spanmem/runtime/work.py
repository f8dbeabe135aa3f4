"""The memory of one operator's call: its pinned inputs, its scratch space and its outputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np

from spanmem import threads
from spanmem.device import arrays
from spanmem.device.gpu import Event, Gpu, Stream
from spanmem.memory.block import MemoryBlock, fence
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.memory.cupy_allocator import allocator
from spanmem.memory.pools.disk import Extent
from spanmem.memory.pools.ranges import round_up
from spanmem.memory.reservation import draw_on_reservations
from spanmem.runtime.runtime import Runtime

_Result = TypeVar("_Result")


def run_operator(
    runtime: Runtime, operation: Callable[["Work"], _Result], stream: Stream | None = None
) -> _Result:
    """Run an operator in a `Work`, and again alone if other threads left it too little memory."""

    def attempt() -> _Result:
        with Work(runtime, stream) as work:
            return operation(work)

    return runtime.memory.retry_on_oom(lambda: runtime.memory.operations.retrying(attempt))


class Work:
    """A scope in which an operator's buffers stay at the addresses that it gives out.

    On a GPU, the addresses are valid for whatever is queued on ``work.stream`` inside the ``with``
    block, which does not wait for that to run. By default that is the caller's current stream.
    """

    def __init__(self, runtime: Runtime, stream: Stream | None = None) -> None:
        self.runtime = runtime
        self.memory = runtime.memory
        self.gpu = runtime.gpu
        self.stream: Stream = stream or (self.gpu and self.gpu.current_stream())
        self._pins: list[Pin[Any]] = []
        self._blocks: list[tuple[Tier, MemoryBlock]] = []
        self._addresses: dict[Buffer, int] = {}
        self._kept: list[object] = []

    def __enter__(self) -> Self:
        self.runtime.activate()
        self.memory.operations.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self.gpu:
                done = self._fence(self.gpu)
                # torch may write to the inputs next.
                if self.stream is not self.gpu.h2d_stream and (theirs := self.gpu.torch_stream()):
                    theirs.wait_event(done)
        except BaseException:
            self.stream.synchronize()  # with no fence, the blocks could be reused under a kernel
            raise
        finally:
            self._blocks.clear()
            self._addresses.clear()
            for pin in self._pins:
                pin.release()
            self.memory.operations.__exit__()

    def _fence(self, gpu: Gpu) -> Event:
        """Keep the blocks from reuse until the kernels have run, and return that event.

        The pool's device memory needs no fence on the default stream, which orders its reuse.
        """
        on_side_stream = self.stream.ptr != gpu.default_stream.ptr
        blocks = [
            block
            for tier, block in self._blocks
            if on_side_stream or tier is Tier.HOST or block.record.owner is not None
        ]
        return fence(gpu, self.stream, blocks)

    def _use(self, tier: Tier, block: MemoryBlock) -> None:
        self._blocks.append((tier, block))
        if block.ready:
            self.stream.wait_event(block.ready)

    def read(self, buffer: Buffer) -> int:
        """Bring a buffer to the compute tier, and return its address."""
        if buffer not in self._addresses:
            pin = self.memory.pin(buffer, self.memory.compute_tier)
            self._pins.append(pin)
            self._use(self.memory.compute_tier, pin.copy)
            self._addresses[buffer] = pin.copy.address
        return self._addresses[buffer]

    def read_in_place(self, ranges: Sequence[tuple[Buffer, int, int]]) -> tuple[list[int], bool]:
        """Return an address for each (buffer, offset, length), and whether any is across the bus.

        Buffers stay where they are: kernels read page-locked host memory directly, and only the
        ranges are fetched from the disk. Call this after allocating, because it may pin a whole
        tier.
        """
        pins = [self.memory.pin_in_place(buffer) for buffer, _, _ in ranges]
        free = 0
        if any(pin.tier is None for pin in pins):
            for pin in pins:
                pin.release()
            # Room for all of them, since making it can push more of them to the disk.
            size = sum(round_up(length, 16) for _, _, length in ranges)
            free = self.allocate(size, Tier.HOST).address
            pins = [self.memory.pin_in_place(buffer) for buffer, _, _ in ranges]
        self._pins += pins
        addresses = []
        for pin, (_, offset, length) in zip(pins, ranges, strict=True):
            if isinstance(pin.copy, Extent):
                pin.copy.read(offset, arrays.view(free, length).data)
                addresses.append(free)
                free += round_up(length, 16)
            else:
                assert pin.tier is not None
                self._use(pin.tier, pin.copy)
                addresses.append(pin.copy.address + offset)
        return addresses, any(pin.tier is not self.memory.compute_tier for pin in pins)

    def allocate(self, nbytes: int, tier: Tier | None = None) -> MemoryBlock:
        """Return scratch space, by default in the compute tier. An output starts as this too."""
        tier = tier or self.memory.compute_tier
        draw_on_reservations(self.memory.pools[tier], nbytes, for_a_table=True)
        block = self.memory.allocate(tier, nbytes)
        if self.gpu and tier is Tier.DEVICE and self.stream.ptr != self.gpu.default_stream.ptr:
            self.stream.wait_event(self.gpu.record(self.gpu.default_stream))
        self._blocks.append((tier, block))
        return block

    def synchronize(self) -> None:
        """Wait until the kernels that have been queued have run, to read what they wrote."""
        if self.gpu and threads.has_turn():  # Other threads have work for the core.
            done = self.gpu.record(self.stream, sleeps=True)
            with threads.giving_way():
                done.synchronize()
        elif self.gpu:
            self.stream.synchronize()

    def keep(self, value: _Result) -> _Result:
        """Keep something alive until the work ends."""
        self._kept.append(value)
        return value

    def host_array(self, count: int, dtype: Any) -> arrays.Array:
        """Return a scratch NumPy array, which kernels on a GPU can reach too, over the bus."""
        block = self.allocate(count * np.dtype(dtype).itemsize, Tier.HOST)
        return arrays.view(block.address, block.nbytes).view(dtype)

    def make_spillable(self, block: MemoryBlock, tier: Tier | None = None) -> Buffer:
        """Return a buffer over an output. The kernels that fill it must be queued already."""
        tier = tier or self.memory.compute_tier
        self._seal(tier, block)
        return self.memory.make_spillable(tier, block)

    def make_parts_spillable(self, block: MemoryBlock, cuts: list[int]) -> list[Buffer | None]:
        """Return a buffer for each range between ``cuts``, or None for an empty one."""
        tier = self.memory.compute_tier
        self._seal(tier, block)
        parts = self.memory.pools[tier].split(block, cuts)
        return [self.memory.make_spillable(tier, part) if part else None for part in parts]

    def _seal(self, tier: Tier, block: MemoryBlock) -> None:
        """Hand a block over from the work, to be ready once the queued kernels have run."""
        if self.gpu:
            block.ready = self._fence(self.gpu)
        self._blocks.remove((tier, block))

    def arrays_in_budget(self) -> ExitStack:
        """Return a context in which CuPy's temporaries come from the budget."""
        stack = ExitStack()
        if self.gpu:
            stack.enter_context(self.gpu.cupy.cuda.using_allocator(allocator(self.runtime.memory)))
        return stack
