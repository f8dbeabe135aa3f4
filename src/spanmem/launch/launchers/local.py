"""A session's ranks as processes on this host, and the lines to them."""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, Self

from spanmem.comm.transports.authentication import new_secret
from spanmem.comm.transports.multiplexer import SocketMultiplexer
from spanmem.comm.transports.protocol import DIED
from spanmem.comm.transports.sockets import raise_descriptor_limit
from spanmem.config import Settings
from spanmem.device import early_context, host
from spanmem.launch.launchers.interface import EXIT_SECONDS, RankLoss, describe_exit_code
from spanmem.launch.ranks.messages import StartRank
from spanmem.launch.topology.placement import RankPlacement, place_ranks

# The caller's path comes first, so that ranks import what it does, spanmem included. Importing
# makes no garbage to speak of.
_BOOT = """import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]
{prelude}
from spanmem.launch.ranks.child_process import main; main(int(sys.argv[1]), float(sys.argv[2]), {ahead})"""
_DYING_SECONDS = 5  # its line closes first, and a busy GPU takes seconds to let a process go


class LocalLauncher:
    """A `Crew`. Each rank leads its own process group, so Ctrl-C reaches only the caller, and
    stopping a rank stops what it started. A rank ends itself when its line to the caller closes.
    """

    def __init__(
        self, chosen: dict[str, Any], *, abrupt: bool = False, ahead: Sequence[str] = ()
    ) -> None:
        """The processes import the runtime and the modules ``ahead``, and then wait for `start`.

        Those that run no user's code may be ``abrupt``: they are killed, which is faster than
        Python's own ending.
        """
        self._abrupt = abrupt
        settings = self._settings = Settings(**chosen)
        placements = self._placements = place_ranks(settings, settings.ranks)
        self.size = len(placements)
        self.news: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self._children: list[subprocess.Popen[bytes]] = []
        self._owner, self._stopped = os.getpid(), False
        timeout = settings.heartbeat_timeout
        raise_descriptor_limit(self.size)
        lines: dict[int, socket.socket] = {}
        try:
            for placement in placements:
                lines[placement.rank], theirs = socket.socketpair()
                with theirs:
                    self._children.append(_spawn(placement, theirs.fileno(), timeout, ahead))
        except BaseException:
            self._kill()
            for line in lines.values():
                line.close()
            raise
        self._board = SocketMultiplexer(lines, timeout)
        self._board.heartbeats.watching = False
        self._board.start(lambda rank, m: self.news.put((rank, pickle.loads(m))), self._on_loss)

    def start(self) -> Self:
        secret, settings, placements = new_secret(), self._settings, self._placements
        # Given "auto", each rank would choose again, and say again that there is no GPU.
        settled = vars(settings) | {"device": "cuda" if placements[0].cards else "cpu"}
        for each in placements:
            self.tell(each.rank, StartRank(each.rank, self.size, secret, settled, each.budgets))
        return self

    def import_path(self) -> list[str]:
        return _import_path()

    def watch(self, timeout: float) -> None:
        self._board.heartbeats.watch(timeout)

    def tell(self, rank: int, order: object) -> None:
        self._board.send(rank, pickle.dumps(order, pickle.HIGHEST_PROTOCOL))

    def explain(self, rank: int, loss: RankLoss) -> str:
        try:
            code = self._children[rank].wait(_DYING_SECONDS if loss.reason == DIED else 0)
        except subprocess.TimeoutExpired:
            return loss.reason
        hint = ", as when the host runs out of memory" if code == -signal.SIGKILL else ""
        return describe_exit_code(code) + hint

    def stop(self, *, gently: bool) -> None:
        if os.getpid() != self._owner or self._stopped:
            return
        try:
            if gently and not self._abrupt:
                for rank in range(len(self._children)):
                    self.tell(rank, None)
                deadline = time.monotonic() + EXIT_SECONDS
                with contextlib.suppress(subprocess.TimeoutExpired):
                    for child in self._children:
                        child.wait(max(deadline - time.monotonic(), 0))
        finally:
            self._kill()
            self._board.close()
            self._stopped = True

    def _kill(self) -> None:
        for child in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        for child in self._children:
            child.wait()

    def _on_loss(self, rank: int, reason: str) -> None:
        self.news.put((rank, RankLoss(reason)))


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _spawn(
    placement: RankPlacement, descriptor: int, timeout: float, ahead: Sequence[str]
) -> subprocess.Popen[bytes]:
    environment, prelude = dict(os.environ), ""
    if placement.cards:
        cpus = sorted(host.cpus_near(placement.cards[0].cpus))
        prelude = f"import os; os.sched_setaffinity(0, {cpus}){early_context.IN_THE_BACKGROUND}"
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in placement.cards)
    boot = _BOOT.format(prelude=prelude, ahead=list(ahead))
    return subprocess.Popen(
        [sys.executable, "-c", boot, str(descriptor), str(timeout), *_import_path()],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,
    )
