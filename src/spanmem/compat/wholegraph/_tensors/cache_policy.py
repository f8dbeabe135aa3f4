"""WholeGraph's cache policies, and the `Cache` that each stands for."""

import numbers
import warnings

from spanmem.compat.wholegraph._runtime import groups
from spanmem.compat.wholegraph._runtime.choices import check_memory, one_of
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator, context_of
from spanmem.context import Context
from spanmem.store.cache.policy import Cache
from spanmem.store.placement.sharded import MAPPED_LAYOUTS

_IS_WRITABLE = {"readonly": False, "ro": False, "readwrite": True, "rw": True}
_BUILTIN_COMMUNICATORS = {
    "local_device": groups.get_local_device_communicator,
    "local_node": groups.get_local_node_communicator,
    "all_devices": groups.get_global_communicator,
}


class WholeMemoryCachePolicy:
    """Says what cache an embedding gets. `create_wholememory_cache_policy` makes one."""

    def __init__(self, _ranks: int, _ratio: float, _location: str, _is_writable: bool) -> None:
        self._ranks = _ranks
        self._ratio = _ratio
        self._location = _location
        self._is_writable = _is_writable
        self.is_destroyed = False
        """Internal: whether `destroy_wholememory_cache_policy` has been called."""

    def to_cache(self, ctx: Context, memory_type: str) -> Cache | None:
        """Internal: return the nearest `Cache`, for an embedding on the ranks of ``ctx``."""
        if self.is_destroyed:
            raise ValueError("this cache policy is destroyed")
        if self._location == "cpu" and ctx.device == "cuda":
            warnings.warn(
                "spanmem caches only on the GPU, so a cache at 'cpu' is left out", stacklevel=3
            )
            return None
        if ctx.size > 1 and (memory_type in MAPPED_LAYOUTS or self._ranks == 1):
            # A cache that ranks share would make every gather and scatter collective.
            return Cache(self._ratio / self._ranks)
        if self._ranks < ctx.size:
            return Cache(self._ratio, scope="host")
        return Cache(self._ratio, scope="all", write_back=self._is_writable)


def cache_for(policy: object, ctx: Context, memory_type: str) -> Cache | None:
    """Return the `Cache` for a ``cache_policy`` argument, which may be None."""
    if policy is None:
        return None
    if not isinstance(policy, WholeMemoryCachePolicy):
        raise TypeError(f"cache_policy must be a WholeMemoryCachePolicy or None, not {policy!r}")
    return policy.to_cache(ctx, memory_type)


def create_wholememory_cache_policy(
    cache_comm: WholeMemoryCommunicator,
    *,
    memory_type: str = "chunked",
    memory_location: str = "cuda",
    access_type: str = "readonly",
    ratio: float = 0.5,
) -> WholeMemoryCachePolicy:
    """Return a policy by which the ranks of ``cache_comm`` together cache ``ratio`` of the rows."""
    check_memory(memory_type, memory_location)
    is_writable = _IS_WRITABLE[one_of("access_type", access_type, _IS_WRITABLE)]
    if not (isinstance(ratio, numbers.Real) and 1 / 512 <= float(ratio) <= 1):
        raise ValueError(f"a cache's ratio must be from 1/512 to 1, not {ratio!r}")
    return WholeMemoryCachePolicy(
        context_of(cache_comm).size, float(ratio), memory_location, is_writable
    )


def create_builtin_cache_policy(
    builtin_cache_type: str,
    embedding_memory_type: str,
    embedding_memory_location: str,
    access_type: str,
    cache_ratio: float,
    *,
    cache_memory_type: str = "",
    cache_memory_location: str = "",
) -> WholeMemoryCachePolicy | None:
    """Return the policy for "local_device", "local_node" or "all_devices", or None for "none"."""
    check_memory(embedding_memory_type, embedding_memory_location)
    if (
        one_of("builtin_cache_type", builtin_cache_type, ("none", *_BUILTIN_COMMUNICATORS))
        == "none"
    ):
        return None
    return create_wholememory_cache_policy(
        _BUILTIN_COMMUNICATORS[builtin_cache_type](),
        memory_type=cache_memory_type or "chunked",
        memory_location=cache_memory_location or "cuda",
        access_type=access_type,
        ratio=cache_ratio,
    )


def destroy_wholememory_cache_policy(cache_policy: WholeMemoryCachePolicy) -> None:
    """End a policy. Embeddings that were made with it keep their caches."""
    cache_policy.is_destroyed = True
