"""Cache policies, and the `Cache` that each stands for."""

import numbers
import warnings
from dataclasses import dataclass

from spanmem.compat.wholegraph._runtime import communicator
from spanmem.compat.wholegraph._runtime.choices import check_place, one_of
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator, context_of
from spanmem.context import Context
from spanmem.store.cache.policy import Cache
from spanmem.store.placement.sharded import MAPPED_LAYOUTS

_WRITES = {"readonly": False, "ro": False, "readwrite": True, "rw": True}
_USUAL = {
    "local_device": communicator.get_local_device_communicator,
    "local_node": communicator.get_local_node_communicator,
    "all_devices": communicator.get_global_communicator,
}


@dataclass(eq=False)
class WholeMemoryCachePolicy:
    """Says what cache an embedding gets. `create_wholememory_cache_policy` makes one."""

    _ranks: int
    _ratio: float
    _location: str
    _writes: bool
    _destroyed: bool = False


def cache_for(policy: object, ctx: Context, memory_type: str) -> Cache | None:
    if policy is None:
        return None
    if not isinstance(policy, WholeMemoryCachePolicy):
        raise TypeError(f"cache_policy must be a WholeMemoryCachePolicy or None, not {policy!r}")
    if policy._destroyed:
        raise ValueError("this cache policy is destroyed")
    if policy._location == "cpu" and ctx.device == "cuda":
        warnings.warn(
            "spanmem caches only on the GPU, so a cache at 'cpu' is left out", stacklevel=2
        )
        return None
    if ctx.size > 1 and (memory_type in MAPPED_LAYOUTS or policy._ranks == 1):
        # A cache that ranks share would make every gather and scatter collective.
        return Cache(policy._ratio / policy._ranks)
    if policy._ranks < ctx.size:
        return Cache(policy._ratio, scope="host")
    return Cache(policy._ratio, scope="all", write_back=policy._writes)


def create_wholememory_cache_policy(
    cache_comm: WholeMemoryCommunicator,
    *,
    memory_type: str = "chunked",
    memory_location: str = "cuda",
    access_type: str = "readonly",
    ratio: float = 0.5,
) -> WholeMemoryCachePolicy:
    """The ranks of ``cache_comm`` have room between them for ``ratio`` of the rows."""
    check_place(memory_type, memory_location)
    writes = _WRITES[one_of("access_type", access_type, _WRITES)]
    if not (isinstance(ratio, numbers.Real) and 1 / 512 <= float(ratio) <= 1):
        raise ValueError(f"a cache's ratio must be from 1/512 to 1, not {ratio!r}")
    return WholeMemoryCachePolicy(
        context_of(cache_comm).size, float(ratio), memory_location, writes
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
    """For "local_device", "local_node" or "all_devices"; and None for "none"."""
    check_place(embedding_memory_type, embedding_memory_location)
    if one_of("builtin_cache_type", builtin_cache_type, ("none", *_USUAL)) == "none":
        return None
    return create_wholememory_cache_policy(
        _USUAL[builtin_cache_type](),
        memory_type=cache_memory_type or "chunked",
        memory_location=cache_memory_location or "cuda",
        access_type=access_type,
        ratio=cache_ratio,
    )


def destroy_wholememory_cache_policy(cache_policy: WholeMemoryCachePolicy) -> None:
    """Embeddings that were made with it keep their caches."""
    cache_policy._destroyed = True
