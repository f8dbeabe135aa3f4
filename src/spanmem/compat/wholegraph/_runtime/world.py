"""What this process was told at start-up, and the context that follows from it."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from spanmem import context
from spanmem.compat.wholegraph._runtime import rendezvous
from spanmem.context import Context

if TYPE_CHECKING:
    from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator


@dataclass
class WholeGraphWorld:
    """``usual`` has the communicators of the job, the host and the device, by their sizes."""

    rank: int
    size: int
    local_size: int
    ctx: Context | None = None
    is_ours: bool = False
    usual: dict[int, "WholeMemoryCommunicator"] = field(default_factory=dict)
    communicators: weakref.WeakSet["WholeMemoryCommunicator"] = field(
        default_factory=weakref.WeakSet
    )

    def joined(self, store: Any = None) -> Context:
        """The first call is collective. It is put off so that torch's group may start after us."""
        if self.ctx is None:
            ctx = context.running()
            self.is_ours = ctx is None
            if ctx is None:
                store = self._groups_store() if store is None else store
                ctx = rendezvous.enter(self.rank, self.size, self.local_size, store)
            self.check_against(ctx.rank, ctx.size, "spanmem's job")
            if gpu := ctx.runtime.gpu:
                torch.cuda.set_device(gpu.ordinal)
            self.ctx = ctx
        return self.ctx

    def check_against(self, rank: int, size: int, where: str) -> None:
        if (rank, size) != (self.rank, self.size):
            raise ValueError(
                f"this process is rank {rank} of {size} in {where}, not rank {self.rank} of "
                f"{self.size}; give those numbers to init()"
            )

    def _groups_store(self) -> Any:
        group = torch.distributed
        if self.size == 1 or not group.is_initialized():
            return None
        self.check_against(group.get_rank(), group.get_world_size(), "torch's process group")
        return group.distributed_c10d._get_default_store()


current: WholeGraphWorld | None = None


def world() -> WholeGraphWorld:
    """Gives what `init` was told. Before that, as in WholeGraph, torch's process group stands in.

    cuGraph-PyG relies on this: its stores ask for the global communicator and never call `init`.
    """
    global current
    if current is None:
        group = torch.distributed
        if not group.is_initialized():
            raise RuntimeError(
                "WholeGraph's interface is not started; call init_torch_env(), init(), or torch's "
                "init_process_group()"
            )
        current = WholeGraphWorld(group.get_rank(), group.get_world_size(), local_size=1)
    return current
