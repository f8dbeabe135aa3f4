"""The seam for whoever keeps buffers held until the manager needs their room."""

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
