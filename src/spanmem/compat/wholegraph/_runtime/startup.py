"""Starts and ends WholeGraph's interface, and with it torch's process group."""

import os

import torch

from spanmem import context
from spanmem.collectives.values import all_gather
from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator
from spanmem.compat.wholegraph._runtime.groups import (
    get_global_communicator,
    get_local_node_communicator,
)
from spanmem.compat.wholegraph._runtime.world import current_world, end_world, start_world
from spanmem.config import Settings, whole_number
from spanmem.device.discovery import choose_devices

DEFAULT_MASTER_ADDR = "localhost"
DEFAULT_MASTER_PORT = 12335


def init(
    world_rank: int, world_size: int, local_rank: int, local_size: int, wm_log_level: str = "info"
) -> None:
    """Start WholeGraph's interface, and leave torch.distributed to the caller.

    The ranks meet when they first need a communicator. In a job of spanmem's, its context is used.
    Otherwise one is made, on torch's current GPU.
    """
    one_of("wm_log_level", wm_log_level, ("error", "warn", "info", "debug", "trace"))
    size = whole_number("world_size", world_size, 1)
    rank = whole_number("world_rank", world_rank, 0, size - 1)
    whole_number("local_rank", local_rank, 0)
    start_world(rank, size, whole_number("local_size", local_size, 1))


def init_torch_env(
    world_rank: int, world_size: int, local_rank: int, local_size: int, wm_log_level: str = "info"
) -> None:
    """Call `init`, and start torch.distributed at MASTER_ADDR and MASTER_PORT.

    All ranks call this. Its backend is NCCL if each rank has a GPU of its own, and otherwise gloo.
    """
    init(world_rank, world_size, local_rank, local_size, wm_log_level)
    os.environ.setdefault("MASTER_ADDR", DEFAULT_MASTER_ADDR)
    os.environ.setdefault("MASTER_PORT", str(DEFAULT_MASTER_PORT))
    os.environ["RANK"] = str(world_rank)
    os.environ["WORLD_SIZE"] = str(world_size)
    torch.set_num_threads(1)
    if not context.running() and choose_devices(Settings.resolve().device):
        if not torch.cuda.is_available():
            raise RuntimeError(
                "there is a GPU, but this torch cannot use it; install one that is built for "
                "CUDA, or set SPANMEM_DEVICE=cpu"
            )
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    dist = torch.distributed
    if dist.is_initialized():
        current_world().join()
        return
    if world_size == 1:
        store = dist.HashStore()
    else:
        store, _, _ = next(dist.rendezvous("env://"))
    ctx = current_world().join(store)
    gpu = ctx.runtime.gpu
    has_gpu_each = gpu and len(set(all_gather(gpu.info.uuid, ctx))) == ctx.size
    dist.init_process_group(
        "nccl" if has_gpu_each else "gloo",
        store=dist.PrefixStore("default_pg", store),
        rank=ctx.rank,
        world_size=ctx.size,
    )


def init_torch_env_and_create_wm_comm(
    world_rank: int,
    world_size: int,
    local_rank: int,
    local_size: int,
    distributed_backend_type: str = "nccl",
    wm_log_level: str = "info",
) -> tuple[WholeMemoryCommunicator, WholeMemoryCommunicator]:
    """Call `init_torch_env`, and return the communicators of all ranks and of this host's."""
    init_torch_env(world_rank, world_size, local_rank, local_size, wm_log_level)
    return get_global_communicator(distributed_backend_type), get_local_node_communicator()


def finalize() -> None:
    """Destroy all communicators, their tensors and torch's process group.

    The context is closed only if `init` made it.
    """
    end_world()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def compile_cpp_extension() -> None:
    """Do nothing, since spanmem's kernels never call back into Python for memory."""
