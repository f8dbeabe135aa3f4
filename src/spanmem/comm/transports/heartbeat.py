"""Heartbeats: when to send them, and whose have stopped."""

import time
from collections.abc import Callable, Iterable

from spanmem.comm.transports.protocol import OnLoss

_BEATS_PER_TIMEOUT = 6


class HeartbeatMonitor:
    """A peer that is silent for ``timeout`` seconds is lost, while ``watching`` is true."""

    def __init__(self, peers: Iterable[int], timeout: float) -> None:
        self.watching = True
        self._timeout, self._interval = timeout, timeout / _BEATS_PER_TIMEOUT
        self._beaten = time.monotonic()
        self._heard = dict.fromkeys(peers, self._beaten)

    @property
    def seconds_to_next(self) -> float:
        return max(self._beaten + self._interval - time.monotonic(), 0)

    def watch(self, timeout: float) -> None:
        self._timeout, self._interval = timeout, timeout / _BEATS_PER_TIMEOUT
        self.watching = True

    def heard_from(self, peer: int) -> None:
        if peer in self._heard:
            self._heard[peer] = time.monotonic()

    def forget(self, peer: int) -> None:
        self._heard.pop(peer, None)

    def beat(self, ping: Callable[[int], object], lose: OnLoss) -> None:
        """Does nothing until a beat is due."""
        if (now := time.monotonic()) < self._beaten + self._interval:
            return
        # If this process stood still itself, it cannot tell whether the others did.
        if not self.watching or now >= self._beaten + 3 * self._interval:
            self._heard = dict.fromkeys(self._heard, now)
        self._beaten = now
        for peer, heard in list(self._heard.items()):
            # Beats and checks come an interval apart, so this notices within the timeout.
            if now - heard >= self._timeout - self._interval:
                self.forget(peer)
                lose(peer, f"stopped answering (heartbeat_timeout is {self._timeout:g} s)")
            else:
                ping(peer)
