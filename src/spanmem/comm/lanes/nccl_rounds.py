"""Puts NCCL transfers into rounds, so that both ends of each issue it at the same point."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

_MAX_ROUNDS_RUNNING = 2  # one runs while the announcement of the next travels


class TransferId(NamedTuple):
    sender: int
    receiver: int
    number: int
    """The sender's serial number for the transfer."""


class NcclRoundScheduler:
    """Schedules the transfers of all ranks. One rank, the leader, runs it.

    ``announce(rank, transfers)`` gives a rank its part of a round, and must not block. Only
    transfers that both ends are waiting for come here, so a round never waits on users' code.
    """

    def __init__(self, announce: Callable[[int, list[TransferId]], None]) -> None:
        self._announce = announce
        self._lock = threading.Lock()
        self._ready: list[TransferId] = []
        self._running: list[set[TransferId]] = []
        """The unfinished transfers of each round that has been announced."""
        self._has_started = False

    def start(self) -> None:
        """Begin to announce rounds, now that the ranks have been told to connect."""
        with self._lock:
            self._has_started = True
            self._announce_next_round()

    def add(self, transfer: TransferId) -> None:
        with self._lock:
            self._ready.append(transfer)
            self._announce_next_round()

    def finish(self, transfers: list[TransferId]) -> None:
        with self._lock:
            for unfinished in self._running:
                unfinished.difference_update(transfers)
            self._running = [unfinished for unfinished in self._running if unfinished]
            self._announce_next_round()

    def _announce_next_round(self) -> None:
        if not (self._has_started and self._ready and len(self._running) < _MAX_ROUNDS_RUNNING):
            return
        transfers = self._ready
        self._ready = []
        self._running.append(set(transfers))
        parts = defaultdict(list)
        for transfer in transfers:
            parts[transfer.sender].append(transfer)
            parts[transfer.receiver].append(transfer)
        for rank, part in parts.items():
            self._announce(rank, part)
