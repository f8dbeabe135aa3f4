"""Decides what lies in which tier."""

import contextlib
import gc
import threading
from collections.abc import Callable, Generator
from typing import TypeVar
from weakref import WeakSet

import numpy as np

from spanmem.device import arrays
from spanmem.device.cores import Cores
from spanmem.device.gpu import Gpu
from spanmem.errors import OutOfMemory
from spanmem.memory.block import Block
from spanmem.memory.budgets import Budgets
from spanmem.memory.buffer import Buffer, Hold, Tier
from spanmem.memory.copier import Copier
from spanmem.memory.device_slabs import DeviceSlabs
from spanmem.memory.disk import Disk, Extent
from spanmem.memory.host_slabs import HostSlabs
from spanmem.memory.ledger import Ledger
from spanmem.memory.pool import Pool
from spanmem.memory.residents import Residents
from spanmem.memory.tenant import Store, Tenant
from spanmem.memory.workers import Workers
from spanmem.stats import Recorder

_Got = TypeVar("_Got")
DEVICE, HOST = Tier.DEVICE, Tier.HOST


class Manager:
    """A process's memory. Any thread may call it; no lock is held during a copy.

    ``compute`` is the tier that kernels work in. Work is cut into batches of ``batch_bytes``, so
    that an operator's input, output and traffic fit side by side. What must be whole, such as the
    indexed side of a join, may have ``room_bytes``. Both shrink as stores fill the budgets.
    """

    def __init__(
        self, budgets: Budgets, gpu: Gpu | None, spill_dir: str, device_pool: Ledger | None = None
    ) -> None:
        self.gpu = gpu
        self.cores = Cores(budgets.cores)
        self.recorder = Recorder()
        self._host = Pool(budgets.host, HostSlabs(budgets.host, gpu), gpu)
        self.pools: dict[Tier, Ledger] = {HOST: self._host}
        if gpu:
            gpu.recorder = self.recorder
            self.pools[DEVICE] = device_pool or Pool(
                budgets.device, DeviceSlabs(budgets.device, gpu), gpu
            )
        self.compute = DEVICE if gpu else HOST
        self.stored: dict[int, tuple[Tier, int]] = {}
        """The tier and size of each `Region`. Follow a change with `size_work`."""
        self.set_budget(HOST, budgets.host)
        self.disk = Disk(spill_dir, self.recorder)
        self.copier = Copier(gpu, self._host, self.disk)
        self.tenant: Tenant | None = None
        self.caches: list[Callable[[], object]] = []
        """Each frees device memory that another library keeps for reuse."""
        self.stores: WeakSet[Store] = WeakSet()
        self.rmm = False
        self.compress = True
        self.counted_resource: object = None
        """An RMM resource whose memory counts against the budget already."""
        self._lock = threading.Condition(threading.Lock())
        self.working = Workers(self._lock)
        self._residents = {tier: Residents() for tier in self.pools}
        self._duplicated = Residents()  # in the host tier and in another

    def set_budget(self, tier: Tier, nbytes: int) -> None:
        """No more than the tier began with. What is taken already stays until it is evicted."""
        self.pools[tier].budget = nbytes
        self.size_work()

    def unstored(self, tier: Tier) -> int:
        """What stores have left of a budget."""
        stored = sum(nbytes for where, nbytes in list(self.stored.values()) if where is tier)
        return self.pools[tier].budget - stored

    def working_bytes(self, tier: Tier) -> int:
        """What work is sized by: `unstored`, but not so little that batches dwindle to nothing."""
        return max(self.unstored(tier), self.pools[tier].budget // 16)

    def size_work(self) -> None:
        """Takes no lock, since the collector may free a store."""
        # On a CPU small batches cost nothing, and let sending begin sooner.
        largest = 1 << 30 if self.gpu else 64 << 20
        self.room_bytes = min(map(self.working_bytes, self.pools)) // 8
        self.batch_bytes = min(largest, self.room_bytes)

    def activate(self) -> None:
        if self.gpu:
            self.gpu.activate()

    def allocate(self, tier: Tier, nbytes: int) -> Block:
        """Memory that stays where it is. Spills others first if it must."""
        return self._obtain(tier, nbytes, self.pools[tier].try_allocate)

    def allocate_anywhere(self, tier: Tier, nbytes: int) -> tuple[Tier, Block | Extent]:
        """Room in a tier, or if all of it is held then in a lower one."""
        for choice in dict.fromkeys((tier, HOST)):
            with contextlib.suppress(OutOfMemory):
                return choice, self.allocate(choice, nbytes)
        self.recorder.add("spilled_to_disk_bytes", nbytes)
        return HOST, self.disk.allocate(nbytes)

    def charge(self, tier: Tier, nbytes: int) -> None:
        """Make room for memory that lies outside the pool, until the pool's `discharge`."""
        self._obtain(tier, nbytes, self.pools[tier].try_charge)

    def patiently(self, operation: Callable[[], _Got]) -> _Got:
        """Run an operation that has no effect if it fails; again as the tenant's tasks end."""
        if self.tenant and not self.working.inside():
            with contextlib.closing(self._chances()) as chances:
                for _ in chances:
                    with contextlib.suppress(OutOfMemory):
                        return operation()
        return operation()

    def borrow(self, array: arrays.Array) -> Buffer:
        """A buffer over a contiguous array in the compute tier, which counts while we keep it."""
        pool, address = self.pools[self.compute], arrays.address_of(array)
        charge = 0 if pool.owns(address) else array.nbytes
        if charge:
            self.charge(self.compute, charge)
        block = pool.borrowed(address, array.nbytes, array, charge)
        if self.gpu:
            block.ready = self.gpu.record(self.gpu.current_stream())
        return self.publish(self.compute, block)

    def publish(self, tier: Tier, filled: Block | Extent) -> Buffer:
        """Make a filled block spillable. It can be freed only once the caller drops it."""
        buffer = Buffer(tier, filled)
        with self._lock:
            if buffer.blocks:
                self._residents[tier].touch(buffer)
            self.working.changed()
        return buffer

    def hold(self, buffer: Buffer, tier: Tier, *, pageable: bool = False) -> Hold[Block]:
        """Bring a buffer to a tier. Its contents are there after the block's ``ready`` event.

        A ``pageable`` copy is read from the disk into ordinary memory, which overdraws the budget
        if it must. Other libraries can give that to CUDA, which refuses a range across two slabs.
        """
        with self._lock:
            while tier not in buffer.blocks and buffer.moving:
                self.working.wait(self.working.changes, give_up=False)
            if tier in buffer.blocks:
                self._residents[tier].touch(buffer)
                return Hold(buffer.blocks[tier], tier)
            buffer.moving = True
        with self.working:
            try:
                self.activate()
                if tier is DEVICE:
                    self._copy_to_device(buffer)
                else:
                    room = self._pageable if pageable else lambda n: self.allocate(HOST, n)
                    self._copy_to_host(buffer, room(buffer.nbytes))
                return Hold(buffer.blocks[tier], tier)
            finally:
                self._settle(buffer)

    def hold_in_place(self, buffer: Buffer) -> Hold[Block | Extent]:
        """Hold the highest copy there is. Never allocates or waits."""
        with self._lock:
            for tier in (DEVICE, HOST):
                if tier in buffer.blocks:
                    return Hold(buffer.blocks[tier], tier)
            assert buffer.extent is not None
            return Hold(buffer.extent, None)

    def hold_block(
        self, buffer: Buffer, tier: Tier, block: Block, *, rewritten: bool
    ) -> Hold[Block] | None:
        """Hold ``block`` if it is still the buffer's copy in a tier. Never allocates or waits.

        If it may have been ``rewritten``, the other copies are dropped.
        """
        with self._lock:
            if buffer.blocks.get(tier) is not block:
                return None
            if rewritten:
                buffer.rewritten = tier
                if not buffer.moving:
                    self._drop_outdated(buffer)
            return Hold(block, tier)

    def spillable_bytes(self, tier: Tier) -> int:
        """Of all the buffers in a tier, held or not."""
        with self._lock:
            return self._residents[tier].nbytes()

    def evict(self, buffer: Buffer, tier: Tier) -> bool:
        """Drop a buffer's copy in a tier, once there is a lower one. False if it cannot go."""
        with self._lock:
            if buffer.moving or tier not in buffer.blocks or buffer.blocks[tier].holds:
                return False
            buffer.moving = True
        with self.working:
            self._evict(buffer, tier)
        return True

    def evict_one(self, tier: Tier, wanted: int = 0) -> bool:
        """`evict` whatever is needed least, on the way to ``wanted`` bytes of room."""
        victim = self._claim(tier, self._duplicated) if tier is HOST else None
        if not victim and self.tenant and self.tenant.evict_one(tier):
            return True
        if not (victim := victim or self._claim(tier, self._residents[tier])):
            return False
        self._evict(victim, tier)
        if tier is DEVICE:
            self._write_ahead(wanted)
        return True

    def collect(self) -> None:
        """Let go now of whatever has been freed."""
        self.activate()
        for pool in self.pools.values():
            pool.collect()
        self.disk.collect()

    def trim(self) -> None:
        """Give back all the memory that is not in use."""
        self.collect()
        for pool in self.pools.values():
            pool.trim()

    def _obtain(self, tier: Tier, nbytes: int, attempt: Callable[[int], _Got | None]) -> _Got:
        self.activate()
        if got := attempt(nbytes):
            return got
        if nbytes <= self.pools[tier].budget:
            with contextlib.closing(self._chances()) as chances:
                for _ in chances:
                    with self.working:
                        if got := self._make_room(tier, nbytes, attempt):
                            return got
        raise self.pools[tier].shortage(tier.value, nbytes, self._held_bytes(tier))

    def _chances(self) -> Generator[None]:
        yield
        # Inside an operation, others may be waiting for this thread.
        if self.tenant and not self.working.inside():
            yield from self.tenant.more_chances()

    def _make_room(
        self, tier: Tier, nbytes: int, attempt: Callable[[int], _Got | None], searched: bool = False
    ) -> _Got | None:
        """Unless ``searched``, it collects garbage before it gives up, which is slow."""
        while True:
            seen = self.working.changes
            for empty in self.caches if tier is DEVICE else ():
                empty()
            if got := attempt(nbytes):
                return got
            if self.evict_one(tier, nbytes):
                continue
            with self._lock:
                if self.working.wait(seen, give_up=True):
                    continue
            if searched or self.working.will_retry():
                return None
            gc.collect()  # views caught in reference cycles
            if self.tenant and tier is DEVICE:
                self.tenant.dig()
            searched = True

    def _held_bytes(self, tier: Tier) -> int:
        with self._lock:
            return sum(b.nbytes for b in self._residents[tier] if b.blocks[tier].holds)

    def _claim(
        self, tier: Tier, among: Residents, wanted: Callable[[Buffer], bool] = bool
    ) -> Buffer | None:
        with self._lock:
            for buffer in among:
                if not buffer.moving and not buffer.blocks[tier].holds and wanted(buffer):
                    buffer.moving = True
                    return buffer
        return None

    def _settle(self, buffer: Buffer) -> None:
        with self._lock:
            buffer.moving = False
            self._drop_outdated(buffer)
            if HOST in buffer.blocks and (DEVICE in buffer.blocks or buffer.extent):
                self._duplicated.touch(buffer)
            else:
                self._duplicated.discard(buffer)
            self.working.changed()

    def _drop_outdated(self, buffer: Buffer) -> None:
        """Needs the lock."""
        if buffer.rewritten:
            for tier in buffer.blocks.keys() - {buffer.rewritten}:
                del buffer.blocks[tier]
                self._residents[tier].discard(buffer)
            buffer.extent = buffer.rewritten = None
            self._duplicated.discard(buffer)

    def _write_ahead(self, wanted: int) -> None:
        """Start copying the next victims down, to keep the bus busy while the caller computes."""

        def next_in_line(buffer: Buffer) -> bool:
            nonlocal wanted
            within = wanted > 0
            wanted -= buffer.nbytes
            return within and HOST not in buffer.blocks and buffer.extent is None

        if wanted and (buffer := self._claim(DEVICE, self._residents[DEVICE], next_in_line)):
            try:
                if target := self._host.try_allocate(buffer.nbytes):
                    self._spill_to_host(buffer, target)
            finally:
                self._settle(buffer)

    def _pageable(self, nbytes: int) -> Block:
        try:
            fits = nbytes <= self._host.budget
            charged = fits and self._make_room(HOST, nbytes, self._host.try_charge, searched=True)
        except OSError:
            charged = False
        if not charged:
            self._host.overdraw(nbytes)
        try:
            array = np.empty(nbytes, np.uint8)
        except MemoryError:
            self._host.discharge(nbytes)
            raise
        return self._host.borrowed(array.ctypes.data, nbytes, array, nbytes)

    def _staging(self, nbytes: int) -> Block | None:
        """Host memory on the way between the device and the disk, if there is room for it."""
        with contextlib.suppress(OutOfMemory, OSError):
            return self.allocate(HOST, nbytes)
        return None

    # The rest needs the buffer to be marked as moving.

    def _evict(self, buffer: Buffer, tier: Tier) -> None:
        try:
            if len(buffer.blocks) == 1 and buffer.extent is None:
                with self.recorder.phase("spill"):
                    self._spill(buffer, tier)
            with self._lock:
                if not buffer.blocks[tier].holds and not buffer.rewritten:
                    del buffer.blocks[tier]
                    self._residents[tier].discard(buffer)
        finally:
            self._settle(buffer)

    def _spill(self, buffer: Buffer, tier: Tier) -> None:
        if tier is DEVICE and (target := self._staging(buffer.nbytes)):
            self._spill_to_host(buffer, target)
        else:
            buffer.extent = self.copier.write(buffer.blocks[tier], tier is DEVICE)
            self.recorder.add("spilled_to_disk_bytes", buffer.nbytes)

    def _spill_to_host(self, buffer: Buffer, target: Block) -> None:
        self._copy_to_host(buffer, target)
        self.recorder.add("spilled_to_host_bytes", buffer.nbytes)
        self._host.grow_ahead(max(2 * buffer.nbytes, 8 * self._host.slabs.size))

    def _copy_to_host(self, buffer: Buffer, target: Block) -> None:
        if DEVICE in buffer.blocks:
            self.copier.to_host(target, buffer.blocks[DEVICE])
        else:
            assert buffer.extent is not None
            self.copier.read(target, buffer.extent, on_device=False)
        self._add_copy(buffer, HOST, target)

    def _copy_to_device(self, buffer: Buffer) -> None:
        if HOST not in buffer.blocks and (staging := self._staging(buffer.nbytes)):
            self._copy_to_host(buffer, staging)
        target = self.allocate(DEVICE, buffer.nbytes)
        if HOST in buffer.blocks:
            self.copier.to_device(target, buffer.blocks[HOST])
        else:
            assert buffer.extent is not None
            self.copier.read(target, buffer.extent, on_device=True)
        self._add_copy(buffer, DEVICE, target)

    def _add_copy(self, buffer: Buffer, tier: Tier, block: Block) -> None:
        with self._lock:
            buffer.blocks[tier] = block
            self._residents[tier].touch(buffer)
