"""CuPy's arrays from the device pool, so that they count against the budget and cause spills."""

from collections.abc import Callable
from typing import Any

from spanmem.memory import reservation
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import Manager


def allocator(memory: Manager) -> Callable[[int], Any]:
    """For ``cupy.cuda.set_allocator``. As in CuPy's own pool, memory belongs to the stream that
    was current when it was allocated.
    """
    gpu = memory.gpu
    assert gpu is not None
    cuda = gpu.cupy.cuda

    def allocate(nbytes: int) -> Any:
        if not nbytes or cuda.runtime.getDevice() != gpu.ordinal:
            return gpu.cupy.get_default_memory_pool().malloc(nbytes)
        reservation.draw(memory.pools[Tier.DEVICE], nbytes)
        block = memory.allocate(Tier.DEVICE, nbytes)
        stream = gpu.current_stream()
        if stream.ptr != gpu.home.ptr:
            stream.wait_event(gpu.record(gpu.home))
            block.remains.stream = gpu.shared_handle(stream)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, nbytes, block, gpu.ordinal), 0)

    return allocate
