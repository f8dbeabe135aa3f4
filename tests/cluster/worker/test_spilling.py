"""Real workers, with more results than room."""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import pytest
from distributed import Event, Future, get_worker, secede, wait, worker_client

import spanmem as sm
from spanmem.cluster.worker.spilling import admission
from spanmem.cluster.worker.spilling.admission import AdmissionControl
from spanmem.memory.buffer import Tier
from spanmem.memory.reservation import Reservation
from tests import watch
from tests.workers import (
    MiB,
    addresses,
    are_whole,
    budget,
    client_of,
    fill,
    is_numbers,
    moved,
    needs,
    numbers,
    on_worker,
    xp,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(device):
    """Two workers with two threads and 64 MiB in each tier."""
    sizes = {"device_memory": 64 * MiB, "host_memory": 64 * MiB}
    with client_of(device, 2, threads_per_worker=2, log_spilling=True, **sizes) as client:
        yield client


@pytest.fixture
def client(shared):
    yield shared
    shared.cancel([Future(key, shared) for key in list(shared.futures)])
    sizes = partial(shared.run, lambda dask_worker: len(dask_worker.data))
    watch.until(lambda: not any(sizes().values()), "the results to go")


def block(device, shape, block_id=None):
    return xp(device).full(shape, 3.0 * block_id[0] + block_id[1])


def transposed_sum(device, count, side):
    """Gives the found and the right sum, for ``count`` by ``count`` chunks."""
    shape, chunks = (side, side), ((side,) * count,) * 2
    x = da.map_blocks(block, device, shape, chunks=chunks, meta=xp(device).empty((0, 0)))
    wait(x := x.persist())
    return float((x + x.T).sum().compute()), 4.0 * side**2 * count**2 * (count - 1)


def test_a_transposed_sum_of_four_times_the_budgets(client, device):
    found, right = transposed_sum(device, 16, 512)
    assert found == right
    assert moved(client, "disk-read") > 0
    if device == "cuda":
        assert (
            on_worker(client, lambda w: w.data.runtime.memory.pools[Tier.DEVICE].peak) <= 64 * MiB
        )


def test_a_cpu_workers_process_keeps_to_its_budget():
    with client_of("cpu", host_memory=64 * MiB) as client:
        transposed_sum("cpu", 2, 512)
        before = on_worker(client, lambda _: watch.resident())
        found, right = transposed_sum("cpu", 16, 512)
        assert found == right
        assert on_worker(client, lambda _: watch.resident("VmHWM")) - before < 2 * 64 * MiB


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("limit", ["default", None])
def test_eight_gigabytes_under_a_hard_cap_of_two(limit):
    with client_of("cuda", device_memory="2GB", device_memory_limit=limit):
        transposed_sum("cuda", 1, 16)
        with watch.card_growth() as seen:
            found, right = transposed_sum("cuda", 8, 4096)
        assert found == right
        assert 1e9 < seen.peak <= 2e9


def allocate(device, nbytes):
    """CuPy's arrays come from the budget, and on a CPU tables do."""
    if device == "cuda":
        return int(xp(device).ones(nbytes, "u1").nbytes)
    return sm.Table.from_arrow({"a": np.ones(nbytes, "u1")}).nbytes


def test_a_task_that_needs_room_gets_it_from_the_results(device):
    with client_of(device, device_memory_limit=None, **budget(device, 256 * MiB)) as client:
        futures = fill(client, device, 12, 16 * MiB)
        assert on_worker(client, lambda worker: worker.data.spilled_total.memory) == 0
        assert client.submit(allocate, device, 128 * MiB).result() == 128 * MiB
        assert on_worker(client, lambda worker: worker.data.spilled_total.memory) >= 64 * MiB
        assert are_whole(client, futures)


@pytest.mark.gpu
def test_the_soft_limit_spills_with_room_to_spare_and_the_hard_one_raises():
    with client_of("cuda", device_memory="256MiB", device_memory_limit="32MiB") as client:
        futures = fill(client, "cuda", 16)
        watch.until(lambda: on_worker(client, lambda w: len(w.data.device)) == 8, "the spill")
        assert client.submit(allocate, "cuda", 200 * MiB).result()
        with pytest.raises(sm.OutOfMemory, match=r"budget of 256 MiB.*Raise device_memory"):
            client.submit(allocate, "cuda", 300 * MiB).result()
        assert are_whole(client, futures)


def test_inputs_beyond_the_budget_do_not_hang(client, device):
    here = {"workers": addresses(client)[:1]}
    futures = fill(client, device, 24, **here)
    total = client.submit(lambda arrays: sum(int(a[0]) for a in arrays), futures, **here)
    if device == "cuda":
        assert isinstance(total.exception(), sm.OutOfMemory)
    else:  # NumPy's memory cannot be refused, and Dask's memory_limit guards the process
        assert total.result() == sum(range(24))
    assert are_whole(client, futures, **here)


def hold(device, nbytes):
    """Memory from the budget that cannot spill."""
    if device == "cuda":
        return xp(device).ones(nbytes, "u1")
    return Reservation(get_worker().data.runtime.memory, Tier.HOST, nbytes)


def test_tasks_that_fit_only_one_at_a_time_take_turns(device):
    def work(seed):
        held = hold(device, 200 * MiB)
        threading.Event().wait(0.02)
        return seed, held.nbytes

    with client_of(device, threads_per_worker=4, **budget(device, 256 * MiB)) as client:
        assert client.gather(client.map(work, range(12))) == [(n, 200 * MiB) for n in range(12)]


def test_a_task_waits_for_one_that_is_just_getting_its_memory():
    control = AdmissionControl()
    control.begin()
    control.begin()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        lucky, unlucky = control.wait_for_retries(), control.wait_for_retries()
        first.submit(next, lucky).result()
        second.submit(next, unlucky).result()
        another_chance = second.submit(next, unlucky, "gave up")
        watch.until(lambda: another_chance.done() or control._blocked, "the second to wait")
        lucky.close()
        control.end()
        assert another_chance.result() is None


def test_a_seceded_task_waits_its_turn_too(device):
    def first():
        held = hold(device, 200 * MiB)
        Event("held").set()
        watch.until(lambda: get_worker().data.evictor.admission.waiting, "the second to wait")
        return held.nbytes

    def second():
        secede()
        watch.until(lambda: get_worker().state.long_running, "the worker to know")
        return hold(device, 200 * MiB).nbytes

    with client_of(device, threads_per_worker=2, **budget(device, 256 * MiB)) as client:
        futures = [client.submit(first)]
        Event("held").wait()
        assert client.gather([*futures, client.submit(second)]) == [200 * MiB] * 2


def test_tasks_whose_inputs_would_fill_the_budget_do_not_start_together(device):
    def add(first, second):
        threading.Event().wait(0.02)
        table = sm.Table.from_arrow({"sum": first + second})
        return table.to_arrow()["sum"][0].as_py()

    with client_of(device, threads_per_worker=4, **budget(device, 64 * MiB)) as client:
        futures = fill(client, device, 16, 8 * MiB)
        assert client.gather(client.map(add, futures[::2], futures[1::2])) == [*range(1, 32, 4)]


def test_a_task_does_not_wait_for_its_seceded_parent(device):
    def child():
        with hold("cpu", 40 * MiB), pytest.raises(sm.OutOfMemory):
            hold("cpu", 40 * MiB)

    def parent():
        admission.MAX_WAIT_SECONDS = 3600
        with worker_client() as client:
            return client.submit(child).exception()

    with client_of(device, host_memory=64 * MiB) as client:
        assert client.submit(parent).result() is None


@needs("torch")
@pytest.mark.gpu
def test_idle_memory_goes_back_to_the_driver_for_torch():
    def taken():
        return get_worker().data.runtime.memory.pools[Tier.DEVICE].used_bytes

    with client_of("cuda", device_memory="1GiB", pre_import="torch") as client:
        client.submit(allocate, "cuda", 900 * MiB).result()
        assert client.submit(taken).result() < 100 * MiB


def test_dasks_max_spill_holds(device):
    sizes = {"device_memory_limit": 1, "host_memory": 16 * MiB}
    with (
        dask.config.set({"distributed.worker.memory.max-spill": "10MiB"}),
        client_of(device, **sizes) as client,
    ):
        futures = fill(client, device, 12)
        watch.until(lambda: "max-spill" in str(client.get_worker_logs()), "the warning")
        assert moved(client, "disk-write") == 8 * MiB
        assert are_whole(client, futures)


def test_a_worker_answers_while_its_disk_is_stuck(device):
    def stall(worker):
        disk, worker.go, worker.stuck = worker.data.runtime.memory.disk, threading.Event(), []
        write = disk.write
        disk.write = lambda *given: (worker.stuck.append(1), worker.go.wait(), write(*given))

    def last_seen(dask_scheduler):
        return next(iter(dask_scheduler.workers.values())).last_seen

    with client_of(device, device_memory=32 * MiB, host_memory=32 * MiB) as client:
        on_worker(client, stall)
        futures = client.map(numbers, [device] * 30, range(30))
        watch.until(lambda: on_worker(client, lambda worker: worker.stuck), "a spill")
        before = client.run_on_scheduler(last_seen)
        watch.until(lambda: client.run_on_scheduler(last_seen) > before, "a heartbeat")
        assert not all(future.done() for future in futures)
        on_worker(client, lambda worker: worker.go.set())
        assert are_whole(client, futures)


def test_no_copy_or_read_runs_on_the_event_loop(device):
    """On the GPU this spills several GB."""

    def spy(worker):
        copier, worker.copying = worker.data.runtime.memory.copier, set()

        def call(original, *given, **named):
            worker.copying.add(threading.get_ident())
            return original(*given, **named)

        for name in ("to_host", "to_device", "write", "read"):
            setattr(copier, name, partial(call, getattr(copier, name)))

    size = 256 * MiB if device == "cuda" else 4 * MiB
    with client_of(device, device_memory=4 * size, host_memory=12 * size) as client:
        on_worker(client, spy)
        futures = fill(client, device, 18, size)
        assert is_numbers(futures[0].result(), 0)
        assert are_whole(client, futures)
        assert moved(client, "disk-read")
        assert on_worker(client, lambda w: w.copying and threading.get_ident() not in w.copying)


@pytest.mark.gpu
def test_results_that_are_sent_or_released_do_not_return_to_the_gpu():
    with client_of("cuda", 2, device_memory_limit=1, host_memory=32 * MiB) as client:
        first, second = addresses(client)
        futures = fill(client, "cuda", 16, workers=[first])
        watch.until(lambda: not on_worker(client, lambda w: w.data.device), "the spill")
        keys = [future.key for future in futures]
        assert on_worker(client, lambda worker: all(key in worker.data for key in keys))
        client.replicate(futures[:8])
        assert is_numbers(futures[9].result(), 9)
        assert moved(client, "host-to-device", 1) == 0
        assert are_whole(client, futures[:12], workers=[second])
        del futures
        watch.until(lambda: not on_worker(client, lambda w: len(w.data)), "the release")
        assert moved(client, "host-to-device") == 0


def test_a_full_disk_fails_no_finished_result(device, tmp_path):
    def limit_files(nbytes):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))

    sizes = {"device_memory": 64 * MiB, "device_memory_limit": 8 * MiB, "host_memory": 16 * MiB}
    with client_of(device, spill_dir=tmp_path, **sizes) as client:
        client.run(limit_files, 10 * MiB)
        futures = fill(client, device, 12)
        watch.until(lambda: f"{tmp_path} is full" in str(client.get_worker_logs()), "the warning")
        assert are_whole(client, futures)


