"""Decides what lies in which tier."""

import contextlib
import gc
import threading
from collections.abc import Callable
from typing import TypeVar

from spanmem.config import format_size
from spanmem.device import arrays
from spanmem.device.cores import Cores
from spanmem.device.gpu import Gpu
from spanmem.errors import OutOfMemory
from spanmem.memory.block import Block, fence
from spanmem.memory.budgets import Budgets
from spanmem.memory.buffer import Buffer, Hold, Tier
from spanmem.memory.device_slabs import DeviceSlabs
from spanmem.memory.disk import Disk, Extent
from spanmem.memory.host_slabs import HostSlabs
from spanmem.memory.pool import Pool
from spanmem.memory.residents import Residents
from spanmem.memory.workers import Workers
from spanmem.stats import Recorder

_Got = TypeVar("_Got")
DEVICE, HOST = Tier.DEVICE, Tier.HOST


class Manager:
    """A process's memory. Any thread may call it; no lock is held during a copy.

    ``compute`` is the tier that kernels work in. Work is cut into batches of ``batch_bytes``, so
    that an operator's input, output and traffic fit side by side.
    """

    def __init__(self, budgets: Budgets, gpu: Gpu | None, spill_dir: str) -> None:
        self.gpu = gpu
        self.cores = Cores(budgets.cores)
        self.recorder = Recorder()
        self.pools = {HOST: Pool(budgets.host, HostSlabs(budgets.host, gpu), gpu)}
        if gpu:
            self.device_slabs = DeviceSlabs(budgets.device, gpu)
            self.pools[DEVICE] = Pool(budgets.device, self.device_slabs, gpu)
        self.compute = DEVICE if gpu else HOST
        # On a CPU small batches cost nothing, and let sending begin sooner.
        largest = 1 << 30 if gpu else 64 << 20
        self.batch_bytes = min(largest, *(pool.budget // 8 for pool in self.pools.values()))
        self.disk = Disk(spill_dir)
        self._lock = threading.Condition(threading.Lock())
        self.working = Workers(self._lock)
        self._residents = {tier: Residents() for tier in self.pools}
        self._duplicated = Residents()  # in the host tier and in another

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

    def hold(self, buffer: Buffer, tier: Tier) -> Hold[Block]:
        """Bring a buffer to a tier. Its contents are there after the block's ``ready`` event."""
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
                if HOST not in buffer.blocks:
                    self._copy_to_host(buffer, self.allocate(HOST, buffer.nbytes))
                if tier is DEVICE:
                    self._copy_to_device(buffer)
                return Hold(buffer.blocks[tier], tier)
            finally:
                self._settle(buffer)

    def hold_in_place(self, buffer: Buffer) -> Hold[Block | Extent]:
        """Hold the highest copy there is. Never allocates or waits."""
        with self._lock:
            for tier in (DEVICE, HOST):
                if tier in buffer.blocks:
                    return Hold[Block | Extent](buffer.blocks[tier], tier)
            assert buffer.extent is not None
            return Hold[Block | Extent](buffer.extent, None)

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
        collected = False
        with self.working:
            while nbytes <= self.pools[tier].budget:
                seen = self.working.changes
                if got := attempt(nbytes):
                    return got
                if self._evict(tier, nbytes):
                    continue
                with self._lock:
                    if self.working.wait(seen, give_up=True):
                        continue
                if collected or self.working.will_retry():
                    break
                gc.collect()  # views caught in reference cycles
                collected = True
        raise self._out_of_memory(tier, nbytes)

    def _evict(self, tier: Tier, wanted: int) -> bool:
        """Drop one buffer's copy in a tier, once there is a lower one. False if none can go."""
        victim = self._claim(tier, self._duplicated) if tier is HOST else None
        if not (victim := victim or self._claim(tier, self._residents[tier])):
            return False
        try:
            if len(victim.blocks) == 1 and victim.extent is None:
                with self.recorder.phase("spill"):
                    self._spill(victim, tier)
            with self._lock:
                if not victim.blocks[tier].holds:
                    del victim.blocks[tier]
                    self._residents[tier].discard(victim)
        finally:
            self._settle(victim)
        if tier is DEVICE:
            self._write_ahead(wanted)
        return True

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
            if HOST in buffer.blocks and (DEVICE in buffer.blocks or buffer.extent):
                self._duplicated.touch(buffer)
            else:
                self._duplicated.discard(buffer)
            self.working.changed()

    def _spill(self, buffer: Buffer, tier: Tier) -> None:
        if tier is DEVICE:
            self._spill_to_host(buffer, self.allocate(HOST, buffer.nbytes))
            return
        block = buffer.blocks[HOST]
        if block.ready:
            block.ready.synchronize()
        extent = self.disk.allocate(block.nbytes)
        extent.append(arrays.view(block.address, block.nbytes).data)
        buffer.extent = extent
        self.recorder.add("spilled_to_disk_bytes", buffer.nbytes)

    def _spill_to_host(self, buffer: Buffer, target: Block) -> None:
        self._copy_to_host(buffer, target)
        self.recorder.add("spilled_to_host_bytes", buffer.nbytes)
        host = self.pools[HOST]
        host.grow_ahead(max(2 * buffer.nbytes, 8 * host.slabs.size))

    def _write_ahead(self, wanted: int) -> None:
        """Start copying the next victims down, to keep the bus busy while the caller computes."""

        def next_in_line(buffer: Buffer) -> bool:
            nonlocal wanted
            within = wanted > 0
            wanted -= buffer.nbytes
            return within and HOST not in buffer.blocks and buffer.extent is None

        if buffer := self._claim(DEVICE, self._residents[DEVICE], next_in_line):
            try:
                if target := self.pools[HOST].try_allocate(buffer.nbytes):
                    self._spill_to_host(buffer, target)
            finally:
                self._settle(buffer)

    # The copies need the buffer to be marked as moving.

    def _copy_to_host(self, buffer: Buffer, target: Block) -> None:
        if self.gpu and DEVICE in buffer.blocks:
            self._cross_bus(self.gpu, target, buffer.blocks[DEVICE], HOST)
        else:
            assert buffer.extent is not None
            buffer.extent.read(0, arrays.view(target.address, target.nbytes).data)
        self._add_copy(buffer, HOST, target)

    def _copy_to_device(self, buffer: Buffer) -> None:
        assert self.gpu is not None
        target = self.allocate(DEVICE, buffer.nbytes)
        self.gpu.up.wait_event(self.gpu.record(self.gpu.home))
        self._cross_bus(self.gpu, target, buffer.blocks[HOST], DEVICE)
        self._add_copy(buffer, DEVICE, target)

    def _cross_bus(self, gpu: Gpu, target: Block, source: Block, toward: Tier) -> None:
        stream, pinned = (gpu.down, target) if toward is HOST else (gpu.up, source)
        if source.ready:
            stream.wait_event(source.ready)
        for offset, length in self.pools[HOST].spans(pinned.address, source.nbytes):
            gpu.copy(target.address + offset, source.address + offset, length, stream)
        target.ready = fence(gpu, stream, (source, target))

    def _add_copy(self, buffer: Buffer, tier: Tier, block: Block) -> None:
        with self._lock:
            buffer.blocks[tier] = block
            self._residents[tier].touch(buffer)

    def _out_of_memory(self, tier: Tier, nbytes: int) -> OutOfMemory:
        pool = self.pools[tier]
        with self._lock:
            held = sum(b.nbytes for b in self._residents[tier] if b.blocks[tier].holds)
        busy = pool.busy_bytes()
        message = (
            f"cannot get {format_size(nbytes)} of {tier.value} memory from a budget of "
            f"{format_size(pool.budget)}: reservations and borrowed inputs hold "
            f"{format_size(pool.charged)}, tables in use and their views {format_size(held)}, and "
            f"arrays and working space {format_size(max(busy - held, 0))}"
        )
        if tier is DEVICE and pool.charged + busy + nbytes + pool.slabs.size <= pool.budget:
            return OutOfMemory(f"{message}. Something else has filled the GPU; stop it")
        return OutOfMemory(f"{message}. Raise {tier.value}_memory, or hold less at once")
