"""Keeps the results that have only been counted so far.

Most results are released before anything must spill. So a lone array is not made into a spillable
buffer until then, which saves each task that work.
"""

import threading
from collections.abc import Callable, Hashable

from spanmem.cluster.worker.results.result import StoredResult
from spanmem.memory.buffer import Tier


class ResultBacklog:
    """The results whose buffers are not registered yet. Any thread may use it."""

    def __init__(self, on_registered: Callable[[Hashable, StoredResult], None]) -> None:
        self.device_bytes = 0
        """What these results take on the GPU, with each view of an allocation counted in full."""
        self._on_registered = on_registered
        self._entries: dict[Hashable, tuple[StoredResult, int]] = {}
        self._entries_lock = threading.Lock()
        self._register_one_lock = threading.Lock()
        self._register_all_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: Hashable, result: StoredResult, tier: Tier, nbytes: int) -> None:
        device_bytes = nbytes if tier is Tier.DEVICE else 0
        with self._entries_lock:
            self._entries[key] = result, device_bytes
            self.device_bytes += device_bytes

    def discard(self, key: Hashable) -> None:
        with self._entries_lock:
            _, device_bytes = self._entries.pop(key, (None, 0))
            self.device_bytes -= device_bytes

    def register(self, key: Hashable, result: StoredResult) -> None:
        """Register one result's buffers, and take it off the backlog."""
        with self._register_one_lock:
            result.register_buffers()
        self._on_registered(key, result)
        with self._entries_lock:
            listed, device_bytes = self._entries.get(key, (None, 0))
            if listed is result:  # else the key has been released, and may have a new result
                del self._entries[key]
                self.device_bytes -= device_bytes

    def register_all(self) -> bool:
        """Register every result's buffers, and return whether there was any."""
        if not self._entries:
            return False
        with self._register_all_lock:
            for key in list(self._entries):
                if entry := self._entries.get(key):
                    result, _ = entry
                    self.register(key, result)
        return True
