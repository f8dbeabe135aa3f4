"""The interface of an owner of memory who can give some up on demand."""

from collections.abc import Generator
from typing import Protocol

from spanmem.memory.buffer import Tier


class Reclaimer(Protocol):
    """A Dask worker's store. A thread that is short of memory calls it, with no lock held."""

    def evict_one(self, tier: Tier) -> bool:
        """Move what is needed last out of a tier. Return False if nothing can go."""

    def reclaim(self) -> None:
        """Make spillable the device memory that only a costly search finds, as a last resort."""

    def wait_for_retries(self) -> Generator[None]:
        """Yield each time that other work has ended, and stop when no more will."""
