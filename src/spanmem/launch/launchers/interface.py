"""The seam between a `Session` and whatever runs its ranks."""

import queue
import signal
from dataclasses import dataclass
from typing import Protocol

EXIT_SECONDS = 10.0
"""For a rank to end when it is asked to."""


@dataclass(frozen=True)
class RankLoss:
    reason: str


def describe_exit_code(code: int) -> str:
    """A process's exit code, or minus its signal, in words."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


class Launcher(Protocol):
    """Ranks that have been given their `Start`."""

    @property
    def size(self) -> int: ...

    @property
    def news(self) -> queue.SimpleQueue[tuple[int, object]]:
        """Gets each rank's news, and a `RankLoss` for one that has gone."""

    def import_path(self) -> list[str]:
        """Where ranks should look for modules first."""

    def watch(self, timeout: float) -> None:
        """From now on, so long a silence means a frozen rank. While it imports, it does not."""

    def tell(self, rank: int, order: object) -> None: ...

    def explain(self, rank: int, loss: RankLoss) -> str: ...

    def stop(self, *, gently: bool) -> None:
        """No rank that can be reached is left when this returns."""
