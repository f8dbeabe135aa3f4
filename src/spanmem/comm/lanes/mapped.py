"""The lane through mapped device memory, between GPU ranks on one host."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from spanmem.comm.lanes.protocol import PinnedSource
from spanmem.comm.lanes.pull import PullLane
from spanmem.comm.transports.descriptors import DescriptorServer, DescriptorService
from spanmem.device.gpu import DriverError, Gpu
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.device_slabs import DeviceSlabs, PeerSlabs
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime.runtime import Runtime


class _BlockLocation(NamedTuple):
    """Where a block lies in the sender's device pool."""

    slab_bytes: int
    pool_slabs: int
    """The number of slabs for which the pool has reserved addresses."""
    offset: int
    """The block's distance from the start of those addresses."""
    slab_numbers: list[int]
    """The slabs that back the block, in order."""


def can_map(runtime: Runtime) -> bool:
    """Return whether other processes can map this rank's device pool, which they cannot RMM's."""
    pool = runtime.memory.pools.get(Tier.DEVICE)
    return isinstance(pool, SlabPool) and isinstance(pool.slabs, DeviceSlabs)


class MappedLane(PullLane):
    """The receiver maps the sender's slabs, once each, and copies from them.

    A mapping keeps a slab's memory allocated, so before the sender releases a slab it has the ranks
    that imported it unmap it.
    """

    name = "mapped"
    tier = Tier.DEVICE

    def __init__(
        self, runtime: Runtime, gpu: Gpu, descriptors: DescriptorServer, peers: Collection[int]
    ) -> None:
        super().__init__(peers)
        pool = runtime.memory.pools[Tier.DEVICE]
        assert isinstance(pool, SlabPool) and isinstance(pool.slabs, DeviceSlabs)
        self._gpu = gpu
        self._descriptors = descriptors
        self._pool = pool
        self._slabs = pool.slabs
        self._importers_by_slab: defaultdict[int, set[int]] = defaultdict(set)
        self._mirrors: dict[int, PeerSlabs] = {}
        """This rank's mapping of each peer's pool."""
        self._lock = threading.Lock()
        descriptors.services[DescriptorService.EXPORT] = self._on_export
        descriptors.services[DescriptorService.RECALL] = self._on_recall
        self._slabs.on_release += (self._recall_slab,)

    def carries(self, source: PinnedSource, target_tier: Tier | None) -> bool:
        is_in_pool = isinstance(source.copy, MemoryBlock) and self._pool.owns(source.copy.address)
        return is_in_pool and target_tier is Tier.DEVICE

    def locate(self, block: MemoryBlock) -> _BlockLocation:
        slabs = self._slabs
        return _BlockLocation(
            slab_bytes=slabs.size,
            pool_slabs=slabs.count,
            offset=block.address - slabs.base,
            slab_numbers=slabs.slabs_under(block.address, block.nbytes),
        )

    def copy_from_peer(self, peer: int, location: _BlockLocation, target: MemoryBlock) -> bool:
        gpu = self._gpu
        try:
            source = self._map(peer, location)
        except DriverError:
            return False
        if not gpu.default_stream.done:  # the target's last user may still be at work
            gpu.peer_stream.wait_event(gpu.record(gpu.default_stream))
        gpu.copy(target.address, source, target.nbytes, gpu.peer_stream)
        gpu.record(gpu.peer_stream).synchronize()
        return True

    def close(self) -> None:
        hooks = self._slabs.on_release
        self._slabs.on_release = tuple(hook for hook in hooks if hook != self._recall_slab)
        while self._mirrors:
            _, mirror = self._mirrors.popitem()
            mirror.close()

    def _map(self, peer: int, location: _BlockLocation) -> int:
        """Map the slabs under a peer's block, and return the block's address in this process."""
        with self._lock:
            if peer not in self._mirrors:
                self._mirrors[peer] = PeerSlabs(self._gpu, location.slab_bytes, location.pool_slabs)
            mirror = self._mirrors[peer]
        for slab in location.slab_numbers:
            if slab not in mirror.handles:
                with self._descriptors.request(peer, DescriptorService.EXPORT, slab) as descriptor:
                    mirror.import_slab(slab, descriptor)
        mirror.map_slabs(location.offset // location.slab_bytes, location.slab_numbers)
        return mirror.base + location.offset

    def _on_export(self, peer: int, slab: int) -> int:
        self._importers_by_slab[slab].add(peer)
        return self._slabs.export(slab)

    def _recall_slab(self, slab: int) -> None:
        for peer in self._importers_by_slab.pop(slab, ()):
            with (
                contextlib.suppress(ConnectionError),
                self._descriptors.request(peer, DescriptorService.RECALL, slab),
            ):
                pass

    def _on_recall(self, peer: int, slab: int) -> None:
        if mirror := self._mirrors.get(peer):
            mirror.release_slab(slab)
