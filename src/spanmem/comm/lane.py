"""The seam between the courier and the ways in which a payload can travel."""

from typing import Any, Protocol

from spanmem.memory.block import Block
from spanmem.memory.buffer import Hold, Tier
from spanmem.memory.disk import Extent

SENDERS = 4
"""The most transfers that a rank sends at once."""


class Conversation(Protocol):
    """Ordered notes between the two ends of one transfer."""

    @property
    def peer(self) -> int: ...

    def say(self, note: object) -> None: ...

    def hear(self) -> Any:
        """Raises `ConnectionError` once the other end has given up or gone."""


class Lane(Protocol):
    """Moves one buffer. Both ends run on threads of their own, and the receiver has its memory
    already, so neither may allocate or wait for anything but the other.
    """

    def carries(self, peer: int, source: Block | Extent) -> bool: ...

    def send(self, talk: Conversation, source: Hold[Block | Extent]) -> bool:
        """Returns once the receiver has done with the source: False if it could not use it."""

    def receive(self, talk: Conversation, target: Block | Extent, tier: Tier) -> bool:
        """Returns once the target is whole, or False to have the sender try its next lane."""

    def close(self) -> None: ...
