"""Jobs that run unchanged under every engine."""

import functools
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

import spanmem as sm
from tests import oracle, samples
from tests.workers import xp

BUDGETS = {"device_memory": "32MiB", "host_memory": "16MiB"}
PHASES = ["start", "insert", "transfer", "finish", "extract"]
FAULTS = ["raises", "killed", "frozen", "cut"]


def tour(ctx):
    """A shuffle that outgrows `BUDGETS` and the collectives, each checked. Says where it ran."""

    def chunks(rank):
        return [samples.numbers(10 * rank + turn, 150_000) for turn in range(4)]

    with sm.Shuffler(7) as s:
        for chunk in chunks(ctx.rank):
            s.insert(chunk, "k")
        s.finish()
        whole = pa.concat_tables(chunk for rank in range(ctx.size) for chunk in chunks(rank))
        places = oracle.partitions_of_integers(whole["k"], 7)
        for partition in s.local_partitions:
            found = pa.concat_tables(piece.to_arrow() for piece in s.extract(partition))
            assert found == whole.filter(places == partition)
    ours = xp(ctx.device).full(300_000, ctx.rank + 1)
    assert (sm.all_reduce(ours) == ctx.size * (ctx.size + 1) // 2).all()
    assert (sm.broadcast(ours, root=ctx.size - 1) == ctx.size).all()
    sm.barrier()  # if rank 0 left during the others' transfers, they would give up NCCL
    stats = ctx.stats()
    return {
        "host": socket.gethostname(),
        "transport": stats.transport,
        "lanes": list(stats.lanes.values()),
        "used": sorted(stats.sent_bytes_by_lane),
    }


@functools.cache
def shared_pool():
    return ThreadPoolExecutor(1)


def on_other_threads(value):
    """An all-gather on a new thread, on a new pool, and on a pool that others use too."""
    found = []
    (thread := threading.Thread(target=lambda: found.append(sm.all_gather(value)))).start()
    thread.join()
    with ThreadPoolExecutor(1) as new:
        return found + [pool.submit(sm.all_gather, value).result() for pool in (new, shared_pool())]


def shuffle_until_it_fails(ctx, phase, fault, folder, cut=None):
    """Rank 1 fails, and the others note whom they blame. ``cut`` is the command that cuts it off.

    In the phase "nccl" it fails instead of issuing a round, which the others' kernels wait for.
    """
    struck, rounds = [], []

    def reach(here):
        if ctx.rank == 1 and here == phase and not struck:
            struck.append(here)
            if fault == "raises":
                raise ArithmeticError("planted")
            if fault == "cut":
                subprocess.run(cut, check=True)
            else:
                os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)

    def before_a_round():
        rounds.append(None)
        if len(rounds) > 3:
            reach("nccl")

    (folder / f"pid-{os.getpid()}").touch()
    transfers = ctx.comm_runtime.transfers
    carry = transfers._carry
    transfers._carry = lambda *transfer: (reach("transfer"), carry(*transfer))
    if phase == "nccl":
        nccl = transfers._lanes["nccl"]._nccl
        queue = nccl.queue
        nccl.queue = lambda *moves: (before_a_round(), queue(*moves))
    try:
        sm.barrier()  # or a slow rank would hear of the fault in its init(), and note nothing
        reach("start")
        rows = 0
        with sm.Shuffler(6) as s:
            for i in range(6):
                s.insert(samples.numbers(i, 200_000), "k")
                if i == 3:
                    reach("insert")
            reach("finish")
            s.finish()
            for partition in s.local_partitions:
                for piece in s.extract(partition):
                    rows += len(piece)
                    reach("extract")
        return sm.all_reduce(rows)
    except sm.RankFailed as error:
        if ctx.rank != 1:
            (folder / f"rank-{ctx.rank}-blames-{error.rank}").write_text(error.reason)
        raise
    finally:
        del transfers._carry


def blames(folder):
    names = (path.name.split("-") for path in folder.glob("rank-*"))
    return {int(rank): int(culprit) for _, rank, _, culprit in names}


REASONS = {
    "raises": "raised ArithmeticError: planted",
    "killed": "died",
    "frozen": "stopped answering",
    "cut": "stopped answering",
}
