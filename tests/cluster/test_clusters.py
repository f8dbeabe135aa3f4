"""Starting, changing and closing real clusters."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import replace

import dask
import psutil
import pytest
from distributed import Client, LocalCluster, Nanny, Scheduler, SpecCluster, Status, Worker

import spanmem as sm
from spanmem.cluster import planner
from spanmem.cluster.inspection import get_cluster_configuration, wait_workers
from spanmem.device.discovery import visible_devices
from tests import watch
from tests.workers import MiB, addresses, are_whole, client_of, fill, moved, needs, on_worker

pytestmark = pytest.mark.slow

TIGHT = {"device_memory": 16 * MiB, "host_memory": 16 * MiB}
SCHEDULER = {"cls": Scheduler, "options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}


def listening(process):
    found = [c for p in [process, *process.children(True)] for c in p.net_connections()]
    return {connection.laddr.ip for connection in found if connection.status == "LISTEN"}


def test_the_defaults_listen_only_on_loopback(device, monkeypatch):
    monkeypatch.setenv("SPANMEM_DEVICE", device)
    with sm.LocalCUDACluster(jit_unspill=True) as cluster, Client(cluster) as client:
        assert wait_workers(client, n_gpus=1)
        assert len(cluster.workers) == (len(visible_devices()) if device == "cuda" else 1)
        assert are_whole(client, fill(client, device, 1))
        assert listening(psutil.Process()) == {"127.0.0.1"}


def test_starts_restarts_and_closes_leave_nothing(device, tmp_path):
    pids, clusters = set(), int(os.environ.get("SPANMEM_TEST_CLUSTERS", 2))
    for _ in range(clusters):
        with client_of(device, local_directory=tmp_path, **TIGHT) as client:
            for ending in (client.restart, lambda: client.restart_workers(addresses(client)), list):
                futures = fill(client, device, 20, 2 * MiB)
                pids.add(on_worker(client, lambda _: os.getpid()))
                watch.until(lambda: client.run(watch.open_files_in, tmp_path), "a spill file")
                assert are_whole(client, futures[:2]) and moved(client, "disk-write")
                del futures
                ending()
    assert len(pids) == 3 * clusters and not any(map(watch.alive, pids))
    assert {path.name for path in tmp_path.rglob("*")} <= {
        "dask-scratch-space",
        "global.lock",
        "purge.lock",
    }


@pytest.fixture
def impatient():
    """No worker starts in the time that Dask gives it to come back."""
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "200ms"}):
        yield


def test_a_killed_worker_comes_back_and_its_results_are_made_again(device, impatient):
    with client_of(device, **TIGHT) as client:
        futures = fill(client, device, 20, 2 * MiB)
        os.kill(on_worker(client, lambda _: os.getpid()), 9)
        assert are_whole(client, futures)


def test_a_worker_that_has_gone_for_good_can_be_replaced(impatient):
    with client_of("cpu") as client:
        client.retire_workers(addresses(client))
        watch.until(lambda: not client.cluster.workers, "the cluster to forget it")
        client.cluster.scale(1)
        assert client.submit(abs, -1).result() == 1


def budgets(client):
    workers = get_cluster_configuration(client)["workers"]
    return {name: worker["device-memory"] for name, worker in workers.items()}


def test_scaling_keeps_the_results_and_divides_the_gpu(device):
    visible = {"CUDA_VISIBLE_DEVICES": visible_devices()[0].uuid} if device == "cuda" else {}
    with client_of(device, device_memory_limit=8 * MiB, host_memory=16 * MiB, **visible) as client:
        (alone,) = budgets(client).values()
        client.cluster.scale(3)
        client.wait_for_workers(3)
        if device == "cuda":
            watch.until(lambda: sum(budgets(client).values()) <= alone, "smaller budgets")
            client.restart()
            assert len(set(budgets(client).values())) == 1
            with pytest.raises(ValueError, match="fewer workers"):
                client.cluster.scale(1000)
        futures = fill(client, device, 12, workers=addresses(client)[1:], allow_other_workers=True)
        client.cluster.scale(1)
        watch.until(lambda: len(client.cluster.workers) == 1, "two to retire")
        watch.until(lambda: list(budgets(client).values()) == [alone], "the whole GPU")
        assert are_whole(client, futures)
        assert client.cluster.adapt().maximum < 1000


def test_scaling_divides_the_host():
    def total(name):
        return sum(w[name] for w in get_cluster_configuration(client)["workers"].values())

    with client_of("cpu") as client:
        limit, budget = total("memory_limit"), total("host-memory")
        client.cluster.scale(2)
        client.wait_for_workers(2)
        watch.until(lambda: total("memory_limit") <= limit, "smaller limits")
        assert sum(w.memory_limit for w in client.cluster.scheduler.workers.values()) <= limit
        assert 0.9 * budget < total("host-memory") <= budget
        client.cluster.scale(1)
        watch.until(lambda: len(client.cluster.workers) == 1, "one to retire")
        watch.until(lambda: total("memory_limit") == limit, "the whole host")


SCRIPT = """
import json, os, sys
AT_IMPORT = os.environ.get("MARK"), os.environ.get("CUDA_VISIBLE_DEVICES")
if sys.argv[1] == "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    import cupy
    cupy.ones(1).sum()

