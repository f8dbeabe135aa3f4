from spanmem.compat.wholegraph import (
    add_distributed_launch_options,
    distributed_launch,
    get_local_rank,
    get_local_size,
    get_rank,
    get_world_size,
)
from spanmem.compat.wholegraph._runtime.launch import (
    get_master_addr,
    get_master_port,
    is_main_process,
)

__all__ = [
    "add_distributed_launch_options",
    "distributed_launch",
    "get_local_rank",
    "get_local_size",
    "get_master_addr",
    "get_master_port",
    "get_rank",
    "get_world_size",
    "is_main_process",
]
