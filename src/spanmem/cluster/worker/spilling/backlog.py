"""Results that are only counted so far, because most are released before anything must spill."""

import threading
from collections.abc import Callable, Hashable

from spanmem.cluster.worker.results.result import StoredResult
from spanmem.memory.buffer import Tier


class ResultBacklog:
    """``device_bytes`` counts each view in full. ``note`` is told of each result that settles."""

    def __init__(self, note: Callable[[Hashable, StoredResult], None]) -> None:
        self._note = note
        self._entries: dict[Hashable, tuple[StoredResult, int]] = {}
        self._counting = threading.Lock()
        self._settling_one = threading.Lock()
        self._settling_all = threading.Lock()
        self.device_bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: Hashable, result: StoredResult, tier: Tier, nbytes: int) -> None:
        nbytes = nbytes if tier is Tier.DEVICE else 0
        with self._counting:
            self._entries[key] = result, nbytes
            self.device_bytes += nbytes

    def discard(self, key: Hashable) -> None:
        with self._counting:
            self.device_bytes -= self._entries.pop(key, (None, 0))[1]

    def settle(self, key: Hashable, result: StoredResult) -> None:
        with self._settling_one:
            result.settle()
        self._note(key, result)
        with self._counting:
            if self._entries.get(key, (None, 0))[0] is result:
                self.device_bytes -= self._entries.pop(key)[1]

    def settle_all(self) -> bool:
        """False if there was none."""
        if not self._entries:
            return False
        with self._settling_all:
            for key in list(self._entries):
                if entry := self._entries.get(key):
                    self.settle(key, entry[0])
        return True
