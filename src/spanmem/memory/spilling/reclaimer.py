"""The seams for others that keep memory: a tenant, who gives it up on demand, and stores."""

from collections.abc import Generator
from typing import Protocol

from spanmem.memory.buffer import Tier


class Reclaimer(Protocol):
    """A Dask worker's store. A thread that is short of memory calls it, with no lock held."""

    def evict_one(self, tier: Tier) -> bool:
        """Move what is needed last out of a tier. False if nothing can go."""

    def reclaim(self) -> None:
        """Loosen the device memory that only a costly search finds, before an allocation fails."""

    def wait_for_retries(self) -> Generator[None]:
        """Yields each time that other work has ended, and stops when no more will."""