@needs("torch")
def test_tensors_travel_between_workers_and_from_the_client(client, device):
    import torch

    def make():
        return (torch.arange(4 * MiB, device=device) % 200).to(torch.bfloat16)

    def is_right(tensor):
        return tensor.device.type == device and torch.equal(tensor, make())

    first, second = addresses(client)
    futures = [client.submit(make, workers=[first], pure=False) for _ in range(20)]
    wait(futures)
    assert set(client.nbytes([f.key for f in futures], summary=False).values()) == {8 * MiB}
    futures.append(client.scatter(make(), workers=[first]))
    assert all(client.gather(client.map(is_right, futures, workers=[second])))
    assert is_right(futures[0].result())


def test_tables_travel_between_workers_and_from_the_client(client, ctx):
    def data(seed):
        return pa.table({"n": np.arange(seed, seed + 500_000), "s": [str(seed)] * 500_000})

    def is_right(table, seed):
        return type(table) is sm.Table and table.to_arrow().equals(data(seed))

    first, second = addresses(client)
    futures = client.map(lambda seed: sm.Table.from_arrow(data(seed)), range(24), workers=[first])
    futures.append(client.scatter([sm.Table.from_arrow(data(24))], workers=[first], hash=False)[0])
    wait(futures)
    assert min(client.nbytes([f.key for f in futures], summary=False).values()) > 4_000_000
    assert all(client.gather(client.map(is_right, futures, range(25), workers=[second])))
    assert is_right(futures[0].result(), 0)


