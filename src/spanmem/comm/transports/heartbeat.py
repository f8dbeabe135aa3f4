"""Decides when to send heartbeats, and notices peers whose heartbeats have stopped."""

import time
from collections.abc import Callable, Iterable

from spanmem.comm.transports.protocol import OnLoss

_BEATS_PER_TIMEOUT = 6


class HeartbeatMonitor:
    """Counts a peer as lost once it has been silent for ``timeout`` seconds.

    It has no thread: its owner calls `beat` at least every `seconds_to_next`.
    """

    def __init__(self, peers: Iterable[int], timeout: float) -> None:
        self.watching = True
        """Whether silence counts. Heartbeats are sent either way."""
        self._timeout = timeout
        self._interval = timeout / _BEATS_PER_TIMEOUT
        self._last_beat = time.monotonic()
        self._last_heard = dict.fromkeys(peers, self._last_beat)

    @property
    def seconds_to_next(self) -> float:
        return max(self._last_beat + self._interval - time.monotonic(), 0)

    def watch(self, timeout: float) -> None:
        """Count silence from now on, with a new timeout."""
        self._timeout = timeout
        self._interval = timeout / _BEATS_PER_TIMEOUT
        self.watching = True

    def heard_from(self, peer: int) -> None:
        """Note a sign of life. Any message is one."""
        if peer in self._last_heard:
            self._last_heard[peer] = time.monotonic()

    def forget(self, peer: int) -> None:
        self._last_heard.pop(peer, None)

    def beat(self, ping: Callable[[int], object], on_loss: OnLoss) -> None:
        """If a beat is due, ping the live peers and report the silent ones."""
        now = time.monotonic()
        if now < self._last_beat + self._interval:
            return
        # If this process stood still itself, it cannot tell whether the others did.
        stood_still = now >= self._last_beat + 3 * self._interval
        if stood_still or not self.watching:
            self._last_heard = dict.fromkeys(self._last_heard, now)
        self._last_beat = now
        for peer, last_heard in list(self._last_heard.items()):
            # Beats and checks come an interval apart, so this notices within the timeout.
            if now - last_heard >= self._timeout - self._interval:
                self.forget(peer)
                on_loss(peer, f"stopped answering (heartbeat_timeout is {self._timeout:g} s)")
            else:
                ping(peer)
