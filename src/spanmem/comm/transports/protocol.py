"""The interface of a transport. ``tests/comm/contract.py`` holds each implementation to it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

MAX_MESSAGE_BYTES = 64 << 20
"""The size of the longest control message. A peer that sends a longer one is counted as lost."""
LINGER_SECONDS = 2.0
"""How long a transport that has sent everything waits for its peers to hang up too."""

# Two of the reasons that `OnLoss` is given.
DIED = "died"
OVERSIZED = f"sent a control message of more than {MAX_MESSAGE_BYTES >> 20} MiB"

OnMessage = Callable[[int, bytes], None]
"""Takes a peer and a control message from it."""
OnLoss = Callable[[int, str], None]
"""Takes a peer that is lost, and words that complete "rank 3 ..." to say what happened."""


class TransferChannel(Protocol):
    """A channel for small, ordered notes between the two ends of one payload's transfer."""

    @property
    def peer(self) -> int:
        """The rank at the other end."""

    @property
    def number(self) -> int:
        """The sender's serial number for the transfer, which is the same at both ends."""

    @property
    def aborted(self) -> bool:
        """Whether the other end has given up or gone."""

    def send(self, note: object) -> None:
        """Send a note, without blocking."""

    def receive(self) -> Any:
        """Wait for the next note. Raises `ConnectionError` once the transfer is aborted."""


def aborted_by(peer: int) -> ConnectionError:
    """Return the error to raise once a `TransferChannel` is aborted."""
    return ConnectionError(f"rank {peer} ended the transfer")


class Transport(Protocol):
    """Carries reliable, ordered messages between ranks that have proved they belong to the job.

    It also carries payloads in host memory, for ranks that share no faster lane.
    """

    @property
    def name(self) -> str:
        """The name that settings and statistics use, such as "tcp"."""

    @property
    def contact(self) -> object:
        """What the other ranks need in order to reach this one, in JSON's types."""

    @property
    def max_piece_bytes(self) -> int:
        """The size of the longest piece that `write` takes."""

    def connect(self, contacts: Sequence[Any]) -> None:
        """Connect to every rank's ``contact``. All ranks call this. Raises `RankFailed`."""

    def start(self, on_message: OnMessage, on_loss: OnLoss) -> None:
        """Start receiving. Both callbacks run on the transport's thread, and must not block.

        ``on_loss`` is called once for a peer that has gone or fallen silent, after its last
        message.
        """

    def send(self, peer: int, message: bytes) -> None:
        """Send a control message. This never blocks or raises: one to a lost peer is dropped."""

    def write(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        """Send each piece before taking the next, and return once the peer has read them all.

        Several threads may write at once. Raises `ConnectionError` if the transfer is aborted.
        """

    def read(self, channel: TransferChannel, pieces: Iterable[memoryview]) -> None:
        """Receive what the peer passes to `write`, into pieces of the same lengths, in turn."""

    def close(self) -> None:
        """Deliver what is queued, as far as the peers still listen, and stop."""
