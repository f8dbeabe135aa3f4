"""The main program of a rank that `LocalLauncher` starts."""

import contextlib
import gc
import os
import signal
import socket
from functools import partial
from importlib import import_module

from spanmem.comm.transports.multiplexer import SocketMultiplexer
from spanmem.launch.ranks.server import RankServer, make_dedicated_runtime
from spanmem.launch.rendezvous.bootstrap import EngineResources

_PARENT = 0  # the multiplexer's only peer


def main(descriptor: int, heartbeat_timeout: float, preimport: list[str]) -> None:
    """Serve the session at the other end of the socket ``descriptor``.

    If that socket closes, the rank kills itself and whatever it started.
    """
    for module in preimport:
        with contextlib.suppress(Exception):  # it will fail again, where the caller hears of it
            import_module(module)
    gc.freeze()
    gc.enable()  # the launcher disabled it for the imports
    os.set_inheritable(descriptor, False)

    parent = SocketMultiplexer({_PARENT: socket.socket(fileno=descriptor)}, heartbeat_timeout)
    parent.heartbeats.watching = False  # a busy caller is not a dead one
    engine = EngineResources(make_runtime=make_dedicated_runtime)
    server = RankServer(partial(parent.send, _PARENT), engine)
    parent.start(lambda _, message: server.inbox.put(message), _kill_own_process_group)
    server.serve()


def _kill_own_process_group(*_: object) -> None:
    os.killpg(0, signal.SIGKILL)
