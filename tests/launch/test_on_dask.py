"""Sessions on the workers of a Dask cluster on this host."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

import spanmem as sm
from tests import watch, workers
from tests.launch import jobs
from tests.profiling import traces
from tests.workers import MiB

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(device):
    options = {"threads_per_worker": 1, **workers.budget(device, 64 * MiB)}
    with workers.client_of(device, 2, **options) as client:
        yield client


@pytest.fixture
def shared_pools(client):
    """With a thread left over, ranks that wait for each other would only be warned."""
    yield
    client.run(lambda: (jobs.shared_pool().shutdown(), jobs.shared_pool.cache_clear()))


def leftovers(client):
    """Each worker's ranks and their threads."""
    parts = ("rank", "spanmem-control", "spanmem-listener", "spanmem-send", "spanmem-receive")
    parts += ("spanmem-profile",)
    found = client.run(lambda: [t.name for t in threading.enumerate() if t.name.startswith(parts)])
    return [name for names in found.values() for name in names]


def test_ranks_are_the_workers_and_keep_state(client, device):
    pids = client.run(os.getpid)
    with sm.Session(client=client) as session:
        assert (session.size, session.device) == (2, device)
        lane = "mapped" if device == "cuda" else watch.lane_on_one_host()
        assert [facts["lanes"] for facts in session.run(jobs.tour)] == [[lane]] * 2
        session.run(lambda ctx: ctx.state.update(pid=os.getpid()))
        with pytest.raises(KeyError, match="rank 1 raised KeyError"):
            session.run(lambda ctx: ctx.state["absent"] if ctx.rank else sm.barrier())
        found = session.run(lambda ctx: ctx.state["pid"])
        assert found == [pids[address] for address in workers.addresses(client)]
    watch.until(lambda: not leftovers(client), "the ranks' threads to end")
    assert sm.run(lambda ctx: (ctx.size, ctx.stats().sent_bytes), client=client, ranks=1) == [
        (1, 0)
    ]


def test_a_trace_comes_to_the_caller_and_leaves_the_workers_unwatched(client, tmp_path):
    def swap(ctx):
        sm.barrier()  # since what arrives before a rank begins its job is not traced
        sm.all_gather(bytes(MiB))

    sm.run(swap, client=client, profile=tmp_path / "t")
    names = traces.names(tmp_path / "t")
    assert names[0] & names[1] >= {"job: swap", "receive"}
    assert sm.run(lambda ctx: ctx.runtime.recorder.watchers, client=client) == [(), ()]
    watch.until(lambda: not leftovers(client), "the ranks' threads to end")


def test_a_job_and_the_workers_results_share_one_budget(client, device):
    first = {"workers": workers.addresses(client)[:1]}
    futures = workers.fill(client, device, 8, **first)

    def job(ctx):
        with ctx.memory.reserve("48MiB"):
            stats = ctx.stats()
        return stats.spilled_to_host_bytes + stats.spilled_to_disk_bytes

    assert sm.run(job, client=client)[0] >= 16 * MiB
    assert workers.are_whole(client, futures, **first)


def test_tasks_and_other_sessions_do_not_get_a_jobs_context(client, shared_pools, tmp_path):
    def job(ctx, name):
        found = jobs.on_other_threads(name)
        (tmp_path / f"{name}-{ctx.rank}").touch()
        watch.until((tmp_path / "go").exists, "the others")
        return [*found, sm.all_gather(name)]

    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(sm.run, job, "first", client=client)
        watch.until(lambda: len(os.listdir(tmp_path)) == 2, "the job")
        try:
            assert client.submit(sm.all_gather, "task").result() == ["task"]
            assert client.submit(jobs.on_other_threads, "task").result() == [["task"]] * 3
            second = sm.run(lambda ctx: jobs.on_other_threads("second"), client=client)
            assert second == [[["second"] * 2] * 3] * 2
        finally:
            (tmp_path / "go").touch()
        assert first.result() == [[["first"] * 2] * 4] * 2


def test_init_in_a_task_shares_the_workers_memory_and_leaves_it_in_place(client):
    def task():
        from distributed import get_worker

        from spanmem.runtime import current

        with sm.init() as ctx:
            shared = ctx.runtime is get_worker().data.runtime
        with sm.init(device="cpu", host_memory="8MiB") as ctx:
            own = ctx.memory.host_budget
        return shared, own, current.installed() is get_worker().data.runtime

    assert client.submit(task).result() == (True, 8 * MiB, True)


def test_ranks_that_wait_for_each_other_get_an_error(client):
    with pytest.raises(ValueError, match=r"recv\(source=1, tag=0\) where rank 1 called barrier"):
        sm.run(lambda ctx: sm.barrier() if ctx.rank else sm.recv(1), client=client)