def test_a_shuffle_in_a_task_shares_the_workers_memory(client, device):
    def shuffle():
        with sm.Shuffler(4) as shuffler:
            shuffler.insert({"key": np.arange(4_000_000)}, "key")
            shuffler.finish()
            pieces = [piece for part in range(4) for piece in shuffler.extract(part)]
        return sum(map(len, pieces)), pieces[0].runtime is get_worker().data.runtime

    here = {"workers": addresses(client)[:1]}
    futures = fill(client, device, 12, **here)
    assert client.submit(shuffle, **here).result() == (4_000_000, True)
    assert are_whole(client, futures)


def test_a_cancelled_task_lets_its_inputs_go(client, device):
    def linger(array):
        Event("started").set()
        Event("stop").wait()

    here = {"workers": addresses(client)[:1]}
    (future,) = fill(client, device, 1, **here)
    task, key = client.submit(linger, future, **here), future.key
    Event("started").wait()
    assert on_worker(client, lambda worker: bool(worker.data._results[key].users))
    task.cancel()
    Event("stop").set()
    watch.until(lambda: on_worker(client, lambda w: not w.data._results[key].users), "the unpin")


def test_spills_show_in_dasks_metrics_and_logs(client, device):
    futures = fill(client, device, 40, workers=addresses(client)[:1])
    activities = {"disk-write", "device-to-host"} if device == "cuda" else {"disk-write"}

    def reported(dask_scheduler):
        totals = dask_scheduler.cumulative_worker_metrics
        names = [("memory-monitor", a, unit) for a in activities for unit in ("bytes", "seconds")]
        return dask_scheduler.memory.spilled > 16 * MiB and all(map(totals.get, names))

    watch.until(lambda: client.run_on_scheduler(reported), "the metrics")
    lines = [line for log in client.get_worker_logs().values() for _, line in log]
    assert any(f"4 MiB of {futures[0].key!r} from host to disk" in line for line in lines)


