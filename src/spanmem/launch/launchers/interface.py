"""The interface between a session and whatever runs its ranks."""

import queue
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class RankLoss:
    """The event that a rank has died, frozen or been cut off."""

    reason: str


class Launcher(Protocol):
    """A set of running ranks, each of which has been sent its `StartRank`."""

    @property
    def size(self) -> int: ...

    @property
    def events(self) -> queue.SimpleQueue[tuple[int, object]]:
        """Pairs of a rank and a message from it, or a `RankLoss` once it has gone."""

    def import_path(self) -> list[str]:
        """Return the folders in which ranks should look for modules first."""

    def watch_heartbeats(self, timeout: float) -> None:
        """From now on, report a rank as lost after so many seconds of silence.

        Until this is called a rank may be silent for long, as it is while it imports.
        """

    def send(self, rank: int, message: object) -> None:
        """Pickle a control message, and send it to a rank."""

    def describe_loss(self, rank: int, loss: RankLoss) -> str:
        """Return the reason for a loss, with whatever the launcher can add to it."""

    def stop(self, *, gently: bool) -> None:
        """End every rank that can be reached, and wait. ``gently`` first asks them to end."""


LauncherFactory = Callable[[dict[str, Any]], Launcher]
"""Starts ranks, given the settings that the user chose. It is called again for each retry."""


def describe_exit_code(code: int) -> str:
    """Say how a process ended, given its exit code or minus the signal that killed it."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
