"""The base of the lanes on which the receiver copies straight from the sender's memory."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from spanmem.comm.lanes.protocol import PinnedSource, filled_block
from spanmem.comm.transports.protocol import TransferChannel, aborted_by
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent


class PullLane(ABC):
    """A `Lane` within one ``tier``: the sender says where a block lies, and the receiver copies it.

    Once a pull proves impossible, the lane no longer reaches that peer.
    """

    name: str
    tier: Tier

    def __init__(self, peers: Collection[int]) -> None:
        self._peers = set(peers)

    @abstractmethod
    def locate(self, block: MemoryBlock) -> Any:
        """Return a block's location, in a form that the receiver's `copy_from_peer` takes."""

    @abstractmethod
    def copy_from_peer(self, peer: int, location: Any, target: MemoryBlock) -> bool:
        """Return once the target is filled, or return False if this lane cannot fill it."""

    def reaches(self, peer: int) -> bool:
        return peer in self._peers

    def carries(self, source: PinnedSource, target_tier: Tier | None) -> bool:
        return source.tier is target_tier is self.tier

    def send(
        self, channel: TransferChannel, source: PinnedSource, target_tier: Tier | None
    ) -> bool:
        channel.send(self.locate(filled_block(source)))
        was_pulled = bool(channel.receive())
        if not was_pulled:
            self._peers.discard(channel.peer)
        return was_pulled

    def receive(
        self, channel: TransferChannel, target: MemoryBlock | Extent, target_tier: Tier | None
    ) -> bool:
        assert isinstance(target, MemoryBlock)
        location = channel.receive()
        was_pulled = self.pull(channel, location, target)
        channel.send(was_pulled)
        return was_pulled

    def pull(self, channel: TransferChannel, location: Any, target: MemoryBlock) -> bool:
        """Call `copy_from_peer`, and raise if the sender may have reused its memory meanwhile."""
        was_pulled = self.copy_from_peer(channel.peer, location, target)
        if channel.aborted:
            raise aborted_by(channel.peer)
        return was_pulled
