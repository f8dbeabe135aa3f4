"""The memory manager: a rank's pools, and the spilling that keeps them within their budgets."""

import contextlib
import gc
from collections.abc import Callable, Generator
from functools import partial
from typing import TypeVar

import numpy as np

from spanmem.device import arrays
from spanmem.device.gpu import Gpu
from spanmem.errors import OutOfMemory
from spanmem.memory.block import MemoryBlock
from spanmem.memory.budgets import Budgets
from spanmem.memory.buffer import Buffer, Tier
from spanmem.memory.pools.accounting import TierAccounting
from spanmem.memory.pools.device_slabs import DeviceSlabs
from spanmem.memory.pools.disk import Extent
from spanmem.memory.pools.host_slabs import HostSlabs
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.memory.spilling.mover import DEVICE, HOST, BufferMover
from spanmem.memory.spilling.reclaimer import Reclaimer
from spanmem.stats import Recorder

_Result = TypeVar("_Result")


class MemoryManager(BufferMover):
    """Allocates a rank's memory within its budgets, and spills buffers to make room.

    Any thread may call it. ``device_pool`` replaces spanmem's own pool, as RMM's does.
    """

    def __init__(
        self,
        budgets: Budgets,
        gpu: Gpu | None,
        spill_dir: str | None,
        recorder: Recorder,
        device_pool: TierAccounting | None = None,
    ) -> None:
        host_pool = SlabPool(budgets.host, HostSlabs(budgets.host, gpu), gpu)
        super().__init__(gpu, host_pool, spill_dir, recorder)
        self.host_pool = host_pool
        self.pools: dict[Tier, TierAccounting] = {HOST: host_pool}
        if gpu:
            self.pools[DEVICE] = device_pool or SlabPool(
                budgets.device, DeviceSlabs(budgets.device, gpu), gpu
            )
        self.compute_tier = DEVICE if gpu else HOST
        """The tier that kernels work in."""
        self.reclaimer: Reclaimer | None = None
        """A Dask worker's store, which gives up memory when another thread needs it."""
        self.caches: list[Callable[[], object]] = []
        """Functions that each free the device memory that another library keeps for reuse."""
        self.rmm = False
        """The ``rmm`` setting."""
        self.counted_resource: object = None
        """An RMM resource whose memory counts against the budget already."""

    def allocate(self, tier: Tier, nbytes: int) -> MemoryBlock:
        """Return a block that stays where it is, spilling buffers first if there is no room."""
        return self._obtain(tier, nbytes, self.pools[tier].try_allocate)

    def allocate_anywhere(self, tier: Tier, nbytes: int) -> tuple[Tier, MemoryBlock | Extent]:
        """Allocate in a tier, or in a lower one if everything in that tier is pinned."""
        for choice in dict.fromkeys((tier, HOST)):
            with contextlib.suppress(OutOfMemory):
                return choice, self.allocate(choice, nbytes)
        self.recorder.add("spilled_to_disk_bytes", nbytes)
        return HOST, self.disk.allocate(nbytes)

    def charge(self, tier: Tier, nbytes: int) -> MemoryBlock:
        """Count memory that lies outside the pool, for as long as the result is kept."""
        return self._obtain(tier, nbytes, self.pools[tier].try_charge)

    def retry_on_oom(self, operation: Callable[[], _Result]) -> _Result:
        """Run an operation that has no effect if it fails.

        In a Dask worker, it is tried again after `OutOfMemory` each time that other tasks end.
        """
        if self.reclaimer and not self.operations.inside():
            with contextlib.closing(self._attempts()) as attempts:
                for _ in attempts:
                    with contextlib.suppress(OutOfMemory):
                        return self.operations.run_and_leave(operation)
        return self.operations.run_and_leave(operation)

    def borrow(self, array: arrays.Array) -> Buffer:
        """Return a buffer over a contiguous array in the compute tier, which then counts."""
        pool, address = self.pools[self.compute_tier], arrays.address_of(array)
        if pool.owns(address) or not array.nbytes:
            block = pool.borrowed_block(address, array.nbytes, array, 0)
        else:
            block = self.charge(self.compute_tier, array.nbytes)
            block.cover(address, array)
        if self.gpu:
            block.ready = self.gpu.record(self.gpu.current_stream())
        return self.make_spillable(self.compute_tier, block)

    def evict_one(self, tier: Tier, wanted: int = 0) -> bool:
        """Evict what is needed least, on the way to ``wanted`` bytes, if anything can go."""
        if tier is HOST and self._evict_first(tier, self._duplicated):
            return True
        if self.reclaimer and self.reclaimer.evict_one(tier):
            return True
        if not self._evict_first(tier, self._residents[tier]):
            return False
        if tier is DEVICE:
            self._write_ahead(wanted)
        return True

    def collect(self) -> None:
        """Take back now whatever has been freed."""
        self.activate()
        for pool in self.pools.values():
            pool.collect()
        self.disk.collect()

    def trim(self) -> None:
        """Give all the memory that is not in use back to the driver and the system."""
        self.collect()
        for pool in self.pools.values():
            pool.trim()

    def _obtain(self, tier: Tier, nbytes: int, attempt: Callable[[int], _Result | None]) -> _Result:
        """Call ``attempt`` until it succeeds, making room in between, or raise `OutOfMemory`."""
        self.activate()
        if result := attempt(nbytes):
            return result
        if nbytes <= self.pools[tier].budget:
            with contextlib.closing(self._attempts()) as attempts:
                for _ in attempts:
                    if result := self.operations.run(
                        partial(self._make_room, tier, nbytes, attempt)
                    ):
                        return result
        raise self.pools[tier].out_of_memory_error(tier.value, nbytes, self._pinned_bytes(tier))

    def _attempts(self) -> Generator[None]:
        """Yield once at once, and again each time that a Dask worker's other tasks end."""
        yield
        # Inside an operation, others may be waiting for this thread.
        if self.reclaimer and not self.operations.inside():
            yield from self.reclaimer.wait_for_retries()

    def _make_room(
        self,
        tier: Tier,
        nbytes: int,
        attempt: Callable[[int], _Result | None],
        searched: bool = False,
    ) -> _Result | None:
        """Evict and wait until ``attempt`` succeeds, or return None if nothing more can be done.

        Unless ``searched``, this collects garbage before it gives up, which is slow.
        """
        while True:
            seen = self.operations.changes
            if tier is DEVICE:
                for empty_cache in self.caches:
                    empty_cache()
            if result := attempt(nbytes):
                return result
            if self.evict_one(tier, nbytes):
                continue
            with self._lock:
                if self.operations.wait(seen, give_up=True):
                    continue
            if searched or self.operations.will_retry():
                return None
            gc.collect()  # Views may be caught in reference cycles.
            self.pools[tier].find_dead()
            if self.reclaimer and tier is DEVICE:
                self.reclaimer.reclaim()
            searched = True

    def _pageable(self, nbytes: int) -> MemoryBlock:
        """Return ordinary host memory, which overdraws the budget if no room can be made."""
        block = None
        if nbytes <= self._host.budget:
            with contextlib.suppress(OSError):
                block = self._make_room(HOST, nbytes, self._host.try_charge, searched=True)
        array = np.empty(nbytes, np.uint8)
        block = block or self._host.overdraw(nbytes)
        block.cover(array.ctypes.data, array)
        return block
