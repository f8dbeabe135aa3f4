"""Shares the GPU with allocators that spanmem does not control, above all torch's.

Each keeps what it has freed, and neither can take from the other.
"""

import contextlib
import sys

from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime

_IDLE_SHARE = 0.1  # of the budget; giving back less would cost more than it helps


def empty_torch_cache(runtime: Runtime, incoming_bytes: int = 0) -> None:
    """Empty torch's cache, if it keeps ``incoming_bytes`` from fitting in the budget.

    The memory of an evicted tensor goes to that cache, and not back to the driver.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if runtime.gpu and cuda and cuda.is_initialized():
        pool = runtime.memory.pools[Tier.DEVICE]
        with contextlib.suppress(RuntimeError):  # RMM's allocator has no cache to ask about
            idle = cuda.memory_reserved() - cuda.memory_allocated()
            if idle and pool.used_bytes + idle + incoming_bytes > pool.budget:
                cuda.empty_cache()


def pool_crowds_out_torch(runtime: Runtime) -> bool:
    """Return whether so much lies idle in spanmem's pool that torch might need it for a task."""
    if not runtime.gpu or "torch" not in sys.modules:
        return False
    pool = runtime.memory.pools[Tier.DEVICE]
    idle = pool.used_bytes - pool.charged_bytes - pool.busy_bytes()
    return idle > _IDLE_SHARE * pool.budget


def release_to_driver(runtime: Runtime) -> None:
    """Return the idle device memory to the driver."""
    if runtime.gpu:
        runtime.activate()
        for empty_cache in runtime.memory.caches:
            empty_cache()
        runtime.memory.pools[Tier.DEVICE].trim()
