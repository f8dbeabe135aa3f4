"""What a session and its ranks tell each other."""

from dataclasses import dataclass
from typing import Any

from spanmem.memory.budgets import Budgets


@dataclass(frozen=True)
class StartRank:
    """A rank's first order. Then come the answers to its `RendezvousValue`s, each `RunJob`, and at last None."""

    rank: int
    size: int
    secret: bytes
    settings: dict[str, Any]
    budgets: Budgets | None = None


@dataclass(frozen=True)
class RendezvousValue:
    """A rank's part in a meeting, which the caller gathers for all."""

    value: Any


@dataclass(frozen=True)
class RankReady:
    """A rank's answer to `StartRank`."""

    device: str
    heartbeat_timeout: float


@dataclass(frozen=True)
class RunJob:
    """``path`` goes before the rank's own import path."""

    number: int
    epoch: int
    path: list[str]
    call: bytes
