"""Sessions on real Dask and Ray clusters of three hosts."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests import engines, samples
from tests.launch import jobs
from tests.profiling import traces
from tests.watch import alive, until
from tests.workers import needs

pytestmark = pytest.mark.slow

NAMES = ["host0", "host1", "host2"]
WORKER = ["--device-memory", "256MiB", "--host-memory", "64MiB", "--nthreads", "1"]
FIXED_PORT = ["--worker-port", "9000"]  # so that a new worker has its forerunner's address
UCX = pytest.param("ucx", marks=needs("distributed_ucxx"))


def check_tour(run, transport, lane):
    found = run(jobs.tour)
    assert [facts["host"] for facts in found] == NAMES, found
    assert all(f["transport"] == transport and f["lanes"] == [lane] * 2 for f in found), found
    assert all(lane in facts["used"] for facts in found), found


def check_faults(run, faults, folder, cut, heal, recover):
    """``recover`` waits until the cluster is whole again, and shows that it still works."""
    for fault in faults:
        (place := folder / fault).mkdir()
        timeout = 7 if fault in ("frozen", "cut") else 30
        with pytest.raises(sm.RankFailed, match=f"rank 1 {jobs.REASONS[fault]}") as raised:
            run(
                jobs.shuffle_until_it_fails,
                "transfer",
                fault,
                place,
                cut,
                heartbeat_timeout=timeout,
            )
        assert raised.value.rank == 1
        assert jobs.blames(place) == {0: 1, 2: 1}
        if fault == "cut":
            subprocess.run(heal, check=True)
        for path in place.glob("pid-*") if fault == "frozen" else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(path.name[4:]), signal.SIGCONT)
        recover()


def check_retries(run, folder, with_raylet=False):
    def job(ctx):
        if ctx.rank == 2 and not (folder / "died").exists():
            (folder / "died").touch()
            if with_raylet:
                parent = psutil.Process().parent()
                assert parent.name() == "raylet"
                parent.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        return sm.all_reduce(1)

    assert run(job, retries=1, ranks=3) == [3] * 3


def on_dask(address, protocol, lane, faults, folder, cut, heal):
    from distributed import Client

    with Client(address) as client:
        run = functools.partial(sm.run, client=client)

        def recover():
            until(lambda: len(client.run(os.getpid, on_error="ignore")) == 3, "three workers")
            each = [client.submit(abs, -1, workers=[name], pure=False) for name in NAMES]
            assert client.submit(sum, each).result() == 3

        check_tour(run, protocol, lane)
        check_faults(run, faults, folder, cut, heal, recover)
        if faults:
            check_retries(run, folder)


@pytest.mark.parametrize(
    "protocol", ["tcp", pytest.param("tls", marks=pytest.mark.exhaustive), UCX]
)
def test_dask(hosts, device, protocol, tmp_path):
    faults = [] if protocol == "tls" else jobs.FAULTS
    lane = "nccl" if device == "cuda" else protocol
    options = WORKER + FIXED_PORT if protocol == "tcp" else WORKER
    with engines.dask_cluster(hosts, protocol, device, options) as cluster:
        commands = hosts.cut_command(1), hosts.heal_command()
        arguments = cluster.address, protocol, lane, faults, tmp_path, *commands
        engines.drive(hosts, cluster, on_dask, *arguments)
        if protocol == "tls":
            check_the_shuffle_command(hosts, cluster, tmp_path)


def check_the_shuffle_command(hosts, cluster, folder):
    whole = samples.numbers(0, 90_000)
    pq.write_table(whole, folder / "in.parquet", row_group_size=10_000)
    command = [sys.executable, "-m", "spanmem", "shuffle", folder / "in.parquet", folder / "out"]
    command += ["--on", "k", "--json", "--scheduler", cluster.address]
    done = hosts.run(0, command, cluster.env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["ranks"] == 3
    assert pq.read_table(folder / "out").sort_by("k") == whole.sort_by("k")


def on_ray(device, folder, cut, heal):
    import ray

    from tests.polars.test_engine import check_on_cluster

    ray.init()
    run = functools.partial(sm.ray.run, **jobs.BUDGETS)
    if device == "cuda":
        found = run(jobs.tour)
        assert sorted(facts["host"] for facts in found) == NAMES, found
        assert all(facts["lanes"] == ["nccl"] * 2 for facts in found), found
        return
    check_tour(run, "tcp", "tcp")
    with sm.ray.Session(ranks=2, profile=folder / "trace") as session:
        session.run(lambda ctx: ctx.state.update(kept=ctx.rank))
        assert session.run(lambda ctx, ref: ray.get(sm.broadcast(ref)), ray.put(7)) == [7, 7]
        assert ray.get(session.run(lambda ctx: ray.put(ctx.rank))) == [0, 1]
        with pytest.raises(ValueError, match=r"recv\(source=1, tag=0\) where rank 1 called barr"):
            session.run(lambda ctx: sm.barrier() if ctx.rank else sm.recv(1))
        pids = session.run(lambda ctx: sm.all_gather(ctx.state["kept"]) == [0, 1] and os.getpid())
        check_on_cluster(sm.polars.Engine(session=session, fallback=False))
    until(lambda: all(pids) and not any(map(alive, pids)), "the actors to end")
    assert all("job: <lambda>" in traces.names(folder / "trace")[rank] for rank in (0, 1))
    with pytest.raises(sm.DeviceUnusable, match="has no GPU"):
        run(print, device="cuda")
    with pytest.raises(sm.RankFailed, match="could not be placed"):
        run(print, actor_options={"num_cpus": 2})
    check_faults(run, ["raises", "killed"], folder, cut, heal, recover=lambda: None)
    check_retries(run, folder, with_raylet=True)


def silent_on_ray(folder, cut, heal):
    import ray

    ray.init()
    run = functools.partial(sm.ray.run, **jobs.BUDGETS)
    check_faults(run, ["frozen", "cut"], folder, cut, heal, recover=lambda: None)
    check_tour(run, "tcp", "tcp")


def test_ray(hosts, device, tmp_path):
    with engines.ray_cluster(hosts, gpus=int(device == "cuda")) as cluster:
        commands = hosts.cut_command(1), hosts.heal_command()
        engines.drive(hosts, cluster, on_ray, device, tmp_path, *commands)


@pytest.mark.exhaustive
def test_a_rank_on_ray_falls_silent(hosts, tmp_path):
    with engines.ray_cluster(hosts, gpus=0) as cluster:
        commands = hosts.cut_command(1), hosts.heal_command()
        engines.drive(hosts, cluster, silent_on_ray, tmp_path, *commands)
