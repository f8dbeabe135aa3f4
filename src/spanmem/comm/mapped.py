"""The lane through mapped device memory, between GPU ranks on one host."""

import contextlib
import threading
from collections import defaultdict

from spanmem.comm.descriptors import Descriptors
from spanmem.comm.lane import Conversation
from spanmem.device.gpu import DriverError, Gpu
from spanmem.memory.block import Block
from spanmem.memory.buffer import Hold, Tier
from spanmem.memory.device_slabs import DeviceSlabs, ForeignSlab
from spanmem.memory.disk import Extent
from spanmem.memory.manager import Manager
from spanmem.memory.pool import Pool


class MappedLane:
    """The receiver maps the sender's slabs, once each, and copies from them.

    Between GPUs that cannot reach each other, the first transfer finds that out and the rest go
    another way.
    """

    def __init__(self, memory: Manager, gpu: Gpu, descriptors: Descriptors) -> None:
        self._gpu, self._descriptors = gpu, descriptors
        pool = memory.pools[Tier.DEVICE]
        assert isinstance(pool, Pool) and isinstance(pool.slabs, DeviceSlabs)
        self._pool, self._slabs = pool, pool.slabs
        self._unreachable: set[int] = set()
        self._borrowers: defaultdict[int, set[int]] = defaultdict(set)
        self._mapped: dict[tuple[int, int], ForeignSlab] = {}
        self._lock = threading.Lock()
        self._export = descriptors.offer(self._on_export)
        self._recall = descriptors.offer(self._on_recall)
        self._slabs.on_release = self._recall_everywhere

    def carries(self, peer: int, source: Block | Extent) -> bool:
        ours = isinstance(source, Block) and self._pool.owns(source.address)
        return ours and peer not in self._unreachable

    def send(self, talk: Conversation, source: Hold[Block | Extent]) -> bool:
        block = source.copy
        assert isinstance(block, Block)
        spans = self._pool.spans(block.address, block.nbytes)
        parts = [(*self._slabs.locate(block.address + at), length) for at, length in spans]
        if block.ready:
            block.ready.synchronize()
        talk.say((self._slabs.size, parts))
        if (answer := talk.hear()) == "cannot map":
            self._unreachable.add(talk.peer)
        return bool(answer == "copied")

    def receive(self, talk: Conversation, target: Block | Extent, tier: Tier) -> bool:
        gpu = self._gpu
        size, parts = talk.hear()
        if tier is not Tier.DEVICE or isinstance(target, Extent):
            talk.say("no room on the device")
            return False
        try:
            sources = [self._map(talk.peer, number, size) + offset for number, offset, _ in parts]
        except DriverError:
            talk.say("cannot map")
            return False
        gpu.across.wait_event(gpu.record(gpu.home))
        address = target.address
        for source, (_, _, length) in zip(sources, parts, strict=True):
            gpu.copy(address, source, length, gpu.across)
            address += length
        gpu.record(gpu.across).synchronize()
        talk.say("copied")
        return True

    def _map(self, peer: int, number: int, nbytes: int) -> int:
        with self._lock:
            if (peer, number) not in self._mapped:
                with self._descriptors.ask(peer, self._export, number) as descriptor:
                    self._mapped[peer, number] = ForeignSlab(self._gpu, descriptor, nbytes)
            return self._mapped[peer, number].address

    def _on_export(self, peer: int, number: int) -> int:
        self._borrowers[number].add(peer)
        return self._slabs.export(number)

    def _recall_everywhere(self, number: int) -> None:
        for peer in self._borrowers.pop(number, ()):
            with (
                contextlib.suppress(ConnectionError),
                self._descriptors.ask(peer, self._recall, number),
            ):
                pass

    def _on_recall(self, peer: int, number: int) -> None:
        # Without the lock: its holder may be waiting for a connection that a recall of ours is on.
        if slab := self._mapped.pop((peer, number), None):
            slab.close()

    def close(self) -> None:
        self._slabs.on_release = lambda number: None
        for key in list(self._mapped):
            self._on_recall(*key)
