"""The control messages between a session and each of its ranks. All are pickled.

1. The session sends `StartRank`.
2. For each round of the rendezvous, the rank sends a `RendezvousValue`, and gets a list of all.
3. The rank sends a `JobOutcome` that holds a `RankReady`.
4. For each job, the session sends `RunJob`, and the rank answers with a `JobOutcome`. Meanwhile it
   may send its profile, and whatever the job reports as progress.
5. The session sends None, and the rank ends.
"""

from dataclasses import dataclass
from typing import Any

from spanmem.launch.topology.placement import RankPlacement

EXIT_SECONDS = 10.0
"""How long a rank has to end, once it is asked to."""


@dataclass(frozen=True)
class StartRank:
    """Tells a process which rank it is. Without ``placement``, the ranks work that out."""

    rank: int
    size: int
    secret: bytes
    settings: dict[str, Any]
    placement: RankPlacement | None = None


@dataclass(frozen=True)
class RendezvousValue:
    """A rank's contribution to a round of the rendezvous, which the session gathers for all."""

    value: Any


@dataclass(frozen=True)
class RankReady:
    """A rank's answer to `StartRank`, once it is connected to the others."""

    device: str
    heartbeat_timeout: float


@dataclass(frozen=True)
class RunJob:
    """Tells a rank to call a function."""

    number: int
    epoch: int
    """How many of the session's jobs have failed. It tells their stale messages from new ones."""
    import_path: list[str]
    """Folders to search before the rank's own ``sys.path``."""
    call: bytes
    """The pickled function, arguments and keywords."""
