"""The memory of one operation: its inputs held, its scratch space, its outputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np

from spanmem.device import arrays
from spanmem.device.gpu import Event, Gpu, Stream
from spanmem.memory.block import Block, fence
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
    """Run an operator in a `Work`; again, alone, if other threads left it too little memory."""

    def attempt() -> _Result:
        with Work(runtime, stream) as work:
            return operation(work)

    return runtime.memory.retry_on_oom(lambda: runtime.memory.operations.retrying(attempt))


class Work:
    """Inside ``with Work(memory) as work``, the addresses that it gives out stay valid.

    On a GPU they are valid for whatever is queued on ``work.stream`` (by default the caller's
    current stream) inside the block, which does not wait for that to run.
    """

    def __init__(self, runtime: Runtime, stream: Stream | None = None) -> None:
        self.runtime = runtime
        self.memory = runtime.memory
        self.gpu = runtime.gpu
        self.stream: Stream = stream or (self.gpu and self.gpu.current_stream())
        self._holds: list[Pin[Any]] = []
        self._blocks: list[tuple[Tier, Block]] = []
        self._held: dict[Buffer, int] = {}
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
            self._held.clear()
            for hold in self._holds:
                hold.release()
            self.memory.operations.__exit__()

    def _fence(self, gpu: Gpu) -> Event:
        """The pool's device memory needs no fence on the home stream, which orders its reuse."""
        away = self.stream.ptr != gpu.default_stream.ptr
        blocks = (
            b for t, b in self._blocks if away or t is Tier.HOST or b.record.owner is not None
        )
        return fence(gpu, self.stream, blocks)

    def _use(self, tier: Tier, block: Block) -> None:
        self._blocks.append((tier, block))
        if block.ready:
            self.stream.wait_event(block.ready)

    def read(self, buffer: Buffer) -> int:
        """Bring a buffer to the compute tier, and give its address."""
        if buffer not in self._held:
            hold = self.memory.pin(buffer, self.memory.compute_tier)
            self._holds.append(hold)
            self._use(self.memory.compute_tier, hold.copy)
            self._held[buffer] = hold.copy.address
        return self._held[buffer]

    def read_in_place(self, ranges: Sequence[tuple[Buffer, int, int]]) -> tuple[list[int], bool]:
        """Addresses at which a kernel can read each (buffer, offset, length), and whether any is
        across the bus.

        Buffers stay where they are: kernels read pinned memory directly, and only the ranges are
        fetched from the disk. Call this after allocating, because it may hold a whole tier.
        """
        holds = [self.memory.pin_in_place(buffer) for buffer, _, _ in ranges]
        free = 0
        if any(hold.tier is None for hold in holds):
            for hold in holds:
                hold.release()
            # Room for all of them, since making it can push more of them to the disk.
            size = sum(round_up(length, 16) for _, _, length in ranges)
            free = self.allocate(size, Tier.HOST).address
            holds = [self.memory.pin_in_place(buffer) for buffer, _, _ in ranges]
        self._holds += holds
        addresses = []
        for hold, (_, offset, length) in zip(holds, ranges, strict=True):
            if isinstance(hold.copy, Extent):
                hold.copy.read(offset, arrays.view(free, length).data)
                addresses.append(free)
                free += round_up(length, 16)
            else:
                assert hold.tier is not None
                self._use(hold.tier, hold.copy)
                addresses.append(hold.copy.address + offset)
        return addresses, any(hold.tier is not self.memory.compute_tier for hold in holds)

    def allocate(self, nbytes: int, tier: Tier | None = None) -> Block:
        """Scratch space in the compute tier, or an output if it is then published."""
        tier = tier or self.memory.compute_tier
        draw_on_reservations(self.memory.pools[tier], nbytes, for_a_table=True)
        block = self.memory.allocate(tier, nbytes)
        if self.gpu and tier is Tier.DEVICE and self.stream.ptr != self.gpu.default_stream.ptr:
            self.stream.wait_event(self.gpu.record(self.gpu.default_stream))
        self._blocks.append((tier, block))
        return block

    def keep(self, value: _Result) -> _Result:
        """Keep something alive until the work ends."""
        self._kept.append(value)
        return value

    def host_array(self, count: int, dtype: Any) -> arrays.Array:
        """A scratch NumPy array. Kernels on a GPU can read and write it too, over the bus."""
        block = self.allocate(count * np.dtype(dtype).itemsize, Tier.HOST)
        return arrays.view(block.address, block.nbytes).view(dtype)

    def make_spillable(self, block: Block, tier: Tier | None = None) -> Buffer:
        """Make an output spillable. What fills it must be queued already."""
        tier = tier or self.memory.compute_tier
        self._seal(tier, block)
        return self.memory.make_spillable(tier, block)

    def make_parts_spillable(self, block: Block, cuts: list[int]) -> list[Buffer | None]:
        """Publish the ranges between ``cuts`` as buffers of their own; None for an empty one."""
        tier = self.memory.compute_tier
        self._seal(tier, block)
        parts = self.memory.pools[tier].split(block, cuts)
        return [self.memory.make_spillable(tier, part) if part else None for part in parts]

    def _seal(self, tier: Tier, block: Block) -> None:
        if self.gpu:
            block.ready = self._fence(self.gpu)
        self._blocks.remove((tier, block))

    def arrays_in_budget(self) -> ExitStack:
        """Inside this context, CuPy's temporaries come from the budget, on any rank."""
        stack = ExitStack()
        if self.gpu:
            stack.enter_context(self.gpu.cupy.cuda.using_allocator(allocator(self.runtime.memory)))
        return stack
