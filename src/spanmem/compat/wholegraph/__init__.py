"""The interface of ``pylibwholegraph.torch`` 26.10. docs/from-wholegraph.md is the manual."""

# Start reading at _tensors/tensor.py. Each folder imports only those below it:
#   _graphs/   `GraphStructure` and its samplers
#   _tensors/  tensors, embeddings, cache policies and optimizers
#   _files/    binary and Parquet files of rows
#   _runtime/  start-up, launch agents and communicators

from spanmem.compat.wholegraph import graph_ops, wholegraph_ops, wholememory_ops
from spanmem.compat.wholegraph._data_loaders import (
    create_node_classification_datasets,
    get_train_dataloader,
    get_valid_test_dataloader,
)
from spanmem.compat.wholegraph._files.listing import get_part_file_list, get_part_file_name
from spanmem.compat.wholegraph._graphs.structure import GraphStructure
from spanmem.compat.wholegraph._runtime.communicator import (
    WholeMemoryCommunicator,
    destroy_communicator,
)
from spanmem.compat.wholegraph._runtime.groups import (
    create_group_communicator,
    get_global_communicator,
    get_local_device_communicator,
    get_local_mnnvl_communicator,
    get_local_node_communicator,
    split_communicator,
)
from spanmem.compat.wholegraph._runtime.launch import (
    add_distributed_launch_options,
    distributed_launch,
    get_local_rank,
    get_local_size,
    get_rank,
    get_world_size,
)
from spanmem.compat.wholegraph._runtime.rmm import is_rmm_enabled, set_rmm_enabled
from spanmem.compat.wholegraph._runtime.startup import (
    compile_cpp_extension,
    finalize,
    init,
    init_torch_env,
    init_torch_env_and_create_wm_comm,
)
from spanmem.compat.wholegraph._tensors.cache_policy import (
    WholeMemoryCachePolicy,
    create_builtin_cache_policy,
    create_wholememory_cache_policy,
    destroy_wholememory_cache_policy,
)
from spanmem.compat.wholegraph._tensors.embedding import (
    WholeMemoryEmbedding,
    WholeMemoryEmbeddingModule,
    create_embedding,
    create_embedding_from_filelist,
    destroy_embedding,
)
from spanmem.compat.wholegraph._tensors.optimizer import (
    WholeMemoryOptimizer,
    create_wholememory_optimizer,
    destroy_wholememory_optimizer,
)
from spanmem.compat.wholegraph._tensors.tensor import (
    WholeMemoryTensor,
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)

__all__ = [
    "GraphStructure",
    "WholeMemoryCachePolicy",
    "WholeMemoryCommunicator",
    "WholeMemoryEmbedding",
    "WholeMemoryEmbeddingModule",
    "WholeMemoryOptimizer",
    "WholeMemoryTensor",
    "add_distributed_launch_options",
    "compile_cpp_extension",
    "create_builtin_cache_policy",
    "create_embedding",
    "create_embedding_from_filelist",
    "create_group_communicator",
    "create_node_classification_datasets",
    "create_wholememory_cache_policy",
    "create_wholememory_optimizer",
    "create_wholememory_tensor",
    "create_wholememory_tensor_from_filelist",
    "destroy_communicator",
    "destroy_embedding",
    "destroy_wholememory_cache_policy",
    "destroy_wholememory_optimizer",
    "destroy_wholememory_tensor",
    "distributed_launch",
    "finalize",
    "get_global_communicator",
    "get_local_device_communicator",
    "get_local_mnnvl_communicator",
    "get_local_node_communicator",
    "get_local_rank",
    "get_local_size",
    "get_part_file_list",
    "get_part_file_name",
    "get_rank",
    "get_train_dataloader",
    "get_valid_test_dataloader",
    "get_world_size",
    "graph_ops",
    "init",
    "init_torch_env",
    "init_torch_env_and_create_wm_comm",
    "is_rmm_enabled",
    "set_rmm_enabled",
    "split_communicator",
    "wholegraph_ops",
    "wholememory_ops",
]
