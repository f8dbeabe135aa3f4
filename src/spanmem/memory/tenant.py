"""The seams for others that keep memory: a tenant, who gives it up on demand, and stores."""

from collections.abc import Generator
from typing import Protocol

from spanmem.memory.buffer import Tier


class Tenant(Protocol):
    """A Dask worker's store. A thread that is short of memory calls it, with no lock held."""

    def evict_one(self, tier: Tier) -> bool:
        """Move what is needed last out of a tier. False if nothing can go."""

    def dig(self) -> None:
        """Loosen the device memory that only a costly search finds, before an allocation fails."""

    def more_chances(self) -> Generator[None]:
        """Yields each time that other work has ended, and stops when no more will."""


class Store(Protocol):
    """Rows that the GPU may still be working on."""

    def before_barrier(self) -> None:
        """Finish what other ranks must see after it."""

    def report(self) -> None:
        """Add to the statistics what the device has counted."""
