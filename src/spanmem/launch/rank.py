"""The main program of a rank that a `Session` starts."""

import os
import pickle
import queue
import signal
import socket
import sys

import cloudpickle

from spanmem import context
from spanmem.comm.group import Group
from spanmem.comm.sockets import SocketTransport
from spanmem.device import host
from spanmem.launch.outcome import Outcome
from spanmem.launch.placement import Placement
from spanmem.memory.cupy_allocator import allocator
from spanmem.memory.process import make_manager

_PARENT = 0
# Transfers are a few short steps of Python each, and by default each step could wait 5 ms.
_SWITCH_SECONDS = 0.0002


def main(descriptor: int, timeout: float) -> None:
    """Orders come pickled: first the placement and the secret, then jobs, then None."""
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    os.set_inheritable(descriptor, False)
    parent = SocketTransport({_PARENT: socket.socket(fileno=descriptor)}, timeout)
    parent.watching = False  # a busy caller is not a dead one
    parent.start(lambda _, order: orders.put(order), lambda *_: os.killpg(0, signal.SIGKILL))

    def tell(news: object) -> None:
        parent.send(_PARENT, pickle.dumps(news, pickle.HIGHEST_PROTOCOL))

    placement, secret = pickle.loads(orders.get())
    try:
        ctx = _start(placement, secret)
    except Exception as error:
        tell(Outcome.of_error(placement.rank, error))
        orders.get()
        return
    ctx._report = tell
    tell(Outcome(pickle.dumps(None)))
    while order := pickle.loads(orders.get()):
        tell(_run(ctx, *order))
    ctx._leave()  # the memory goes with the process, faster than `close` would return it


def _start(placement: Placement, secret: bytes) -> context.Context:
    import pyarrow as pa

    settings, card = placement.settings, placement.card
    if card:
        os.sched_setaffinity(0, host.cpus_near(card.cpus))
    sys.setswitchinterval(_SWITCH_SECONDS)
    pa.set_cpu_count(placement.budgets.cores)
    memory = make_manager(settings, card, placement.budgets)
    if memory.gpu:
        memory.gpu.cupy.cuda.set_allocator(allocator(memory))
    group = Group.on_this_host(memory, settings, placement.rank, placement.size, secret)
    return context.start(memory, group)


def _run(ctx: context.Context, number: int, epoch: int, path: list[str], call: bytes) -> Outcome:
    comm = ctx._comm
    comm.begin_job(number, epoch)
    sys.path[:] = dict.fromkeys(path + sys.path)
    try:
        job, args, kwargs = pickle.loads(call)
        outcome = Outcome(cloudpickle.dumps(job(ctx, *args, **kwargs)))
        comm.check()
    except BaseException as error:
        outcome = Outcome.of_error(ctx.rank, error)
        assert outcome.failure is not None
        comm.fail(outcome.failure)
    comm.end_job()
    ctx._manager.collect()
    sys.stdout.flush()
    sys.stderr.flush()
    return outcome
