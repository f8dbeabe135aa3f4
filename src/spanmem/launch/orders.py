"""What a session and its ranks tell each other."""

from dataclasses import dataclass
from typing import Any

from spanmem.memory.budgets import Budgets


@dataclass(frozen=True)
class Start:
    """A rank's first order. Then come the answers to its `Word`s, each `Job`, and at last None."""

    rank: int
    size: int
    secret: bytes
    settings: dict[str, Any]
    budgets: Budgets | None = None


@dataclass(frozen=True)
class Word:
    """A rank's part in a meeting, which the caller gathers for all."""

    value: Any


@dataclass(frozen=True)
class Ready:
    """A rank's answer to `Start`."""

    device: str
    heartbeat_timeout: float


@dataclass(frozen=True)
class Job:
    """``path`` goes before the rank's own import path."""

    number: int
    epoch: int
    path: list[str]
    call: bytes
