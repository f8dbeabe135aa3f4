"""The program of a rank that `Processes` starts."""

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

_PARENT = 0


def main(descriptor: int, timeout: float, ahead: list[str]) -> None:
    for module in ahead:
        with contextlib.suppress(Exception):  # it will fail again, where the caller hears of it
            import_module(module)
    gc.freeze()
    gc.enable()
    os.set_inheritable(descriptor, False)
    parent = SocketMultiplexer({_PARENT: socket.socket(fileno=descriptor)}, timeout)
    parent.heartbeats.watching = False  # a busy caller is not a dead one
    rank = RankServer(
        partial(parent.send, _PARENT), EngineResources(make_runtime=make_dedicated_runtime)
    )
    parent.start(lambda _, order: rank.orders.put(order), lambda *_: os.killpg(0, signal.SIGKILL))
    rank.serve()
