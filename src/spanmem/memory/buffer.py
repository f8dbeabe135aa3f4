"""Spillable buffers, and the pins that keep one of their copies in place."""

import enum
import weakref
from typing import Generic, TypeVar

from spanmem.memory.block import MemoryBlock
from spanmem.memory.pools.disk import Extent


class Tier(enum.Enum):
    """A kind of memory that has a budget. The disk, below both, has none."""

    DEVICE = "device"
    HOST = "host"


class Buffer:
    """Immutable bytes that have a copy in at least one tier or on the disk.

    A buffer is freed with its last reference. Only the memory manager touches its fields, under its
    lock. Everyone else takes a `Pin`.
    """

    __slots__ = ("__weakref__", "blocks", "extent", "move", "nbytes", "rewritten")

    def __init__(self, tier: Tier, copy: MemoryBlock | Extent) -> None:
        """Start with one copy. If that is a block, ``tier`` is where it lies."""
        self.nbytes = copy.nbytes
        self.blocks = {tier: copy} if isinstance(copy, MemoryBlock) else {}
        self.extent = copy if isinstance(copy, Extent) else None
        self.move: object = None
        """Identifies its latest move between tiers, which may have ended."""
        self.rewritten: Tier | None = None
        """Where it was written to while it was moving, so that its other copies must go."""


class UnmanagedBuffer(Buffer):
    """A buffer over a caller's own memory, which the memory manager never moves."""

    __slots__ = ()


Copy = TypeVar("Copy", MemoryBlock, MemoryBlock | Extent)


class Pin(Generic[Copy]):
    """Keeps one copy of a buffer from eviction, until `release` or until it is collected."""

    __slots__ = ("__weakref__", "_mark", "copy", "tier")

    def __init__(self, copy: Copy, tier: Tier | None) -> None:
        """Pin a copy in ``tier``, which is None for the disk."""
        self.copy: Copy = copy
        self.tier = tier
        self._mark: object = weakref.ref(self, copy.pins.discard)
        copy.pins.add(self._mark)

    def release(self) -> None:
        if hasattr(self, "copy"):
            self.copy.pins.discard(self._mark)
            del self.copy