def test_logs_can_be_fetched_while_another_thread_logs(client):
    def log_a_line_that_interrupts_its_reader(worker):
        logger = logging.getLogger("distributed.worker.spill")
        threads = []

        class Line:
            def __str__(self):
                while threads:
                    thread = threads.pop()
                    thread.start()
                    thread.join(0.5)  # it may have to wait for the reader
                return "the first line"

        logger.info(Line())
        threads.append(threading.Thread(target=logger.info, args=["the second line"]))

    on_worker(client, log_a_line_that_interrupts_its_reader)
    assert "the first line" in str(client.get_worker_logs())
    watch.until(lambda: "the second line" in str(client.get_worker_logs()), "the thread's line")


@needs("prometheus_client")
def test_spills_show_in_prometheus(client, device):
    futures = fill(client, device, 40, workers=addresses(client)[:1])
    port = on_worker(client, lambda worker: worker.http_server.port)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert 'dask_worker_spill_bytes_total{activity="disk-write"}' in page
    assert 'dask_worker_spill_time_seconds_total{activity="disk-write"}' in page
    assert are_whole(client, futures)


def test_dasks_monitor_can_ask_for_host_memory_back(device):
    def use_up(worker):
        """Brings the process to 75% of its limit, as a task's own memory would."""
        worker.memory_manager.memory_limit = int(watch.resident() / 0.75)

    with client_of(device, device_memory_limit=1, host_memory="1GiB") as client:
        futures = fill(client, device, 16, 16 * MiB)
        before = on_worker(client, lambda _: watch.resident())
        on_worker(client, use_up)
        watch.until(lambda: on_worker(client, lambda _: watch.resident()) < 0.9 * before, "room")
        assert are_whole(client, futures)


def test_a_client_with_no_gpu_reads_host_results(client, device):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["cupy", "cuda", "rmm"]))
import spanmem, distributed

def work():
    import {xp(device).__name__} as xp
    values = xp.arange(100_000)
    return getattr(values, "get", values.copy)()

spanmem.LocalCUDACluster, spanmem.initialize()
with distributed.Client({client.scheduler.address!r}) as client:
    print(client.submit(work).result().sum())
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"4999950000\n"
