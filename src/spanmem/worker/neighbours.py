"""Shares the card with allocators that spanmem does not control, above all torch's.

Each keeps what it has freed, and neither can take from the other.
"""

import contextlib
import sys

from spanmem.memory.buffer import Tier
from spanmem.memory.manager import Manager

_IDLE_SHARE = 0.1  # of the budget; giving back less would cost more than it helps


def empty_torch_cache(memory: Manager, coming: int = 0) -> None:
    """If it stands between the budget and ``coming`` more bytes. Evicted tensors go there."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if memory.gpu and cuda and cuda.is_initialized():
        pool = memory.pools[Tier.DEVICE]
        with contextlib.suppress(RuntimeError):  # RMM's allocator has no cache to ask about
            idle = cuda.memory_reserved() - cuda.memory_allocated()
            if idle and pool.taken + idle + coming > pool.budget:
                cuda.empty_cache()


def crowds_torch(memory: Manager) -> bool:
    """Whether a task might need memory that lies idle in the pool."""
    if not memory.gpu or "torch" not in sys.modules:
        return False
    pool = memory.pools[Tier.DEVICE]
    return pool.taken - pool.charged - pool.busy_bytes() > _IDLE_SHARE * pool.budget


def give_back(memory: Manager) -> None:
    """Return the idle device memory to the driver."""
    if memory.gpu:
        memory.activate()
        for empty in memory.caches:
            empty()
        memory.pools[Tier.DEVICE].trim()