def test_a_thread_from_an_earlier_job_may_make_the_missing_call(client, shared_pools):
    def swap(ctx):
        sent = jobs.shared_pool().submit(lambda: (time.sleep(1.5), sm.send(ctx.rank, 1 - ctx.rank)))
        heard = sm.recv(1 - ctx.rank)
        return sent.result() and heard

    sm.run(lambda ctx: jobs.shared_pool().submit(int).result(), client=client)
    assert sm.run(swap, client=client) == [1, 0]


def test_a_failed_jobs_thread_does_not_speak_for_the_next_job(client, tmp_path):
    def straggle(rank):
        watch.until((tmp_path / "go").exists, "the next job")
        try:
            sm.all_gather("stale")
        except (ValueError, sm.RankFailed):
            (tmp_path / f"refused-{rank}").touch()

    def first(ctx):
        threading.Thread(target=straggle, args=[ctx.rank]).start()
        raise KeyError

    def second(ctx):
        (tmp_path / "go").touch()
        watch.until((tmp_path / f"refused-{ctx.rank}").exists, "the straggler")
        return sm.all_gather("fresh")

    with pytest.raises(KeyError):
        sm.run(first, client=client)
    assert sm.run(second, client=client) == [["fresh"] * 2] * 2


def test_trouble_after_a_job_has_returned_ends_the_session(client):
    def job(ctx):
        ctx.communicator.end_job = lambda: 1 / 0

    with sm.Session(client=client) as session:
        with pytest.raises(ZeroDivisionError):
            session.run(job)
        with pytest.raises(RuntimeError, match="ended when rank"):
            session.run(job)


def test_what_cannot_work_is_refused(client):
    for settings, error, message in [
        ({"host_memory": "1GiB"}, ValueError, "shares its Dask worker's device and budgets"),
        ({"ranks": 3, "startup_timeout": 0.1}, ValueError, "needs 3 of .* there are 2"),
        ({"transport": "ucx"}, ValueError, "a Dask cluster that uses UCX"),
        ({"client": "tcp://scheduler"}, TypeError, "must be a distributed.Client"),
    ]:
        with pytest.raises(error, match=message):
            sm.run(print, **{"client": client} | settings)

    async def asynchronously():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as c:
            sm.run(print, client=c)

    with pytest.raises(TypeError, match="is asynchronous"):
        asyncio.run(asynchronously())
    watch.until(lambda: not leftovers(client), "the ranks' threads to end")


def test_the_ranks_of_a_client_that_dies_are_stopped(client):
    script = """if True:
        import sys, spanmem as sm, distributed
        session = sm.Session(client=distributed.Client(sys.argv[1]))
        session.run(lambda ctx: ctx.state.update(kept=ctx.memory.reserve("40MiB")))
        print("running", flush=True)
        session.run(lambda ctx: [sm.barrier() for _ in iter(int, 1)])
    """
    command = [sys.executable, "-c", script, client.scheduler.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"running\n"
        caller.kill()
    watch.until(lambda: not leftovers(client), "the ranks' threads to end")
    sm.run(lambda ctx: ctx.memory.reserve("40MiB").close(), client=client)


def test_a_session_whose_client_has_closed_fails_and_closes(client):
    with Client(client.scheduler.address, set_as_default=False) as other:
        session = sm.Session(client=other)
    with pytest.raises(sm.RankFailed, match="the client has lost its scheduler"):
        session.run(print)
    session.close()
    watch.until(lambda: not leftovers(client), "the ranks' threads to end")


def test_plain_workers_in_this_process_get_budgets_of_their_own():
    options = {"n_workers": 3, "processes": False, "dashboard_address": None, "host": "127.0.0.1"}
    with (
        LocalCluster(protocol="tcp://", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        with sm.Session(client=client, device="cpu", **jobs.BUDGETS) as session:
            assert len(session.run(jobs.tour)) == 3
            tables = session.run(lambda c: sm.Table.from_arrow({"k": [1]}).runtime is c.runtime)
            assert tables == [True] * 3
            assert session.run(lambda ctx: ctx.memory.host_budget) == [16 * MiB] * 3
        assert client.submit(sum, [1, 2]).result() == 3


def test_plain_workers_keep_to_their_limit_and_their_own_settings(tmp_path):
    options = {"n_workers": 1, "memory_limit": "900MiB", "dashboard_address": None}
    env = {"SPANMEM_SPILL_DIR": str(tmp_path), "SPANMEM_DEVICE": "cpu"}
    env["SPANMEM_HEARTBEAT_TIMEOUT"] = "77"
    with (
        LocalCluster(env=env, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        sm.Session(client=client) as session,
    ):
        found = session.run(
            lambda ctx: (ctx.memory.host_budget, ctx.runtime.memory.disk.folder.path)
        )
        assert session._driver.launcher._heartbeats._timeout == 77
    assert found == [(300 * MiB, str(tmp_path))]
