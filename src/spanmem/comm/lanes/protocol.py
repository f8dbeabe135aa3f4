"""The interface of a lane, and what the lanes have in common."""

from typing import Protocol

from spanmem.comm.transports.protocol import TransferChannel
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Pin, Tier
from spanmem.memory.pools.disk import CHECKED_BYTES, Extent
from spanmem.memory.pools.ranges import round_up

MAX_SENDS = 4
"""The most transfers that a rank sends at once."""
MAX_RECEIVES = 3
"""The most transfers that a rank receives at once."""

PinnedSource = Pin[MemoryBlock | Extent]
"""A buffer to send, which cannot move from the memory or the disk where it lies."""


class Lane(Protocol):
    """Moves one buffer from one rank to another.

    Both ends run on threads of their own, and the receiver has allocated its ``target`` already. So
    neither may allocate, or wait for anything but the other. ``target_tier`` is the tier of the
    target, or None if it is on the disk.
    """

    @property
    def name(self) -> str:
        """The name that settings and statistics use."""

    def reaches(self, peer: int) -> bool:
        """Return whether this lane leads to a rank."""

    def carries(self, source: PinnedSource, target_tier: Tier | None) -> bool:
        """Return whether this lane can move a buffer from where it lies into that tier."""

    def send(
        self, channel: TransferChannel, source: PinnedSource, target_tier: Tier | None
    ) -> bool:
        """Return once the receiver has done with the source: False if it could not use it."""

    def receive(
        self, channel: TransferChannel, target: MemoryBlock | Extent, target_tier: Tier | None
    ) -> bool:
        """Return once the target is filled, or False to have the sender try its next lane."""

    def close(self) -> None:
        """Release the lane's resources. No transfer is under way."""


def staging_buffer_bytes(host_budget: int, count: int) -> int:
    """Return the size for each of a lane's staging buffers, which share 1/16 of the budget."""
    return min(round_up(host_budget // 16 // count, CHECKED_BYTES), 4 << 20)


def filled_block(source: PinnedSource) -> MemoryBlock:
    """Return the block of a source that lies in memory, once the work that fills it has ended."""
    block = source.copy
    assert isinstance(block, MemoryBlock)
    if block.ready:
        block.ready.synchronize()
    return block
