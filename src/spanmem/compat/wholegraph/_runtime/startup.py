"""Starting and ending, and the switch for RMM."""

import contextlib
import os
from collections.abc import Iterator

import torch

from spanmem import context
from spanmem.collectives.values import all_gather
from spanmem.compat.wholegraph._runtime import communicator
from spanmem.compat.wholegraph._runtime import world as _world
from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator
from spanmem.config import Settings, whole_number
from spanmem.context import Context
from spanmem.device.discovery import choose_devices
from spanmem.store.placement.sharded import MAPPED_LAYOUTS

DEFAULT_MASTER = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12335"}

_rmm = False


def init(
    world_rank: int, world_size: int, local_rank: int, local_size: int, wm_log_level: str = "info"
) -> None:
    """Leaves torch.distributed to the caller. The ranks meet when they first need a communicator.

    In a job of spanmem's, its context is used. Otherwise one is made, on torch's current GPU.
    """
    one_of("wm_log_level", wm_log_level, ("error", "warn", "info", "debug", "trace"))
    size = whole_number("world_size", world_size, 1)
    rank = whole_number("world_rank", world_rank, 0, size - 1)
    whole_number("local_rank", local_rank, 0)
    world = _world.WholeGraphWorld(rank, size, whole_number("local_size", local_size, 1))
    if ctx := context.running():
        world.check_against(ctx.rank, ctx.size, "spanmem's job")
    earlier = _world.current
    if not (earlier and earlier.ctx and earlier.ctx is ctx):
        _world.current = world
    else:
        earlier.local_size = world.local_size


def init_torch_env(
    world_rank: int, world_size: int, local_rank: int, local_size: int, wm_log_level: str = "info"
) -> None:
    """`init`, and start torch.distributed at MASTER_ADDR and MASTER_PORT. All ranks call this.

    Its backend is NCCL if each rank has a GPU of its own, and otherwise gloo.
    """
    init(world_rank, world_size, local_rank, local_size, wm_log_level)
    os.environ.update(DEFAULT_MASTER | os.environ, RANK=str(world_rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    if not context.running() and choose_devices(Settings.resolve().device):
        if not torch.cuda.is_available():
            raise RuntimeError(
                "there is a GPU, but this torch cannot use it; install one that is built for "
                "CUDA, or set SPANMEM_DEVICE=cpu"
            )
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    group = torch.distributed
    if group.is_initialized():
        _world.world().joined()
        return
    store = group.HashStore() if world_size == 1 else next(group.rendezvous("env://"))[0]
    ctx = _world.world().joined(store)
    gpu = ctx.runtime.gpu
    apart = gpu and len(set(all_gather(gpu.info.uuid, ctx))) == ctx.size
    store = group.PrefixStore("default_pg", store)
    group.init_process_group(
        "nccl" if apart else "gloo", store=store, rank=ctx.rank, world_size=ctx.size
    )


def init_torch_env_and_create_wm_comm(
    world_rank: int,
    world_size: int,
    local_rank: int,
    local_size: int,
    distributed_backend_type: str = "nccl",
    wm_log_level: str = "info",
) -> tuple[WholeMemoryCommunicator, WholeMemoryCommunicator]:
    """`init_torch_env`, and then the communicators of all ranks and of this host's."""
    init_torch_env(world_rank, world_size, local_rank, local_size, wm_log_level)
    everyone = communicator.get_global_communicator(distributed_backend_type)
    return everyone, communicator.get_local_node_communicator()


def finalize() -> None:
    """Destroy all communicators, their tensors and torch's process group.

    The context is closed only if `init` made it.
    """
    world, _world.current = _world.current, None
    if world:
        for comm in list(world.communicators):
            comm.destroy()
        if world.ctx and world.is_ours:
            world.ctx.close()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def set_rmm_enabled(enabled: bool) -> None:
    """Whether later distributed and hierarchy tensors on the GPU use RMM's current resource."""
    global _rmm
    _rmm = bool(enabled)


def is_rmm_enabled() -> bool:
    """What `set_rmm_enabled` was last given."""
    return _rmm


def compile_cpp_extension() -> None:
    """There is nothing to compile: spanmem's kernels never call back into Python for memory."""


@contextlib.contextmanager
def allocating(ctx: Context, layout: str) -> Iterator[None]:
    """Around the making of a tensor or of its state."""
    before = ctx.memory.rmm
    ctx.memory.rmm = (_rmm or before) and layout not in MAPPED_LAYOUTS
    try:
        yield
    finally:
        ctx.memory.rmm = before
