from spanmem.compat.wholegraph import (
    WholeMemoryCommunicator,
    create_group_communicator,
    destroy_communicator,
    get_global_communicator,
    get_local_device_communicator,
    get_local_mnnvl_communicator,
    get_local_node_communicator,
    split_communicator,
)
from spanmem.compat.wholegraph._runtime.communicator import comm_set_distributed_backend

__all__ = [
    "WholeMemoryCommunicator",
    "comm_set_distributed_backend",
    "create_group_communicator",
    "destroy_communicator",
    "get_global_communicator",
    "get_local_device_communicator",
    "get_local_mnnvl_communicator",
    "get_local_node_communicator",
    "split_communicator",
]
