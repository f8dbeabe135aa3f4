"""Keeps what this process was told at start-up, and the context that follows from it."""

import weakref
from typing import Any

import torch

from spanmem import context
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator
from spanmem.compat.wholegraph._runtime.rendezvous import join_ranks
from spanmem.compat.wholegraph._runtime.torch_internals import default_store
from spanmem.context import Context


class WholeGraphWorld:
    """This process's place among the ranks, and its communicators, from `init` to `finalize`."""

    def __init__(self, rank: int, size: int, local_size: int) -> None:
        self.rank = rank
        self.size = size
        self.local_size = local_size
        self.ctx: Context | None = None
        """The context of all ranks, once they have joined."""
        self.builtin_communicators: dict[int, WholeMemoryCommunicator] = {}
        """The communicators of the job, the host and the device, by their sizes."""
        self._owns_ctx = False
        self._communicators = weakref.WeakSet[WholeMemoryCommunicator]()

    def join(self, store: Any = None) -> Context:
        """Return the context of all ranks. They make the first call together.

        That is put off until a communicator is needed, so that torch's process group may start
        after `init`. The ranks meet through torch's ``store``, or by default that group's.
        """
        if self.ctx is None:
            ctx = context.running()
            self._owns_ctx = ctx is None
            if ctx is None:
                if store is None:
                    store = self._process_group_store()
                ctx = join_ranks(self.rank, self.size, self.local_size, store)
            self.check_same_rank(ctx.rank, ctx.size, "spanmem's job")
            if gpu := ctx.runtime.gpu:
                torch.cuda.set_device(gpu.ordinal)
            self.ctx = ctx
        return self.ctx

    def new_communicator(self, ctx: Context) -> WholeMemoryCommunicator:
        """Return a communicator that `close` destroys. All ranks of ``ctx`` call this together."""
        comm = WholeMemoryCommunicator(ctx)
        self._communicators.add(comm)
        return comm

    def check_same_rank(self, rank: int, size: int, where: str) -> None:
        """Raise unless these numbers, which come from ``where``, are those that `init` got."""
        if (rank, size) != (self.rank, self.size):
            raise ValueError(
                f"this process is rank {rank} of {size} in {where}, not rank {self.rank} of "
                f"{self.size}; give those numbers to init()"
            )

    def close(self) -> None:
        """Destroy all communicators, and close the context if `join` made it."""
        for comm in list(self._communicators):
            comm.destroy()
        if self.ctx and self._owns_ctx:
            self.ctx.close()

    def _process_group_store(self) -> Any:
        dist = torch.distributed
        if self.size == 1 or not dist.is_initialized():
            return None
        self.check_same_rank(dist.get_rank(), dist.get_world_size(), "torch's process group")
        return default_store()


_current: WholeGraphWorld | None = None


def start_world(rank: int, size: int, local_size: int) -> None:
    """Record what `init` was told. A world that has joined the running job keeps its state."""
    global _current
    world = WholeGraphWorld(rank, size, local_size)
    ctx = context.running()
    if ctx:
        world.check_same_rank(ctx.rank, ctx.size, "spanmem's job")
    if ctx and _current and _current.ctx is ctx:
        _current.local_size = local_size
    else:
        _current = world


def current_world() -> WholeGraphWorld:
    """Return what `init` was told. Before that, as in WholeGraph, torch's process group stands in.

    cuGraph-PyG relies on this: its stores ask for the global communicator and never call `init`.
    """
    global _current
    if _current is None:
        dist = torch.distributed
        if not dist.is_initialized():
            raise RuntimeError(
                "WholeGraph's interface is not started; call init_torch_env(), init(), or torch's "
                "init_process_group()"
            )
        _current = WholeGraphWorld(dist.get_rank(), dist.get_world_size(), local_size=1)
    return _current


def end_world() -> None:
    """Forget the current world, if there is one, and close it."""
    global _current
    world, _current = _current, None
    if world:
        world.close()
