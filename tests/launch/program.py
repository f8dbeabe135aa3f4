"""What a launcher starts in the tests across hosts: ``PLAY JSON``, the JSON being its keywords."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import spanmem as sm
from tests.launch import jobs
from tests.watch import until
from tests.workers import xp


def report(*facts):
    sys.stdout.write(f"\nREPORT {json.dumps(facts)}\n")
    sys.stdout.flush()


def reports(output):
    found = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("REPORT ")]
    return sorted(found, key=lambda facts: facts[0])


def argv(play, **keywords):
    return ["-m", __name__, play.__name__, json.dumps(keywords, default=str)]


def tour(**settings):
    with sm.init(**jobs.BUDGETS | settings) as ctx:
        report(ctx.rank, jobs.tour(ctx))


def outlast_rank_0(**settings):
    """NCCL's rounds are kept by rank 0."""
    with sm.init(**settings) as ctx:
        ones = xp(ctx.device).ones(1 << 20)
        sm.all_reduce(ones)
        sm.barrier()  # so that no transfer is under way when it leaves
        if ctx.rank:
            until(lambda: ctx.comm_runtime.transfers._lanes["nccl"]._stopping, "rank 0 to leave")
            other = 3 - ctx.rank
            before = ctx.stats().lanes[other]
            sm.send("looked", other), sm.recv(other)
            sm.send(ones, other)
            report(ctx.rank, before, int(sm.recv(other).sum()), ctx.stats().lanes[other])


def tour_beside_torch(**settings):
    """Joins before the program has a process group, and again while it has one."""
    import torch
    import torch.distributed as dist

    with sm.init(**jobs.BUDGETS | settings) as ctx:
        dist.init_process_group("nccl" if ctx.device == "cuda" else "gloo")
        assert (dist.get_rank(), dist.get_world_size()) == (ctx.rank, ctx.size)
    with sm.init(**jobs.BUDGETS | settings) as ctx:
        theirs = dist.all_reduce(ones := torch.ones(100_000, device=ctx.device), async_op=True)
        facts = jobs.tour(ctx)
        theirs.wait()
        assert torch.equal(ones, sm.all_reduce(torch.ones_like(ones)))
        report(ctx.rank, facts)
    dist.barrier()
    dist.destroy_process_group()


def tour_beside_mpi(**settings):
    """Twice, and then it ends MPI without closing its context."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    for last in (False, True):
        ctx = sm.init(**jobs.BUDGETS | settings)
        theirs = world.irecv()
        facts = jobs.tour(ctx)
        world.send("the program's own", dest=(world.rank + 1) % world.size)
        assert (theirs.wait(), world.rank) == ("the program's own", ctx.rank)
        if not last:
            ctx.close()
    report(ctx.rank, facts)
    threads = []  # the latest callback runs first, as soon as MPI begins to end
    note = MPI.Comm.Create_keyval(delete_fn=lambda *_: threads.extend(threading.enumerate()))
    MPI.COMM_SELF.Set_attr(note, 0)
    MPI.Finalize()
    assert threads and "spanmem-control" not in [thread.name for thread in threads]
    assert MPI.Finalize.__name__ == "Finalize"


def send_over_2_gib():
    count = (2 << 30) // 8 + 1000
    with sm.init(device="cpu", host_memory="9GiB") as ctx:
        if ctx.rank == 0:
            array = np.zeros(count, np.int64)
            array[:: 1 << 20] = array[-1] = 3
            sm.send(array, to=1)
        else:
            array = sm.recv(source=0)
            report(len(array) == count and int(array[-1]) == 3, int(array.sum()))
        sm.barrier()


def fail(folder, phase, fault, cut=None, **settings):
    """Afterwards a survivor's device must still work."""
    try:
        with sm.init(**jobs.BUDGETS | settings) as ctx:
            rows = jobs.shuffle_until_it_fails(ctx, phase, fault, Path(folder), cut)
            report(ctx.rank, rows, list(ctx.stats().lanes.values()))
    finally:
        assert int(xp(ctx.device).arange(10).sum()) == 45
        (Path(folder) / f"closed-{ctx.rank}").touch()


def fail_in_turn(folder, cases, cut, heal, **settings):
    """Under srun's variables: each case in a forked process, which saves its imports."""
    rank, step = int(os.environ["SLURM_PROCID"]), os.environ["SLURM_STEP_ID"]
    if settings["device"] == "cpu":  # so that loading kernels cannot look like freezing
        with sm.Shuffler(1) as s:
            s.insert({"k": [1]}, "k")
            s.finish()
            list(s.extract(0))
    for phase, fault in cases:
        (place := Path(folder, f"{fault}-{phase}")).mkdir(exist_ok=True)
        os.environ["SLURM_STEP_ID"] = f"{step}-{place.name}"
        if not (child := os.fork()):
            try:
                with contextlib.suppress(sm.RankFailed, ArithmeticError):
                    fail(place, phase, fault, cut, **settings)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(0)
        stopped = os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
        (place / f"ended-{rank}").touch()
        until(lambda place=place: len(list(place.glob("ended-*"))) == 3, "the others")
        if stopped:
            os.kill(child, signal.SIGKILL)
            os.wait()
        if rank == 1 and fault == "cut":
            subprocess.run(heal, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
