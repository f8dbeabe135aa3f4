"""Shares the card with allocators that spanmem does not control, above all torch's.

Each keeps what it has freed, and neither can take from the other.
"""

import contextlib
import sys

from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime

_IDLE_SHARE = 0.1  # of the budget; giving back less would cost more than it helps


def empty_torch_cache(runtime: Runtime, coming: int = 0) -> None:
    """If it stands between the budget and ``coming`` more bytes. Evicted tensors go there."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if runtime.gpu and cuda and cuda.is_initialized():
        pool = runtime.memory.pools[Tier.DEVICE]
        with contextlib.suppress(RuntimeError):  # RMM's allocator has no cache to ask about
            idle = cuda.memory_reserved() - cuda.memory_allocated()
            if idle and pool.used_bytes + idle + coming > pool.budget:
                cuda.empty_cache()


def crowds_torch(runtime: Runtime) -> bool:
    """Whether a task might need memory that lies idle in the pool."""
    if not runtime.gpu or "torch" not in sys.modules:
        return False
    pool = runtime.memory.pools[Tier.DEVICE]
    return pool.used_bytes - pool.charged_bytes - pool.busy_bytes() > _IDLE_SHARE * pool.budget


def give_back(runtime: Runtime) -> None:
    """Return the idle device memory to the driver."""
    if runtime.gpu:
        runtime.activate()
        for empty in runtime.memory.caches:
            empty()
        runtime.memory.pools[Tier.DEVICE].trim()
