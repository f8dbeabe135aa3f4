"""The interface through which ranks talk before they are connected."""

from collections.abc import Callable
from typing import Any, Protocol

from spanmem.comm.transports.protocol import Transport
from spanmem.config import Settings


class Rendezvous(Protocol):
    """A slow, private channel on which ranks exchange what they need in order to connect."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def secret(self) -> bytes:
        """The key with which the job's ranks prove themselves to each other."""

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order. Values must be of JSON's types.

        All ranks call this, and it blocks. It raises `RankFailed` if a rank is lost.
        """


TransportFactory = Callable[[Rendezvous, Settings, str], Transport]
"""Opens an engine's own transport for a rank, given the address at which to listen."""
