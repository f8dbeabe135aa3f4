"""Puts transfers into rounds, so that both ends of each issue it at the same point."""

import threading
from collections import defaultdict
from collections.abc import Callable

Transfer = tuple[int, int, int]
"""Its sender, its receiver, and the sender's number for it."""

_ROUNDS_AHEAD = 2  # one runs while word of the next travels


class NcclRoundScheduler:
    """One rank keeps these for all. ``announce(rank, transfers)`` gives a rank its part of a round,
    and must not block.

    Only transfers that both ends are waiting for come here, so a round never waits on users' code.
    """

    def __init__(self, announce: Callable[[int, list[Transfer]], None]) -> None:
        self._announce = announce
        self._lock = threading.Lock()
        self._ready: list[Transfer] = []
        self._running: list[set[Transfer]] = []
        self._open = False

    def open(self) -> None:
        with self._lock:
            self._open = True
            self._advance()

    def add(self, transfer: Transfer) -> None:
        with self._lock:
            self._ready.append(transfer)
            self._advance()

    def finish(self, transfers: list[Transfer]) -> None:
        with self._lock:
            self._running = [rest for each in self._running if (rest := each - {*transfers})]
            self._advance()

    def _advance(self) -> None:
        if self._open and self._ready and len(self._running) < _ROUNDS_AHEAD:
            transfers, self._ready = self._ready, []
            self._running.append(set(transfers))
            parts = defaultdict(list)
            for transfer in transfers:
                for rank in transfer[:2]:
                    parts[rank].append(transfer)
            for rank, part in parts.items():
                self._announce(rank, part)
