from spanmem.compat.wholegraph import (
    WholeMemoryTensor,
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)

__all__ = [
    "WholeMemoryTensor",
    "create_wholememory_tensor",
    "create_wholememory_tensor_from_filelist",
    "destroy_wholememory_tensor",
]
