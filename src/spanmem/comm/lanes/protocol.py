"""The seam between the courier and the ways in which a payload can travel."""

from typing import Any, Protocol

from spanmem.memory.block import Block
from spanmem.memory.buffer import Pin, Tier
from spanmem.memory.pools.disk import CHECKED_BYTES, Extent
from spanmem.memory.pools.ranges import round_up

SENDERS, RECEIVERS = 4, 3
"""The most transfers that a rank sends, and receives, at once."""

PinnedSource = Pin[Block | Extent]


def cell_size(host_budget: int, cells: int) -> int:
    """For a lane that stages payloads in so many cells, which share a sixteenth of the budget."""
    return min(round_up(host_budget // 16 // cells, CHECKED_BYTES), 4 << 20)


def finished_block(source: PinnedSource) -> Block:
    """A source that lies in memory, once whatever fills it has ended."""
    block = source.copy
    assert isinstance(block, Block)
    if block.ready:
        block.ready.synchronize()
    return block


class TransferChannel(Protocol):
    """Ordered notes between the two ends of one transfer."""

    @property
    def peer(self) -> int: ...

    @property
    def number(self) -> int:
        """The same at both ends, and different for each of a sender's transfers."""

    @property
    def over(self) -> bool:
        """Whether the other end has given up or gone."""

    def say(self, note: object) -> None: ...

    def hear(self) -> Any:
        """Raises `ConnectionError` once the other end has given up or gone."""


def ended_by(peer: int) -> ConnectionError:
    """What to raise once a `TransferChannel` is over."""
    return ConnectionError(f"rank {peer} ended the transfer")


class Lane(Protocol):
    """Moves one buffer. Both ends run on threads of their own, and the receiver has its memory
    already, so neither may allocate or wait for anything but the other.

    A ``goal`` is the tier of that memory, or None for the disk.
    """

    @property
    def name(self) -> str: ...

    def reaches(self, peer: int) -> bool: ...

    def carries(self, source: PinnedSource, goal: Tier | None) -> bool: ...

    def send(self, talk: TransferChannel, source: PinnedSource, goal: Tier | None) -> bool:
        """Returns once the receiver has done with the source: False if it could not use it."""

    def receive(self, talk: TransferChannel, target: Block | Extent, goal: Tier | None) -> bool:
        """Returns once the target is whole, or False to have the sender try its next lane."""

    def close(self) -> None: ...
