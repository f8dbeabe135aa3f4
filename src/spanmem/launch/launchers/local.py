"""Runs a session's ranks as child processes on this host."""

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
from spanmem.launch.launchers.interface import RankLoss, describe_exit_code
from spanmem.launch.ranks.messages import EXIT_SECONDS, StartRank
from spanmem.launch.topology.placement import RankPlacement, place_ranks

# The child takes the caller's path, so that it imports what the caller does, spanmem included. The
# garbage collector is off meanwhile, since importing makes no garbage to speak of.
_CHILD_PROGRAM = """import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]
{prelude}
from spanmem.launch.ranks.child_process import main
main(int(sys.argv[1]), float(sys.argv[2]), {preimport})"""

# A dying rank's socket closes first, and a busy GPU takes seconds to let the process go.
_DYING_SECONDS = 5


class LocalLauncher:
    """A `Launcher` of child processes, with a socket to each.

    Each rank leads its own process group, so Ctrl-C reaches only the caller, and stopping a rank
    stops what it started. A rank ends itself when its socket to the caller closes.
    """

    def __init__(
        self,
        chosen_settings: dict[str, Any],
        *,
        always_kill: bool = False,
        preimport: Sequence[str] = (),
    ) -> None:
        """Start the processes, which import spanmem and ``preimport``, and then wait for `start`.

        ``always_kill`` suits ranks that run no user's code: killing is faster than Python's exit.
        """
        self._always_kill = always_kill
        self._settings = Settings(**chosen_settings)
        self._placements = place_ranks(self._settings, self._settings.ranks)
        self.size = len(self._placements)
        self.events: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self._owner_pid = os.getpid()
        self._stopped = False
        self._children: list[subprocess.Popen[bytes]] = []

        sockets = self._spawn_children(preimport)
        self._multiplexer = SocketMultiplexer(sockets, self._settings.heartbeat_timeout)
        self._multiplexer.heartbeats.watching = False
        self._multiplexer.start(self._on_message, self._on_loss)

    def start(self) -> Self:
        """Send each process its `StartRank`."""
        secret = new_secret()
        # Given "auto", each rank would choose again, and say again that there is no GPU.
        device = "cuda" if self._placements[0].devices else "cpu"
        settings = vars(self._settings) | {"device": device}
        for placement in self._placements:
            message = StartRank(placement.rank, self.size, secret, settings, placement)
            self.send(placement.rank, message)
        return self

    def import_path(self) -> list[str]:
        return _absolute_import_path()

    def watch_heartbeats(self, timeout: float) -> None:
        self._multiplexer.heartbeats.watch(timeout)

    def send(self, rank: int, message: object) -> None:
        self._multiplexer.send(rank, pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def describe_loss(self, rank: int, loss: RankLoss) -> str:
        try:
            code = self._children[rank].wait(_DYING_SECONDS if loss.reason == DIED else 0)
        except subprocess.TimeoutExpired:
            return loss.reason
        hint = ", as when the host runs out of memory" if code == -signal.SIGKILL else ""
        return describe_exit_code(code) + hint

    def stop(self, *, gently: bool) -> None:
        if os.getpid() != self._owner_pid or self._stopped:
            return
        try:
            if gently and not self._always_kill:
                self._ask_children_to_exit()
        finally:
            self._kill_children()
            self._multiplexer.close()
            self._stopped = True

    def _spawn_children(self, preimport: Sequence[str]) -> dict[int, socket.socket]:
        """Start a process for each placement, and return our end of each rank's socket."""
        raise_descriptor_limit(self.size)
        timeout = self._settings.heartbeat_timeout
        sockets: dict[int, socket.socket] = {}
        try:
            for placement in self._placements:
                ours, theirs = socket.socketpair()
                sockets[placement.rank] = ours
                with theirs:
                    self._children.append(_spawn(placement, theirs.fileno(), timeout, preimport))
        except BaseException:
            self._kill_children()
            for ours in sockets.values():
                ours.close()
            raise
        return sockets

    def _ask_children_to_exit(self) -> None:
        for rank in range(len(self._children)):
            self.send(rank, None)
        deadline = time.monotonic() + EXIT_SECONDS
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self._children:
                child.wait(max(deadline - time.monotonic(), 0))

    def _kill_children(self) -> None:
        for child in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        for child in self._children:
            child.wait()

    def _on_message(self, rank: int, pickled: bytes) -> None:
        self.events.put((rank, pickle.loads(pickled)))

    def _on_loss(self, rank: int, reason: str) -> None:
        self.events.put((rank, RankLoss(reason)))


def _absolute_import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _spawn(
    placement: RankPlacement, descriptor: int, heartbeat_timeout: float, preimport: Sequence[str]
) -> subprocess.Popen[bytes]:
    environment = dict(os.environ)
    prelude = ""
    if placement.devices:
        # Bind the rank to the CPUs near its GPU, and make its CUDA context during the imports.
        cpus = sorted(host.cpus_near(placement.devices[0].cpus))
        prelude = f"import os; os.sched_setaffinity(0, {cpus}){early_context.IN_THE_BACKGROUND}"
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.uuid for device in placement.devices)
    program = _CHILD_PROGRAM.format(prelude=prelude, preimport=list(preimport))
    arguments = [str(descriptor), str(heartbeat_timeout), *_absolute_import_path()]
    return subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,
    )
