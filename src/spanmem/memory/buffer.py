"""Immutable bytes that may lie in any tier, and the holds that keep them still."""

import enum
import weakref
from typing import Generic, TypeVar

from spanmem.memory.block import Block
from spanmem.memory.pools.disk import Extent


class Tier(enum.Enum):
    DEVICE = "device"
    HOST = "host"


class Buffer:
    """Has a copy in at least one tier. Freed with its last reference.

    Only the manager touches these fields, under its lock. Everyone else takes a `Pin`.
    """

    __slots__ = ("__weakref__", "blocks", "extent", "move", "nbytes", "rewritten")

    def __init__(self, tier: Tier, copy: Block | Extent) -> None:
        """``tier`` is that of a block."""
        self.nbytes = copy.nbytes
        self.blocks = {tier: copy} if isinstance(copy, Block) else {}
        self.extent = copy if isinstance(copy, Extent) else None
        self.move: object = None
        """Identifies its latest move between tiers, which may have ended."""
        self.rewritten: Tier | None = None
        """Where it was written to while it was moving, so that its other copies must go."""


class UnmanagedBuffer(Buffer):
    """Over a caller's own memory, which the manager does not know of and so never moves."""

    __slots__ = ()


Copy = TypeVar("Copy", Block, Block | Extent)


class Pin(Generic[Copy]):
    """Keeps one copy of a buffer where it is, until `release` or until it is collected."""

    __slots__ = ("__weakref__", "_mark", "copy", "tier")

    def __init__(self, copy: Copy, tier: Tier | None) -> None:
        """``tier`` is None for the disk."""
        self.copy: Copy = copy
        self.tier = tier
        self._mark: object = weakref.ref(self, copy.pins.discard)
        copy.pins.add(self._mark)

    def release(self) -> None:
        if hasattr(self, "copy"):
            self.copy.pins.discard(self._mark)
            del self.copy
