"""The lane through mapped device memory, between GPU ranks on one host."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Collection

from spanmem.comm.lanes.protocol import PinnedSource
from spanmem.comm.lanes.pull import PullLane
from spanmem.comm.transports.descriptors import DescriptorServer, DescriptorService
from spanmem.device.gpu import DriverError, Gpu
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.device_slabs import DeviceSlabs, Mirror
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime.runtime import Runtime

_Location = tuple[int, int, int, list[int]]
"""The size and count of a pool's places, a block's offset among them, and the slabs under it."""


def can_map(runtime: Runtime) -> bool:
    pool = runtime.memory.pools.get(Tier.DEVICE)
    return isinstance(pool, SlabPool) and isinstance(pool.slabs, DeviceSlabs)


class MappedLane(PullLane):
    """The receiver maps the sender's slabs, once each, and copies from them."""

    name, tier = "mapped", Tier.DEVICE

    def __init__(
        self, runtime: Runtime, gpu: Gpu, descriptors: DescriptorServer, peers: Collection[int]
    ) -> None:
        super().__init__(peers)
        self._gpu, self._descriptors = gpu, descriptors
        pool = runtime.memory.pools[Tier.DEVICE]
        assert isinstance(pool, SlabPool) and isinstance(pool.slabs, DeviceSlabs)
        self._pool, self._slabs = pool, pool.slabs
        self._borrowers: defaultdict[int, set[int]] = defaultdict(set)
        self._mirrors: dict[int, Mirror] = {}
        self._lock = threading.Lock()
        descriptors.services |= {
            DescriptorService.EXPORT: self._on_export,
            DescriptorService.RECALL: self._on_recall,
        }
        self._slabs.on_release += (self._recall_everywhere,)

    def carries(self, source: PinnedSource, goal: Tier | None) -> bool:
        ours = isinstance(source.copy, Block) and self._pool.owns(source.copy.address)
        return ours and goal is Tier.DEVICE

    def locate(self, block: Block) -> _Location:
        slabs = self._slabs
        numbers = slabs.behind(block.address, block.nbytes)
        return slabs.size, slabs.count, block.address - slabs.base, numbers

    def pull(self, peer: int, location: _Location, target: Block) -> bool:
        gpu = self._gpu
        try:
            source = self._map(peer, *location)
        except DriverError:
            return False
        if not gpu.default_stream.done:
            gpu.peer_stream.wait_event(gpu.record(gpu.default_stream))
        gpu.copy(target.address, source, target.nbytes, gpu.peer_stream)
        gpu.record(gpu.peer_stream).synchronize()
        return True

    def _map(self, peer: int, size: int, count: int, offset: int, numbers: list[int]) -> int:
        with self._lock:
            if peer not in self._mirrors:
                self._mirrors[peer] = Mirror(self._gpu, size, count)
            mirror = self._mirrors[peer]
        for number in numbers:
            if number not in mirror.handles:
                with self._descriptors.request(
                    peer, DescriptorService.EXPORT, number
                ) as descriptor:
                    mirror.adopt(number, descriptor)
        mirror.arrange(offset // size, numbers)
        return mirror.base + offset

    def _on_export(self, peer: int, number: int) -> int:
        self._borrowers[number].add(peer)
        return self._slabs.export(number)

    def _recall_everywhere(self, number: int) -> None:
        for peer in self._borrowers.pop(number, ()):
            with (
                contextlib.suppress(ConnectionError),
                self._descriptors.request(peer, DescriptorService.RECALL, number),
            ):
                pass

    def _on_recall(self, peer: int, number: int) -> None:
        if mirror := self._mirrors.get(peer):
            mirror.forget(number)

    def close(self) -> None:
        kept = (other for other in self._slabs.on_release if other != self._recall_everywhere)
        self._slabs.on_release = tuple(kept)
        while self._mirrors:
            self._mirrors.popitem()[1].close()
