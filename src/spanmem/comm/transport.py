"""The seam between ranks and whatever carries their control messages."""

from collections.abc import Callable
from typing import Protocol

OnMessage = Callable[[int, bytes], None]
OnLoss = Callable[[int, str], None]


class Transport(Protocol):
    """Reliable, ordered messages between ranks that have proved that they belong to the job."""

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        """Both are called on the transport's thread with the peer, and must not block.

        ``on_loss`` is called once for a peer that has gone or fallen silent, after its last
        message, with what happened in words.
        """

    def send(self, peer: int, message: bytes) -> None:
        """Never blocks or raises. A message to a lost peer is dropped."""

    def close(self) -> None:
        """Deliver what is queued, as far as the peers still listen, and stop."""
