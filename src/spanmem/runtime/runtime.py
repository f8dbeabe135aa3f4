"""One rank's local resources, under plain names."""

from typing import Protocol
from weakref import WeakSet

from spanmem.device.cpu_pool import CpuPool
from spanmem.device.gpu import Gpu
from spanmem.memory.budgets import Budgets
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import MemoryManager
from spanmem.memory.pools.accounting import TierAccounting
from spanmem.stats import Recorder

_MAX_GPU_BATCH_BYTES = 1 << 30
_MAX_CPU_BATCH_BYTES = 64 << 20  # On a CPU small batches cost nothing, and sending begins sooner.


class LiveStore(Protocol):
    """A tensor or key-value store, on whose rows the GPU may still be working."""

    def before_barrier(self) -> None:
        """Finish the writes that other ranks must see after a barrier."""

    def report(self) -> None:
        """Add what the device has counted to the rank's statistics."""


class Runtime:
    """A rank's memory, GPU, cores, statistics and batch sizes. Any thread may use it.

    Internal code gets it as ``ctx.runtime``, or from the table that it works on.
    """

    def __init__(
        self,
        budgets: Budgets,
        gpu: Gpu | None,
        spill_dir: str | None,
        device_pool: TierAccounting | None = None,
    ) -> None:
        self.gpu = gpu
        """The rank's GPU, or None on a CPU."""
        self.recorder = Recorder()
        """Takes the rank's statistics, and the spans of a profile."""
        if gpu:
            gpu.recorder = self.recorder
        self.memory = MemoryManager(budgets, gpu, spill_dir, self.recorder, device_pool)
        self.cores = CpuPool(budgets.cores)
        self.compress = True
        """The ``compress`` setting."""
        self.host_decompression = False
        """The ``host_decompression`` setting."""
        self.stores: WeakSet[LiveStore] = WeakSet()
        self.store_sizes: dict[int, tuple[Tier, int]] = {}
        """The tier and size of each `Region`. Call `update_batch_sizes` after a change."""
        self.batch_bytes = 0
        """The largest batch, such that an operator's input, output and traffic fit side by side."""
        self.operator_budget = 0
        """The bytes that an operator may hold whole, such as the build side of a join."""
        self.set_budget(Tier.HOST, budgets.host)

    def activate(self) -> None:
        """Make the rank's GPU, if it has one, the calling thread's device."""
        if self.gpu:
            self.gpu.activate()

    def set_budget(self, tier: Tier, nbytes: int) -> None:
        """Change a budget, to no more than it began with. Nothing is evicted by this call."""
        self.memory.pools[tier].budget = nbytes
        self.update_batch_sizes()

    def unstored_bytes(self, tier: Tier) -> int:
        """Return what stores have left of a budget."""
        stored = sum(nbytes for where, nbytes in list(self.store_sizes.values()) if where is tier)
        return self.memory.pools[tier].budget - stored

    def working_bytes(self, tier: Tier) -> int:
        """Return `unstored_bytes`, but not so little that batches would dwindle to nothing."""
        return max(self.unstored_bytes(tier), self.memory.pools[tier].budget // 16)

    def update_batch_sizes(self) -> None:
        """Size batches by what stores have left of the budgets.

        This takes no lock, since the garbage collector calls it when it frees a store.
        """
        self.operator_budget = min(map(self.working_bytes, self.memory.pools)) // 8
        largest = _MAX_GPU_BATCH_BYTES if self.gpu else _MAX_CPU_BATCH_BYTES
        self.batch_bytes = min(largest, self.operator_budget)
