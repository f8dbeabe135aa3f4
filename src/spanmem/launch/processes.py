"""The processes of a session's ranks, and the lines to them."""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

from spanmem.comm.sockets import SocketTransport
from spanmem.launch.placement import Placement

_EXIT_SECONDS = 10.0
# The caller's path comes first, so that ranks import what it does, spanmem included.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from spanmem.launch.rank import main; "
    "main(int(sys.argv[1]), float(sys.argv[2]))"
)


@dataclass(frozen=True)
class Loss:
    reason: str


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class Processes:
    """``news`` gets (rank, object) for what ranks say, and a `Loss` for one that has gone.

    Each rank leads its own process group. So Ctrl-C reaches only the caller, and stopping a rank
    stops what it started. A rank ends itself when its line to the caller closes.
    """

    def __init__(self, placements: list[Placement]) -> None:
        self.news: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self._children: list[subprocess.Popen[bytes]] = []
        self._owner = os.getpid()
        timeout = placements[0].settings.heartbeat_timeout
        lines: dict[int, socket.socket] = {}
        try:
            for placement in placements:
                lines[placement.rank], theirs = socket.socketpair()
                with theirs:
                    self._children.append(_spawn(placement, theirs.fileno(), timeout))
        except BaseException:
            self._kill()
            raise
        self._transport = SocketTransport(lines, timeout)
        self._transport.watching = False
        self._transport.start(lambda rank, m: self.news.put((rank, pickle.loads(m))), self._on_loss)

    def watch(self) -> None:
        """From now on, silence means that a rank is frozen. While it imports, it does not."""
        self._transport.watching = True

    def tell(self, rank: int, order: object) -> None:
        self._transport.send(rank, pickle.dumps(order, pickle.HIGHEST_PROTOCOL))

    def explain(self, rank: int, loss: Loss) -> str:
        try:
            code = self._children[rank].wait(1 if loss.reason == "died" else 0)
        except subprocess.TimeoutExpired:
            return loss.reason
        if code >= 0:
            return f"exited with code {code}"
        hint = ", as when the host runs out of memory" if code == -signal.SIGKILL else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"

    def stop(self, *, gently: bool) -> None:
        """No rank is left when this returns."""
        if os.getpid() != self._owner:
            return
        try:
            if gently:
                for rank in range(len(self._children)):
                    self.tell(rank, None)
                deadline = time.monotonic() + _EXIT_SECONDS
                with contextlib.suppress(subprocess.TimeoutExpired):
                    for child in self._children:
                        child.wait(max(deadline - time.monotonic(), 0))
        finally:
            self._kill()
            self._transport.close()

    def _kill(self) -> None:
        for child in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        for child in self._children:
            child.wait()

    def _on_loss(self, rank: int, reason: str) -> None:
        self.news.put((rank, Loss(reason)))


def _spawn(placement: Placement, descriptor: int, timeout: float) -> subprocess.Popen[bytes]:
    environment = dict(os.environ)
    if placement.cards:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in placement.cards)
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, str(descriptor), str(timeout), *import_path()],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,
    )