def look():
    return (*sys.modules["__mp_main__"].AT_IMPORT, os.environ.get("CUDA_VISIBLE_DEVICES"))

if __name__ == "__main__":
    import dask, distributed, spanmem
    dask.config.set({"distributed.worker.multiprocessing-method": sys.argv[2]})
    options = {"device": sys.argv[1], "env": {"MARK": "set"}, "dashboard_address": None}
    with spanmem.LocalCUDACluster(sys.argv[3] or None, 1, **options) as cluster:
        with distributed.Client(cluster) as client:
            client.restart()
            print(json.dumps(client.submit(look).result()))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_has_its_gpu_before_the_script_is_imported(device, method, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    uuid = visible_devices()[0].uuid if device == "cuda" else ""
    command = [sys.executable, tmp_path / "script.py", device, method, uuid]
    visible = uuid or os.environ.get("CUDA_VISIBLE_DEVICES")
    assert json.loads(subprocess.check_output(command)) == ["set", visible, visible]


@pytest.mark.gpu
@pytest.mark.parametrize("near", ["inside", "outside"])
def test_a_worker_keeps_near_its_gpu_but_within_its_affinity(monkeypatch, near):
    allowed = os.sched_getaffinity(0)
    cpus = frozenset({min(allowed)} if near == "inside" else {max(allowed) + 1})
    monkeypatch.setattr(
        planner, "choose_devices", lambda *_: [replace(visible_devices()[0], cpus=cpus)]
    )

    def affinities(_):
        return {frozenset(os.sched_getaffinity(int(t))) for t in os.listdir("/proc/self/task")}

    with client_of("cuda") as client:
        fill(client, "cuda", 1)
        assert on_worker(client, affinities) == {cpus if near == "inside" else frozenset(allowed)}


@needs("cryptography")
def test_tls(device):
    with client_of(device, 2, security=True, **TIGHT) as client:
        first, second = addresses(client)
        assert first.startswith("tls://")
        assert are_whole(
            client, fill(client, device, 20, 2 * MiB, workers=[first]), workers=[second]
        )


class Labelled(Worker):
    async def execute(self, key, *, stimulus_id):
        self.label = "ran"
        return await super().execute(key, stimulus_id=stimulus_id)


class LabellingNanny(Nanny):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, worker_class=Labelled, **kwargs)


@pytest.mark.parametrize("kind", [Labelled, LabellingNanny])
def test_a_users_class_spills_too(device, kind):
    with client_of(device, worker_class=kind, pre_import="wave", **TIGHT) as client:
        assert are_whole(client, fill(client, device, 20, 2 * MiB))
        assert moved(client, "disk-write")
        assert on_worker(client, lambda worker: (worker.label, "wave" in sys.modules)) == (
            "ran",
            True,
        )


def test_a_users_own_store_is_kept(device):
    with client_of(device, data=dict) as client:
        assert are_whole(client, fill(client, device, 2))
        assert on_worker(client, lambda worker: type(worker.data)) is dict


def test_a_worker_that_cannot_start_raises_and_leaves_no_process(device):
    before = {child.pid for child in psutil.Process().children()}
    with pytest.raises(RuntimeError) as raised:
        sm.LocalCUDACluster(
            device=device, n_workers=2, pre_import="os.nope", dashboard_address=None
        )
    assert "os.nope" in str(raised.value.__cause__)
    left = [c for c in psutil.Process().children() if c.pid not in before]
    assert not [c for c in left if "resource_tracker" not in " ".join(c.cmdline())]


def test_an_asynchronous_cluster(device):
    async def main():
        options = {"device": device, "n_workers": 2, "dashboard_address": None}
        async with (
            sm.LocalCUDACluster(asynchronous=True, **options) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            return await client.submit(abs, -1), (await get_cluster_configuration(client))[
                "nworkers"
            ]

    assert asyncio.run(main()) == (1, 2)


def test_a_cuda_worker_joins_a_cluster_and_leaves_it(device, tmp_path):
    async def main():
        options = {"device": device, "n_workers": 2, "pid_file": tmp_path / "pid", "name": "w"}
        async with (
            LocalCluster(n_workers=0, asynchronous=True, dashboard_address=None) as cluster,
            Client(cluster, asynchronous=True) as client,
        ):
            async with sm.CUDAWorker(cluster, resources="A=1,B=2", **options) as worker:
                assert (tmp_path / "pid").read_text() == str(os.getpid())
                assert [nanny.name for nanny in worker.nannies] == ["w-0", "w-1"]
                assert await client.submit(abs, -1, resources={"B": 2}) == 1
            await worker.finished()
            assert worker.status == Status.closed and not (tmp_path / "pid").exists()

    asyncio.run(main())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_spec_cluster(device, by_name):
    options = {"device": device, "n_workers": 1, "host": "127.0.0.1", **TIGHT}
    named = {0: {"cls": "spanmem.CUDAWorker", "options": options}}
    workers = named if by_name else sm.worker_spec(cls=Nanny, **options)
    with SpecCluster(workers, SCHEDULER) as cluster, Client(cluster) as client:
        assert are_whole(client, fill(client, device, 20, 2 * MiB))
        assert moved(client, "disk-write")
