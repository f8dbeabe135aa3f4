"""The seam between ranks and whatever connects them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from spanmem.comm.lanes.protocol import TransferChannel

MAX_MESSAGE_BYTES = 64 << 20
"""Of a control message. A peer that sends a longer one is lost."""
LINGER_SECONDS = 2.0
"""How long a transport that has sent everything waits for its peers to hang up too."""
DIED = "died"
OVERSIZED = f"sent a control message of more than {MAX_MESSAGE_BYTES >> 20} MiB"

OnMessage = Callable[[int, bytes], None]
OnLoss = Callable[[int, str], None]


class Transport(Protocol):
    """Reliable, ordered messages between ranks that have proved that they belong to the job, and
    payloads in host memory for ranks that share no faster lane.
    """

    @property
    def name(self) -> str: ...

    @property
    def contact(self) -> object:
        """What the others need in order to reach this rank, in JSON's types."""

    @property
    def most_piece_bytes(self) -> int:
        """The longest piece that `write` takes."""

    def connect(self, contacts: Sequence[Any]) -> None:
        """All ranks call this with every rank's contact. Raises `RankFailed`."""

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        """Both are called on the transport's thread with the peer, and must not block.

        ``on_loss`` is called once for a peer that has gone or fallen silent, after its last
        message, with what happened in words.
        """

    def send(self, peer: int, message: bytes) -> None:
        """Never blocks or raises. A message to a lost peer is dropped."""

    def write(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        """Send each piece before taking the next, and return once the peer has read them all.

        Several threads may write at once. Raises `ConnectionError` if the talk ends first.
        """

    def read(self, talk: TransferChannel, pieces: Iterable[memoryview]) -> None:
        """The other end of `write`: fill pieces of the same lengths, one after another."""

    def close(self) -> None:
        """Deliver what is queued, as far as the peers still listen, and stop."""
