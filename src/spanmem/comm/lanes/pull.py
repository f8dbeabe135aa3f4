"""What the lanes share on which the receiver copies straight from the sender's memory."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from spanmem.comm.lanes.protocol import PinnedSource, TransferChannel, ended_by, finished_block
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent


class PullLane(ABC):
    """A `Lane` within one ``tier``. Where a pull proves impossible, the rest go another way."""

    name: str
    tier: Tier

    def __init__(self, peers: Collection[int]) -> None:
        self._peers = set(peers)

    @abstractmethod
    def locate(self, block: Block) -> Any:
        """Where the receiver finds a block."""

    @abstractmethod
    def pull(self, peer: int, location: Any, target: Block) -> bool:
        """Returns once the target is whole, or False if this lane cannot fill it."""

    def reaches(self, peer: int) -> bool:
        return peer in self._peers

    def carries(self, source: PinnedSource, goal: Tier | None) -> bool:
        return source.tier is goal is self.tier

    def send(self, talk: TransferChannel, source: PinnedSource, goal: Tier | None) -> bool:
        talk.say(self.locate(finished_block(source)))
        if not (pulled := talk.hear()):
            self._peers.discard(talk.peer)
        return bool(pulled)

    def receive(self, talk: TransferChannel, target: Block | Extent, goal: Tier | None) -> bool:
        assert isinstance(target, Block)
        talk.say(pulled := self.take(talk, talk.hear(), target))
        return pulled

    def take(self, talk: TransferChannel, location: Any, target: Block) -> bool:
        pulled = self.pull(talk.peer, location, target)
        if talk.over:  # so the sender may have reused its memory meanwhile
            raise ended_by(talk.peer)
        return pulled
