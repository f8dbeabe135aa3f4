from spanmem.compat.wholegraph.wholememory_ops import (
    wholememory_gather_forward_functor,
    wholememory_scatter_functor,
)

__all__ = ["wholememory_gather_forward_functor", "wholememory_scatter_functor"]
