"""The program of a rank that `Processes` starts."""

import contextlib
import gc
import os
import signal
import socket
from functools import partial
from importlib import import_module

from spanmem.comm.switchboard import Switchboard
from spanmem.launch.join import Site
from spanmem.launch.rank import Rank, take_process_over

_PARENT = 0


def main(descriptor: int, timeout: float, ahead: list[str]) -> None:
    for module in ahead:
        with contextlib.suppress(Exception):  # it will fail again, where the caller hears of it
            import_module(module)
    gc.freeze()
    gc.enable()
    os.set_inheritable(descriptor, False)
    parent = Switchboard({_PARENT: socket.socket(fileno=descriptor)}, timeout)
    parent.pulse.watching = False  # a busy caller is not a dead one
    rank = Rank(partial(parent.send, _PARENT), Site(furnish=take_process_over))
    parent.start(lambda _, order: rank.orders.put(order), lambda *_: os.killpg(0, signal.SIGKILL))
    rank.serve()
