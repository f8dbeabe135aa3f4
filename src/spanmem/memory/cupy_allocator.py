"""Allocates CuPy's arrays from the device pool, so that they count and cause spills."""

from collections.abc import Callable
from typing import Any

from spanmem.memory import reservation
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import MemoryManager


def allocator(memory: MemoryManager) -> Callable[[int], Any]:
    """Return an allocator for ``cupy.cuda.set_allocator``.

    As in CuPy's own pool, memory belongs to the stream that was current when it was allocated.
    """
    gpu = memory.gpu
    assert gpu is not None
    cuda = gpu.cupy.cuda

    def allocate(nbytes: int) -> Any:
        if not nbytes or cuda.runtime.getDevice() != gpu.ordinal:
            return gpu.cupy.get_default_memory_pool().malloc(nbytes)
        reservation.draw_on_reservations(memory.pools[Tier.DEVICE], nbytes)
        block = memory.allocate(Tier.DEVICE, nbytes)
        stream = gpu.current_stream()
        if stream.ptr != gpu.default_stream.ptr:
            stream.wait_event(gpu.record(gpu.default_stream))
            block.record.stream = gpu.shared_handle(stream)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, nbytes, block, gpu.ordinal), 0)

    return allocate


def caching_allocator(memory: MemoryManager) -> Callable[[int], Any]:
    """Return `allocator` with a pool of CuPy's own in front of it, for small arrays.

    Our pool would take longer to allocate those than a kernel takes to fill them. CuPy's is emptied
    before anything spills.
    """
    assert memory.gpu is not None
    large = allocator(memory)
    cache = memory.gpu.cupy.cuda.MemoryPool(large)
    memory.caches.append(cache.free_all_blocks)
    small = cache.malloc
    max_small_bytes = min(memory.pools[Tier.DEVICE].budget // 256, 16 << 20)
    return lambda nbytes: small(nbytes) if nbytes <= max_small_bytes else large(nbytes)
