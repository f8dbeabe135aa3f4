"""Moves buffers between the tiers."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from spanmem.device import forks
from spanmem.device.gpu import Gpu
from spanmem.errors import OutOfMemory
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.memory.pools.disk import DiskPool, Extent
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.memory.spilling.copier import TierCopier
from spanmem.memory.spilling.lru import LruBuffers
from spanmem.memory.spilling.operations import ActiveOperations
from spanmem.stats import Recorder

DEVICE, HOST = Tier.DEVICE, Tier.HOST


class BufferMover(ABC):
    """The part of the `MemoryManager` that tracks each buffer's copies, and moves them.

    No lock is held during a copy. Instead, a buffer has at most one move under way.
    """

    def __init__(
        self, gpu: Gpu | None, host: SlabPool, spill_dir: str | None, recorder: Recorder
    ) -> None:
        self.gpu, self._host = gpu, host
        self.recorder = recorder
        self.disk = DiskPool(spill_dir, self.recorder)
        self.copier = TierCopier(gpu, host, self.disk)
        self._lock = threading.RLock()
        self.operations = ActiveOperations(self._lock)
        self._residents = {tier: LruBuffers() for tier in ((HOST, DEVICE) if gpu else (HOST,))}
        self._duplicated = LruBuffers()  # in the host tier and in another
        self._moves: set[object] = set()  # those under way; see `Buffer.move`
        forks.guard(self, forks.BOOKKEEPING)
        forks.renew(self.recorder)
        forks.in_child(self, BufferMover.forget_moves)

    def forget_moves(self) -> None:
        """Drop the moves under way at a fork. That is safe, since no half-made copy is listed."""
        self._moves.clear()

    @abstractmethod
    def allocate(self, tier: Tier, nbytes: int) -> MemoryBlock: ...

    @abstractmethod
    def _pageable(self, nbytes: int) -> MemoryBlock: ...

    def activate(self) -> None:
        """Make the rank's GPU, if it has one, the calling thread's device."""
        if self.gpu:
            self.gpu.activate()

    def make_spillable(self, tier: Tier, filled: MemoryBlock | Extent) -> Buffer:
        """Return a buffer over a filled block, which the caller should then drop."""
        buffer = Buffer(tier, filled)
        with self._lock:
            if buffer.blocks:
                self._residents[tier].touch(buffer)
            self.operations.changed()
        return buffer

    def pin(self, buffer: Buffer, tier: Tier, *, pageable: bool = False) -> Pin[MemoryBlock]:
        """Bring a buffer to a tier and pin it. Its contents are there after the block's ``ready``.

        A ``pageable`` copy is read from the disk into ordinary memory, which overdraws the budget
        if it must. Other libraries can give that to CUDA, which refuses a range across two slabs.
        """
        move = object()
        try:
            with self._lock:
                while tier not in buffer.blocks and buffer.move in self._moves:
                    self.operations.wait(self.operations.changes, give_up=False)
                if buffer.rewritten and buffer.move not in self._moves:
                    self._drop_outdated(buffer)
                if tier in buffer.blocks:
                    self._residents[tier].touch(buffer)
                    return Pin(buffer.blocks[tier], tier)
                buffer.move = move
                self._moves.add(move)
            return self.operations.run(lambda: self._fetch(buffer, tier, pageable))
        finally:
            self._moves.discard(move)

    def pin_in_place(self, buffer: Buffer) -> Pin[MemoryBlock | Extent]:
        """Pin the highest copy that there is. This never allocates or waits."""
        with self._lock:
            for tier in (DEVICE, HOST):
                if tier in buffer.blocks:
                    return Pin(buffer.blocks[tier], tier)
            assert buffer.extent is not None
            return Pin(buffer.extent, None)

    def pin_block(
        self, buffer: Buffer, tier: Tier, block: MemoryBlock, *, rewritten: bool
    ) -> Pin[MemoryBlock] | None:
        """Pin ``block`` if it is still the buffer's copy in a tier. This never allocates or waits.

        If it may have been ``rewritten``, the other copies are dropped.
        """
        with self._lock:
            if buffer.blocks.get(tier) is not block:
                return None
            if rewritten:
                buffer.rewritten = tier
                if buffer.move not in self._moves:
                    self._drop_outdated(buffer)
            return Pin(block, tier)

    def spillable_bytes(self, tier: Tier) -> int:
        """Return the size of all the buffers in a tier, pinned or not."""
        with self._lock:
            return self._residents[tier].nbytes()

    def evict(self, buffer: Buffer, tier: Tier) -> bool:
        """Drop a buffer's copy in a tier, once there is a lower one. Return whether it could go."""
        return self.operations.run(lambda: self._evict_first(tier, [buffer]))

    def _pinned_bytes(self, tier: Tier) -> int:
        with self._lock:
            return sum(b.nbytes for b in self._residents[tier] if b.blocks[tier].pins)

    def _evict_first(self, tier: Tier, among: Iterable[Buffer]) -> bool:
        return self._move_first(tier, among, lambda buffer: self._evict(buffer, tier))

    def _move_first(
        self,
        tier: Tier,
        among: Iterable[Buffer],
        action: Callable[[Buffer], None],
        wanted: Callable[[Buffer], bool] = bool,
    ) -> bool:
        """Apply ``action`` to the first wanted buffer that may leave a tier, if there is one."""
        move = object()
        try:
            with self._lock:
                for buffer in among:
                    idle = tier in buffer.blocks and not buffer.blocks[tier].pins
                    if idle and buffer.move not in self._moves and wanted(buffer):
                        buffer.move = move
                        self._moves.add(move)
                        break
                else:
                    return False
            try:
                action(buffer)
            finally:
                self._finish_move(buffer)
            return True
        finally:
            self._moves.discard(move)  # an error may have kept `_finish_move` from running

    def _finish_move(self, buffer: Buffer) -> None:
        """End a buffer's move, and wake the threads that wait for it."""
        with self._lock:
            self._drop_outdated(buffer)
            self._moves.discard(buffer.move)
            if HOST in buffer.blocks and (DEVICE in buffer.blocks or buffer.extent):
                self._duplicated.touch(buffer)
            else:
                self._duplicated.discard(buffer)
            self.operations.changed()

    def _drop_outdated(self, buffer: Buffer) -> None:
        """Drop the other copies of a buffer that was written to. The caller holds the lock."""
        if buffer.rewritten:
            for tier in buffer.blocks.keys() - {buffer.rewritten}:
                self._residents[tier].discard(buffer)
                del buffer.blocks[tier]
            buffer.extent = buffer.rewritten = None
            self._duplicated.discard(buffer)

    def _write_ahead(self, wanted: int) -> None:
        """Start copying the next victims down, to keep the bus busy while the caller computes."""

        def next_in_line(buffer: Buffer) -> bool:
            nonlocal wanted
            within = wanted > 0
            wanted -= buffer.nbytes
            return within and HOST not in buffer.blocks and buffer.extent is None

        def copy_down(buffer: Buffer) -> None:
            if target := self._host.try_allocate(buffer.nbytes):
                self._spill_to_host(buffer, target)

        if wanted:
            self._move_first(DEVICE, self._residents[DEVICE], copy_down, next_in_line)

    def _staging(self, nbytes: int) -> MemoryBlock | None:
        """Return host memory to pass through between the device and the disk, if there is room."""
        with contextlib.suppress(OutOfMemory, OSError):
            return self.allocate(HOST, nbytes)
        return None

    # The rest needs the buffer's move to be the calling thread's.

    def _fetch(self, buffer: Buffer, tier: Tier, pageable: bool) -> Pin[MemoryBlock]:
        try:
            self.activate()
            if tier is DEVICE:
                self._copy_to_device(buffer)
            elif pageable:
                self._copy_to_host(buffer, self._pageable(buffer.nbytes))
            else:
                self._copy_to_host(buffer, self.allocate(HOST, buffer.nbytes))
            return Pin(buffer.blocks[tier], tier)
        finally:
            self._finish_move(buffer)

    def _evict(self, buffer: Buffer, tier: Tier) -> None:
        if len(buffer.blocks) == 1 and buffer.extent is None:
            with self.recorder.phase("spill"):
                self._spill(buffer, tier)
        with self._lock:
            if not buffer.blocks[tier].pins and not buffer.rewritten:
                self._residents[tier].discard(buffer)
                del buffer.blocks[tier]

    def _spill(self, buffer: Buffer, tier: Tier) -> None:
        if tier is DEVICE and (target := self._staging(buffer.nbytes)):
            self._spill_to_host(buffer, target)
        else:
            buffer.extent = self.copier.write(buffer.blocks[tier], tier is DEVICE)
            self.recorder.add("spilled_to_disk_bytes", buffer.nbytes)

    def _spill_to_host(self, buffer: Buffer, target: MemoryBlock) -> None:
        self._copy_to_host(buffer, target)
        self.recorder.add("spilled_to_host_bytes", buffer.nbytes)
        self._host.grow_ahead(max(2 * buffer.nbytes, 8 * self._host.slabs.size))

    def _copy_to_host(self, buffer: Buffer, target: MemoryBlock) -> None:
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

    def _add_copy(self, buffer: Buffer, tier: Tier, block: MemoryBlock) -> None:
        with self._lock:
            self._residents[tier].touch(buffer)
            buffer.blocks[tier] = block
